import random
import re
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from msgspec import structs

from spanguard.model.findings import Finding
from spanguard.model.outline import SpanOutline
from spanguard.model.owners import Who
from spanguard.settings.load import SettingError
from spanguard.store import location, schema
from spanguard.store.findings import Store
from spanguard.store.journal import JournalEntry, decode_entries, encode
from spanguard.store.overview import Choice
from spanguard.store.records import (
    HOUR,
    SECOND,
    Filters,
    FindingRecord,
    Limits,
    StoreError,
    as_resolved,
    to_record,
)
from tests.support.rig import Rig, findings
from tests.support.shapes import one_call, trace

NOW = 1_790_000_000
DAY = 86400
API_DOC = Path(__file__).parents[2] / "docs/page.md"
(LOST,) = map(to_record, findings(trace(one_call(spanned=False))))
EARLY, LATE = ([SpanOutline(b"1", b"", name, "agent", 1, 2, "", "")] for name in ("early", "late"))


def finding(number, **fields):
    chance = random.Random(number)
    ids = {"id": chance.randbytes(12).hex(), "trace_id": chance.randbytes(16).hex()}
    ids |= {"cause_evidence": None}
    return structs.replace(LOST, **ids | {"call_id": f"call_{number}"} | fields)


def raised(at, *found, outline=None):
    return JournalEntry(NOW + at, list(found), [], outline or encode(EARLY), 3)


def resolved(at, found, by="late_span"):
    return JournalEntry(NOW + at, [], [(found, by)], encode(LATE), 4)


def write(store, *entries, counted=0):
    store.write([encode(list(entries))], counted)


def totals_of(store, own=None):
    (agent,) = store.overview(Choice(Filters()), own or {}, {}).agents
    return agent.total


def listed(store, **filters):
    found, before = [], None
    while True:
        page = store.page(Filters(**filters), 7, before)
        found += page.findings
        if not (before := page.next_cursor):
            return found


def states(store):
    return [(s.call_id, s.resolved_by) for s in listed(store)]


def on_disk(store, table=schema.findings):
    with store.database.reading() as session:
        return len(session.execute(table.select()).all())


def run_for(clock, hours, *stores):
    for _ in range(hours):
        clock[0] += 3600
        for store in stores:
            while store.enforce_limits():
                pass


@pytest.fixture
def place(tmp_path):
    return tmp_path / "findings.db"


@pytest.fixture
def clock():
    """The true time, and the seconds by which the wall clock is ahead of it."""
    return [NOW + 1000, 0]


@pytest.fixture
def open_store(place, clock):
    opened = []

    def make(*, most=10**6, size=2**29, replica=1):
        limits = Limits(DAY * SECOND, most, size)
        opened.append(Store(place, limits, replica, lambda: sum(clock), lambda: clock[0]))
        return opened[-1]

    yield make
    for store in opened:
        store.close()


