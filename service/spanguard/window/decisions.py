"""Turns one judgement after another into findings that are raised once and resolved once."""

import math
from collections.abc import Callable
from typing import Final

from msgspec import Struct

from spanguard.checks.case import Blind
from spanguard.checks.catalogue import KINDS, LATENCY, PARENT_MISSING
from spanguard.checks.report import Finding, Report, Verdict
from spanguard.window.dossier import Dossier

RESOLUTIONS: Final = ("late_span", "reclassified", "backfill", "rule")
_STRAY_LAG: Final = 0.1
_ABSENCES: Final = frozenset(kind.name for kind in KINDS.values() if kind.from_absence)


class Decisions(Struct, gc=False):
    """What is newly decided about one trace."""

    verdicts: list[Verdict]
    raised: list[Finding] = []
    resolved: list[tuple[Finding, str]] = []
    # The absences that are still waited on, and when the first wait ends.
    pending: list[Finding] = []
    next_due: float = math.inf


def _subject(finding: Finding) -> object:
    """Findings about the same call have the same subject."""
    return finding.evidence.get("call", finding.id)


def decide(
    dossier: Dossier,
    report: Report,
    now: float,
    grace: float,
    blind: Blind,
    explain: Callable[[Finding], str],
    cleared: float = math.inf,
) -> Decisions:
    """Update the dossier. `explain` says what made a finding go away.

    In a fleet, findings that fell due after `cleared` wait for the other replicas' word.
    """
    counted = dossier.counted
    if not report.findings and not dossier.raised and not dossier.doubts:
        fresh = [verdict for verdict in report.verdicts if verdict.span.id not in counted]
        counted.update([verdict.span.id for verdict in fresh])
        return Decisions(fresh)
    decisions = Decisions([])
    new = {finding.id: finding for finding in report.findings}
    old = [finding for finding in dossier.raised.values() if new.pop(finding.id, None) is None]
    replacing = _resolve(dossier, old, new, decisions, blind, explain) if old else set()
    doubts = {}
    for finding in new.values():
        if finding.kind == PARENT_MISSING.name and dossier.seen_before:
            continue
        if finding.kind == LATENCY.name and bytes.fromhex(finding.span_id) in counted:
            continue
        since = dossier.doubts.get(finding.id, max(dossier.last, dossier.examined))
        # A run that arrived together with a stray gets to claim it first.
        due = since + grace + (_STRAY_LAG if grace and finding.run_span_id is None else 0)
        if finding.kind in _ABSENCES:
            waits = min(now, cleared) < due
        else:
            due, waits = since, cleared < since and finding.severity != "info"
        if waits and finding.id not in replacing:
            doubts[finding.id] = since
            decisions.pending.append(finding)
            decisions.next_due = min(decisions.next_due, due)
        else:
            dossier.raised[finding.id] = finding
            decisions.raised.append(finding)
    dossier.doubts = doubts
    undecided = {finding.run_span_id for finding in decisions.pending}
    for verdict in report.verdicts:
        if verdict.span.id not in counted and verdict.span.id.hex() not in undecided:
            counted.add(verdict.span.id)
            decisions.verdicts.append(verdict)
    return decisions


def _resolve(
    dossier: Dossier,
    old: list[Finding],
    new: dict[str, Finding],
    decisions: Decisions,
    blind: Blind,
    explain: Callable[[Finding], str],
) -> set[str]:
    """Close the findings that no longer hold. Return the ids of those that take their place."""
    successors = {_subject(finding): finding for finding in new.values()}
    replacing = set()
    for finding in old:
        span = dossier.facts.get(bytes.fromhex(finding.span_id))
        successor = successors.get(_subject(finding))
        # What the hop has lost sight of since it decided does not undo the decision.
        if span is None:
            del dossier.raised[finding.id]
        elif successor is not None and successor.evidence["rule"] == "hop_trouble":
            new.pop(successor.id, None)
        elif "call" in finding.evidence or not blind(span.start, span.end):
            del dossier.raised[finding.id]
            decisions.resolved.append((finding, "reclassified" if successor else explain(finding)))
            if successor is not None:
                replacing.add(successor.id)
    return replacing
