"""The call-id invariant: every call that a run declared and carried out has a span."""

from bisect import bisect_left
from typing import Final

from spanguard.checks import catalogue, gaps
from spanguard.checks.case import Case, ms
from spanguard.checks.elsewhere import Found, Search
from spanguard.checks.joins import is_unique
from spanguard.checks.loss import Answers, Ruling, rule_on
from spanguard.checks.matching import match_in_run, match_stand_ins
from spanguard.checks.report import Verdict
from spanguard.checks.runs import Run
from spanguard.checks.turns import Declared, Turn
from spanguard.facts.model import AGENT, DROPPED, FAILED, OTHER, Call, Fact

_NEVER_RAN: Final = ("provider", "approval", "unknown_tool", "refused")
_WHY: Final = {
    "result_returned": "its result went back to the model",
    "run_went_on": "the run went on after it",
    "slower_than_baseline": "the run took longer than its runs without tools",
    "run_ended": "the run ended without showing a result",
    "not_answered": "no later prompt answers it",
    "error_result": "its result may be the framework's refusal to run it",
    "no_time_to_run": "it had no time to run, so a cache probably answered",
    "unknown_tool": "the model was not offered that tool",
    "repeated_call": "it got an earlier answer again much sooner, probably from a cache",
    "handoff": "its name suggests a handoff, which needs none",
    "maybe_provider": "its name suggests a tool that the provider runs",
    "resumed": "an earlier run asked for it, and the caller may have supplied its result",
    "no_baseline": "too few runs without tools have been seen to compare this one with",
    "within_baseline": "the run was no slower than its runs without tools",
    "sampling": "parts of the trace were sampled differently",
    "hop_trouble": "the hop may itself have missed the span",
    "split": "another replica has part of the trace",
    "remote_agent": "the agent runs elsewhere",
    "attributes_dropped": "a span that lost attributes may be the one",
    "bare_model_spans": "the service has shown no agent or tool span",
}


