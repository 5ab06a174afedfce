"""Gathers what a trace itself shows of why each of its errors happened."""

from bisect import bisect_left

from spanguard.checks.calls import RunCalls
from spanguard.checks.causes import CauseEvidence
from spanguard.checks.context import CheckContext
from spanguard.checks.index_keys import unlistable_tool
from spanguard.checks.runs import Run, by_start
from spanguard.model import kinds
from spanguard.model.findings import Finding
from spanguard.model.spans import ASKED, TOOL

# Each kind of absent span, and the kind that is its neighbour.
_NEIGHBOURS = {kinds.LOST.name: kinds.MODEL_LOST.name, kinds.MODEL_LOST.name: kinds.LOST.name}


def gather(context: CheckContext, runs: list[RunCalls]) -> None:
    report, tree = context.report, context.tree
    by_id = {calls.run.span.id.hex(): calls for calls in runs}
    holes = sorted(tree.holes, key=by_start)
    gaps: dict[tuple[str | None, str], list[tuple[int, int]]] = {}
    # Tokens do not say when they were spent.
    timed = (f for f in report.findings if f.evidence.get("rule") != "tokens_beyond")
    for finding in sorted((f for f in timed if f.kind in _NEIGHBOURS), key=lambda f: f.gap):
        gaps.setdefault((finding.run_span_id, finding.kind), []).append(finding.gap)
    for finding in report.findings:
        is_error, is_absent = finding.severity == "error", finding.kind in _NEIGHBOURS
        if not (is_error or finding.kind in (kinds.PARENT_MISSING.name, kinds.MODEL_LOST.name)):
            continue
        evidence = report.causes[finding.id] = CauseEvidence(is_elsewhere=_is_elsewhere(finding))
        if finding.kind == kinds.PARENT_MISSING.name:
            process = tree.spans[bytes.fromhex(finding.span_id)].origin.process
            pieces = (run for run in tree.unclosed if run.span.origin.process == process)
            at = max(map(_breaks_off_at, pieces), default=0)
            evidence.broke_off_at = at if at > tree.rooted.get(process, 0) else 0
        if not (is_error and is_absent):
            continue
        start, end = finding.gap
        calls = by_id.get(finding.run_span_id or "")
        evidence.is_absent = True
        evidence.listed = finding.evidence["rule"] == "listed"
        if calls and calls.is_listed and finding.tool and not evidence.listed:
            key = unlistable_tool(finding.tool)
            evidence.unlisted = not context.lookups.has_shown(finding.service, key)
        first = bisect_left(holes, start, key=lambda span: span.start)
        evidence.has_child = first < len(holes) and holes[first].end <= end
        others = gaps.get((finding.run_span_id, _NEIGHBOURS[finding.kind]), [])
        before = bisect_left(others, (end + 1, 0))
        evidence.lacks_neighbour = (before > 0 and others[before - 1][1] >= start) or (
            calls is not None and calls.run.adopted and _adjoins_a_hole(context, calls, end)
        )


def _is_elsewhere(finding: Finding) -> bool:
    if finding.kind == kinds.ORPHANED.name:
        return bool(finding.evidence["rule"] != "sibling_of_agent")
    return finding.kind == kinds.DETACHED.name


def _breaks_off_at(run: Run) -> int:
    """A run that lacks only its own span still ends with an answer."""
    last = max(run.models + run.tools, key=lambda span: span.end)
    goes_on = last.role == TOOL or last.traits & ASKED or (last.output and last.output.calls)
    return last.end if goes_on else 0


def _adjoins_a_hole(context: CheckContext, calls: RunCalls, end: int) -> bool:
    """Whether the turn on either side has lost its parent, unless a filter takes all of those."""
    turns, spans = calls.turns, context.tree.spans
    after = bisect_left(turns, end, key=lambda turn: turn.span.start)
    beside = turns[max(0, after - 1) : after]
    # A model call that was given no result may be the lost tool's own work.
    beside += [turn for turn in turns[after : after + 1] if (told := turn.read()) and told.results]
    return any(turn.spans[-1].parent not in spans for turn in beside) and any(
        turn.spans[-1].parent in spans for turn in turns[:8] + beside
    )