class TestOnAnyDatabase:
    """The integration tests run these on PostgreSQL too."""

    def test_a_finding_comes_back_as_it_went_in(self, open_store):
        store = open_store()
        odd = finding(1, service="a'%s?", agent=None, tool="⚙", tenant="t", evidence={"a": "\0"})
        write(store, raised(1, odd), raised(2, finding(3, trace_id=odd.trace_id)))
        stored = store.finding(odd.id)
        assert to_record(stored) == odd
        assert structs.astuple(stored)[-5:] == (0, (NOW + 1) * SECOND, "open", None, None)
        assert store.outlines([stored]) == {0: (EARLY, 3)}
        assert listed(store, labels={"service": [odd.service]}, trace_id=odd.trace_id) == [stored]
        assert store.finding(odd.id[:16] + "0" * 8) is None

    def test_nul_is_replaced_and_still_found(self, open_store):
        write(store := open_store(), raised(1, finding(1, service="a\0b", call_id="c\0")))
        (stored,) = listed(store, labels={"service": ["a\0b"]})
        assert (stored.service, stored.call_id) == ("a\ufffdb", "c\ufffd")
        assert listed(store, call_id="c\0") == store.lost_calls(["c\0"], None, 9) == [stored]

    def test_an_outline_and_a_group_last_as_long_as_a_finding_has_them(self, open_store):
        store, one, two = open_store(), finding(1), finding(2)
        counts = []
        renamed = structs.replace(two, tool="other")
        for entry in (raised(1, one, two), resolved(2, one), resolved(3, renamed), raised(4, two)):
            write(store, entry)
            counts.append((on_disk(store, schema.outlines), on_disk(store, schema.groups)))
        assert counts == [(1, 1), (2, 1), (2, 2), (2, 1)]

    def test_the_queries_in_the_docs_run(self, open_store):
        write(store := open_store(), raised(1, finding(1), finding(2)), resolved(2, finding(2)))
        queries = re.findall(r"```sql\n(.*?)```", API_DOC.read_text(), re.S)
        with store.database.reading() as session:
            answers = [session.execute(sa.text(query)).all() for query in queries]
        assert answers == [[("shop", "search", 1)]]

    def test_a_replay_changes_nothing_but_a_later_raise_reopens(self, open_store):
        store, one, two = open_store(), finding(1), finding(2)
        history = [raised(1, one, two), resolved(2, one), resolved(3, two), raised(4, two)]
        for entry in history:
            write(store, entry)
        before = listed(store), store.summary(Filters(), 9), store.outlines(listed(store))
        assert states(store) == [("call_2", None), ("call_1", "late_span")]
        assert before[2] == {0: (LATE, 4), 1: (EARLY, 3)}
        for replay in (history, history[1:3], history[:1]):
            write(store, *replay)
            assert (
                listed(store),
                store.summary(Filters(), 9),
                store.outlines(listed(store)),
            ) == before

    def test_queries_agree_with_a_plain_list(self, open_store):
        chance, store, model = random.Random(0), open_store(most=150), {}
        for step in range(1, 60):
            entries = []
            for number in range(step * 5, step * 5 + 5):
                labels = {name: chance.choice("xy") for name in ("agent", "tool", "tenant")}
                # Replicas write a little out of order.
                at = step * 10 + chance.randrange(40)
                model[number] = [finding(number, **labels), at, "open"]
                entries.append(raised(at, model[number][0]))
            closing_one = model[chance.choice(list(model))]
            closing_one[2] = "resolved"
            write(store, *entries, resolved(900, closing_one[0]))
        kept = list(model.items())[-150:]
        for _ in range(40):
            labels = {name: [chance.choice("xy")] for name in ("agent", "tenant")}
            labels = dict(chance.sample(list(labels.items()), chance.randrange(3)))
            since, until = sorted(chance.sample(range(200, 700), 2))
            status = chance.choice([None, "open", "resolved"])
            expected = [
                (at, number, f, state)
                for number, (f, at, state) in kept
                if since <= at < until
                and status in (None, state)
                and all(getattr(f, name) in values for name, values in labels.items())
            ]
            times = {"since": (NOW + since) * SECOND, "until": (NOW + until) * SECOND}
            filters = {"labels": labels, "status": status, **times}
            found = [to_record(stored) for stored in listed(store, **filters)]
            assert found == [f for _, _, f, _ in sorted(expected, reverse=True)]
            sums = Counter()
            for group in store.summary(Filters(**filters), 99).groups:
                sums[group.agent, group.tool, "open"] += group.open
                sums[group.agent, group.tool, "resolved"] += group.resolved
            assert sums == Counter((f.agent, f.tool, state) for _, _, f, state in expected)

    def test_the_oldest_are_evicted_for_good_and_that_is_said(self, open_store):
        store = open_store(most=100)
        entries = [raised(number, finding(number)) for number in range(300)]
        for _ in range(2):
            write(store, *entries)
            assert states(store) == [(f"call_{n}", None) for n in range(299, 199, -1)]
        assert store.page(Filters(), 1).sampled
        assert not store.page(Filters(since=(NOW + 200) * SECOND), 1).sampled

    def test_sampling_is_said_where_it_matters(self, open_store):
        store = open_store()
        store.note_unstored({("shop", "tool_span_unconfirmed", "info"): NOW + 5})
        assert not store.summary(Filters(labels={"service": ["other"]}), 1).sampled
        assert store.summary(Filters(), 1).sampled
        assert not store.summary(Filters(labels={"kind": ["tool_span_lost"]}), 1).sampled
        assert not store.summary(Filters(since=(NOW + 6) * SECOND), 1).sampled

    def test_nothing_outlasts_the_retention(self, open_store, clock):
        store = open_store()
        write(
            store, raised(1, finding(1)), raised(500, finding(2)), resolved(501, LOST, "backfill")
        )
        store.record_totals({Who("shop"): {"matched": 1}}, {})
        store.enforce_limits()
        clock[0] = NOW + DAY + 100
        assert states(store) == [("call_2", None)]
        assert not store.page(Filters(), 1).sampled
        clock[0] += DAY
        assert not store.enforce_limits()
        with store.database.reading() as session:
            rows = [
                row for t in schema.metadata.sorted_tables for row in session.execute(t.select())
            ]
            assert [row[0] for row in rows] == [0], "only the store's state stays"
        write(store, raised(2 * DAY, finding(3)))
        assert states(store) == [("call_3", None)]

    @pytest.mark.parametrize("days", [8, 3650])
    @pytest.mark.parametrize("how", ["running", "restarting", "first start", "fleet"])
    def test_a_clock_that_jumps_ahead_and_back_erases_nothing(self, open_store, clock, how, days):
        store, agent = open_store(), Who("shop")
        write(store, raised(1, finding(1)))
        store.record_totals({agent: {"lost": 1}}, {})
        if how != "first start":
            store.enforce_limits()
        clock[1] = days * DAY
        others = [open_store(replica=n) for n in range(2, 6) if how == "fleet"]
        for _ in range(4):
            store = store if how in ("running", "fleet") else open_store()
            write(store, raised(days * DAY, finding(2)))
            store.record_totals({agent: {"lost": 2}}, {})
            run_for(clock, 2, store, *others)
        clock[1] = 0
        run_for(clock, 1, store)
        assert states(store) == [("call_2", None), ("call_1", None)]
        assert totals_of(store)["lost"] == 2

    def test_after_a_long_downtime_the_old_is_hidden_at_once_and_deleted_soon(
        self, open_store, clock
    ):
        write(store := open_store(), raised(1, finding(1)))
        store.enforce_limits()
        clock[0] += 300 * DAY
        write(store := open_store(), raised(300 * DAY + 1000, finding(2)))
        assert states(store) == [("call_2", None)]
        for expected in (1, 0):
            for _ in range(13):
                (store := open_store()).enforce_limits()
                run_for(clock, 1, store)
                store.close()
            assert on_disk(store) == expected

    def test_a_finding_dated_in_the_future_expires_with_the_next(self, open_store, clock):
        write(store := open_store(), raised(1, finding(1)), raised(3650 * DAY, finding(2)))
        write(store, raised(1000 + 3600, finding(3)))
        run_for(clock, 24, store)
        assert on_disk(store) == 2
        run_for(clock, 2, store)
        assert on_disk(store) == 0

    def test_what_a_fast_clock_wrote_holds_up_no_later_change(self, open_store, clock):
        store, one, two, ahead = open_store(most=100), finding(1), finding(2), 8 * DAY
        clock[1] = ahead
        write(store, *(raised(ahead + n, finding(n)) for n in range(10, 210)))
        write(store, raised(ahead + 300, one, two), resolved(ahead + 301, one))
        write(store, resolved(ahead + 302, two), raised(ahead + 303, two))
        assert store.lease_backfill(10)
        clock[1] = 0
        for _ in range(2):
            write(store, raised(400, one), resolved(401, two), raised(402, finding(3)))
            expected = {"call_1": None, "call_2": "late_span", "call_3": None}
            assert expected.items() <= dict(states(store)).items()
        assert open_store(replica=2).lease_backfill(10)

    def test_a_backfill_is_kept_for_one_replica_until_it_is_counted(self, open_store):
        first, second, one = open_store(replica=1), open_store(replica=2), finding(1)
        write(first, raised(1, one))
        for store in (second, first, second):
            write(store, resolved(2, one, "backfill"), counted=7)
        assert first.uncounted_resolutions(0) == []
        counted = as_resolved(one, "backfill", (NOW + 1) * SECOND)
        assert (
            second.uncounted_resolutions(7) == second.uncounted_resolutions(7) == [(8, [counted])]
        )
        assert second.uncounted_resolutions(8) == []

    def test_one_replica_backfills_at_a_time(self, open_store, clock):
        first, second = open_store(replica=1), open_store(replica=2)
        assert [first.lease_backfill(10), second.lease_backfill(10)] == [True, False]
        clock[0] += 11
        assert [second.lease_backfill(10), first.lease_backfill(0)] == [True, False]
        assert [second.lease_backfill(0), first.lease_backfill(10)] == [True, True]

    def test_counters_add_up_over_replicas_hours_and_repeats(self, open_store, clock):
        first, second, agent = open_store(replica=1), open_store(replica=2), Who("shop", "a\0")
        hour = clock[0] * SECOND // HOUR * HOUR

        def totals(lost, since=1):
            return {agent: {"lost": lost, "since": since, "last_run": lost}}

        for _ in range(2):
            first.record_totals(totals(5), {})
        # What a replica had counted before it met this store belongs to no known hour.
        second.record_totals(totals(102), totals(100))
        clock[0] += 3600
        first.record_totals(totals(6), {})
        (found,) = first.overview(Choice(Filters()), totals(10, since=2), {}).agents
        assert found.who == Who("shop", "a\ufffd")
        assert found.total == {"lost": 18, "last_run": 102}
        assert {at: counts["lost"] for at, counts in found.hours.items()} == {
            hour: 7,
            hour + HOUR: 11,
        }

    def test_a_newer_store_is_refused_on_opening_and_while_open(self, open_store):
        with (store := open_store()).database.writing() as session:
            session.state["version"] += 1
        for refusing in (store, open_store()):
            with pytest.raises(StoreError, match=r"schema version 3.*upgrade spanguard"):
                refusing.enforce_limits()


