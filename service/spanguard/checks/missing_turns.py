"""Finds the model calls that a run made and has no span for."""

from collections.abc import Iterator
from typing import NamedTuple

from spanguard.checks import index_keys, lone_spans
from spanguard.checks.accounting import note_unaccounted
from spanguard.checks.calls import RunCalls
from spanguard.checks.context import CheckContext, ms
from spanguard.checks.rules import TURN_RULES, TurnEvidence, first_match
from spanguard.checks.runs import by_start
from spanguard.checks.turns import ExpectedCall, Source, Turn
from spanguard.dialects.parsing.calls import (
    are_different,
    is_from_a_model,
    is_unique,
    same_name,
    suggested_by,
)
from spanguard.model import kinds
from spanguard.model.policy import MS
from spanguard.model.spans import (
    AGENT,
    ASKED,
    FAILED,
    FINISHED,
    LIFETIME_USAGE,
    MODEL,
    STEP,
    TOOL,
    Call,
    Messages,
    SpanSummary,
)


class Interval(NamedTuple):
    """The time between two turns, or between a turn and an end of the run."""

    before: Turn | None
    after: Turn | None
    start: int
    end: int


def verify(context: CheckContext, calls: RunCalls) -> str:
    if not calls.turns or calls.run.headless:
        return "unseen"
    if calls.is_listed and not calls.left_over:
        return "holds"
    last = calls.turns[-1]
    idle = last.closes - max(tool.end for tool in last.tools) if last.tools else 0
    has_stretch = calls.has_stretch or idle >= context.policy.min_tool_time
    suspect = calls.left_over or calls.open or has_stretch or context.unplaced_logs
    return "fails" if suspect or _has_more_tokens(calls) else "holds"


def _has_more_tokens(calls: RunCalls) -> bool:
    run, span = calls.run, calls.run.span
    if span.tokens_in <= 0 or span.role != AGENT or not (own := calls.tokens):
        return False
    more = span.tokens_in > own[0] > 0 and span.tokens_out > own[1]
    return more and not run.subruns and not any(s.role == MODEL for s in run.inner)


def diagnose(context: CheckContext, calls: RunCalls) -> str:
    search = _Search(context, calls)
    found = [(i, *search.gather(i)) for i in search.intervals()]
    ruled = [(first_match(TURN_RULES, seen), i, unasked) for i, seen, unasked in found if seen]
    calls.doubt = next((row[0].id for row in ruled if row[0].outcome == "unseen"), "")
    ruled = [row for row in ruled if row[0].outcome in ("lost", "suspected")]
    # Tokens cannot say where they were spent, so they count for one stretch, and only if alone.
    surest = [row for row in ruled if row[0].id != "tokens_beyond"] or ruled[-1:]
    for rule, interval, unasked in surest:
        if context.doubt(calls.run.span):
            return "unseen"
        if context.missed_start(calls.run, interval.start):
            calls.doubt = "hop_trouble"
            return "unseen"
        calls.lost_turns += 1
        if interval.before is not None:
            interval.before.followed = True
        if rule.outcome == "lost":
            search.expect(interval, unasked)
        if not lone_spans.explain(context, calls, interval.start, interval.end, unasked):
            _report(context, calls, interval, rule.id, rule.explanation, rule.outcome == "lost")
    if surest:
        note_unaccounted(context, calls, tokens=search.has_tokens_to_spare)
    return "fails" if surest else "unseen" if calls.doubt else "holds"


def _report(
    context: CheckContext, calls: RunCalls, at: Interval, rule: str, why: str, proven: bool
) -> None:
    run = calls.run
    is_error = context.policy.severity(context.who(run), kinds.MODEL_LOST.name) == "error"
    context.find(
        kinds.MODEL_LOST,
        run.span,
        run,
        f"A model call has no span: {why}.",
        {
            "rule": rule,
            "gap_start_unix_nano": str(at.start),
            "gap_end_unix_nano": str(at.end),
            "gap_ms": ms(at.end - at.start),
        },
        which=(at.before.span.id if at.before else b"") + rule.encode() * (not proven),
        severity="warning" if not proven and is_error else "",
    )


