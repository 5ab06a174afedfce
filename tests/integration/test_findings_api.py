"""The store, its API and backfill in a real hop, on SQLite and on PostgreSQL."""

import inspect
import json
import runpy
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import psycopg
import pytest
import sqlalchemy as sa

from spanguard.detector import SyncMessage, SyncRequest
from spanguard.fleet.tables import FleetTables
from spanguard.store.database import Database
from spanguard.store.location import postgres_url
from spanguard.store.schema import members
from tests.support.postgres import PASSWORD, PgBouncer, Postgres
from tests.support.processes import Hop, http, wait_until
from tests.support.rig import marks
from tests.support.shapes import call_id, one_call, request, trace
from tests.unit.test_store import TestOnAnyDatabase, clock, open_store  # noqa: F401
from tests.unit.test_store_migration import TestMigration, version_1  # noqa: F401

QUICK = ("--settle", "0.1s", "--grace", "0.3s")
RESOLVED = "spanguard_findings_resolved_total"


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def place(postgres):
    return postgres_url(postgres.new_database())


@pytest.fixture
def hop_in(tmp_path, sink):
    def make(name, *flags):
        return Hop(tmp_path / name, *QUICK, "--forward", sink.url("http/protobuf"), *flags)

    return make


def send(hop, spans, **headers):
    headers["content-type"] = "application/x-protobuf"
    url = hop.url("http/protobuf") + "/v1/traces"
    http.post(url, content=request(spans), headers=headers).raise_for_status()


def lose(hop, call, **headers):
    """Send a run that lacks a call's span, and wait for its finding to be raised."""
    before = hop.metric("spanguard_findings_total")
    send(hop, spans := trace(one_call(spanned=False, call=call)), **headers)
    hop.wait_until(lambda: hop.metric("spanguard_findings_total") > before)
    return spans


def stored(hop, **query):
    answer = hop.get("/api/findings", **query)
    return answer.json()["findings"] if answer.status_code == 200 else []


def spanguard(*arguments, text=None):
    command = [sys.executable, "-m", "spanguard", *map(str, arguments)]
    return subprocess.run(command, input=text, capture_output=True, text=True)


def backfill(hop, *calls, flags=()):
    rows = "".join(f"{call_id(c)},1790000000.305,1790000000.5,card 4242\n" for c in calls)
    log = f"call_id,start,end,error\n{rows}"
    return spanguard("backfill", "-", "--url", hop.admin_url, *flags, text=log)


def made_spans(sink):
    return [span for span in sink.spans() if "spanguard.backfilled" in marks(span)]


def settle(*hops):
    for hop in hops:
        hop.wait_until(lambda hop=hop: not hop.metric("spanguard_spans_held"))


def test_the_api_has_the_findings_of_check_and_keeps_them(hop_in, tmp_path):
    with hop_in("hop") as hop:
        spans = lose(hop, "c1")
        (tmp_path / "spans").write_bytes(request(spans))
        checked = spanguard("check", tmp_path / "spans", "--format", "json")
        (judged,) = json.loads(checked.stdout)["findings"]
        (found,) = hop.wait_until(lambda: stored(hop))
        assert judged.items() <= found.items()
        assert found.keys() - judged.keys() == {
            "status",
            "first_seen",
            "resolved_at",
            "resolved_by",
        }
        hop.kill()
        hop.start()
        assert stored(hop) == [found]
        (agent,) = hop.get("/api/overview").json()["agents"]
        assert (agent["runs"]["violated"], agent["calls"]["lost"]) == (1, 1)


