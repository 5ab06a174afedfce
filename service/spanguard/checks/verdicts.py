"""Verifies one run, and says what its verdict is and why."""

from itertools import islice
from operator import attrgetter

from spanguard.checks import accounting, spare_spans
from spanguard.checks.calls import RunCalls
from spanguard.checks.context import CheckContext, Report
from spanguard.checks.cross_trace import search_of
from spanguard.checks.invariants import INVARIANTS
from spanguard.checks.runs import Run
from spanguard.model import kinds
from spanguard.model.findings import CallRuling, Explanation, Finding
from spanguard.model.policy import ACCEPTED
from spanguard.model.spans import (
    AGENT,
    CALLS_IN_TEXT,
    FAILED,
    OTHER,
    PROMPT_ONLY,
    TOOL,
    WRAPS_MODEL,
    Call,
)

# An agent that takes this long has very likely called a model.
_LONG_RUN = 10**9
_SHORT_SILENCE = 10**9
_end = attrgetter("end")
_HARMLESS = (kinds.DUPLICATE.name, kinds.LATENCY.name, kinds.UNLABELLED.name)


def judge_run(context: CheckContext, calls: RunCalls, explain: bool) -> None:
    run, verdict = calls.run, calls.verdict
    states = {}
    for name, _, verify, diagnose in INVARIANTS:
        state = verify(context, calls)
        states[name] = diagnose(context, calls) if state == "fails" else state
    calls.count()
    for pause in calls.pauses:
        found = (search := search_of(context)).find(pause)
        if found and found.by != "link" and not context.lookups.incomplete_reason:
            search.claim(pause, found.span, "orphaned")
            calls.is_listed = False
    if calls.left_over or calls.has_approved:
        spare_spans.offer_foreign_tools(context, calls)
    if verdict.toolless and not run.headless:
        accounting.check_latency(context, run)
    doubt = context.doubt(run.span) or calls.doubt
    verdict.reason = doubt or _why_unseen(context, calls)
    verdict.toolless &= verdict.reason in ("", "empty_run")
    if run.has_own_span:
        verdict.silence = _silence(run)
    verdict.model = calls.turns[0].span if calls.turns else None
    if explain:
        rulings = []
        for expected in dict.fromkeys(calls.calls + calls.open):
            call, rule = expected.call or Call("", ""), expected.rule
            rulings.append(CallRuling(call.name, call.id, rule.outcome, rule.id, rule.explanation))
        tools = run.tools + [span for span in run.inner if span.role == TOOL]
        verdict.explanation = Explanation(states, rulings, tools, run.subagents)
    if run.models or run.span.role == AGENT or (run.tools and _is_outermost(context, run)):
        context.report.verdicts.append(verdict)


def apply_findings(report: Report) -> None:
    violated = {f.run_span_id for f in report.findings if f.severity == "error"}
    reasons = {f.run_span_id: f.severity for f in report.findings if _leaves_doubt(f)}
    for verdict in report.verdicts:
        verdict.violated |= verdict.span.id.hex() in violated
        verdict.reason = verdict.reason or reasons.get(verdict.span.id.hex(), "")


def _leaves_doubt(finding: Finding) -> bool:
    """A surplus span or a total that is too low hides nothing."""
    too_few = finding.kind == kinds.USAGE.name and finding.evidence["pattern"] != "cumulative"
    is_harmless = too_few or finding.kind in _HARMLESS
    return finding.severity in ("warning", ACCEPTED) and not is_harmless


def _why_unseen(context: CheckContext, calls: RunCalls) -> str:
    run, verdict, turns = calls.run, calls.verdict, calls.turns
    if not run.has_own_span:
        return "run_span_missing"
    if not turns and not run.subruns:
        if run.tools or calls.calls:
            return "no_model_spans"
        if verdict.reason == "content_off" or run.span.end - run.span.start >= _LONG_RUN:
            return "empty_run"
    if run.nested and any(t.span.traits & (WRAPS_MODEL | FAILED) == WRAPS_MODEL for t in turns):
        # A version that has no inner spans at all counts the tokens further out.
        if any(t.tokens for t in turns):
            return "no_model_spans"
    if calls.is_listed and not (verdict.unconfirmed or verdict.detached):
        verdict.reason = ""
    if verdict.reason == "content_off":
        is_on = any(t.output or t.traits & PROMPT_ONLY for t in turns)
        return "no_output" if is_on else verdict.reason
    if not verdict.reason and not calls.calls and (len(turns) > 1 or run.tools):
        for turn in turns:
            if turn.tools or turn.closes - turn.opens >= context.policy.min_tool_time:
                turn.read()
                if any(span.traits & CALLS_IN_TEXT for span in turn.spans):
                    return "calls_in_text"
    if verdict.unconfirmed:
        return verdict.reason or "call_unconfirmed"
    return verdict.reason or ("warning" if run.adopted else "")


def _silence(run: Run) -> int:
    span = run.span
    if span.end - span.start < _SHORT_SILENCE:
        return max(0, span.end - span.start)
    members = run.models + run.tools + run.inner + (run.subrun_spans if run.subruns else [])
    ends: list[int] = sorted([span.start, span.end, *map(_end, members)])
    return max(map(int.__sub__, ends[1:], ends))


def _is_outermost(context: CheckContext, run: Run) -> bool:
    above = islice(context.tree.lineage(run.span), 1, None)
    return not run.subruns and all(span.role == OTHER for span in above)
