"""Tool spans that their own run has no call for, which may cover another run's."""

from bisect import bisect_left
from collections.abc import Iterable

from msgspec import structs

from spanguard.checks.calls import RunCalls
from spanguard.checks.context import CheckContext
from spanguard.checks.cross_trace import links_above, offer
from spanguard.checks.matching import event_spans
from spanguard.checks.runs import Tree, by_start
from spanguard.checks.turns import ExpectedCall, Source
from spanguard.dialects.parsing.calls import are_different, is_unique
from spanguard.model.spans import (
    AGENT,
    OTHER,
    REQUEST,
    STEP,
    TOOL,
    SpanSummary,
)

# How many spans are tried for one call.
_NEARBY = 64


def named_after_calls(tree: Tree, runs: list[RunCalls]) -> dict[bytes, SpanSummary]:
    """Return, as tool spans, the plain spans that a decorator has named after a called function."""
    lacking = {e.call.name for calls in runs for e in calls.open if e.call and e.call.name}
    lacking -= {span.label for span in tree.spans.values() if span.role == TOOL}
    return {
        span.id: structs.replace(span, role=TOOL, label=span.name)
        for span in (tree.spans.values() if lacking else ())
        if span.role <= STEP and span.parent and span.name in lacking and not span.traits & REQUEST
    }


def cover_from_the_trace(context: CheckContext, runs: list[RunCalls]) -> None:
    """Let any tool span in the trace cover the calls that their own run has no span for."""
    tree = context.tree
    spare = tree.runless_tools + tree.loose
    for calls in runs:
        run = calls.run
        spare += [span for span in run.inner if span.role == TOOL]
        if (run.span.role != AGENT and (run.span.role != STEP or not run.models)) or run.headless:
            spare += calls.left_over
    tools = [span for span in tree.spans.values() if span.role == TOOL]
    for span in tree.spans.values():
        if span.event_calls:
            tools += event_spans(span)
            spare += event_spans(span) if span.role in (STEP, OTHER) else ()
    pool = _Pool(spare, tools)
    for calls in sorted(runs, key=lambda calls: by_start(calls.run.span)):
        for expected in calls.open:
            pool.cover(expected, context.policy.late_tolerance)
            if (cover := expected.span) and not (
                is_unique(cover.call_id) and cover.id in tree.spans
            ):
                context.report.interdependent += cover.id[:8], calls.run.span.id


def offer_foreign_tools(context: CheckContext, calls: RunCalls) -> None:
    """Offer the tool spans whose call may have been declared in another trace."""
    own = {e.call.id for e in calls.calls if e.call and e.source is not Source.APPROVED}
    approved = [e.span for e in calls.calls if e.span and e.source is Source.APPROVED]
    for tool in calls.left_over + approved:
        undeclared = not calls.verdict.reason and tool.call_id not in own
        links = links_above(context, tool)
        if links or (undeclared and is_unique(tool.call_id)):
            offer(context, tool, links, by_time=False)


class _Pool:
    def __init__(self, spare: Iterable[SpanSummary], everything: Iterable[SpanSummary]) -> None:
        self._by_id = {span.call_id: span for span in everything if span.call_id}
        self._by_name: dict[str, list[SpanSummary]] = {}
        self._all = sorted(spare, key=by_start)
        self._taken: set[bytes] = set()
        for span in self._all:
            self._by_name.setdefault(span.label, []).append(span)

    def cover(self, expected: ExpectedCall, tolerance: int) -> None:
        call = expected.call
        if expected.fit is not None:
            return
        if call is not None and call.id in self._by_id and is_unique(call.id):
            expected.span = self._by_id[call.id]
            self._taken.add(expected.span.id)
            return
        # A streamed run can close before its last turn's calls are dispatched.
        last = expected.closes >= expected.run.span.end
        for pool in (self._all,) if call is None else map(self._named, (call.name, "")):
            first = bisect_left(pool, expected.since - tolerance, key=lambda span: span.start)
            for index in range(first, min(first + _NEARBY, len(pool))):
                span = pool[index]
                if span.start > expected.closes + tolerance and not last:
                    break
                if call is None or (
                    span.id not in self._taken and not are_different(call.id, span.call_id)
                ):
                    expected.span = span
                    if call is not None:
                        self._taken.add(pool.pop(index).id)
                    return

    def _named(self, name: str) -> list[SpanSummary]:
        return self._by_name.get(name, [])
