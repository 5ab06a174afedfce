"""Joins, splits and outages across replicas, on a clock that the test turns."""

import pytest
import sqlalchemy as sa

from spanguard.detector.fleet import member
from spanguard.fleet import tables
from spanguard.fleet.tables import MEMBER_TIMEOUT
from spanguard.otlp.tenants import Tenant
from tests.support.fleet import Fleet
from tests.support.shapes import agent, chat, one_call, span, tool, trace

LOST, UNCONFIRMED, DETACHED = "tool_span_lost", "tool_span_unconfirmed", "tool_span_detached"


@pytest.fixture
def fleet(tmp_path):
    return Fleet(tmp_path, durable=True)


def bare_run(call="c1"):
    return trace(one_call(spanned=False, call=call))


def link_to(spans):
    return [{"trace_id": spans[-1].span.trace_id, "span_id": spans[-1].span.span_id}]


def linked_pair():
    run = bare_run()
    return run, trace(tool(305, 500, "c1", links=link_to(run)))


def open_kinds(fleet):
    return sorted(finding.kind for finding in fleet.open_findings())


class TestJoins:
    def test_a_lost_span_is_raised_and_marked_soon_after_its_grace(self, fleet):
        a, _, _ = fleet
        a.send(bare_run())
        fleet.wait(6)
        assert fleet.raised() == []
        fleet.wait(2.5)
        assert (fleet.raised(), fleet.verdicts()) == ([LOST], {"violated": 1})
        assert a.marks()["invoke_agent planner"]["spanguard.findings"] == [LOST]

    def test_a_detached_span_is_reported_once_and_marked_on_both_sides(self, fleet):
        a, b, _ = fleet
        a.send(bare_run())
        b.send(trace(tool(305, 500, "c1")))
        fleet.wait(12)
        assert fleet.raised() == [DETACHED]
        assert b.marks() == {"execute_tool search": {"spanguard.findings": [DETACHED]}}

    def test_a_linked_span_covers_its_call(self, fleet):
        for replica, spans in zip(fleet, linked_pair(), strict=False):
            replica.send(spans)
        fleet.wait(12)
        assert (fleet.raised(), fleet.verdicts()) == ([], {"ok": 1})

    def test_a_late_entry_resolves_the_finding(self, fleet):
        (a, b, _), (run, linked) = fleet, linked_pair()
        a.send(run)
        fleet.wait(20)
        b.send(linked)
        fleet.wait(3)
        assert a.resolved() == [(LOST, "late_span")]

    def test_tenants_are_not_joined(self, fleet):
        (a, b, _), (run, linked) = fleet, linked_pair()
        a.send(run, Tenant("one", ()))
        b.send(linked + run[:1], Tenant("two", ()))
        fleet.wait(12)
        assert a.raised() == [LOST]

    def test_a_tool_span_under_an_open_parent_is_shared_well_within_the_grace(self, fleet):
        a, b, _ = fleet
        a.send(bare_run())
        fleet.wait(3)
        b.send(trace(span("job", 0, 2000, tool(305, 500, "c1")))[:1])
        fleet.wait(2.5)
        assert fleet.rows()["index_entries"] > 0
        fleet.wait(12)
        assert LOST not in fleet.raised()

    def test_short_whole_healthy_traces_cost_the_database_nothing(self, fleet):
        def statements(busy):
            seen = []
            engine = fleet.database._engine
            sa.event.listen(engine, "before_cursor_execute", note := lambda *a: seen.append(a[2]))
            for _ in range(10):
                for replica in fleet if busy else ():
                    replica.send(trace(span("GET", 0, 950, one_call())) + trace(span("GET", 0, 9)))
                fleet.wait(1)
            sa.event.remove(engine, "before_cursor_execute", note)
            return sorted(seen)

        assert statements(busy=True) == statements(busy=False)
        assert (fleet.verdicts(), fleet.rows()) == (
            {"ok": 30},
            {"index_entries": 0, "sync_messages": 0},
        )