class _Search:
    def __init__(self, context: CheckContext, calls: RunCalls) -> None:
        self._context, self._calls = context, calls
        run, turns = calls.run, calls.turns
        self._more_tokens = _has_more_tokens(calls)
        # A model call takes time, so a much shorter stretch than its quickest cannot hide one.
        self._quickest = quickest = min(turn.span.end - turn.span.start for turn in turns)
        self._long_enough = max(context.policy.min_tool_time, min(quickest // 10, 250 * MS))
        # A further attempt at a declared call is no sign of another turn.
        self._left_over = {
            tool.id
            for tool in calls.left_over
            if not (is_unique(tool.call_id) and tool.call_id in context.declared_ids)
        }
        # An empty span like those that hold the other turns may have held one too.
        spans = context.tree.spans
        holders = {spans[t.span.parent].name for t in turns if t.span.parent in spans}
        plain = [span for span in context.tree.plain_work(run) if span.name not in holders]
        self._work = sorted(run.tools + run.subrun_spans + plain, key=by_start)
        self._next = 0
        self._steps: list[SpanSummary] | None = None

    @property
    def has_tokens_to_spare(self) -> bool:
        return self._more_tokens and self._tokens_are_its_own(unasked=True)

    def intervals(self) -> Iterator[Interval]:
        span, before = self._calls.run.span, None
        start = span.start
        for turn in self._calls.turns:
            if turn.span.start - start >= self._long_enough:
                yield Interval(before, turn, start, turn.span.start)
            before, start = turn, max(start, turn.span.end)
        if span.end - start >= self._long_enough:
            yield Interval(before, None, start, span.end)

    def _inside(self, at: Interval) -> tuple[list[SpanSummary], int]:
        """Return the work that starts in an interval, and the longest stretch that none covers."""
        inside: list[SpanSummary] = []
        reached, longest = at.start, 0
        while self._next < len(self._work) and (span := self._work[self._next]).start < at.end:
            self._next += 1
            # A lost turn comes before the tool spans that it asked for.
            if not any(other.id in self._left_over for other in inside[-1:]):
                longest = max(longest, span.start - reached)
            inside.append(span)
            reached = max(reached, span.end)
        asked_for = inside and inside[-1].id in self._left_over
        return inside, longest if asked_for else max(longest, at.end - reached)

    def gather(self, at: Interval) -> tuple[TurnEvidence | None, list[Call]]:
        context, calls = self._context, self._calls
        inside, stretch = self._inside(at)
        logged = any(at.start <= time <= at.end for time in context.unplaced_logs)
        if stretch < self._long_enough and not logged:
            return None, []
        span = calls.run.span
        told = (at.after.read() if at.after else None) or Messages()
        spare = [tool for tool in inside if tool.id in self._left_over]
        asked = at.before.output.calls if at.before and at.before.output else []
        unasked = [] if calls.verdict.reason else self._unasked(told, spare, at.before is None)
        answered = {result.id for result in told.results}
        pending = at.after is None and bool(asked)
        is_long = bool(inside) and 2 * stretch >= self._quickest
        if unasked and at.before is None:
            span.read()
        evidence = TurnEvidence(
            logged=logged,
            unasked=bool(unasked),
            has_tool_span=bool(spare),
            some_lack_spans=len(spare) < len(unasked),
            follows_a_call=bool(asked) and (bool(spare) or all(c.id in answered for c in asked)),
            is_first=at.before is None,
            began_afresh=span.input is not None and span.input.prompted,
            asked_elsewhere=bool(unasked) and any(map(self._is_claimed, spare)),
            pending=pending,
            as_long_as_a_turn=is_long and not (self._is_summed_up() or calls.verdict.reason),
            finished_later=pending and self._finished_later(at.before),
            empty_step=bool((unasked and spare) or pending) and self._has_empty_step(at),
            more_tokens=self._more_tokens and self._tokens_are_its_own(bool(unasked)),
            accounted_for=bool(unasked) and self._is_accounted_for(),
        )
        return evidence, unasked

    def _finished_later(self, last: Turn | None) -> bool:
        span = self._calls.run.span
        if last is None or span.role != AGENT or span.traits & (FINISHED | FAILED) != FINISHED:
            return False
        return bool(last.traits & ASKED) and not (self._calls.run.subruns or self._is_summed_up())

    def _is_summed_up(self) -> bool:
        span = self._calls.run.span
        tokens = span.tokens_in, span.tokens_out
        return span.tokens_in > 0 and tokens == self._calls.tokens

    def _is_accounted_for(self) -> bool:
        calls, span = self._calls, self._calls.run.span
        told = span.input
        return (
            self._is_summed_up()
            or (span.output is not None and told is None)
            or (told is not None and (told.answering or bool(told.approved)))
            or calls.turns[0].span.id in self._context.logged
            or bool(_model_steps(self._context, calls) and not calls.run.adopted)
        )

    def _unasked(self, told: Messages, spare: list[SpanSummary], first: bool) -> list[Call]:
        """Return the calls whose results a model was given, and that no recorded output made."""
        names, declared = {c.id: c.name for c in told.calls}, self._context.declared_ids
        results = [r for r in told.results if r.recent and told.answering]
        found = [Call(r.id, r.name or names.get(r.id, "")) for r in results]
        found = [call for call in found if (call.id not in declared if call.id else first)]
        makes = {call_id[:4] for call_id in declared}
        # Applications and supervisors put calls of their own making into a prompt.
        found = [c for c in found if not c.id or is_from_a_model(c.id) or c.id[:4] in makes]
        found = [call for call in found if suggested_by(call.name) != "handoff"]
        # The prompt may be lost too. Within a run, an id that a model issued is sign enough.
        issued = (Call(s.call_id, s.label) for s in spare if is_unique(s.call_id))
        return found or [c for c in issued if c.id not in declared and c.id[:4] in makes]

    def _is_claimed(self, tool: SpanSummary) -> bool:
        lookups = self._context.lookups
        claims = lookups.entries(index_keys.claims_on(lookups.trace_id, tool.id))
        return any(claims) and not lone_spans.asking_for(self._context, tool.call_id)

    def _tokens_are_its_own(self, unasked: bool) -> bool:
        """Some emitters count a whole conversation, which only a run without history rules out."""
        first = self._calls.turns[0]
        if (told := first.read()) is not None and not (told.history or told.answering):
            return True
        lifetime = self._calls.run.span.traits & LIFETIME_USAGE
        return not lifetime and not first.unread and (unasked or told is None)

    def _has_empty_step(self, at: Interval) -> bool:
        """Whether a step holds no model span, although its like hold the run's others."""
        if self._steps is None:
            self._steps = _empty_model_steps(self._context, self._calls)
        return any(
            at.start <= step.start < at.end and step.end - step.start >= self._long_enough
            for step in self._steps
        )

    def expect(self, at: Interval, unasked: list[Call]) -> None:
        """Have the lost turn's calls judged like any other."""
        calls = self._calls
        spare = [tool for tool in calls.left_over if at.start <= tool.start < at.end]
        elsewhere = {s.call_id for s in self._context.tree.spans.values() if s.role == TOOL}
        if at.before is None:
            calls.open = [e for e in calls.open if e.source is not Source.RESUMED]
        for number, call in enumerate(unasked, 1000 + 1000 * calls.lost_turns):
            fits = (
                tool
                for tool in spare
                if same_name(call.name, tool.label) and not are_different(call.id, tool.call_id)
            )
            if (tool := next(fits, None)) is not None:
                spare.remove(tool)
            elif call.id and call.id not in elsewhere and at.after is not None:
                expected = ExpectedCall(
                    Source.LOST_TURN, calls.run, None, call, number, before=at.after
                )
                expected.opens = at.start
                calls.calls.insert(0, expected)
                calls.open.append(expected)


def _model_steps(context: CheckContext, calls: RunCalls) -> set[str]:
    """Return the names of the steps that hold the run's model spans, and none of its tool spans."""
    tree, run = context.tree, calls.run
    parents = (tree.spans.get(turn.span.parent) for turn in calls.turns)
    names = {step.name for step in parents if step is not None and step.role == STEP}
    return names - {run.span.name, *(s.name for tool in run.tools for s in tree.lineage(tool))}


def _empty_model_steps(context: CheckContext, calls: RunCalls) -> list[SpanSummary]:
    tree, run, names = context.tree, calls.run, _model_steps(context, calls)
    holding = tree.holding_members(run)
    steps = [run.span]
    for step in steps:
        steps += [span for span in tree.children.get(step.id, ()) if span.role == STEP]
    steps = [step for step in steps[1:] if step.id not in holding and not step.traits & FAILED]
    if all(turn.span.parent not in tree.spans for turn in calls.turns):
        # The steps that would give their name are lost too. The last to run is the model's.
        return [step for step in sorted(steps, key=by_start)[-1:] if step.id not in tree.children]
    return [step for step in steps if step.name in names]
