"""Runs every check on one trace. The hop, `check` and the in-process guard all come here."""

from collections.abc import Iterable

from msgspec import structs

from spanguard.checks import accounting, calls, catalogue, joins, structure
from spanguard.checks.calls import Ledger
from spanguard.checks.case import Blind, Case
from spanguard.checks.elsewhere import Search, offer
from spanguard.checks.joins import Claim
from spanguard.checks.knowledge import Knowledge
from spanguard.checks.matching import Spare, event_spans
from spanguard.checks.policy import Policy
from spanguard.checks.report import Report
from spanguard.checks.runs import Tree, by_start
from spanguard.checks.turns import link_turns, turns_of
from spanguard.facts.model import (
    AGENT,
    MODEL,
    OTHER,
    STEP,
    TOOL,
    UNLABELLED,
    Fact,
    Messages,
    Note,
    merged,
)

# How many of an unfinished trace's tool spans are offered to other traces.
_MAX_LOOSE = 256


def judge(
    trace_id: bytes,
    tenant: str,
    facts: dict[bytes, Fact],
    notes: Iterable[Note],
    policy: Policy,
    knowledge: Knowledge,
    *,
    final: bool,
    blind: Blind | None = None,
    apart: str = "",
) -> Report:
    """Judge the spans that have arrived. `final` says that no more are expected.

    The result depends on which facts there are, not on their order.
    """
    tree = Tree(_with_notes(facts, notes) if notes else facts, final)
    case = Case(trace_id, tenant, tree, policy, knowledge, blind, apart)
    report = case.report
    _survey(case)
    ledgers, strays, runless = [], list(tree.strays), list(tree.strays)
    uncovered = 0
    for run in tree.runs:
        role = run.span.role
        if not run.models and not run.tools and (role != AGENT or run.subruns):
            continue
        if role == STEP and not run.models:
            strays += run.tools
        elif role == OTHER or role == MODEL:
            runless += run.models + run.tools
        turns = accounting.drop_duplicate_turns(case, run, turns_of(run))
        link_turns(run, turns, policy.late_tolerance)
        ledgers.append(ledger := Ledger(case, run, turns))
        uncovered += len(ledger.open)
    search = _cover_from_the_trace(case, ledgers) if uncovered else None
    reported: set[str] = set()
    if len(ledgers) > 1:
        # Where an agent sums up its sub-agents' calls, the model that asked speaks first.
        ledgers.sort(
            key=lambda ledger: (not ledger.turns, ledger.run.span.start, ledger.run.span.id)
        )
    for ledger in ledgers:
        _judge_run(case, ledger, search, reported)
    if runless or strays or tree.loose:
        misplaced = structure.check_siblings(case, ledgers, runless)
        used = misplaced | {d.span.id for x in ledgers for d in x.open if d.span is not None}
        for tool in strays:
            if tool.id not in used:
                structure.check_stray(case, tool)
        # Their run is probably still going on, but may be in another trace or replica.
        for tool in tree.loose if final else sorted(tree.loose, key=by_start)[-_MAX_LOOSE:]:
            if tool.id not in used:
                offer(case, tool, structure.links_above(case, tool), by_time=False)
    if tree.holes:
        report.whole = all(fact.role == AGENT for fact in tree.holes)
        structure.check_parents(case, final)
        report.unfinished = not final
    if report.findings:
        violated = {f.run_span_id for f in report.findings if f.severity == "error"}
        for verdict in report.verdicts:
            verdict.violated = verdict.span.id.hex() in violated
    return report