class Ledger:
    """A run's calls and the spans that cover them."""

    __slots__ = ("calls", "left_over", "open", "pauses", "run", "turns", "verdict")

    def __init__(self, case: Case, run: Run, turns: list[Turn]) -> None:
        self.run = run
        self.turns = turns
        self.verdict = Verdict(run.span, run.span.origin.service, run.agent)
        self.calls: list[Declared] = []
        self.open: list[Declared] = []
        # Unexplained stretches, which are no finding unless a stray fills one.
        self.pauses: list[Declared] = []
        self.left_over = run.tools
        unseen = self._declare(case)
        if self.calls:
            if run.tools:
                self.left_over = match_in_run(run, turns, self.calls)
            if self.left_over:
                # They may be the calls of a model span that is still to come, as in `_declare`.
                for turn in turns:
                    turn.read()
            self.open = [declared for declared in self.calls if declared.span is None]
            if self.open:
                match_stand_ins(run, self.open)
                self.open = [declared for declared in self.open if declared.span is None]
        if turns and run.span.role != OTHER and not (self.calls and self.calls[-1].resumed_by):
            self.open += gaps.resumed(run, turns[0], case.policy.min_tool_time)
        if unseen:
            self._cover_turns(case, unseen)

    def _cover_turns(self, case: Case, unseen: list[Turn]) -> None:
        run = self.run
        below = sorted(other.span.start for other, _ in run.subruns)
        for turn in unseen:
            index = bisect_left(below, turn.fact.start)
            handed_over = index < len(below) and below[index] <= turn.closes
            if turn.tools:
                self.open += gaps.empty_steps(case.tree, run, turn, case.policy.min_tool_time)
                self.pauses += gaps.pauses(run, turn, case.policy.min_tool_time)
            if turn.output is not None and turn.output.calls:
                continue
            if turn.tools or handed_over or turn.fact.event_calls or run.span.event_calls:
                self.verdict.covered_turns += 1
            elif turn.seems_to_ask(run, case.policy.min_tool_time):
                self.open.append(Declared(run, turn, None, 0))

    def _declare(self, case: Case) -> list[Turn]:
        """Collect the run's calls. Return the turns that may have asked for some unseen."""
        run, verdict, calls = self.run, self.verdict, self.calls
        span = run.span
        unseen = []
        heard = False
        free_from = span.start
        for turn in self.turns:
            fact, output = turn.fact, turn.output
            if output is None or output.cut:
                unseen.append(turn)
                if turn.traits & DROPPED:
                    verdict.reason = "attributes_dropped"
                elif output is not None or not turn.traits & FAILED:
                    verdict.reason = verdict.reason or ("content_cut" if output else "content_off")
            if output is not None:
                heard = True
                for number, call in enumerate(output.calls):
                    calls.append(Declared(run, turn, call, number))
            # A model span that is still to come could declare a call that ran in this pause.
            # Its result has to be read now, while the span that holds it is at hand.
            if fact.start - free_from >= case.policy.min_tool_time:
                turn.read()
            free_from = fact.end
            for tool in turn.tools:
                free_from = max(free_from, tool.end)
        if span.traits & DROPPED or (case.stripped and calls):
            verdict.reason = verdict.reason or "attributes_dropped"
        if span.role != AGENT:
            return unseen
        if not heard:
            span.read()
            if span.output is not None:
                calls += [Declared(run, None, call, n) for n, call in enumerate(span.output.calls)]
                verdict.reason = (
                    "content_cut"
                    if span.output.cut
                    else "attributes_dropped"
                    if span.traits & DROPPED
                    else ""
                )
                return [] if calls else unseen
            verdict.reason = verdict.reason or "content_off"
        elif (first := self.turns[0]).fact.start - span.start >= case.policy.min_tool_time:
            span.read()
            for number, call in enumerate(span.input.approved if span.input else ()):
                declared = Declared(run, None, call, number)
                declared.resumed_by, declared.closes = first, first.fact.start
                calls.append(declared)
        return unseen


def settle(case: Case, ledger: Ledger, search: Search | None, reported: set[str]) -> None:
    """Rule on the calls that nothing in the trace covers, and count every call."""
    verdict, run = ledger.verdict, ledger.run
    uncovered: set[Turn | None] = set()
    excused: set[Declared] = set()
    if search is not None and ledger.open:
        answers = Answers(ledger.turns)
        first_finding = len(case.report.findings)
        for declared in ledger.open:
            outcome = "matched"
            if declared.span is None:
                outcome = _settle(case, declared, search, answers, reported)
            if declared.number < 0:
                verdict.unconfirmed += outcome == "unconfirmed"
                continue
            if declared.call is None:
                verdict.covered_turns += outcome == "matched"
                verdict.uncovered_turns += outcome != "matched"
            elif outcome == "exempt":
                excused.add(declared)
            elif outcome != "matched":
                uncovered.add(declared.turn)
            if outcome != "matched":
                setattr(verdict, outcome, getattr(verdict, outcome) + 1)
                verdict.matched -= declared.call is not None
        if verdict.lost or verdict.detached:
            verdict.unaccounted = unaccounted(case, ledger)
            for finding in case.report.findings[first_finding:]:
                if finding.kind != catalogue.UNCONFIRMED.name:
                    finding.evidence["unaccounted_ms"] = ms(verdict.unaccounted)
    verdict.matched += len(ledger.calls)
    asking = {declared.turn for declared in ledger.calls if declared not in excused}
    verdict.covered_turns += len(asking) - len(uncovered)
    verdict.uncovered_turns += len(uncovered)
    verdict.tool_spans, verdict.turns = len(run.tools), len(ledger.turns)
    if verdict.reason:
        verdict.matched += len(ledger.left_over)
    else:
        verdict.toolless = not (ledger.calls or ledger.open or run.tools or run.subruns)


