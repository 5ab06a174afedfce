"""The tables. A change to them, or to what is encoded in them, takes a new version in `migrations`.

Times are microseconds since the epoch, and binary columns hold MessagePack.
"""

from hashlib import blake2b
from typing import Any, Final, get_args

import sqlalchemy as sa
from msgspec import structs

from spanguard.model.owners import Who
from spanguard.store.records import LABELS, Figures, FindingRecord, StoreError

VERSION: Final = 2
metadata: Final = sa.MetaData()
# Only a key of exactly this type is SQLite's row id.
INTEGER: Final = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def columns(kind: Any, names: str, *, nullable: bool = False) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=nullable, autoincrement=False) for name in names.split()]


def _table(name: str, key: str, integers: str, texts: str = "", binary: str = "") -> sa.Table:
    parts = (
        *columns(INTEGER, integers),
        *columns(sa.Text, texts),
        *columns(sa.LargeBinary, binary),
    )
    return sa.Table(f"spanguard_{name}", metadata, *parts, sa.PrimaryKeyConstraint(*key.split()))


# One row, which every writer locks. The findings from `first_number` to before `next_number` are
# stored. A migration made each of those before `migrated_until` larger by `migration_growth` bytes.
state: Final = _table(
    "store_state",
    "id",
    "id version first_number next_number evicted_until backfill_replica backfill_until "
    "expiry_clock migrated_until migration_growth",
)
# Findings are numbered in the order in which they are stored, and are deleted in that order.
# `changed_at` is when one was last resolved or reopened, and `evidence` and `owner` are JSON.
findings: Final = sa.Table(
    "spanguard_findings",
    metadata,
    *columns(INTEGER, "number group_id outline_id first_seen changed_at"),
    *columns(INTEGER, "gap_start gap_end resolved_at", nullable=True),
    *columns(sa.Text, "resolved_by", nullable=True),
    *columns(sa.Text, "status"),
    *(
        sa.Column(field.name, sa.Text, nullable=type(None) in get_args(field.type))
        for field in structs.fields(FindingRecord)
    ),
    sa.PrimaryKeyConstraint("number"),
    # Lists and summaries are worked out from these two alone, which are far smaller than the rows.
    sa.Index("spanguard_findings_by_time", "first_seen", "number", "group_id", "status"),
    sa.Index("spanguard_findings_by_group", "group_id", "status", "first_seen", "number"),
    sa.Index("spanguard_findings_by_id", "id"),
    sa.Index("spanguard_findings_by_trace", "trace_id"),
    sa.Index(
        "spanguard_findings_by_other_trace",
        "other_trace_id",
        sqlite_where=sa.text("other_trace_id IS NOT NULL"),
        postgresql_where=sa.text("other_trace_id IS NOT NULL"),
    ),
    sa.Index("spanguard_findings_by_call", "call_id", "gap_end", "gap_start"),
    sa.Index("spanguard_findings_by_outline", "outline_id"),
)
# Each combination of labels that a finding has, under a hash of them. An absent label is empty.
groups: Final = _table("finding_groups", "id", "id", " ".join(LABELS))
# Some of a trace's spans as a list of `SpanOutline`, shared by the findings of one journal entry.
outlines: Final = _table("trace_outlines", "id", "id span_count", binary="spans")
# When a finding was last evicted, or counted without being stored. An empty label stands for any.
unstored: Final = _table(
    "unstored_findings", "service kind severity", "last_seen", "service kind severity"
)
agents: Final = _table("agents", "id", "id", " ".join(Who._fields))
# `counts` is JSON, and the other columns are worked out from it.
_COUNTED: Final = " ".join(("start", "agent_id", *Figures._fields))
hourly_counts: Final = _table("hourly_counts", "start agent_id", _COUNTED, "counts")
daily_counts: Final = _table("daily_counts", "start agent_id", _COUNTED)
sa.Index("spanguard_hourly_counts_by_agent", hourly_counts.c.agent_id, hourly_counts.c.start)
# The counters of each replica, as far as the hourly counts include them.
replica_totals: Final = _table("replica_totals", "replica", "replica written_at", binary="totals")
# Findings that a replica's backfills and rules have resolved, until its own counters include them.
backfills: Final = _table(
    "uncounted_backfills", "replica number", "replica number written_at", binary="findings"
)

# A fleet's replicas, with the number of the last message that each has answered.
members: Final = _table("fleet_members", "replica", "replica last_seen answered stopped")
sync_messages: Final = _table("sync_messages", "number", "number replica written_at", "", "content")
# `trace_hash` stands for a replica, a tenant and a trace; `key_hash` for a tenant and an index key.
index_entries: Final = _table(
    "index_entries", "trace_hash key_hash", "trace_hash key_hash replica written_at", "", "entries"
)
sa.Index("spanguard_index_entries_by_key", index_entries.c.key_hash)
sa.Index("spanguard_index_entries_by_time", index_entries.c.written_at)


def digest(content: bytes) -> int:
    return int.from_bytes(blake2b(content, digest_size=8).digest(), signed=True)


def refuse_newer(version: int) -> None:
    if version > VERSION:
        raise StoreError(
            f"it has schema version {version}, and this spanguard uses {VERSION}; upgrade spanguard"
        )
