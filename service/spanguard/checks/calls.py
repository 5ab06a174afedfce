"""A run's calls, and the spans of its own that cover them."""

from bisect import bisect_left

from spanguard.checks import pauses
from spanguard.checks.matching import match_in_run, match_stand_ins
from spanguard.checks.runs import Run, Tree
from spanguard.checks.turns import ExpectedCall, Source, Turn, total_tokens, turns_of
from spanguard.model.findings import Verdict
from spanguard.model.policy import Policy
from spanguard.model.spans import ABSENT, AGENT, DROPPED, FAILED, OTHER, SpanSummary

_NEEDS_NO_SPAN = ("exempt", "accepted")


class RunCalls:
    def __init__(self, run: Run, tree: Tree, policy: Policy, stripped: bool) -> None:
        self.run = run
        # Pairs of a span and the one that it records again.
        self.duplicates: list[tuple[SpanSummary, SpanSummary]] = []
        self.turns = turns = turns_of(run, policy.late_tolerance, self.duplicates)
        self.verdict = Verdict(run.span, run.span.origin.service, run.agent)
        # The turns' input and output tokens, if the run has its own to compare them with.
        self.tokens = total_tokens(turns) if run.span.tokens_in > 0 else None
        # Why a diagnosis held a finding back, if one did.
        self.doubt = ""
        # The calls that messages declare, and all that is expected and has no span in the run.
        self.calls: list[ExpectedCall] = []
        self.open: list[ExpectedCall] = []
        # Unexplained stretches, which are no finding unless a span in another trace fills one.
        self.pauses: list[ExpectedCall] = []
        self.left_over = run.tools
        # Whether a turn follows a stretch that nothing covers, and how many turns have no span.
        self.has_stretch = False
        self.lost_turns = 0
        # Whether a complete manifest lists its spans.
        self.is_listed = False
        unseen = self._declare(policy.min_tool_time, stripped)
        if self.calls:
            if run.tools:
                self.left_over = match_in_run(run, turns, self.calls)
            if self.left_over:
                # They may be the calls of a model span that is still to come, as in `_declare`.
                for turn in turns:
                    turn.read()
            self.open = [expected for expected in self.calls if expected.span is None]
            if self.open:
                match_stand_ins(run, self.open)
                self.open = [expected for expected in self.open if expected.span is None]
        if turns and run.span.role != OTHER and not self.has_approved:
            self.open += pauses.resumed(run, turns[0], policy.min_tool_time)
        if unseen:
            self._cover_turns(tree, unseen, policy.min_tool_time)

    @property
    def has_approved(self) -> bool:
        return bool(self.calls) and self.calls[-1].source is Source.APPROVED

    @property
    def visibility(self) -> str:
        """The state of the invariant about calls, if none is missing."""
        return "unseen" if self.verdict.reason and not self.is_listed else "holds"

    def _cover_turns(self, tree: Tree, unseen: list[Turn], min_tool_time: int) -> None:
        run = self.run
        below = sorted(other.span.start for other, _ in run.subruns)
        for turn in unseen:
            index = bisect_left(below, turn.span.start)
            handed_over = index < len(below) and below[index] <= turn.closes
            if turn.tools:
                self.open += pauses.empty_steps(tree, run, turn, min_tool_time)
                self.pauses += pauses.between_tools(run, turn, min_tool_time)
            if turn.output is not None and turn.output.calls:
                continue
            if turn.tools or handed_over or turn.span.event_calls or run.span.event_calls:
                self.verdict.covered_turns += 1
            elif turn.seems_to_ask(run, min_tool_time):
                self.open.append(ExpectedCall(Source.UNSEEN_TURN, run, turn))

    def _declare(self, min_tool_time: int, stripped: bool) -> list[Turn]:
        """Collect the run's calls. Return the turns that may have asked for some unseen."""
        run, verdict, calls = self.run, self.verdict, self.calls
        span = run.span
        unseen = []
        heard = False
        free_from = span.start
        for turn in self.turns:
            output = turn.output
            if output is None or output.cut:
                unseen.append(turn)
                if turn.traits & DROPPED:
                    verdict.reason = "attributes_dropped"
                elif output is not None or not turn.traits & FAILED:
                    verdict.reason = verdict.reason or ("content_cut" if output else "content_off")
            if output is not None:
                heard = True
                for number, call in enumerate(output.calls):
                    calls.append(ExpectedCall(Source.MODEL_OUTPUT, run, turn, call, number))
            # A model span that is still to come could declare a call that ran in this pause.
            # Its result has to be read now, while the span that holds it is at hand.
            if turn.span.start - free_from >= min_tool_time:
                turn.read()
                self.has_stretch = True
            free_from = turn.span.end
            for tool in turn.tools:
                free_from = max(free_from, tool.end)
        if span.traits & DROPPED or (stripped and calls):
            verdict.reason = verdict.reason or "attributes_dropped"
        if span.role != AGENT:
            return unseen
        if not heard:
            span.read()
            if span.output is None:
                verdict.reason = verdict.reason or "content_off"
                return unseen
            for number, call in enumerate(span.output.calls):
                calls.append(ExpectedCall(Source.AGENT_OUTPUT, run, None, call, number))
            dropped = "attributes_dropped" if span.traits & DROPPED else ""
            verdict.reason = "content_cut" if span.output.cut else dropped
            return [] if calls else unseen
        if (first := self.turns[0]).span.start - span.start >= min_tool_time:
            span.read()
            for number, call in enumerate(span.input.approved if span.input else ()):
                calls.append(ExpectedCall(Source.APPROVED, run, None, call, number, before=first))
        return unseen

    def count(self) -> None:
        """Fill in the verdict's counts, once each call has its rule."""
        verdict, run = self.verdict, self.run
        verdict.matched = len(self.calls)
        verdict.tool_spans, verdict.turns = len(run.tools), len(self.turns)
        if run.tools or self.open:
            spanned = {e.call.name for e in self.calls if e.call and _has_span(e)}
            verdict.spanned = spanned | {t.label for t in self.left_over if not t.traits & ABSENT}
        asking = {e.turn for e in self.calls if e.rule.outcome not in _NEEDS_NO_SPAN}
        uncovered = set()
        for expected in self.open:
            outcome, source = expected.rule.outcome, expected.source
            if source is Source.UNSEEN_TURN and outcome != "accepted":
                asking.add(expected.turn)
            if source is Source.RESUMED or source is Source.EMPTY_STEP:
                verdict.unconfirmed += outcome == "unconfirmed"
            elif outcome != "matched":
                setattr(verdict, outcome, getattr(verdict, outcome) + 1)
                verdict.matched -= source is not Source.UNSEEN_TURN
                uncovered.update([expected.turn] * (outcome not in _NEEDS_NO_SPAN))
        verdict.covered_turns += len(asking) - len(uncovered)
        verdict.uncovered_turns = len(uncovered)
        if verdict.reason:
            verdict.matched += len(self.left_over)
        else:
            verdict.toolless = not (self.calls or self.open or run.tools or run.subruns)


def _has_span(expected: ExpectedCall) -> bool:
    span = expected.span
    return expected.rule.outcome == "matched" and not (span and span.traits & ABSENT)
