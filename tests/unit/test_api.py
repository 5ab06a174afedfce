import asyncio
import csv
import io
import time
from functools import partial
from types import SimpleNamespace

import httpx
import pytest
from fastapi import FastAPI
from msgspec import structs

from spanguard.model.causes import UNKNOWN
from spanguard.model.owners import Who
from spanguard.server.admin import api, parameters
from spanguard.settings.load import load
from spanguard.store.findings import Store
from spanguard.store.journal import JournalEntry, encode
from spanguard.store.records import SECOND, Limits
from tests.support.rig import Rig
from tests.support.shapes import EPOCH, one_call, trace


@pytest.fixture
def entry():
    rig = Rig()
    rig.send(trace(one_call(spanned=False)))
    rig.wait(60)
    return structs.replace(rig.entries()[0], wall_time=1_790_000_100.5)


@pytest.fixture
def store(tmp_path, entry):
    made = Store(tmp_path / "findings.db", Limits(10**12, 1000, 2**24), 1, lambda: 1_790_000_200)
    made.write([encode([entry])])
    yield made
    made.close()


@pytest.fixture
def client(store):
    async def ask(question):
        return question(store)

    async def catch_up(timeout):
        return True

    counts = {"runs/ok/": 3, "runs/inconclusive/content_off": 2, "matched": 4, "lost": 1}
    totals = {Who("shop"): counts | {"exempt": 9, "last_run": 1_790_000_100}}
    writer = SimpleNamespace(ask=ask, catch_up=catch_up, totals=lambda: totals, recorded={})
    app = FastAPI()
    api.add_api(app, None, writer, load({"trace_url": "http://localhost/t/{trace_id}"}, {}))

    def call(method, url, **options):
        caller = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
        return asyncio.run(caller.request(method, url, **options))

    return SimpleNamespace(get=partial(call, "GET"), post=partial(call, "POST"))


def test_a_listed_finding_is_the_judged_one_with_its_status(client, entry):
    status = {"status": "open", "first_seen": "2026-09-21T14:15:00.500000Z"}
    status |= {"resolved_at": None, "resolved_by": None}
    status |= {"fixed_by": None, "fix": UNKNOWN.fix}
    assert client.get("/api/findings?agent=&since=").json() == {
        "findings": [structs.asdict(entry.raised[0]) | status],
        "total": 1,
        "next_cursor": None,
        "sampled": False,
    }


def test_answers_are_what_openapi_describes(client, entry):
    finding = entry.raised[0]
    described = client.get("/openapi.json").json()["components"]["schemas"]

    def check(name, answer):
        assert (
            answer.keys() == described[name]["properties"].keys() == {*described[name]["required"]}
        )
        return answer

    detail = check("FindingDetail", client.get(f"/api/findings/{finding.id.upper()}").json())
    check("Finding", detail["finding"])
    run, *models = (check("SkeletonSpan", span) for span in detail["skeleton"])
    assert [span["role"] for span in (run, *models)] == ["agent", "model", "model"]
    assert (run["span_id"], run["parent_span_id"], run["call_id"]) == (finding.span_id, None, None)
    assert (run["start_unix_nano"], models[0]["parent_span_id"]) == (str(EPOCH), finding.span_id)
    assert detail["trace_url"] == f"http://localhost/t/{finding.trace_id}"
    (group,) = check("Summary", client.get("/api/summary").json())["groups"]
    assert [check("Group", group)[k] for k in ("tool", "service_version", "open")] == [
        "search",
        "1.2",
        1,
    ]
    (agent,) = check("Overview", client.get("/api/overview").json())["agents"]
    assert check("Agent", agent)["runs"] == {"ok": 3, "violated": 0, "inconclusive": 2}
    assert (agent["agent"], agent["inconclusive_reasons"]) == (None, {"content_off": 2})
    (hour,) = agent["hours"]
    assert (hour["start"], hour["calls"], hour["missing"]) == ("2026-09-21T14:00:00Z", 5, 1)