def _settle(
    case: Case, declared: Declared, search: Search, answers: Answers, reported: set[str]
) -> str:
    call = declared.call
    ruling = rule_on(case, declared, answers)
    found = search.find(declared)
    if found is not None and (found.by != "time" or ruling.rule not in _NEVER_RAN):
        # A span that starts after its run has ended is a caller's own, or a resumed run's.
        healthy = found.by == "link" or found.stray.start > declared.run.span.end
        if healthy or ruling.rule == "exempted":
            search.claim(declared, found.stray, "matched")
            return "matched"
        if doubt := case.apart or ("split" if found.stray.unsure else ""):
            search.claim(declared, found.stray, "matched")
            _report(case, declared, Ruling("unconfirmed", doubt))
            return "unconfirmed"
        search.claim(declared, found.stray, "orphaned" if call is None else "detached")
        if call is not None:
            _report_detached(case, declared, call, found)
        return "detached"
    if ruling.outcome == "exempt":
        return "exempt"
    # Two spans can declare the same call, as an agent's summary of its sub-agents does.
    if call is not None and is_unique(call.id):
        if call.id in reported:
            return "exempt"
        reported.add(call.id)
    _report(case, declared, ruling)
    return ruling.outcome


def _which(declared: Declared) -> bytes:
    return b"%b%d" % (declared.turn.fact.id if declared.turn else b"", declared.number)


def _evidence(declared: Declared, rule: str) -> dict[str, object]:
    speaker: Fact = declared.turn.fact if declared.turn else declared.run.span
    fit = declared.fit
    start, end = (fit.earliest_start, fit.latest_end) if fit else (declared.opens, declared.closes)
    return {
        "rule": rule,
        # Which of its span's calls this is. A finding that is reclassified keeps it.
        "call": f"{speaker.id.hex()}/{declared.number}",
        "gap_start_unix_nano": str(min(start, end)),
        "gap_end_unix_nano": str(end),
    }


def _report(case: Case, declared: Declared, ruling: Ruling) -> None:
    call = declared.call or Call("", "")
    subject = f"The call to {call.name}" if call.name else "A tool call"
    if declared.call is None:
        kind = catalogue.UNCONFIRMED
        message = "A turn that seems to have asked for tools has no tool span."
    elif ruling.outcome == "lost":
        kind = catalogue.LOST
        message = f"{subject} has no span, although {_WHY[ruling.rule]}."
    else:
        kind = catalogue.UNCONFIRMED
        message = f"{subject} has no span, but {_WHY[ruling.rule]}."
    evidence = _evidence(declared, ruling.rule) | (ruling.figures or {})
    run = declared.run
    case.find(
        kind,
        run.span,
        run,
        message,
        evidence,
        tool=call.name,
        call_id=call.id,
        which=_which(declared),
    )


def _report_detached(case: Case, declared: Declared, call: Call, found: Found) -> None:
    stray = found.stray
    case.find(
        catalogue.DETACHED,
        declared.run.span,
        declared.run,
        f"The span of the call to {call.name or 'a tool'} is in trace {stray.trace_id.hex()}, "
        "with no link to its run.",
        _evidence(declared, f"joined_by_{found.by}") | {"other_span_id": stray.span_id.hex()},
        tool=call.name,
        call_id=call.id,
        which=_which(declared),
        other_trace=stray.trace_id,
    )


def unaccounted(case: Case, ledger: Ledger) -> int:
    """Return how much of the run no child covers."""
    run, children = ledger.run, case.tree.children
    covering = [turn.fact for turn in ledger.turns] + run.tools
    covering += [below.span for below, _ in run.subruns]
    covering += [
        fact
        for fact in children.get(run.span.id, ())
        if fact.role == OTHER and fact.id not in children
    ]
    reached, bare = run.span.start, 0
    for start, end in sorted((fact.start, fact.end) for fact in covering):
        bare += max(0, min(start, run.span.end) - reached)
        reached = max(reached, end)
    return bare + max(0, run.span.end - reached)
