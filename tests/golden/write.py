"""Has a release store some of everything: `python -m tests.golden.write CHECKOUT`.

Each archive holds the data folder, what the hop showed of it just before it ended and, for a
fleet, a dump of its database.
"""

import argparse
import json
import re
import sqlite3
import subprocess
import tarfile
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from tests.support.postgres import Postgres
from tests.support.processes import Hop, http
from tests.support.senders import send
from tests.support.shapes import EPOCH, agent, call_id, chat, one_call, request, span, tool, trace
from tests.support.sink import Sink
from tests.support.wire import envelope, sized

FOLDER = Path(__file__).parent
TENANTS = ("", "red")
# Runs without tools, each of about this many milliseconds, which give the agent a baseline.
BASELINE_MS = 400


def _send(hop, tenant, *traces):
    spans = [sent for spans in traces for sent in spans]
    send(hop, "grpc", request(spans), {"x-scope-orgid": tenant} if tenant else {})
    return [[tenant, sent.span.SerializeToString().hex()] for sent in spans]


def _findings(hop, **filters):
    return hop.get("/api/findings", **filters).json()["findings"]


def _judge_some_runs(hop):
    late = trace(one_call(call="c2"))
    for tenant in TENANTS:
        idle = (agent(0, BASELINE_MS + n, chat(5, 300), calls=[]) for n in range(35))
        _send(hop, tenant, *map(trace, idle), trace(one_call()))
        _send(hop, tenant, trace(one_call(spanned=False, call="c3")))
    _send(hop, "", [sent for sent in late if "tool" not in sent.span.name])
    _send(hop, "", trace(one_call(spanned=False, call="c4")))
    _send(hop, "", trace(one_call(spanned=False, call="c5")), trace(tool(305, 500, "c5")))
    _send(hop, "", trace(agent(0, 400, chat(5, 300, calls=["c6"]), tool(305, 700, "c6"))))
    hop.wait_until(lambda: len(_findings(hop, severity="error")) == 6, 60, "the findings")
    _send(hop, "", [sent for sent in late if "tool" in sent.span.name])
    times = {"start_unix_nano": EPOCH + 310 * 10**6, "end_unix_nano": EPOCH + 490 * 10**6}
    http.post(f"{hop.admin_url}/api/backfill", json={"rows": [{"call_id": call_id("c4"), **times}]})
    hop.wait_until(lambda: len(_findings(hop, status="resolved")) == 2, 60, "the resolutions")
    hop.wait_until(lambda: not hop.metric("spanguard_spans_held"), 60, "delivery")


def _write(checkout: Path, folder: Path, *, kill: bool, store: str = "") -> dict:
    env = {"PYTHONPATH": f"{checkout}/service:{checkout}/proto_gen"}
    flags = ["--settle", "200ms", "--grace", "2s", "--drain-timeout", "1s"]
    flags += ["--store", store] if store else []
    with ExitStack() as stack:
        sink = stack.enter_context(Sink())
        flags += ["--forward", sink.url("http")]
        hop = stack.enter_context(Hop(folder, *flags, env=env))
        _judge_some_runs(hop)
        # Baselines and hourly counters are saved every ten seconds, or by a stop.
        hop.restart()
        findings = _findings(hop)
        expected = {
            "findings": findings,
            "details": [hop.get(f"/api/findings/{found['id']}").json() for found in findings],
            "summary": hop.get("/api/summary").json()["groups"],
            "overview": hop.get("/api/overview").json()["agents"],
        }
        sink.fail(400)
        expected["set_aside"] = [s for t in TENANTS for s in _send(hop, t, trace(span("no", 0, 1)))]
        hop.wait_until(lambda: hop.metric("spanguard_set_aside_items") == 2, what="the rejections")
        sink.stop()
        expected["backlog"] = [s for t in TENANTS for s in _send(hop, t, trace(span("web", 0, 1)))]
        expected["relayed"] = {}
        for signal, item in (("logs", sized(3, b"INFO")), ("metrics", sized(1, b"orders"))):
            send(hop, "grpc", envelope(item), signal=signal)
            expected["relayed"][signal] = item.hex()
        hop.wait_until(lambda: hop.metric("spanguard_backlog_bytes"), what="a backlog")
        if kill and not store:
            # With the store locked, this finding stays in the spool's journal.
            lock = stack.enter_context(closing(sqlite3.connect(hop.data_dir / "findings.db")))
            lock.execute("BEGIN IMMEDIATE")
            _send(hop, "red", spans := trace(one_call(spanned=False, call="c7")))
            hop.wait_until(lambda: hop.metric("spanguard_store_backlog_bytes"), what="the journal")
            expected["journaled"] = [spans[0].span.trace_id.hex()]
            expected["marked"] = [sent.span.span_id.hex() for sent in spans]
        # A run under way. Its own span is kept back, for the test to send after the upgrade.
        *children, run = trace(one_call(call="c8"))
        expected["backlog"] += _send(hop, "red", children)
        expected["rest_of_run"] = request([run]).hex()
        counters = (s for s in hop.metrics() if s.name.endswith("_total") and s.value)
        moving = re.compile("process_|.*(forward_attempts|fleet_)")
        expected["counters"] = [s[:3] for s in counters if not moving.match(s.name)]
        hop.kill() if kill else hop.terminate()
    return expected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="a clone, at the commit of the release")
    checkout = parser.parse_args().checkout.resolve()
    version = re.search(r'^version = "(.*)"', (checkout / "pyproject.toml").read_text(), re.M)[1]
    for name in ("stopped", "killed", "fleet"):
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
            folder = Path(scratch)
            store = stack.enter_context(Postgres()).new_database() if name == "fleet" else ""
            expected = _write(checkout, folder, kill=name != "stopped", store=store)
            (folder / "expected.json").write_text(json.dumps(expected, indent=1))
            if store:
                dump = ["pg_dump", "--no-owner", "--file", folder / "store.sql", store]
                subprocess.run(dump, check=True)
            (folder / "spanguard.log").unlink()
            with tarfile.open(FOLDER / f"{version}-{name}.tar.xz", "w:xz") as archive:
                for path in sorted(folder.iterdir()):
                    archive.add(path, path.name)


if __name__ == "__main__":
    main()
