"""A run's tool and model spans lie within it."""

from collections.abc import Iterator

from spanguard.checks.calls import RunCalls
from spanguard.checks.context import CheckContext, describe, ms
from spanguard.checks.runs import Run, by_start
from spanguard.dialects.parsing.calls import is_unique
from spanguard.model import kinds
from spanguard.model.spans import (
    AGENT,
    BACKFILLED,
    MAYBE_REMOTE,
    MODEL,
    OTHER,
    REMOTE_PARENT,
    SELF_TRUNCATED,
    TOOL,
    SpanSummary,
)
from spanguard.model.text import duration


def _outside(context: CheckContext, calls: RunCalls) -> list[SpanSummary]:
    run, policy = calls.run, context.policy
    earliest, latest = run.span.start - policy.early_tolerance, run.span.end + policy.late_tolerance
    members = run.tools + run.models + run.inner
    if run.subruns:
        members += [e.span for e in calls.calls if e.span is not None and e.span.role == AGENT]
    return [span for span in members if span.start < earliest or span.end > latest]


def verify(context: CheckContext, calls: RunCalls) -> str:
    run, span = calls.run, calls.run.span
    if run.headless or not span.start or not span.end:
        return "unseen"
    # A plain parent of bare model spans has promised nothing about them.
    if span.role == OTHER and not run.tools:
        return "n/a"
    return "fails" if _outside(context, calls) else "holds"


def diagnose(context: CheckContext, calls: RunCalls) -> str:
    run, span, policy = calls.run, calls.run.span, context.policy
    outside = [s for s in _outside(context, calls) if s.start and not s.traits & BACKFILLED]
    tokens = span.tokens_in, span.tokens_out
    if span.tokens_in > 0 and (context.lookups.incomplete_reason or tokens == calls.tokens):
        # The run has counted these answers, so it had them: their spans were merely closed late.
        earliest, latest = span.start - policy.early_tolerance, span.end + policy.clock_skew
        outside = [s for s in outside if s.role != MODEL or s.start < earliest or s.end > latest]
    state, severity = "holds", "info" if span.traits & SELF_TRUNCATED else ""
    for member, by in _beyond(context, run, outside, early=True):
        state, message = "fails", f"{describe(member)} starts {duration(by)} before its run."
        context.find(kinds.BEFORE_PARENT, member, run, message, {"early_ms": ms(by)})
    for member, by in _beyond(context, run, outside, early=False):
        state, message = "fails", f"{describe(member)} ends {duration(by)} after its run."
        evidence = {"overrun_ms": ms(by)}
        context.find(kinds.TRUNCATED, member, run, message, evidence, severity=severity)
    return state


def _beyond(
    context: CheckContext, run: Run, members: list[SpanSummary], *, early: bool
) -> Iterator[tuple[SpanSummary, int]]:
    """Yield the members that pass one end of the run, one for each call."""
    span, policy = run.span, context.policy
    excess = {}
    for member in members:
        by = span.start - member.start if early else member.end - span.end
        allowed = policy.early_tolerance if early else policy.late_tolerance
        if by > allowed and (by > policy.clock_skew or _same_process(context, member, span)):
            excess[member.id] = by
    calls = set()
    for member in sorted(members, key=by_start):
        outer = run.nested.get(member.id)
        part_of_another = outer and outer.id in excess and outer.role in (TOOL, member.role)
        call = member.call_id if is_unique(member.call_id) else member.id
        if member.id in excess and not part_of_another and call not in calls:
            calls.add(call)
            yield member, excess[member.id]


def _same_process(context: CheckContext, member: SpanSummary, run: SpanSummary) -> bool:
    """Two pods can have equal resources, but a span between them says that its parent is remote."""
    for span in context.tree.lineage(member):
        if span.id == run.id:
            break
        if span.traits & REMOTE_PARENT:
            return False
        # Where flags and resources are lost, any plain span may be a call to another process.
        if span.traits & MAYBE_REMOTE and span.role == OTHER and not span.origin.instance:
            return False
    return member.origin.process == run.origin.process
