"""What released versions stored opens whole."""

import json
import subprocess
import tarfile
import time
from collections import Counter
from contextlib import ExitStack
from operator import itemgetter

import pytest

from tests.golden.write import BASELINE_MS, FOLDER, TENANTS
from tests.support.postgres import Postgres
from tests.support.processes import Hop, http
from tests.support.senders import send
from tests.support.shapes import EPOCH, agent, request, trace
from tests.support.sink import Sink, spans_of

ARCHIVES = sorted(FOLDER.glob("*.tar.xz"))


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name)
def upgraded(request, tmp_path_factory):
    """A hop on a release's data, its downstream, and what that release showed."""
    folder = tmp_path_factory.mktemp("upgrade")
    with tarfile.open(request.param) as archive:
        archive.extractall(folder, filter="data")
    flags = ["--settle", "200ms", "--grace", "1s", "--retention", "36500d"]
    with ExitStack() as stack:
        if (folder / "store.sql").exists():
            store = stack.enter_context(Postgres()).new_database()
            load = ["psql", "--quiet", "--set=ON_ERROR_STOP=1", "--file", folder / "store.sql"]
            subprocess.run([*load, store], check=True, stdout=subprocess.DEVNULL)
            flags += ["--store", store]
        sink = stack.enter_context(Sink())
        hop = stack.enter_context(Hop(folder, *flags, "--forward", sink.url("http")))
        hop.wait_until(lambda: not hop.metric("spanguard_spans_held"), what="the backlog")
        hop.wait_until(lambda: hop.metric("spanguard_store_up"), what="the store")
        yield hop, sink, json.loads((folder / "expected.json").read_text())


def holds(found, expected) -> bool:
    """Whether an answer has all that it had. A later release may add keys."""
    if isinstance(expected, dict):
        return all(key in found and holds(found[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(holds, found, expected))
    return found == expected


def summed(groups) -> Counter:
    """A later release may divide groups further, as by tenant."""
    labels = itemgetter("service", "agent", "service_version", "tool", "kind", "severity")
    each = ((g, status) for g in groups for status in ("open", "resolved"))
    return Counter((*labels(g), status) for g, status in each for _ in range(g[status]))


def delivered(sink) -> list:
    return [
        [received.headers.get("x-scope-orgid", ""), span.SerializeToString().hex()]
        for received in sink.requests
        if received.signal == "traces"
        for span in spans_of(received.message())
    ]


def test_counters_go_on_from_where_they_were(upgraded):
    hop, _, expected = upgraded
    for name, labels, value in expected["counters"]:
        if name == "spanguard_spans_forwarded_total":
            value += len(expected["backlog"]) + len(expected.get("marked", ()))
        assert (name, labels, hop.metric(name, **labels)) == (name, labels, value)
    assert hop.metric("spanguard_spool_damaged_total") == 0


def test_the_backlog_leaves_unchanged_under_its_tenant(upgraded):
    hop, sink, expected = upgraded
    assert [span for span in expected["backlog"] if span not in delivered(sink)] == []
    assert {span.span_id.hex() for span in sink.spans()} >= {*expected.get("marked", ())}
    hop.wait_until(lambda: hop.metric("spanguard_relayed_total", state="forwarded") == 2)
    for signal, item in expected["relayed"].items():
        (relayed,) = (received for received in sink.requests if received.signal == signal)
        assert bytes.fromhex(item) in relayed.body


def test_findings_keep_their_content_status_and_waterfall(upgraded):
    hop, _, expected = upgraded
    journaled = expected.get("journaled", [])
    count = len(expected["findings"]) + len(journaled)

    def stored():
        # A run whose spans were still in the spool is judged again, as one in a gap.
        found = hop.get("/api/findings").json()["findings"]
        return [finding for finding in found if finding["evidence"].get("rule") != "hop_trouble"]

    hop.wait_until(lambda: len(stored()) == count, what="the journal")
    found = stored()
    assert [finding["trace_id"] for finding in found[: len(journaled)]] == journaled
    assert holds(found[len(journaled) :], expected["findings"])
    for detail in expected["details"]:
        kept = {key: detail[key] for key in ("finding", "skeleton", "spans", "related")}
        assert holds(hop.get(f"/api/findings/{detail['finding']['id']}").json(), kept)
    if not journaled:
        assert summed(hop.get("/api/summary").json()["groups"]) == summed(expected["summary"])
        assert holds(hop.get("/api/overview").json()["agents"], expected["overview"])


def test_what_was_set_aside_can_be_resent(upgraded):
    hop, sink, expected = upgraded
    assert http.post(f"{hop.admin_url}/api/rejected/resend").json()["queued"] == 2
    hop.wait_until(lambda: all(span in delivered(sink) for span in expected["set_aside"]))


def test_a_run_that_was_under_way_is_not_blamed(upgraded):
    hop, _, expected = upgraded
    before = hop.metric("spanguard_runs_total"), hop.metric("spanguard_findings_total")
    send(hop, "grpc", bytes.fromhex(expected["rest_of_run"]), {"x-scope-orgid": "red"})
    hop.wait_until(lambda: hop.metric("spanguard_runs_total") > before[0], what="its verdict")
    assert hop.metric("spanguard_findings_total") == before[1]


def test_baselines_still_decide(upgraded):
    hop, _, _ = upgraded
    start = (time.time_ns() - EPOCH) / 1e6 + 60_000
    for tenant in TENANTS:
        slow = trace(agent(start, start + 2 * BASELINE_MS, calls=["c9"], answers=["c9"]))
        send(hop, "grpc", request(slow), {"x-scope-orgid": tenant} if tenant else {})
        filters = {"trace_id": slow[0].span.trace_id.hex(), "severity": "error"}
        (finding,) = hop.wait_until(
            lambda f=filters: hop.get("/api/findings", **f).json()["findings"], 60
        )
        assert finding["evidence"]["rule"] == "slower_than_baseline"
        assert BASELINE_MS < finding["evidence"]["baseline_ms"] < BASELINE_MS + 35
