"""Diagnoses the calls of a run that have no span in its trace."""

from spanguard.checks.accounting import note_unaccounted
from spanguard.checks.call_evidence import Answers, gather
from spanguard.checks.calls import RunCalls
from spanguard.checks.context import CheckContext, ms
from spanguard.checks.cross_trace import Found, search_of
from spanguard.checks.rules import LOSS_RULES, first_match
from spanguard.checks.turns import ExpectedCall
from spanguard.dialects.parsing.calls import is_unique
from spanguard.model import kinds
from spanguard.model.spans import Call


def diagnose(context: CheckContext, calls: RunCalls) -> str:
    search, answers = search_of(context), Answers(calls.turns)
    decided = []
    for expected in calls.open:
        if expected.span is not None:
            continue
        evidence, found, figures = gather(context, expected, answers, search)
        rule = expected.rule = first_match(LOSS_RULES, evidence)
        if found is not None:
            # With no call on record, it is for the tool span to report the fault.
            faulty = "detached" if expected.call else "orphaned"
            search.claim(expected, found.span, faulty if rule.outcome == "detached" else "matched")
        if (
            rule.outcome in ("lost", "unconfirmed")
            and expected.call
            and is_unique(expected.call.id)
        ):
            search.reported.add(expected.call.id)
        if rule.id == "hop_trouble":
            calls.doubt = rule.id
        decided.append((expected, found, figures))
    outcomes = {expected.rule.outcome for expected, _, _ in decided}
    if failed := outcomes & {"lost", "detached"}:
        note_unaccounted(context, calls)
    for expected, found, figures in decided:
        _report(context, calls, expected, found, figures)
    return "fails" if failed else "unseen" if "unconfirmed" in outcomes else calls.visibility


def call_reference(expected: ExpectedCall) -> str:
    """Say which of its span's calls this is. A finding that is reclassified keeps it."""
    return f"{(expected.turn or expected.run).span.id.hex()}/{expected.number}"


def _report(
    context: CheckContext,
    calls: RunCalls,
    expected: ExpectedCall,
    found: Found | None,
    figures: dict[str, float],
) -> None:
    rule, run, fit = expected.rule, expected.run, expected.fit
    call, other_trace = expected.call or Call("", ""), b""
    speaker = expected.turn.span.id if expected.turn else b""
    start, end = (fit.earliest_start, fit.latest_end) if fit else (expected.opens, expected.closes)
    evidence: dict[str, object] = {
        "rule": rule.id,
        "call": call_reference(expected),
        "gap_start_unix_nano": str(min(start, end)),
        "gap_end_unix_nano": str(end),
    }
    subject = f"The call to {call.name}" if call.name else "A tool call"
    if rule.outcome == "unconfirmed":
        kind, message = kinds.UNCONFIRMED, f"{subject} has no span, but {rule.explanation}."
        if expected.call is None:
            message = "A turn that seems to have asked for tools has no tool span."
    elif rule.outcome == "lost":
        kind, message = kinds.LOST, f"{subject} has no span, although {rule.explanation}."
    elif rule.outcome == "detached" and found and expected.call:
        kind, other_trace, figures = kinds.DETACHED, found.span.trace_id, {}
        evidence["other_span_id"] = found.span.span_id.hex()
        message = (
            f"The span of the call to {call.name or 'a tool'} is in trace {other_trace.hex()}, "
            "with no link to its run."
        )
    else:
        return
    if context.accepts(run, kind, call.name):
        expected.rule = rule._replace(outcome="accepted")
    evidence |= figures
    if kind is not kinds.UNCONFIRMED:
        evidence["unaccounted_ms"] = ms(calls.verdict.unaccounted)
    which = b"%b%d" % (speaker, expected.number)
    context.find(
        kind, run.span, run, message, evidence, call=call, which=which, other_trace=other_trace
    )