class TestSplits:
    @pytest.mark.parametrize("leaves", [False, True], ids=["stays", "leaves"])
    @pytest.mark.parametrize("way", range(1, 31))
    def test_no_way_of_splitting_a_healthy_run_gives_an_error_or_warning(
        self, tmp_path, way, leaves
    ):
        fleet = Fleet(tmp_path, 2, remember="20s")
        a, b = fleet
        turns = (
            chat(5, 300, calls=["c1"], tokens=(5, 1)),
            chat(505, 950, gets=["c1"], tokens=(9, 2)),
        )
        run = agent(0, 900, *turns, tool(305, 500, "c1"), tokens=(14, 3))
        for number, sent in enumerate(trace(span("GET", 0, 990, run))):
            (b if way >> number & 1 else a).send([sent])
        if leaves:
            b.stop()
        fleet.wait(28, stride=1)
        assert set(fleet.raised()) <= {UNCONFIRMED}
        assert a.flow()[1] + b.flow()[1] == 5

    def test_a_tool_span_on_another_replica_covers_its_call_even_without_ids(self, fleet):
        a, b, _ = fleet
        first, called, *rest = trace(one_call(call=""))
        b.send([called])
        b.stop()
        a.send([first, *rest])
        fleet.wait(12)
        (counts,) = a.pipeline.tally.agents.values()
        assert (fleet.raised(), counts.matched) == ([], 1)
        assert fleet.verdicts() == {"inconclusive/split": 1}

    def test_a_link_on_a_parent_that_went_elsewhere_is_not_missed(self, fleet):
        (a, b, c), run = fleet, bare_run()
        called, job = trace(span("job", 300, 510, tool(305, 500, "c1"), links=link_to(run)))
        for replica, spans in ((a, run), (b, [called]), (c, [job])):
            replica.send(spans)
        fleet.wait_for_good()
        assert set(fleet.raised()) <= {UNCONFIRMED}

    def test_a_backfill_through_another_replica_splits_nothing(self, fleet):
        a, b, _ = fleet
        run = trace(
            agent(0, 900, chat(5, 300, calls=["c1", "c2"]), chat(505, 895, gets=["c1", "c2"]))
        )
        a.send(run)
        fleet.wait(12)
        made = tool(305, 500, "c1", attributes={"spanguard.backfilled": True})
        made.fields["parent_span_id"] = run[-1].span.span_id
        b.send(trace(made, trace_id=run[-1].span.trace_id))
        fleet.wait(12)
        assert (fleet.raised(), a.resolved(), len(b.spans())) == ([LOST, LOST], [], 1)


class TestOutages:
    @pytest.mark.parametrize("restart", [False, True])
    def test_absence_is_unconfirmed_until_the_database_is_back(self, fleet, restart):
        a, b, c = fleet
        for replica in fleet:
            replica.cut_off = True
        run, linked = linked_pair()
        a.send(run + bare_run("c2") + bare_run("c3"))
        b.send(linked)
        c.send(trace(tool(305, 500, "c3")) + trace(tool(305, 500, "c4")))
        fleet.wait(7)
        assert [replica.flow()[2] for replica in fleet] == [0, 0, 0]
        assert fleet.raised() == [UNCONFIRMED] * 3
        assert fleet.verdicts() == {"inconclusive/hop_trouble": 3}
        assert (a.metric("up"), a.metric("waiting_traces")) == (False, 3)
        if restart:
            for replica in fleet:
                replica.crash()
        a.cut_off = c.cut_off = False
        fleet.wait(15)
        assert fleet.raised() == [UNCONFIRMED] * 3
        b.cut_off = False
        fleet.wait(45 if restart else 15)
        assert open_kinds(fleet) == [DETACHED, LOST, "tool_span_orphaned"]
        assert fleet.raised() == sorted(open_kinds(fleet) + [UNCONFIRMED] * 3)

    def test_findings_that_fall_due_one_after_another_all_catch_up(self, fleet):
        a, _, _ = fleet
        a.cut_off = True
        for number in range(40):
            a.send(trace(tool(305, 500, f"call_{number:016}")))
            a.cut_off = number < 25
            fleet.wait(0.5)
        fleet.wait(20)
        assert (len(fleet.open_findings()), a.metric("waiting_traces")) == (40, 0)

    def test_a_replica_that_is_down_with_a_tool_span_causes_no_error(self, fleet):
        (a, b, _), (run, linked) = fleet, linked_pair()
        b.send(linked)
        b.down = True
        a.send(run + bare_run("c2"))
        fleet.wait(6.5 + member.ANSWER_TIMEOUT)
        assert (fleet.raised(), a.flow()[2]) == ([UNCONFIRMED] * 2, 0)
        b.start()
        # Its senders may take as long again to reconnect.
        fleet.wait(18)
        assert LOST not in fleet.raised()
        fleet.wait(14)
        assert (open_kinds(fleet), a.raised().count(LOST)) == ([LOST], 1)

    @pytest.mark.parametrize("cut_off", [False, True])
    def test_a_restart_changes_no_finding_while_the_entries_are_unread(self, fleet, cut_off):
        (a, b, _), run = fleet, bare_run()
        a.send(run)
        b.send(trace(tool(305, 500, "c1")))
        fleet.wait(12)
        a.crash()
        a.cut_off = cut_off
        a.send(run[:1])
        a.wait(1)
        fleet.wait(10)
        a.cut_off = False
        fleet.wait(40)
        assert (fleet.raised(), a.resolved(), a.metric("waiting_traces")) == ([DETACHED], [], 0)

    def test_a_replica_that_never_returns_is_given_up_on(self, tmp_path):
        fleet = Fleet(tmp_path, 2, remember="1h")
        (a, b), (run, linked) = fleet, linked_pair()
        b.send(linked)
        b.down = True
        a.send(run)
        fleet.wait(MEMBER_TIMEOUT + 60, stride=20)
        assert (fleet.raised(), a.metric("replicas")) == ([UNCONFIRMED], 1)
        a.send(bare_run("c2"))
        fleet.wait(9)
        assert open_kinds(fleet) == [LOST, UNCONFIRMED]

    def test_a_lapse_before_a_restart_does_not_cloud_what_follows_it(self, tmp_path):
        fleet = Fleet(tmp_path, 2, remember="1h")
        a, b = fleet
        b.down = True
        fleet.wait(MEMBER_TIMEOUT + 60, stride=20)
        a.start()
        a.send(bare_run())
        fleet.wait(20)
        assert open_kinds(fleet) == [LOST]

    def test_a_replica_that_has_left_is_not_waited_for(self, fleet):
        a, b, _ = fleet
        b.stop()
        a.send(bare_run())
        fleet.wait(9)
        assert (fleet.raised(), a.metric("replicas")) == ([LOST], 2)

    def test_a_replica_that_refuses_requests_does_not_confirm_an_absence(self, fleet):
        (a, b, _), (run, linked) = fleet, linked_pair()
        a.send(run)
        for _ in range(4):
            b.refuse()
            fleet.wait(4)
        b.send(linked)
        fleet.wait(10)
        assert (fleet.raised(), open_kinds(fleet)) == ([UNCONFIRMED], [])

    def test_an_emptied_database_is_filled_again(self, fleet):
        (a, b, _), (run, linked) = fleet, linked_pair()
        b.send(linked)
        fleet.wait(3)
        with fleet.database.writing() as session:
            for table in (tables.index_entries, tables.members, tables.sync_messages):
                session.execute(table.delete())
        a.send(run + bare_run("c2"))
        fleet.wait(20)
        assert (open_kinds(fleet), a.raised().count(LOST)) == ([LOST], 1)