def test_a_cursor_leads_to_the_next_page(client, store, entry):
    other = structs.replace(entry.raised[0], id="1" * 24)
    store.write([encode([structs.replace(entry, raised=[other])])])
    first = client.get("/api/findings?limit=1").json()
    second = client.get(f"/api/findings?limit=1&cursor={first['next_cursor']}").json()
    assert [page["findings"][0]["id"] for page in (first, second)] == [other.id, entry.raised[0].id]
    assert second["next_cursor"] is None


def test_related_findings_are_those_of_the_same_trace_and_tenant(client, store, entry):
    changes = {}, {"tenant": "other"}, {"trace_id": "0" * 32}
    made = [structs.replace(entry.raised[0], id=f"{n}" * 24, **c) for n, c in enumerate(changes)]
    store.write([encode([structs.replace(entry, raised=made)])])
    related = client.get(f"/api/findings/{entry.raised[0].id}").json()["related"]
    assert [finding["id"] for finding in related] == [made[0].id]


@pytest.mark.parametrize(
    ("query", "count"),
    [
        ("kind=tool_span_lost&kind=tool_span_detached&severity=error&status=open", 1),
        ("service=shop&agent=planner&tool=search&service_version=1.2", 1),
        ("tenant=other", 0),
        ("status=resolved", 0),
        ("since=1790000100.5&until=2026-09-21T14:15:01Z", 1),
        ("until=2026-09-21T16:15:00.5+02:00", 0),
    ],
)
def test_filters(client, query, count):
    assert len(client.get(f"/api/findings?{query}").json()["findings"]) == count
    assert len(client.get(f"/api/summary?{query}").json()["groups"]) == count


def test_a_duration_is_that_long_ago(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 10_000)
    assert [parameters.microseconds(ago) for ago in ("1h", "999d")] == [6400 * SECOND, 0]


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("findings?colour=", "colour"),
        ("findings?kind=lost", "kind"),
        ("findings?limit=1001", "limit"),
        ("findings?cursor=" + "9" * 30 + "-1", "cursor"),
        ("findings?status=open&status=resolved", "status"),
        ("findings?trace_id=abc", "trace_id"),
        ("findings?since=2026-09-21T14:00:00", "since"),
        ("findings?until=1790000000000", "until"),
        ("findings/xyz", "id"),
        ("findings/" + "0" * 24 + "?limit=1", "limit"),
        ("summary?limit=1", "limit"),
        ("overview?kind=tool_span_lost", "kind"),
        ("call-ids.csv?severity=high", "severity"),
    ],
)
def test_a_wrong_parameter_is_named(client, path, name):
    answer = client.get(f"/api/{path}")
    assert (answer.status_code, answer.json()["detail"].partition(":")[0]) == (422, name)


def test_an_unknown_finding_and_a_wrong_row(client):
    assert client.get("/api/findings/" + "0" * 24).status_code == 404
    row = {"call_id": "a", "start_unix_nano": 1790000000, "end_unix_nano": 2 * 10**18}
    answer = client.post("/api/backfill", json={"rows": [row]})
    assert answer.json()["detail"].startswith("rows.0.start_unix_nano: ")


def test_the_export_spans_pages_and_holds_no_formula(client, store, entry, monkeypatch):
    monkeypatch.setattr(api, "_CSV_PAGE", 2)
    ids = ["=1+1", " @x", "\t-1", 'a";=1\n+2', None]
    made = [structs.replace(entry.raised[0], id=f"{n}" * 24, call_id=c) for n, c in enumerate(ids)]
    store.write([encode([JournalEntry(1_790_000_150, made, [(entry.raised[0], "rule")], b"", 0)])])
    rows = list(csv.DictReader(io.StringIO(client.get("/api/call-ids.csv").text, newline="")))
    assert [row["call_id"] for row in rows] == ['a";=1\n+2', "'\t-1", "' @x", "'=1+1"]
    assert (rows[0]["tool"], rows[0]["gap_start"]) == ("search", "2026-09-21T14:13:20.300000Z")
