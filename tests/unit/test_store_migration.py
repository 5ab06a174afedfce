"""Stores of version 1, which 0.1.0 wrote. The integration tests run these on PostgreSQL too."""

import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
import zstandard
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from msgspec import structs

from spanguard.model.owners import Who
from spanguard.server.limiter import ResourceLimiter
from spanguard.spool.folder import Folder
from spanguard.store import schema
from spanguard.store.journal import encode
from spanguard.store.migrations import from_version_1
from spanguard.store.records import HOUR, SECOND, Filters, StoreError, as_resolved, to_record
from tests.support.rig import Rig
from tests.unit import test_store
from tests.unit.test_store import (
    EARLY,
    LATE,
    NOW,
    finding,
    on_disk,
    raised,
    run_for,
    totals_of,
    write,
)

place, clock, open_store = test_store.place, test_store.clock, test_store.open_store

AT = NOW * SECOND
AGENT = ("shop", "planner")
# The first block is partly evicted.
FIRST = 5
# Each table's key, integer columns and binary columns.
TABLES = {
    "head": ("id", "id version first next evicted_until backfill_replica backfill_until", ""),
    "findings": (
        "number",
        "number bucket key grp trace call seen opens closes changed resolved resolution",
        "",
    ),
    "buckets": ("bucket", "bucket earliest latest", ""),
    "blocks": ("block", "block", "findings skeletons"),
    "groups": ("grp", "grp", "service agent service_version tool kind severity tenant"),
    "rollups": ("grp bucket", "grp bucket open resolved first last", ""),
    "gaps": ("kind severity", "seen", "kind severity"),
    "hours": ("hour agent", "hour agent", "content"),
    "replicas": ("replica", "replica seen", "totals"),
    "credits": ("replica number", "replica number seen", "findings"),
    "members": ("replica", "replica seen answered stopped", ""),
    "bulletins": ("number", "number replica seen", "content"),
    "posts": ("owner key", "owner key replica seen", "entries"),
}