def _with_notes(facts: dict[bytes, Fact], notes: Iterable[Note]) -> dict[bytes, Fact]:
    """Return the facts with what log records add to spans that recorded no messages."""
    gathered: dict[bytes, Note] = {}
    for note in sorted(notes, key=repr):
        if note.span_id in facts:
            so_far = gathered.setdefault(note.span_id, Note(note.span_id))
            so_far.traits |= note.traits
            so_far.output = merged(so_far.output, note.output)
            so_far.input = merged(so_far.input, note.input)
    facts = dict(facts)
    for span_id, note in gathered.items():
        fact = facts[span_id]
        if fact.role == MODEL or fact.role == AGENT:
            fact.read()
            facts[span_id] = structs.replace(
                fact,
                traits=fact.traits | note.traits,
                output=fact.output or note.output,
                input=fact.input or note.input,
            )
    # Records of results can lag, or be filtered out, while those of answers arrive.
    for span_id, note in gathered.items():
        if facts[span_id].role == MODEL and facts[span_id].input is None and note.output:
            facts[span_id].input = Messages()
    return facts


def _survey(case: Case) -> None:
    report = case.report
    for fact in case.tree.facts.values():
        role = fact.role
        if role == TOOL or role == AGENT:
            report.instrumented.add(fact.origin.service)
        if fact.links:
            case.linked = True
        if fact.links and role != TOOL:
            claim = Claim(case.trace_id, "", "matched")
            report.posts += [(joins.claims_on(link), claim) for link in fact.links]
        if fact.traits & UNLABELLED:
            message = "A tool span lacks gen_ai.operation.name."
            case.find(
                catalogue.UNLABELLED, fact, None, message, {}, tool=fact.label, call_id=fact.call_id
            )


def _cover_from_the_trace(case: Case, ledgers: list[Ledger]) -> Search:
    """Let any tool span in the trace cover the calls that their own run has no span for."""
    tree = case.tree
    spare = tree.strays + tree.loose
    for ledger in ledgers:
        run = ledger.run
        spare += [fact for fact in run.inner if fact.role == TOOL]
        if (run.span.role != AGENT and (run.span.role != STEP or not run.models)) or run.headless:
            spare += ledger.left_over
    tools = [fact for fact in tree.facts.values() if fact.role == TOOL]
    for fact in tree.facts.values():
        if fact.event_calls:
            tools += event_spans(fact)
            spare += event_spans(fact) if fact.role in (STEP, OTHER) else ()
    pool = Spare(spare, tools)
    for ledger in sorted(ledgers, key=lambda x: (x.run.span.start, x.run.span.id)):
        for declared in ledger.open:
            pool.cover(declared, case.policy.late_tolerance)
    return Search(case)


def _judge_run(case: Case, ledger: Ledger, search: Search | None, reported: set[str]) -> None:
    run, verdict = ledger.run, ledger.verdict
    calls.settle(case, ledger, search, reported)
    for declared in ledger.pauses:
        search = search or Search(case)
        if (found := search.find(declared)) and found.by != "link" and not case.apart:
            search.claim(declared, found.stray, outcome="orphaned")
    structure.check_times(case, ledger)
    if ledger.left_over:
        accounting.check_duplicate_tools(case, ledger)
    if ledger.left_over or (ledger.calls and ledger.calls[-1].resumed_by):
        _offer_foreign_tools(case, ledger)
    accounting.check_usage(case, ledger)
    if verdict.toolless and not run.headless:
        accounting.check_latency(case, run)
    verdict.reason = case.doubt(run.span) or verdict.reason
    if run.models or run.span.role == AGENT:
        case.report.verdicts.append(verdict)


def _offer_foreign_tools(case: Case, ledger: Ledger) -> None:
    """Post the tool spans whose call may have been declared in another trace."""
    own = {d.call.id for d in ledger.calls if d.call and d.resumed_by is None}
    resumed = [d.span for d in ledger.calls if d.span and d.resumed_by]
    for tool in ledger.left_over + resumed:
        undeclared = not ledger.verdict.reason and tool.call_id not in own
        links = structure.links_above(case, tool) if case.linked else ()
        if links or (undeclared and joins.is_unique(tool.call_id)):
            offer(case, tool, links, by_time=False)