@pytest.mark.parametrize("remember", ["1h", "0.5s"])
def test_a_backfill_adds_one_span_and_resolves_once(hop_in, sink, remember):
    with hop_in("hop", "--remember", remember) as hop:
        run = lose(hop, "c1", **{"x-scope-orgid": "acme"})[-1].span
        hop.wait_until(lambda: remember == "1h" or not hop.metric("spanguard_remembered_traces"))
        rehearsal = backfill(hop, "c1", "c2", "", flags=["--dry-run"])
        assert (rehearsal.returncode, rehearsal.stdout.splitlines()) == (
            0,
            [
                "-: line 4: invalid: no call_id",
                "1 matched, 0 already done, 1 unmatched, 0 ambiguous, 0 held back, 1 invalid "
                "(dry run: nothing was changed)",
            ],
        )
        assert len(stored(hop, status="open")) == 1
        with ThreadPoolExecutor() as pool:
            said = sorted(done.stdout[:25] for done in pool.map(backfill, [hop] * 2, ["c1"] * 2))
        assert said == ["0 matched, 1 already done", "1 matched, 0 already done"]
        settle(hop)
        (span,) = made_spans(sink)
        assert (span.trace_id, span.parent_span_id) == (run.trace_id, run.span_id)
        assert marks(span) == {"spanguard.backfilled": True}
        assert sink.requests[-1].headers["x-scope-orgid"] == "acme"
        assert b"4242" not in sink.requests[-1].body
        hop.kill()
        hop.start()
        (finding,) = stored(hop)
        assert (finding["status"], finding["resolved_by"]) == ("resolved", "backfill")
        skeleton = hop.get(f"/api/findings/{finding['id']}").json()["skeleton"]
        assert [outline["span_id"] for outline in skeleton if outline["call_id"]] == [
            span.span_id.hex()
        ]
        assert hop.metric(RESOLVED) == hop.metric(RESOLVED, by="backfill") == 1
        assert hop.metric("spanguard_findings_total") == 1


def test_wrong_rows_are_held_back_and_the_corrected_log_then_matches(hop_in, sink):
    def run(hour, *flags, year=2026, zone="", tool="search"):
        times = ",".join(f"{year}-09-21T{hour}:13:20.{ms}{zone}" for ms in (305, 500))
        log = f"call_id,tool,start,end\n{call_id('c1')},{tool},{times}\n"
        return spanguard("backfill", "-", "--url", hop.admin_url, *flags, text=log).stdout

    with hop_in("hop") as hop:
        lose(hop, "c1")
        for said, why in (
            (run(16, "--timezone=UTC"), "2 h too late; times without a zone would fit with "),
            (run(16, "--timezone=Europe/London"), "--timezone=+02:00"),
            (run(10, "--timezone=Europe/Berlin"), "--timezone=-04:00"),
            (run(14, zone="+02:00"), "2 h too early; the log's offset from UTC"),
            (run(14, zone="Z", year=2024), "check the date"),
            (run(14, zone="Z", tool="refund"), "'refund', but the lost call was to 'search'"),
        ):
            assert said.startswith("-: line 2: held back: "), said
            assert why in said
            assert said.endswith("0 ambiguous, 1 held back, 0 invalid\n")
        settle(hop)
        assert (made_spans(sink), len(stored(hop, status="open"))) == ([], 1)
        assert run(10, "--timezone=-04:00").startswith("1 matched")
        settle(hop)
        assert [span.start_time_unix_nano for span in made_spans(sink)] == [1790000000305000000]


def test_backfill_refuses_observe_mode_and_unusable_input(hop_in):
    with hop_in("hop", "--mode", "observe") as hop:
        for done, cause in (
            (backfill(hop, "c1"), "--mode observe"),
            (backfill(hop, ""), "no valid row"),
            (backfill(hop, "c1", flags=["--timezone", "Mars/Olympus"]), "--timezone"),
            (spanguard("backfill", "absent.csv", "--url", hop.admin_url), "absent.csv: No such"),
        ):
            assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


def test_a_damaged_or_locked_store_stops_nothing_and_catches_up(hop_in, sink):
    hop = hop_in("hop")
    hop.data_dir.mkdir(parents=True)
    (file := hop.data_dir / "findings.db").write_bytes(b"damaged" * 1000)
    with hop:
        lose(hop, "c1")
        wait_until(lambda: len(sink.spans()) == 3)
        answer = hop.get("/api/findings")
        assert (answer.status_code, hop.metric("spanguard_store_up")) == (503, 0)
        assert "not a database" in answer.json()["detail"]
        file.unlink()
        hop.wait_until(lambda: stored(hop))
        with closing(sqlite3.connect(file)) as other:
            other.execute("BEGIN IMMEDIATE")
            lose(hop, "c2")
            wait_until(lambda: len(sink.spans()) == 6)
            hop.wait_until(lambda: not hop.metric("spanguard_store_up"))
        hop.wait_until(lambda: len(stored(hop)) == 2 and hop.metric("spanguard_store_up"))
        hop.wait_until(lambda: not hop.metric("spanguard_store_backlog_bytes"))


def test_stores_that_start_together_make_the_schema_once(open_store):  # noqa: F811
    stores = [open_store(replica=number) for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda store: store.enforce_limits(), stores)) == [False] * 6


