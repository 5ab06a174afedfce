"""Lays one trace out as runs, verifies each, and accounts for the spans that have no run."""

from bisect import bisect_left
from collections.abc import Collection

from msgspec import structs

from spanguard.checks import (
    cause_evidence,
    index_keys,
    lone_spans,
    placement,
    spare_spans,
    verdicts,
)
from spanguard.checks.calls import RunCalls
from spanguard.checks.context import CheckContext, Lookups, Report
from spanguard.checks.cross_trace import links_above, offer
from spanguard.checks.index_keys import LONE_SPANS, Claim
from spanguard.checks.listed_spans import Listing
from spanguard.checks.runs import Tree, by_start
from spanguard.checks.turns import same_call
from spanguard.model import kinds
from spanguard.model.findings import Verdict
from spanguard.model.policy import Policy
from spanguard.model.spans import (
    AGENT,
    ARCHIVED_BELOW,
    MODEL,
    OTHER,
    STEP,
    TOOL,
    UNLABELLED,
    LogEvidence,
    Messages,
    SpanSummary,
    merged,
)

# How many of an unfinished trace's tool spans are offered to other traces.
_MAX_LOOSE = 256
_NEARBY = 16


def judge(
    spans: dict[bytes, SpanSummary],
    logs: Collection[LogEvidence],
    policy: Policy,
    lookups: Lookups,
    *,
    final: bool,
    explain: bool = False,
) -> Report:
    """Judge the spans that have arrived. `final` says that no more are expected.

    The result depends on which spans there are, not on their order.
    """
    arrived, holders = spans, [span for span in spans.values() if span.manifest]
    listing = Listing(spans, holders) if holders else None
    if listing and listing.absent:
        spans = spans | {span.id: span for span, _ in listing.absent.values()}
    tree = Tree(_with_logs(spans, logs) if logs else spans, final)
    context = CheckContext(tree, policy, lookups)
    report = context.report
    _survey(context)
    if logs:
        answers = [log for log in logs if (log.output or log.traits) and any(log.span_id)]
        context.logged = {log.span_id for log in answers}
        context.unplaced_logs = [log.time for log in answers if log.span_id not in spans]
    if len(tree.runs) > 1:
        _rejoin_copies(tree)
    runs, runless_tools, runless = [], list(tree.runless_tools), list(tree.runless_tools)
    uncovered = 0
    for run in tree.runs:
        role = run.span.role
        if not run.models and not run.tools:
            if role != AGENT or run.subruns or run.span.traits & ARCHIVED_BELOW:
                continue
        if role == MODEL and not run.span.parent:
            lone_spans.offer(context, run.span)
        if role == STEP and not run.models:
            runless_tools += run.tools
        elif role == OTHER or role == MODEL:
            runless += run.models + run.tools
        runs.append(calls := RunCalls(run, tree, policy, context.stripped))
        calls.is_listed = listing is not None and listing.covers(context, run)
        uncovered += len(calls.open)
    if uncovered:
        if named := spare_spans.named_after_calls(tree, runs):
            return judge(arrived | named, logs, policy, lookups, final=final, explain=explain)
        spare_spans.cover_from_the_trace(context, runs)
        # Where an agent sums up its sub-agents' calls, the model that asked speaks first.
        runs.sort(key=lambda calls: (not calls.turns, by_start(calls.run.span)))
    for calls in runs:
        verdicts.judge_run(context, calls, explain)
    if listing and listing.absent:
        listing.report(context, runs)
    if lookups.has_shown("", LONE_SPANS):
        lone_spans.check(context, runs)
    if final and not report.verdicts:
        for run in tree.unclosed:
            service = run.span.origin.service
            report.verdicts.append(Verdict(run.span, service, "", "run_span_missing"))
    if runless or runless_tools or tree.loose:
        used = placement.check_siblings(context, runs, runless)
        used |= {e.span.id for calls in runs for e in calls.open if e.span is not None}
        for tool in runless_tools:
            if tool.id not in used:
                placement.check_runless_tool(context, tool)
        # Their run is probably still going on, but may be in another trace or replica.
        for tool in tree.loose if final else sorted(tree.loose, key=by_start)[-_MAX_LOOSE:]:
            if tool.id not in used:
                offer(context, tool, links_above(context, tool), by_time=False)
    if tree.holes:
        report.whole = all(span.role == AGENT for span in tree.holes)
        placement.check_parents(context, final)
        report.unfinished = not final
    if report.findings:
        verdicts.apply_findings(report)
        cause_evidence.gather(context, runs)
    return report


def _rejoin_copies(tree: Tree) -> None:
    """Move a model span that lies beside a run, and records one of its turns again, into it."""
    inside = [(s, run) for run in tree.runs if run.span.role in (STEP, AGENT) for s in run.models]
    inside.sort(key=lambda pair: by_start(pair[0]))
    for run in tree.runs:
        for span in list(run.models) if run.span.role in (OTHER, MODEL) else ():
            after = bisect_left(inside, span.end, key=lambda pair: pair[0].start)
            for other, its_run in inside[max(0, after - _NEARBY) : after]:
                if other.end > span.start and same_call(other, span):
                    run.models.remove(span)
                    its_run.models.append(span)
                    its_run.nested.pop(span.id, None)
                    break


def _survey(context: CheckContext) -> None:
    report = context.report
    report.shown = index_keys.shown_by(context.tree.spans.values())
    for span in context.tree.spans.values():
        if span.links:
            context.linked = True
            if span.role != TOOL:
                claim = Claim(context.lookups.trace_id, "", "matched")
                report.entries += [(index_keys.claims_on(link), claim) for link in span.links]
        if span.traits & UNLABELLED:
            context.find(
                kinds.UNLABELLED, span, None, "A tool span lacks gen_ai.operation.name.", {}
            )


def _with_logs(
    spans: dict[bytes, SpanSummary], logs: Collection[LogEvidence]
) -> dict[bytes, SpanSummary]:
    """Return the spans with what log records add to those that recorded no messages."""
    gathered: dict[bytes, LogEvidence] = {}
    for log in sorted(logs, key=repr):
        if log.span_id in spans and spans[log.span_id].role in (MODEL, AGENT):
            so_far = gathered.setdefault(log.span_id, LogEvidence(log.span_id))
            so_far.traits |= log.traits
            so_far.output = merged(so_far.output, log.output)
            so_far.input = merged(so_far.input, log.input)
    spans = dict(spans)
    for span_id, log in gathered.items():
        span = spans[span_id]
        span.read()
        # Records of results can lag, or be filtered out, while those of answers arrive.
        lagging = Messages() if span.role == MODEL and log.output else None
        spans[span_id] = structs.replace(
            span,
            traits=span.traits | log.traits,
            output=span.output or log.output,
            input=span.input or log.input or lagging,
        )
    return spans