def test_the_file_and_its_log_stay_within_their_size(open_store, place):
    chance, size = random.Random(0), 4 * 2**20

    def used():
        return sum(path.stat().st_size for path in place.parent.iterdir())

    def flood(store, numbers):
        write(store, *(raised(n / 9, finding(n), outline=chance.randbytes(4000)) for n in numbers))

    with closing(open_store()) as roomy:
        flood(roomy, range(1500))
    assert used() > size
    store = open_store(size=size)
    for start in range(1500, 3000, 100):
        flood(store, range(start, start + 100))
        assert used() <= size
    (group,) = store.summary(Filters(), 1).groups
    assert group.open > 400
    assert store.page(Filters(), 1).findings[0].call_id == "call_2999"


def test_a_damaged_file_is_named_and_replaced_once_it_is_gone(open_store, place):
    place.write_bytes(b"not a database" * 1000)
    store = open_store()
    with pytest.raises(StoreError, match=r"findings\.db: file is not a database; delete"):
        write(store, raised(1, finding(1)))
    place.unlink()
    store.write([b"\xc1 a damaged journal row", encode([raised(1, finding(1))])])
    assert states(store) == [("call_1", None)]


def test_a_failed_write_leaves_nothing_behind(open_store, place):
    store = open_store()
    store.enforce_limits()
    refuse = "BEFORE INSERT ON spanguard_findings BEGIN SELECT raise(ABORT, 'full'); END"
    with closing(sqlite3.connect(place)) as other:
        other.execute(f"CREATE TRIGGER refuse {refuse}")
        with pytest.raises(StoreError, match="full"):
            write(store, raised(1, finding(1)))
    assert store.summary(Filters(), 1).groups == listed(store) == []


