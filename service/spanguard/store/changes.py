"""Applies journal entries to the tables.

An entry changes a finding only if it is later than the finding's last change. So an entry that is
replayed after a crash does nothing, and two replicas cannot close one finding twice.
A change that is dated in the future was made by a clock that was ahead, and holds nothing up.
"""

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, Final

import sqlalchemy as sa

from spanguard.checks.catalogue import LOST
from spanguard.checks.report import Finding
from spanguard.store import blocks, schema
from spanguard.store.database import Session, replace
from spanguard.store.journal import Entry
from spanguard.store.records import LABELS, SECOND, call_window
from spanguard.store.schema import BUCKET_BITS, EVERYTHING, digest, key_of
from spanguard.window.decisions import RESOLUTIONS

_BUCKET, _KEY, _GROUP, _SEEN, _CHANGED, _RESOLVED = map(
    schema.findings.c.keys().index, ("bucket", "key", "grp", "seen", "changed", "resolved")
)
_labels_of: Final = attrgetter(*LABELS)


@lru_cache(maxsize=8192)
def _group_row(labels: tuple[str | None, ...]) -> tuple[Any, ...]:
    return (digest(repr(labels)), *((label or "").encode() for label in labels))


def _add_up(new: Any) -> dict[str, Any]:
    old = schema.rollups.c
    return {
        "open": old.open + new.open,
        "resolved": old.resolved + new.resolved,
        **_cover(old.first, old.last, new),
    }


def _widen(new: Any) -> dict[str, Any]:
    return _cover(schema.buckets.c.earliest, schema.buckets.c.latest, new)


def _cover(low: sa.Column[int], high: sa.Column[int], new: Any) -> dict[str, Any]:
    lower, higher = new[low.name], new[high.name]
    return {
        low.name: sa.case((lower < low, lower), else_=low),
        high.name: sa.case((higher > high, higher), else_=high),
    }


class _Changes:
    def __init__(self, session: Session, keys: set[int], started: tuple[int, int]) -> None:
        table, known = schema.findings, schema.buckets.c
        # The latest buckets are always searched, for a capture that is replayed with new times.
        recent = known.bucket >= (session.head["next"] >> BUCKET_BITS) - 1
        overlapping = sa.and_(known.latest >= started[0], known.earliest <= started[1])
        buckets = session.execute(sa.select(known.bucket).where(recent | overlapping)).scalars()
        where = table.c.bucket.in_(buckets.all()), session.among(table.c.key, keys)
        found = session.execute(table.select().where(*where))
        self.started = started
        self.rows: dict[int, list[int]] = {row[_KEY]: list(row) for row in found}
        self.before = {key: tuple(row) for key, row in self.rows.items()}
        self.next = session.head["next"]
        self.contents: dict[int, tuple[Finding, blocks.Skeleton]] = {}
        self.groups: dict[int, tuple[Any, ...]] = {}

    def _group(self, finding: Finding) -> Any:
        row = _group_row(_labels_of(finding))
        self.groups[row[0]] = row
        return row[0]

    def add(self, key: int, finding: Finding, when: int, skeleton: blocks.Skeleton) -> None:
        number = self.next
        self.next += 1
        opens, closes = call_window(finding) if finding.kind == LOST.name else (0, 0)
        self.rows[key] = [
            number,
            number >> BUCKET_BITS,
            key,
            self._group(finding),
            digest(finding.trace_id),
            digest(finding.call_id) if finding.call_id else 0,
            when,
            opens // 10**9,
            closes // 10**9,
            0,
            0,
            0,
        ]
        self.contents[number] = finding, skeleton

    def change(
        self, row: list[int], finding: Finding, when: int, skeleton: blocks.Skeleton, by: str | None
    ) -> None:
        row[_GROUP] = self._group(finding)
        row[_CHANGED:] = (when, 1, RESOLUTIONS.index(by)) if by else (when, 0, 0)
        self.contents[row[0]] = finding, skeleton

    def _rollups(self, rows: list[list[int]]) -> list[list[int]]:
        """Return what the changed rows add to each rollup, and take from it."""
        sums: dict[tuple[int, int], list[int]] = {}
        old = [self.before[row[_KEY]] for row in rows if row[_KEY] in self.before]
        signed: list[tuple[int, Sequence[Sequence[int]]]] = [(1, rows), (-1, old)]
        for sign, some in signed:
            for row in some:
                key, seen = (row[_GROUP], row[_BUCKET]), row[_SEEN]
                if (total := sums.get(key)) is None:
                    total = sums[key] = [*key, 0, 0, seen, seen]
                elif seen > total[5]:
                    total[5] = seen
                elif seen < total[4]:
                    total[4] = seen
                total[2 + row[_RESOLVED]] += sign
        totals = list(sums.values())
        for bucket in {bucket for _, bucket in sums}:
            columns = zip(
                *(total[2:] for total in sums.values() if total[1] == bucket), strict=True
            )
            opened, resolved, first, last = columns
            totals.append([EVERYTHING, bucket, sum(opened), sum(resolved), min(first), max(last)])
        return totals

    def save(self, session: Session) -> None:
        rows = [row for row in self.rows.values() if row[0] in self.contents]
        if not rows:
            return
        known = session.head["next"]
        session.insert(schema.findings, [row for row in rows if row[0] >= known])
        session.insert(schema.findings, [row for row in rows if row[0] < known], replace)
        new = {row[_BUCKET] for row in rows if row[0] >= known}
        session.insert(schema.buckets, [(bucket, *self.started) for bucket in new], _widen)
        missing = session.absent(schema.groups.c.grp, self.groups)
        session.insert(schema.groups, [self.groups[group] for group in missing])
        session.insert(schema.rollups, self._rollups(rows), _add_up)
        blocks.write(session, self.contents)
        session.head["next"] = self.next


def _is_later(when: int, changed: int, now: int) -> bool:
    return when > changed or when <= now < changed


def apply(session: Session, entries: Sequence[Entry], now: int) -> list[Finding]:
    """Return the findings that a backfill has closed just now."""
    keys = {f.id: key_of(f.id) for entry in entries for f in entry.raised}
    keys |= {f.id: key_of(f.id) for entry in entries for f, _ in entry.resolved}
    started = min(entry.earliest for entry in entries), max(entry.latest for entry in entries)
    changes = _Changes(session, set(keys.values()), started)
    if session.head["evicted_until"] > now + 1:
        session.head["evicted_until"] = min(now, *(round(e.wall_time * SECOND) for e in entries))
    rows, evicted_until, backfilled = changes.rows, session.head["evicted_until"], []
    for entry in entries:
        when, skeleton = round(entry.wall_time * SECOND), (entry.skeleton, entry.spans)
        for finding, by in entry.resolved:
            row = rows.get(keys[finding.id])
            if row is not None and not row[_RESOLVED] and _is_later(when, row[_CHANGED], now):
                changes.change(row, finding, max(when, row[_SEEN]), skeleton, by)
                if by == "backfill":
                    backfilled.append(finding)
        for finding in entry.raised:
            key = keys[finding.id]
            if (row := rows.get(key)) is None:
                if when >= evicted_until:
                    changes.add(key, finding, when, skeleton)
            elif row[_RESOLVED] and _is_later(when, row[_CHANGED], now):
                changes.change(row, finding, when, skeleton, None)
    changes.save(session)
    return backfilled
