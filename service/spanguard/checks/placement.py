"""Spans that are missing above a run, or that lie beside it or in a trace of their own."""

from bisect import bisect_left
from collections import Counter

from spanguard.checks import index_keys
from spanguard.checks.calls import RunCalls
from spanguard.checks.context import CheckContext, describe
from spanguard.checks.cross_trace import links_above, offer
from spanguard.checks.index_keys import Claim
from spanguard.checks.rules import ORPHAN_RULES, ToolSpanEvidence, first_match
from spanguard.checks.runs import Run, by_start
from spanguard.dialects.parsing.calls import is_from_a_model, is_unique
from spanguard.model import kinds
from spanguard.model.spans import (
    AGENT,
    BACKFILLED,
    MAYBE_REMOTE,
    MODEL,
    OTHER,
    REMOTE_PARENT,
    TOOL,
    SpanSummary,
)

# How many of an agent's siblings are looked at.
_NEARBY = 64


def verify_parent(context: CheckContext, calls: RunCalls) -> str:
    span = calls.run.span
    found = not span.parent or span.traits & REMOTE_PARENT or span.parent in context.tree.spans
    return "holds" if found or _may_be_an_entry(context, span) else "fails"


def _may_be_an_entry(context: CheckContext, hole: SpanSummary) -> bool:
    """Without flags, a process's top span looks the same whether its caller is lost or remote."""
    unknown = hole.traits & MAYBE_REMOTE and hole.role not in (MODEL, TOOL)
    return bool(unknown) and hole.origin.process not in context.tree.rooted


def check_parents(context: CheckContext, final: bool) -> None:
    """Report each missing parent once, on the first GenAI span that it leaves hanging."""
    reported = set()
    first_run = min((run.span.start for run in context.tree.runs), default=2**64)
    pieces = (span for run in context.tree.unclosed for span in run.models + run.tools)
    open_runs = {above.parent for span in pieces for above in context.tree.lineage(span)}
    # A run that has taken pieces in gets its verdict only once their parents are given up on.
    adopters = {
        above.id: run
        for run in context.tree.runs
        for span in (run.models + run.tools if run.adopted else ())
        for above in context.tree.lineage(span)
    }
    orphans = Counter(hole.parent for hole in context.tree.holes)
    for hole in sorted(context.tree.holes, key=by_start):
        if _may_be_an_entry(context, hole) and (hole.role == AGENT or orphans[hole.parent] == 1):
            continue
        span = hole if hole.role != OTHER else _first_genai_below(context, hole)
        genai = span.role != OTHER and not span.traits & BACKFILLED
        # Until a run and a root around it have both ended, the parent may still be open.
        rooted = context.tree.rooted.get(span.origin.process, -1)
        overdue = final or (first_run <= span.start and span.end <= rooted)
        if genai and not overdue and hole.parent in open_runs:
            overdue = context.lookups.is_overdue(span.origin.service)
        if genai and overdue and hole.parent not in reported and not context.doubt(span):
            reported.add(hole.parent)
            relation = "a parent" if span is hole else "an ancestor"
            message = f"{describe(span)} has {relation}, {hole.parent.hex()}, that never arrived."
            evidence = {"missing_span_id": hole.parent.hex()}
            context.find(kinds.PARENT_MISSING, span, adopters.get(span.id), message, evidence)


def _first_genai_below(context: CheckContext, top: SpanSummary) -> SpanSummary:
    """Return `top` itself if there is none."""
    spans = [top]
    for span in spans:
        if span.role != OTHER:
            return span
        spans += sorted(context.tree.children.get(span.id, ()), key=by_start)
    return top


