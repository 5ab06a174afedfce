"""Applies journal entries to the tables.

An entry changes a finding only if it is later than the finding's last change. So an entry that is
replayed after a crash does nothing, and two replicas cannot close one finding twice.
A change that is dated in the future was made by a clock that was ahead, and holds nothing up.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from spanguard.model.causes import CAUSE_SINCE, UNKNOWN
from spanguard.model.findings import COUNTED_BY_STORE
from spanguard.model.owners import owner_text
from spanguard.store import retention
from spanguard.store.journal import JournalEntry
from spanguard.store.records import (
    SECOND,
    FindingRecord,
    ResolvedFinding,
    as_resolved,
    labels_of,
    storable,
)
from spanguard.store.schema import digest, findings, groups, outlines
from spanguard.store.session import Session


class _Status(NamedTuple):
    number: int
    first_seen: int
    changed_at: int
    resolved_by: str | None


# A finding's new status and content, and the place in the batch of the entry with its outline.
_Change = tuple[_Status, FindingRecord, int]


def apply(session: Session, entries: Sequence[JournalEntry], now: int) -> list[ResolvedFinding]:
    """Return the findings that a backfill or a rule has resolved just now."""
    state = session.state
    if state["evicted_until"] > now + 1:
        state["evicted_until"] = min(now, *(round(e.wall_time * SECOND) for e in entries))
    ids = {f.id for e in entries for f in e.raised} | {f.id for e in entries for f, _ in e.resolved}
    query = sa.select(*findings.c["id", *_Status._fields]).where(session.among(findings.c.id, ids))
    stored = {row[0]: _Status(*row[1:]) for row in session.execute(query)}
    changes: dict[str, _Change] = {}
    resolved = []
    for place, entry in enumerate(entries):
        when = round(entry.wall_time * SECOND)
        for finding, by in (*entry.resolved, *((finding, None) for finding in entry.raised)):
            old = changes[finding.id][0] if finding.id in changes else stored.get(finding.id)
            if old is None:
                if not by and when >= state["evicted_until"]:
                    changes[finding.id] = _Status(state["next_number"], when, 0, by), finding, place
                    state["next_number"] += 1
                continue
            later = when > old.changed_at or when <= now < old.changed_at
            if later and bool(by) != bool(old.resolved_by):
                at = max(when, old.first_seen) if by else when
                changes[finding.id] = old._replace(changed_at=at, resolved_by=by), finding, place
                if by and by in COUNTED_BY_STORE:
                    resolved.append(as_resolved(finding, by, old.first_seen))
    if replaced := [stored[id].number for id in stored.keys() & changes]:
        retention.delete(session, session.among(findings.c.number, replaced))
    _insert(session, changes.values(), entries)
    explained = (f for status, f, _ in changes.values() if not status.resolved_by)
    for finding in {_group_of(f): f for f in explained if CAUSE_SINCE in f.evidence}.values():
        _explain_earlier(session, finding)
    return resolved


def _group_of(finding: FindingRecord) -> int:
    return digest(repr(labels_of(finding)).encode())


def _explain_earlier(session: Session, finding: FindingRecord) -> None:
    """A cause that history shows also holds for the findings which made that history."""
    c, unknown = findings.c, _group_of(msgspec.structs.replace(finding, cause=UNKNOWN.name))
    since = int(finding.evidence[CAUSE_SINCE]) // 1000
    earlier = c.group_id == unknown, c.status == "open", sa.func.coalesce(c.gap_start, 0) >= since
    cause = {"cause": finding.cause, "cause_evidence": storable(finding.cause_evidence or "")}
    update = findings.update().where(*earlier).values(group_id=_group_of(finding), **cause)
    if session.execute(update).rowcount:
        is_used = sa.exists().where(c.group_id == unknown)
        session.execute(groups.delete().where(groups.c.id == unknown, ~is_used))


def _insert(
    session: Session, changes: Collection[_Change], entries: Sequence[JournalEntry]
) -> None:
    first_outline = (session.execute(sa.func.max(outlines.c.id)).scalar() or 0) + 1
    rows, new_groups, new_outlines = [], set(), {}
    for (number, first_seen, changed_at, by), finding, place in changes:
        labels, entry, outline = labels_of(finding), entries[place], first_outline + place
        group = _group_of(finding)
        new_groups.add((group, *labels))
        new_outlines[outline] = outline, entry.span_count, entry.outline
        gap = (at // 1000 or None for at in finding.gap)
        status = (changed_at, by, "resolved") if by else (None, None, "open")
        content: dict[str, Any] = msgspec.structs.asdict(finding)
        content["evidence"] = msgspec.json.encode(finding.evidence).decode()
        content["owner"] = owner_text(finding.owner) or "{}"
        rows.append(
            (number, group, outline, first_seen, changed_at, *gap, *status, *content.values())
        )
    session.insert(groups, new_groups, "keep")
    session.insert(outlines, new_outlines.values())
    session.insert(findings, rows)