def test_any_replica_serves_and_backfills_the_fleet(hop_in, place, sink):
    with hop_in("a", "--store", place) as a, hop_in("b", "--store", place) as b:
        lose(a, "c1")
        lose(b, "c2")
        a.wait_until(lambda: len(stored(a)) == len(stored(b)) == 2)
        with ThreadPoolExecutor() as pool:
            runs = list(pool.map(lambda hop: backfill(hop, "c1", "c2"), (a, b)))
        assert sorted(done.stdout[:9] for done in runs) == ["0 matched", "2 matched"]
        settle(a, b)
        assert len(made_spans(sink)) == a.metric(RESOLVED) + b.metric(RESOLVED) == 2
        assert [finding["resolved_by"] for finding in stored(b)] == ["backfill"] * 2
        b.terminate()
        (agent,) = a.get("/api/overview").json()["agents"]
        assert (agent["calls"]["lost"], agent["resolved_calls"]) == (2, 2)


def test_the_fleet_works_behind_pgbouncer_and_leaves_nothing_in_its_sessions(
    hop_in, postgres, place, tmp_path
):
    state = (
        "SELECT name FROM pg_prepared_statements UNION "
        "SELECT name FROM pg_settings WHERE source = 'session' AND setting <> reset_val "
        "AND name <> 'application_name'"
    )
    with PgBouncer(postgres, tmp_path) as pooler:
        url = pooler.url(place.rpartition("/")[2])
        with hop_in("a", "--store", url) as a, hop_in("b", "--store", url) as b:
            for number in range(8):
                lose((a, b)[number % 2], f"c{number}")
            a.wait_until(lambda: len(stored(a, kind="tool_span_lost")) == len(stored(b)) == 8)
        assert "ERROR" not in a.output() + b.output()
        with psycopg.connect(url) as other_client:
            assert other_client.execute(state).fetchall() == []


@pytest.mark.parametrize("transaction", [Database.reading, Database.writing])
def test_every_transaction_has_its_time_limits(place, transaction):
    names = ("statement_timeout", "idle_in_transaction_session_timeout", "jit")
    with closing(Database(place, 0)) as database, transaction(database) as session:
        values = session.execute(sa.select(*map(sa.func.current_setting, names))).one()
    assert values == ("30s", "15s", "off")


def test_the_fleet_goes_by_the_clock_of_postgres(place):
    with closing(Database(place, 0)) as database:
        for replica, ahead in ((1, 0), (2, 8 * 86400)):
            with mock.patch("time.time", return_value=time.time() + ahead):
                # Loaded anew, in case it keeps the clock that it finds.
                tables = runpy.run_path(inspect.getfile(FleetTables))["FleetTables"](
                    database, replica, 60
                )
                reply = tables.exchange(SyncRequest(None, 0, {}, SyncMessage(), [], (), True))
        with database.reading() as session:
            seen = session.execute(sa.select(members.c.last_seen)).scalars().all()
    assert (reply.answered, reply.gone) == ([0], 0)
    assert [at / 10**6 for at in seen] == [pytest.approx(time.time(), abs=60)] * 2


def test_an_outage_of_postgres_loses_no_finding(hop_in, postgres, place, sink):
    with hop_in("hop", "--store", place) as hop:
        lose(hop, "c1")
        hop.wait_until(lambda: stored(hop))
        postgres.terminate()
        try:
            lose(hop, "c2")
            hop.restart()
            lose(hop, "c3")
            wait_until(lambda: len(sink.spans()) == 9)
            answer = hop.get("/api/summary")
            assert (answer.status_code, hop.metric("spanguard_store_up")) == (503, 0)
            assert "Connection refused" in answer.json()["detail"]
        finally:
            postgres.start()
        hop.wait_until(lambda: len(stored(hop)) == 3)
        # What cannot be checked against the other replicas' spans is unconfirmed, not lost.
        calls = hop.get("/api/overview").json()["agents"][0]["calls"]
        assert calls["lost"] + calls["unconfirmed"] == 3
    assert PASSWORD not in hop.log.read_text()


@pytest.mark.parametrize("password", ["hunter2", "hunter2%zz"])
def test_a_wrong_password_is_never_shown(hop_in, place, password):
    with hop_in("hop", "--store", place.replace(PASSWORD, password)) as hop:
        answer = hop.get("/api/findings")
    assert answer.status_code == 503
    assert "--store" in hop.log.read_text()
    assert "hunter2" not in answer.text + hop.log.read_text()
