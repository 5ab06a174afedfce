"""Create the tables, in an empty database or beside those of version 1."""

import sqlalchemy as sa
from alembic import op

from spanguard.store.migrations.from_version_1 import FIELDS
from spanguard.store.schema import INTEGER, columns
from spanguard.store.session import Session

revision = "2"
down_revision = None

_WHO = "service agent environment namespace tenant owner"
_COUNTED = (
    "start agent_id ok violated inconclusive calls missing covered uncovered unproven errors "
    "warnings accepted unaccounted_ms last_run"
)
# The primary key, then the integer, text and binary columns.
_TABLES = {
    "store_state": (
        "id",
        "id version first_number next_number evicted_until backfill_replica backfill_until "
        "expiry_clock migrated_until migration_growth",
        "",
        "",
    ),
    "findings": (
        "number",
        "number group_id outline_id first_seen changed_at gap_start gap_end resolved_at",
        f"resolved_by status {FIELDS} cause cause_evidence owner",
        "",
    ),
    "finding_groups": ("id", "id", f"{_WHO} service_version tool kind severity cause", ""),
    "trace_outlines": ("id", "id span_count", "", "spans"),
    "unstored_findings": ("service kind severity", "last_seen", "service kind severity", ""),
    "agents": ("id", "id", _WHO, ""),
    "hourly_counts": ("start agent_id", _COUNTED, "counts", ""),
    "daily_counts": ("start agent_id", _COUNTED, "", ""),
    "replica_totals": ("replica", "replica written_at", "", "totals"),
    "uncounted_backfills": ("replica number", "replica number written_at", "", "findings"),
    "fleet_members": ("replica", "replica last_seen answered stopped", "", ""),
    "sync_messages": ("number", "number replica written_at", "", "content"),
    "index_entries": (
        "trace_hash key_hash",
        "trace_hash key_hash replica written_at",
        "",
        "entries",
    ),
}
_OPTIONAL_IN_FINDINGS = (
    "gap_start gap_end resolved_at resolved_by run_span_id agent tool call_id other_trace_id "
    "tenant namespace environment service_version instance scope scope_version cause cause_evidence"
)
_INDEXES = {
    "findings_by_time": "first_seen number group_id status",
    "findings_by_group": "group_id status first_seen number",
    "findings_by_id": "id",
    "findings_by_trace": "trace_id",
    "findings_by_call": "call_id gap_end gap_start",
    "findings_by_outline": "outline_id",
    "hourly_counts_by_agent": "agent_id start",
    "index_entries_by_key": "key_hash",
    "index_entries_by_time": "written_at",
}


def upgrade() -> None:
    session, state = Session(op.get_bind()), [0] * 10
    if sa.inspect(session.connection).has_table("spanguard_head"):
        # Version 1 starts each transaction with this table, so renaming it waits for them all.
        op.rename_table("spanguard_head", "spanguard_v1_head")
        op.rename_table("spanguard_findings", "spanguard_v1_findings")
        clock = "coalesce((SELECT seen FROM spanguard_replicas WHERE replica = 0), 0)"
        # Until all rows are moved, `migration_growth` holds the size before.
        old = f"SELECT *, {clock}, next, {session.bytes_used()} FROM spanguard_v1_head"
        state = list(session.execute(sa.text(old)).one())
        op.execute("DELETE FROM spanguard_replicas WHERE replica = 0")
        for name in ("v1_head", "buckets", "groups", "rollups"):
            op.drop_table(f"spanguard_{name}")
    tables = {}
    for name, (key, integers, texts, binary) in _TABLES.items():
        parts = (
            columns(INTEGER, integers) + columns(sa.Text, texts) + columns(sa.LargeBinary, binary)
        )
        for column in parts:
            column.nullable = name == "findings" and column.name in _OPTIONAL_IN_FINDINGS.split()
        primary = sa.PrimaryKeyConstraint(*key.split(), name=f"spanguard_{name}_key")
        tables[name] = op.create_table(f"spanguard_{name}", *parts, primary)
    for name, indexed in _INDEXES.items():
        op.create_index(f"spanguard_{name}", f"spanguard_{name.split('_by_')[0]}", indexed.split())
    some = sa.text("other_trace_id IS NOT NULL")
    name, indexed = "spanguard_findings_by_other_trace", "other_trace_id"
    op.create_index(name, "spanguard_findings", [indexed], sqlite_where=some, postgresql_where=some)
    session.insert(tables["store_state"], [state])
    if evicted_until := state[4]:
        session.insert(tables["unstored_findings"], [(evicted_until - 1, "", "", "")])
    # A replica of 0.1.0 reads these columns, sees a newer version, and asks to be upgraded.
    op.execute(
        "CREATE VIEW spanguard_head AS SELECT id, version, first_number AS first, next_number AS "
        "next, evicted_until, backfill_replica, backfill_until FROM spanguard_store_state"
    )
