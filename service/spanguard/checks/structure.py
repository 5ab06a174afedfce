"""Parent before child, enclosure, and spans that are missing or misplaced around a run."""

from bisect import bisect_left
from collections.abc import Iterator

from spanguard.checks import catalogue, joins
from spanguard.checks.accounting import total_tokens
from spanguard.checks.calls import Ledger
from spanguard.checks.case import Case, ms
from spanguard.checks.elsewhere import offer
from spanguard.checks.joins import Claim
from spanguard.checks.runs import Run, by_start
from spanguard.facts.model import (
    AGENT,
    BACKFILLED,
    MODEL,
    OTHER,
    ROLE_NAMES,
    SELF_TRUNCATED,
    TOOL,
    Fact,
)

# How many of an agent's siblings, or of a span's ancestors, are looked at.
_NEARBY = 64


def _describe(fact: Fact) -> str:
    if fact.role == TOOL and fact.label:
        return f"The span of tool {fact.label}"
    return f"The {ROLE_NAMES[fact.role]} span {fact.name}".rstrip()


def check_times(case: Case, ledger: Ledger) -> None:
    run, policy = ledger.run, case.policy
    span = run.span
    # A plain parent of bare model spans has promised nothing about them.
    if run.headless or not span.start or not span.end or (span.role == OTHER and not run.tools):
        return
    earliest, latest = span.start - policy.early_tolerance, span.end + policy.late_tolerance
    members = run.tools + run.models + run.inner
    if run.subruns:
        members += [d.span for d in ledger.calls if d.span is not None and d.span.role == AGENT]
    outside = [fact for fact in members if fact.start < earliest or fact.end > latest]
    if not outside:
        return
    outside = [fact for fact in outside if fact.start and not fact.traits & BACKFILLED]
    counted = case.apart or (span.tokens_in, span.tokens_out) == total_tokens(ledger.turns)
    if counted and span.tokens_in > 0:
        # The run has counted these answers, so it had them: their spans were merely closed late.
        latest = span.end + policy.clock_skew
        outside = [f for f in outside if f.role != MODEL or f.start < earliest or f.end > latest]
    for fact, by in _beyond(case, run, outside, early=True):
        message = f"{_describe(fact)} starts {ms(by)} ms before its run."
        _report(case, catalogue.BEFORE_PARENT, fact, run, message, {"early_ms": ms(by)})
    severity = "info" if span.traits & SELF_TRUNCATED else ""
    for fact, by in _beyond(case, run, outside, early=False):
        message = f"{_describe(fact)} ends {ms(by)} ms after its run."
        _report(case, catalogue.TRUNCATED, fact, run, message, {"overrun_ms": ms(by)}, severity)


def _beyond(
    case: Case, run: Run, members: list[Fact], *, early: bool
) -> Iterator[tuple[Fact, int]]:
    """Yield the members that pass one end of the run, one for each call."""
    span, policy = run.span, case.policy
    excess = {}
    for fact in members:
        by = span.start - fact.start if early else fact.end - span.end
        allowed = policy.early_tolerance if early else policy.late_tolerance
        if fact.origin.process != span.origin.process:
            allowed = max(allowed, policy.clock_skew)
        if by > allowed:
            excess[fact.id] = by
    calls = set()
    for fact in sorted(members, key=by_start):
        outer = run.nested.get(fact.id)
        part_of_another = outer and outer.id in excess and outer.role in (TOOL, fact.role)
        call = fact.call_id if joins.is_unique(fact.call_id) else fact.id
        if fact.id in excess and not part_of_another and call not in calls:
            calls.add(call)
            yield fact, excess[fact.id]


def _report(
    case: Case,
    kind: catalogue.Kind,
    fact: Fact,
    run: Run | None,
    message: str,
    evidence: dict[str, object],
    severity: str = "",
) -> None:
    tool = fact.label if fact.role == TOOL else ""
    case.find(
        kind, fact, run, message, evidence, tool=tool, call_id=fact.call_id, severity=severity
    )