def check_siblings(
    context: CheckContext, runs: list[RunCalls], runless: list[SpanSummary]
) -> set[bytes]:
    """Find tool and model spans that sit beside an agent instead of under it; return their ids."""
    misplaced: set[bytes] = set()
    tree, tolerance = context.tree, context.policy.late_tolerance
    siblings: dict[bytes, list[SpanSummary]] = {}
    for span in sorted(runless + tree.loose, key=by_start):
        siblings.setdefault(span.parent, []).append(span)
    # Under a parent that is yet to come, a span may belong to an outer run.
    accounted = {span.id for span in tree.loose}
    accounted |= {e.span.id for x in runs if x.run.span.role == AGENT for e in x.open if e.span}
    for calls in runs:
        run, agent = calls.run, calls.run.span
        if agent.role != AGENT or not agent.parent or agent.parent not in siblings:
            continue
        beside = siblings[agent.parent]
        after = bisect_left(beside, agent.end - tolerance, key=lambda span: span.start)
        asked = {expected.span.id for expected in calls.open if expected.span is not None}
        nearby = beside[max(0, after - _NEARBY) : after]
        overlapping = [s for s in nearby if s.end > agent.start + tolerance or s.id in asked]
        # An agent span that is written after the fact starts as its model span ends.
        just_before = agent.start - context.policy.clock_skew
        around = beside[max(0, after - _NEARBY) : after + _NEARBY]
        models = [
            s for s in around if s.role == MODEL and s.start < agent.end and s.end > just_before
        ]
        if models and agent.id not in tree.children and not context.doubt(agent):
            message = f"The agent span is empty while {len(models)} model span(s) run beside it."
            context.find(
                kinds.CHILDLESS, agent, run, message, {"model_span_id": models[0].id.hex()}
            )
        for span in overlapping:
            # Turns that are all covered say that the application called this tool.
            direct = calls.turns and not calls.open and not span.call_id
            belongs = span.id in asked or not (direct or span.id in accounted)
            if span.role == TOOL and span.id not in misplaced and belongs:
                misplaced.add(span.id)
                if not context.lookups.incomplete_reason:
                    _decide(context, span, run, ToolSpanEvidence(beside_agent=True), None)
    return misplaced


def check_runless_tool(context: CheckContext, tool: SpanSummary) -> None:
    """Offer a tool span that has no run to other traces, and report it if it should have one."""
    lookups, policy, service = context.lookups, context.policy, tool.origin.service
    links, root = links_above(context, tool), not tool.parent
    offer(context, tool, links, by_time=not links and (root or bool(tool.call_id)))
    if (
        links
        or not (root or is_unique(tool.call_id))
        or policy.exempts(context.who(tool), tool.label)
    ):
        return
    keys = index_keys.claims_on(lookups.trace_id, tool.id), index_keys.claims_on(lookups.trace_id)
    claims = [entry for key in keys for entry in lookups.entries(key) if isinstance(entry, Claim)]
    outcomes = frozenset(claim.outcome for claim in claims)
    if context.doubt(tool) or lookups.in_gap("claims", service, tool.start, tool.end):
        return
    if "detached" in outcomes:
        severity = policy.severity(
            context.who(tool, claims[0].agent), kinds.DETACHED.name, tool.label
        )
        context.report.detached += [tool.id] if severity in ("error", "warning") else []
    evidence = ToolSpanEvidence(
        root=root, claims=outcomes, id_from_a_model=is_from_a_model(tool.call_id)
    )
    _decide(context, tool, None, evidence, min(claims, key=lambda c: c.trace_id, default=None))


def _decide(
    context: CheckContext,
    tool: SpanSummary,
    run: Run | None,
    evidence: ToolSpanEvidence,
    claim: Claim | None,
) -> None:
    rule = first_match(ORPHAN_RULES, evidence)
    if rule.outcome == "orphaned":
        context.find(
            kinds.ORPHANED,
            tool,
            run,
            f"{describe(tool)} {rule.explanation}.",
            {"rule": rule.id},
            # Once its run is known it is another finding, so that it counts against that agent.
            which=b"claimed" if claim else b"",
            agent=claim.agent if claim else "",
            other_trace=claim.trace_id if claim else b"",
        )