class TestLimits:
    def test_entries_and_what_is_kept_of_them_expire(self, fleet):
        for replica, spans in zip(fleet, linked_pair(), strict=False):
            replica.send(spans)
        fleet.wait(5)
        assert fleet.rows()["index_entries"] > 0
        fleet.wait(120, stride=10)
        assert fleet.rows()["index_entries"] == 0
        assert not any(replica.member.remote.subscribed for replica in fleet)
        fleet.wait(2 * MEMBER_TIMEOUT + 400, stride=200)
        assert fleet.rows()["sync_messages"] == 1

    @pytest.mark.parametrize("room", [0, 1, 2, 5, 100])
    def test_entries_come_in_pages_and_those_that_do_not_fit_cause_no_error(
        self, fleet, monkeypatch, room
    ):
        monkeypatch.setattr(tables, "_MAX_ROWS", 2)
        a, b, _ = fleet
        a.member.remote._capacity = room
        runs = [bare_run(f"c{n}") for n in range(3)]
        for n, run in enumerate(runs):
            b.send(trace(tool(305, 500, f"c{n}", links=link_to(run))))
        fleet.wait(2)
        a.send([sent for run in runs for sent in run])
        fleet.wait(20)
        assert set(fleet.raised()) <= ({UNCONFIRMED} if room < 6 else set())


class TestTheDatabasesClock:
    @pytest.mark.parametrize("restart", [False, True])
    def test_a_jump_ahead_erases_no_entry_or_member(self, fleet, restart):
        a, b, _ = fleet
        run, linked = linked_pair()
        b.send(linked)
        fleet.wait(5)
        b.stop()
        entries = fleet.rows()["index_entries"]
        fleet.clock_error = 8 * 86400
        if restart:
            a.start()
        fleet.wait(12)
        fleet.clock_error = 0
        fleet.wait(12)
        assert fleet.rows()["index_entries"] == entries > 0
        assert (a.metric("replicas"), a.member._latest.gone) == (2, 1)
        a.send(run)
        fleet.wait(12)
        assert a.raised() == []

    def test_heartbeats_go_on_after_a_jump_back(self, fleet):
        for fleet.clock_error in (8 * 86400, 0):
            fleet.wait(1)
        fleet.wait(MEMBER_TIMEOUT + 60, stride=20)
        with fleet.database.reading() as session:
            seen = session.execute(sa.select(tables.members.c.last_seen)).scalars().all()
        assert seen == [pytest.approx(fleet.now * 10**6, abs=20 * 10**6)] * 3

    def test_what_was_written_during_a_jump_lapses_and_expires(self, fleet):
        a, b, _ = fleet
        fleet.clock_error = 8 * 86400
        b.send(linked_pair()[1])
        fleet.wait(5)
        assert fleet.rows()["index_entries"] > 0
        b.down, fleet.clock_error = True, 0
        fleet.wait(MEMBER_TIMEOUT + 60, stride=20)
        assert (a.metric("replicas"), fleet.rows()["index_entries"]) == (2, 0)