def check_siblings(case: Case, ledgers: list[Ledger], runless: list[Fact]) -> set[bytes]:
    """Find tool and model spans that sit beside an agent instead of under it; return their ids."""
    misplaced: set[bytes] = set()
    tolerance = case.policy.late_tolerance
    siblings: dict[bytes, list[Fact]] = {}
    for fact in sorted(runless + case.tree.loose, key=by_start):
        siblings.setdefault(fact.parent, []).append(fact)
    loose = {fact.id for fact in case.tree.loose}
    claimed = {d.span.id for x in ledgers if x.run.span.role == AGENT for d in x.open if d.span}
    for ledger in ledgers:
        run = ledger.run
        span = run.span
        if span.role != AGENT or not span.parent or span.parent not in siblings:
            continue
        beside = siblings[span.parent]
        after = bisect_left(beside, span.end - tolerance, key=lambda fact: fact.start)
        asked = {d.span.id for d in ledger.open if d.span is not None}
        overlapping = [
            fact
            for fact in beside[max(0, after - _NEARBY) : after]
            if fact.end > span.start + tolerance or fact.id in asked
        ]
        models = [fact for fact in overlapping if fact.role == MODEL]
        if models and span.id not in case.tree.children and not case.doubt(span):
            message = f"The agent span is empty while {len(models)} model span(s) run beside it."
            case.find(
                catalogue.CHILDLESS, span, run, message, {"model_span_id": models[0].id.hex()}
            )
        for fact in overlapping:
            # Turns that are all covered say that the application called this tool.
            direct = ledger.turns and not ledger.open and not fact.call_id
            if fact.role != TOOL or fact.id in misplaced:
                continue
            # Under a parent that is yet to come, it may belong to an outer run.
            if fact.id in asked or not (direct or fact.id in claimed or fact.id in loose):
                misplaced.add(fact.id)
                if case.apart:
                    continue
                message = f"{_describe(fact)} is beside its agent span instead of under it."
                _report(case, catalogue.ORPHANED, fact, run, message, {"rule": "sibling_of_agent"})
    return misplaced


def links_above(case: Case, fact: Fact) -> set[bytes]:
    links = set(fact.links)
    for _ in range(_NEARBY):
        parent = case.tree.facts.get(fact.parent)
        if parent is None:
            break
        fact = parent
        links.update(fact.links)
    return links


def check_stray(case: Case, tool: Fact) -> None:
    """Offer a tool span that has no run to other traces, and report it if it should have one."""
    links = links_above(case, tool)
    root = not tool.parent
    offer(case, tool, links, by_time=not links and (root or bool(tool.call_id)))
    if links or case.doubt(tool) or not (root or joins.is_unique(tool.call_id)):
        return
    if case.policy.rules and case.policy.exempts(tool.origin.service, tool.label):
        return
    entries = [*case.look(joins.claims_on(case.trace_id, tool.id))]
    entries += case.look(joins.claims_on(case.trace_id))
    claims = sorted((e for e in entries if isinstance(e, Claim)), key=lambda claim: claim.trace_id)
    outcomes = {claim.outcome for claim in claims}
    if "detached" in outcomes:
        severity = case.policy.severity(tool.origin.service, catalogue.DETACHED.name, "error")
        case.report.detached += [tool.id] if severity in ("error", "warning") else []
    if not root or outcomes - {"orphaned"}:
        return
    if claims:
        rule, why = "coincides_with_turn", "ran during a turn that has no tool span"
    elif joins.is_from_a_model(tool.call_id):
        rule, why = "root_with_call_id", "carries a model's call id"
    else:
        return
    case.find(
        catalogue.ORPHANED,
        tool,
        None,
        f"{_describe(tool)} is the root of its own trace, yet {why}.",
        {"rule": rule},
        tool=tool.label,
        call_id=tool.call_id,
        # Once its run is known it is another finding, so that it counts against that agent.
        which=b"claimed" if claims else b"",
        agent=claims[0].agent if claims else "",
        other_trace=claims[0].trace_id if claims else b"",
    )


def check_parents(case: Case, final: bool) -> None:
    """Report each missing parent once, on the first GenAI span that it leaves hanging."""
    reported = set()
    first_run = min((run.span.start for run in case.tree.runs), default=2**64)
    for fact in sorted(case.tree.holes, key=by_start):
        genai = fact.role != OTHER and not fact.traits & BACKFILLED
        # Until a run and a root around it have both ended, the parent may still be open.
        rooted = case.tree.rooted.get(fact.origin.process, -1)
        overdue = final or (first_run <= fact.start and fact.end <= rooted)
        if genai and overdue and fact.parent not in reported and not case.doubt(fact):
            reported.add(fact.parent)
            message = f"{_describe(fact)} has a parent, {fact.parent.hex()}, that never arrived."
            evidence: dict[str, object] = {"missing_span_id": fact.parent.hex()}
            _report(case, catalogue.PARENT_MISSING, fact, None, message, evidence)
