"""Moves the rows of version 1 into the tables of version 2, a few in each transaction.

Rows are deleted as they are moved, so SQLite reuses their space, and a restart goes on from there.
"""

from collections.abc import Callable, Sequence
from typing import Any, Final

import msgspec
import sqlalchemy as sa
import zstandard

from spanguard.model.owners import Who
from spanguard.store import counters
from spanguard.store.records import FindingRecord, labels_of
from spanguard.store.schema import digest
from spanguard.store.session import Session

# Version 1 kept the content of 32 findings in each block, as arrays in this order.
FIELDS: Final = (
    "id kind severity trace_id span_id run_span_id service agent tool call_id message evidence "
    "other_trace_id tenant namespace environment service_version instance scope scope_version"
)
_RESOLUTIONS: Final = ("late_span", "reclassified", "backfill", "rule")
_BLOCKS_PER_STEP: Final = 32
_ROWS_PER_STEP: Final = 2048


def _hourly_counts(rows: Sequence[Any]) -> counters.ByHour:
    """Version 1 counted no findings, and put a resolution in the hour in which it was made."""
    found: counters.ByHour = {}
    for row in rows:
        (service, agent), counts = msgspec.msgpack.decode(row.content)
        counts["missing"] = counts.get("lost", 0) + counts.get("detached", 0)
        counts["error"] = max(counts["missing"], counts.get("runs/violated/", 0))
        counts["undone/missing"] = counts["undone/error"] = counts.pop("resolved", 0)
        found[Who(service, agent), row.hour] = counts
    return found


# Each old table's new name, and what becomes of a row.
_MOVES: Final[dict[str, tuple[str, Callable[[Any], Sequence[Any]]]]] = {
    "gaps": (
        "unstored_findings",
        lambda row: (row.seen, "", row.kind.decode(), row.severity.decode()),
    ),
    "replicas": ("replica_totals", tuple),
    "credits": ("uncounted_backfills", tuple),
    "members": ("fleet_members", tuple),
    "bulletins": ("sync_messages", tuple),
    "posts": ("index_entries", tuple),
}


def _table(session: Session, name: str) -> sa.Table:
    return sa.Table(f"spanguard_{name}", sa.MetaData(), autoload_with=session.connection)


def _take(session: Session, name: str, count: int) -> Sequence[Any]:
    """Remove a table's first rows and return them. Drop the table if it has none."""
    table = _table(session, name)
    key = list(table.primary_key)
    if rows := session.execute(table.select().order_by(*key).limit(count)).all():
        last = tuple(rows[-1]._mapping[column] for column in key)
        session.execute(table.delete().where(sa.tuple_(*key) <= last))
    else:
        table.drop(session.connection)
    return rows


def _move_findings(session: Session, blocks: Sequence[Any]) -> None:
    contents, outline_of = {}, {}
    for block, *packed in blocks:
        slots, shared = (msgspec.msgpack.decode(zstandard.decompress(part)) for part in packed)
        for (spans, count), users in shared:
            for slot in users:
                contents[block * 32 + slot] = dict(zip(FIELDS.split(), slots[slot], strict=True))
                outline_of[block * 32 + slot] = block * 32 + users[0], count, spans
    old = _table(session, "v1_findings")
    rows, groups, outlines = [], set(), set()
    for row in session.execute(old.select().where(old.c.number <= max(contents))).all():
        content, outline = contents[row.number], outline_of[row.number]
        cause = "unknown" if content["severity"] == "error" else None
        labels = labels_of(FindingRecord(**content, cause=cause))
        content |= {"cause": cause, "cause_evidence": None, "owner": "{}"}
        groups.add((group := digest(repr(labels).encode()), *labels))
        outlines.add(outline)
        evidence = content["evidence"]
        gap = (int(evidence.get(f"gap_{e}_unix_nano", 0)) // 1000 or None for e in ("start", "end"))
        resolved = row.changed, _RESOLUTIONS[row.resolution], "resolved"
        status = resolved if row.resolved else (None, None, "open")
        content["evidence"] = msgspec.json.encode(evidence).decode()
        start = row.number, group, outline[0], row.seen, row.changed
        rows.append((*start, *gap, *status, *content.values()))
    session.execute(old.delete().where(old.c.number <= max(contents)))
    session.insert(_table(session, "finding_groups"), groups, "keep")
    session.insert(_table(session, "trace_outlines"), sorted(outlines))
    session.insert(_table(session, "findings"), rows)


def move_rows(session: Session) -> bool:
    """Return whether anything was left to do."""
    exists = sa.inspect(session.connection).has_table
    if not exists("spanguard_blocks"):
        return False
    for old, (new, convert) in _MOVES.items():
        if exists(f"spanguard_{old}"):
            rows = _take(session, old, _ROWS_PER_STEP)
            session.insert(_table(session, new), [*map(convert, rows)], "keep")
            return True
    if exists("spanguard_hours"):
        counters.add_by_hour(session, _hourly_counts(_take(session, "hours", _ROWS_PER_STEP)))
        return True
    if blocks := _take(session, "blocks", _BLOCKS_PER_STEP):
        _move_findings(session, blocks)
        return True
    _table(session, "v1_findings").drop(session.connection)
    state = _table(session, "store_state")
    row = session.execute(state.select()).one()
    growth = max(0, session.bytes_used() - row.migration_growth)
    each = growth // max(1, row.next_number - row.first_number) + 1
    session.execute(state.update().values(migration_growth=each))
    return True