def test_the_journal_orders_its_entries_and_remembers_what_it_left_out(monkeypatch):
    monkeypatch.setattr("spanguard.store.journal._MAX_UNSAVED", 1000)
    rig = Rig()
    for call in ("c1", "c2", "c3", "c4"):
        rig.send(trace(one_call(spanned=False, call=call)))
    rig.wait(60)
    first, second = (round(entry.wall_time * SECOND) for entry in rig.entries())
    journal = rig.pipeline.journal
    assert first < second
    assert list(journal.unstored) == [("shop", "tool_span_lost", "error")]
    journal.taken(journal.waiting(2**20), dict(journal.unstored))
    rig.wait(1)
    assert (journal.is_ahead, journal.size, rig.entries()) == (False, 0, [])


def test_the_journal_follows_a_clock_that_is_set_right():
    rig = Rig()
    for at in (8 * DAY, 10, 5):
        rig.pipeline.journal.append(raised(at, finding(1)))
    rig.wait(1)
    assert [round(entry.wall_time - NOW) for entry in rig.entries()] == [8 * DAY, 10, 10]


def test_the_store_keeps_every_field_of_a_finding():
    assert {*FindingRecord.__struct_fields__, "raised_at"} == set(Finding.__struct_fields__)


def test_a_journal_entry_of_the_first_release_decodes():
    released = [NOW, [structs.asdict(LOST)], [], encode(EARLY), 3, NOW, NOW]
    assert decode_entries(encode([released])) == [raised(0, LOST)]


@pytest.mark.parametrize(
    "url", ["mysql://u:hunter2@h/d", "postgresql://u:a@hunter2@h/d", "postgres://u:hunter2/a@h/d"]
)
def test_a_wrong_url_is_refused_without_being_shown(url):
    with pytest.raises(SettingError, match="--store") as caught:
        location.postgres_url(url)
    assert "hunter2" not in str(caught.value)


def test_a_missing_driver_names_the_extra(monkeypatch):
    monkeypatch.setattr(location, "find_spec", lambda name: None)
    with pytest.raises(SettingError, match="`postgres` extra"):
        location.postgres_url("postgres://h/d")
