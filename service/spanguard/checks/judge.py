"""Lays one trace out as runs, verifies each, and accounts for the spans that have no run."""

from bisect import bisect_left
from collections.abc import Collection
from itertools import islice, pairwise

from msgspec import structs

from spanguard.checks import accounting, index_keys, lone_spans, placement
from spanguard.checks.calls import RunCalls
from spanguard.checks.context import CheckContext, Lookups, Report
from spanguard.checks.cross_trace import links_above, offer, search_of
from spanguard.checks.index_keys import LONE_SPANS, Claim
from spanguard.checks.invariants import INVARIANTS
from spanguard.checks.matching import SpareSpans, event_spans
from spanguard.checks.runs import Run, Tree, by_start
from spanguard.checks.turns import Source, same_call
from spanguard.dialects.parsing.calls import is_unique
from spanguard.model import kinds
from spanguard.model.findings import CallRuling, Explanation, Finding, Verdict
from spanguard.model.policy import Policy
from spanguard.model.spans import (
    AGENT,
    ARCHIVED_BELOW,
    CALLS_IN_TEXT,
    MODEL,
    OTHER,
    PROMPT_ONLY,
    STEP,
    TOOL,
    UNLABELLED,
    Call,
    LogEvidence,
    Messages,
    SpanSummary,
    merged,
)

# How many of an unfinished trace's tool spans are offered to other traces.
_MAX_LOOSE = 256
_NEARBY = 16
# An agent that takes this long has very likely called a model.
_LONG_RUN = 10**9
_SHORT_SILENCE = 10**9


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
        uncovered += len(calls.open)
    if uncovered:
        _cover_from_the_trace(context, runs)
        # Where an agent sums up its sub-agents' calls, the model that asked speaks first.
        runs.sort(key=lambda calls: (not calls.turns, by_start(calls.run.span)))
    for calls in runs:
        _judge_run(context, calls, explain)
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
        violated = {f.run_span_id for f in report.findings if f.severity == "error"}
        warned = {f.run_span_id for f in report.findings if _leaves_doubt(f)}
        for verdict in report.verdicts:
            verdict.violated = verdict.span.id.hex() in violated
            if verdict.span.id.hex() in warned:
                verdict.reason = verdict.reason or "warning"
    return report


def _leaves_doubt(finding: Finding) -> bool:
    """A surplus span or a total that is too low hides nothing."""
    too_few = finding.kind == kinds.USAGE.name and finding.evidence["pattern"] != "cumulative"
    surplus = too_few or finding.kind == kinds.DUPLICATE.name
    return finding.severity == "warning" and not surplus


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


def _why_unseen(context: CheckContext, calls: RunCalls) -> str:
    run, verdict, turns = calls.run, calls.verdict, calls.turns
    if not run.has_own_span:
        return "run_span_missing"
    if not turns and not run.subruns:
        if run.tools or calls.calls:
            return "no_model_spans"
        if verdict.reason == "content_off" or run.span.end - run.span.start >= _LONG_RUN:
            return "empty_run"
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


def _judge_run(context: CheckContext, calls: RunCalls, explain: bool) -> None:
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
    if calls.left_over or calls.has_approved:
        _offer_foreign_tools(context, calls)
    if verdict.toolless and not run.headless:
        accounting.check_latency(context, run)
    doubt = context.doubt(run.span) or calls.doubt
    verdict.reason = doubt or _why_unseen(context, calls)
    verdict.toolless &= verdict.reason in ("", "empty_run")
    if run.has_own_span:
        verdict.silence = _silence(run)
    verdict.scope = (run.models[0] if run.models else run.span).origin.scope
    if explain:
        rulings = []
        for expected in dict.fromkeys(calls.calls + calls.open):
            call, rule = expected.call or Call("", ""), expected.rule
            rulings.append(CallRuling(call.name, call.id, rule.outcome, rule.id, rule.explanation))
        tools = run.tools + [span for span in run.inner if span.role == TOOL]
        verdict.explanation = Explanation(states, rulings, tools, run.subagents)
    if run.models or run.span.role == AGENT or (run.tools and _is_outermost(context, run)):
        context.report.verdicts.append(verdict)


def _silence(run: Run) -> int:
    span = run.span
    if span.end - span.start < _SHORT_SILENCE:
        return max(0, span.end - span.start)
    members = run.models + run.tools + run.inner + run.subrun_spans
    ends = sorted([span.start, span.end, *(member.end for member in members)])
    return max(later - earlier for earlier, later in pairwise(ends))


def _is_outermost(context: CheckContext, run: Run) -> bool:
    above = islice(context.tree.lineage(run.span), 1, None)
    return not run.subruns and all(span.role == OTHER for span in above)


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


def _cover_from_the_trace(context: CheckContext, runs: list[RunCalls]) -> None:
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
    pool = SpareSpans(spare, tools)
    for calls in sorted(runs, key=lambda calls: by_start(calls.run.span)):
        for expected in calls.open:
            pool.cover(expected, context.policy.late_tolerance)
            if (cover := expected.span) and not (
                is_unique(cover.call_id) and cover.id in tree.spans
            ):
                context.report.interdependent += cover.id[:8], calls.run.span.id


def _offer_foreign_tools(context: CheckContext, calls: RunCalls) -> None:
    """Offer the tool spans whose call may have been declared in another trace."""
    own = {e.call.id for e in calls.calls if e.call and e.source is not Source.APPROVED}
    approved = [e.span for e in calls.calls if e.span and e.source is Source.APPROVED]
    for tool in calls.left_over + approved:
        undeclared = not calls.verdict.reason and tool.call_id not in own
        links = links_above(context, tool)
        if links or (undeclared and is_unique(tool.call_id)):
            offer(context, tool, links, by_time=False)
