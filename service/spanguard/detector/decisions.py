"""Turns one judgement after another into findings that are raised once and resolved once."""

import math
from typing import Final

from spanguard.checks.context import Report
from spanguard.detector.events import Decisions
from spanguard.detector.lookups import TraceLookups
from spanguard.detector.state import TraceState
from spanguard.model.findings import Finding
from spanguard.model.kinds import KINDS, LATENCY, ORPHANED, PARENT_MISSING
from spanguard.model.owners import who_has
from spanguard.model.policy import ACCEPTED, Policy
from spanguard.model.spans import BACKFILLED

# A run that arrived together with a tool span in another trace gets to claim it first.
_CLAIM_LAG: Final = 0.1
_ABSENCES: Final = frozenset(kind.name for kind in KINDS.values() if kind.from_absence)


def decide(
    state: TraceState,
    report: Report,
    lookups: TraceLookups,
    policy: Policy,
    now: float,
    grace: float,
    cleared: float = math.inf,
) -> Decisions:
    """Update the state. In a fleet, findings that fell due after `cleared` wait for the others."""
    decisions, counted, verdicts = (
        Decisions([], tenant=lookups.tenant),
        state.counted,
        report.verdicts,
    )
    if report.findings or state.raised or state.pending_findings:
        new = {finding.id: finding for finding in report.findings}
        old = [finding for finding in state.raised.values() if new.pop(finding.id, None) is None]
        replacing = _resolve(state, old, new, decisions, lookups, policy) if old else set()
        waiting, state.pending_findings = state.pending_findings, {}
        for finding in new.values():
            if finding.kind == PARENT_MISSING.name and state.seen_before:
                continue
            if finding.kind == LATENCY.name and bytes.fromhex(finding.span_id) in counted:
                continue
            since = waiting.get(finding.id, max(state.last, state.judged))
            if finding.kind in _ABSENCES:
                due = since + grace + (_CLAIM_LAG if grace and finding.run_span_id is None else 0)
                waits = min(now, cleared) < due
            else:
                due, waits = since, cleared < since and finding.severity != "info"
            if waits and finding.id not in replacing:
                state.pending_findings[finding.id] = since
                decisions.pending.append(finding)
                decisions.next_due = min(decisions.next_due, due)
            else:
                state.raised[finding.id] = finding
                is_shown = finding.severity != ACCEPTED
                (decisions.raised if is_shown else decisions.accepted).append(finding)
        undecided = {finding.run_span_id for finding in decisions.pending}
        verdicts = [verdict for verdict in verdicts if verdict.span.id.hex() not in undecided]
    for verdict in verdicts:
        before = counted.get(verdict.span.id)
        # Only an error's coming or going changes a verdict, since messages are let go meanwhile.
        if before is None or (before[1] == "violated") != verdict.violated:
            counted[verdict.span.id] = verdict.agent, verdict.name, verdict.reason
        if before is None:
            decisions.verdicts.append(verdict)
            if verdict.reason == "hop_trouble" or verdict.reason == "split":
                decisions.held_back += ((lookups.tenant, verdict.service, _cause(lookups)),)
    if lookups.cause and not (report.verdicts or state.held_back):
        # A trace without a run, such as a tool span that might have been an orphan.
        state.held_back, service = True, next(iter(state.spans.values())).origin.service
        decisions.held_back = ((lookups.tenant, service, lookups.cause),)
    return decisions


def _cause(lookups: TraceLookups) -> str:
    in_fleet = {"split": "split", "hop_trouble": "fleet"}.get(lookups.incomplete_reason)
    return in_fleet or lookups.cause or "forgotten"


def _subject(finding: Finding) -> object:
    """Findings about the same call have the same subject."""
    return finding.evidence.get("call", finding.id)


def _resolve(
    state: TraceState,
    old: list[Finding],
    new: dict[str, Finding],
    decisions: Decisions,
    lookups: TraceLookups,
    policy: Policy,
) -> set[str]:
    """Close the findings that no longer hold. Return the ids of those that take their place."""
    successors = {_subject(finding): finding for finding in new.values()}
    replacing = set()
    for finding in old:
        span = state.spans.get(bytes.fromhex(finding.span_id))
        successor = successors.get(_subject(finding))
        # What the hop has lost sight of since it decided does not undo the decision.
        if span is None or finding.severity == ACCEPTED:
            del state.raised[finding.id]
        elif successor is not None and successor.evidence["rule"] == "hop_trouble":
            new.pop(successor.id, None)
        elif "call" in finding.evidence or not (
            lookups.incomplete_reason == "hop_trouble"
            or lookups.in_gap("traces", finding.service, span.start, span.end)
            or lookups.in_gap("claims", finding.service, span.start, span.end)
        ):
            del state.raised[finding.id]
            is_hidden = policy.hides(who_has(finding), finding.kind, finding.tool or "")
            by = (
                "rule"
                if is_hidden
                else "reclassified"
                if successor
                else _resolution(state, finding)
            )
            decisions.resolved.append((finding, by))
            if successor is not None:
                replacing.add(successor.id)
    return replacing


def _resolution(state: TraceState, finding: Finding) -> str:
    if finding.kind == ORPHANED.name and finding.run_span_id is None:
        return "reclassified"
    supplied = (span for span in state.spans.values() if span.traits & BACKFILLED)
    return "backfill" if any(s.call_id == finding.call_id for s in supplied) else "late_span"