def rows_of_version_1(count):
    """Every third finding is resolved, and has an outline that differs from the others'."""
    blocks = []
    for start in range(0, count, 32):
        slots = {
            n - start: structs.astuple(finding(n))[:20]
            for n in range(start, min(start + 32, count))
        }
        shared = [
            ((encode(LATE), 4), [slot for slot in slots if (start + slot) % 3 == 0]),
            ((encode(EARLY), 3), [slot for slot in slots if (start + slot) % 3]),
        ]
        blocks.append((start // 32, *(zstandard.compress(encode(p)) for p in (slots, shared))))
    return {
        "head": [(0, 1, FIRST, count, AT + FIRST, 2, AT + 1010 * SECOND)],
        "findings": [
            (n, 0, n, 7, n, n, AT + n, 0, 0, *((0, 0, 0) if n % 3 else (AT + SECOND, 1, 2)))
            for n in range(FIRST, count)
        ],
        "blocks": blocks,
        "gaps": [(AT + SECOND, b"tool_span_unconfirmed", b"info")],
        "hours": [(AT - AT % HOUR - n * HOUR, 9, encode([AGENT, {"lost": 2}])) for n in range(5)],
        "replicas": [(0, AT, b""), (1, AT, encode({AGENT: {"lost": 10}}))],
        "credits": [(1, 4, AT, encode([finding(6)]))],
        "members": [(1, AT, 3, 0)],
        "bulletins": [(3, 1, AT, b"message")],
        "posts": [(n // 3, -n, 1, AT, b"entries") for n in range(7)],
    }


@pytest.fixture
def version_1(place):
    def make(count):
        if isinstance(place, Path):
            engine = sa.create_engine("sqlite://", creator=lambda: sqlite3.connect(place))
        else:
            engine = sa.create_engine(str.replace(place, "://", "+psycopg://"))
        rows = rows_of_version_1(count)
        with engine.begin() as connection:
            if isinstance(place, Path):
                connection.exec_driver_sql("PRAGMA auto_vacuum = 2")
            for name, (key, integers, binary) in TABLES.items():
                columns = schema.columns(schema.INTEGER, integers)
                columns += schema.columns(sa.LargeBinary, binary)
                primary = sa.PrimaryKeyConstraint(*key.split())
                table = sa.Table(f"spanguard_{name}", sa.MetaData(), *columns, primary)
                table.create(connection)
                if name in rows:
                    named = [dict(zip(table.c.keys(), row, strict=True)) for row in rows[name]]
                    connection.execute(table.insert(), named)
        engine.dispose()

    return make


class TestMigration:
    @pytest.mark.parametrize("old", [False, True])
    def test_the_migrated_schema_is_the_declared_one(self, open_store, version_1, old):
        if old:
            version_1(40)
        with open_store().database.reading() as session:
            options = {"version_table": "spanguard_migrations"}
            context = MigrationContext.configure(session.connection, opts=options)
            assert compare_metadata(context, schema.metadata) == []
            assert context.get_current_revision() == str(schema.VERSION)
            inspector = sa.inspect(session.connection)
            for name, table in schema.metadata.tables.items():
                key = inspector.get_pk_constraint(name)["constrained_columns"]
                assert key == table.primary_key.c.keys()
            # What 0.1.0 asks at the start of each transaction.
            asked = f"SELECT {TABLES['head'][1].replace(' ', ', ')} FROM spanguard_head"
            assert session.execute(sa.text(asked)).one().version == schema.VERSION

    def test_everything_is_kept_though_each_step_is_interrupted(
        self, open_store, version_1, monkeypatch
    ):
        version_1(100)
        move_rows, calls = from_version_1.move_rows, []

        def fail_every_other_time(session):
            calls.append(more := move_rows(session))
            if more and len(calls) % 2:
                raise OSError("interrupted")
            return more

        monkeypatch.setattr(from_version_1, "_BLOCKS_PER_STEP", 1)
        monkeypatch.setattr(from_version_1, "_ROWS_PER_STEP", 4)
        monkeypatch.setattr(from_version_1, "move_rows", fail_every_other_time)
        store = open_store()
        for _ in range(21):
            with pytest.raises(StoreError, match="interrupted"):
                store.page(Filters(), 1)
        found = store.page(Filters(), 1000).findings[::-1]
        outlines = store.outlines(found)
        assert [(to_record(f), f.first_seen) for f in found] == [
            (finding(n), AT + n) for n in range(FIRST, 100)
        ]
        assert [(f.status, f.resolved_at, f.resolved_by, outlines[f.number]) for f in found] == [
            ("open", None, None, (EARLY, 3))
            if n % 3
            else ("resolved", AT + SECOND, "backfill", (LATE, 4))
            for n in range(FIRST, 100)
        ]
        (group,) = store.summary(Filters(), 9).groups
        assert (group.tool, group.open, group.resolved) == ("search", 63, 32)
        assert store.lost_calls(["call_7"], (AT, AT + SECOND), 9) == [found[2]]
        assert [store.page(Filters(since=AT + n * SECOND), 1).sampled for n in (1, 2)] == [
            True,
            False,
        ]
        assert totals_of(store, {Who(*AGENT): {"lost": 11}})["lost"] == 11
        assert store.uncounted_resolutions(3) == [(4, [as_resolved(finding(6), "backfill", 0)])]
        assert not store.lease_backfill(10)
        old = rows_of_version_1(100)
        with store.database.reading() as session:
            assert session.state["expiry_clock"] == AT
            fleet = schema.members, schema.sync_messages, schema.index_entries
            for table, name in zip(fleet, ("members", "bulletins", "posts"), strict=True):
                assert sorted(map(tuple, session.execute(table.select()))) == sorted(old[name])
        write(store, raised(0, finding(1), finding(6), finding(7)), raised(2, finding(100)))
        assert (on_disk(store), store.finding(finding(6).id).status) == (96, "resolved")


def test_migrated_findings_are_not_evicted_for_having_grown(open_store, version_1, place, clock):
    size, chance = 4 * 2**20, random.Random(0)
    version_1(8000)
    assert place.stat().st_size < size // 2
    store = open_store(size=size)
    write(store, *(raised(2, finding(n)) for n in range(8000, 8200)))
    run_for(clock, 1, store)
    assert on_disk(store) == 8200 - FIRST
    assert place.stat().st_size > size
    write(
        store, *(raised(3, finding(n), outline=chance.randbytes(4000)) for n in range(9000, 9800))
    )
    assert sum(path.stat().st_size for path in place.parent.iterdir()) <= size


def test_a_store_that_is_over_its_share_leaves_spans_their_room(tmp_path):
    with closing(Folder(str(tmp_path))) as folder:
        limiter = ResourceLimiter(Rig(tmp_path, disk_limit="16MiB").pipeline, folder, 3)
        free = []
        for size in (4 * 2**20, 20 * 2**20):
            folder.findings.write_bytes(bytes(size))
            limiter.measure()
            free.append(limiter.disk_free)
    assert free[0] == free[1] > 0
