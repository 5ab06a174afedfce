"""Fills a findings store, then times the API of a real hop on it.

python -m benchmarks.store [--findings N] [--store postgresql://...]
"""

import argparse
import gc
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec import structs

from benchmarks.report import hardware
from spanguard.model.kinds import DETACHED, LOST, TRUNCATED, UNCONFIRMED
from spanguard.model.outline import SpanOutline
from spanguard.model.owners import Who
from spanguard.server.budget import Budget
from spanguard.settings.catalogue import Settings
from spanguard.settings.units import Size
from spanguard.store.findings import Store
from spanguard.store.journal import JournalEntry, encode
from spanguard.store.location import postgres_url
from spanguard.store.records import HOUR, SECOND, Filters, Limits, Totals, to_record
from tests.support.processes import Hop
from tests.support.rig import findings
from tests.support.senders import send
from tests.support.shapes import agent as agent_span
from tests.support.shapes import chat, one_call, request, trace

VIEW_MS, SCRAPE_MS = 500, 1000
# A quarter of this has room for the findings.
DISK_LIMIT = "8GiB"
AGENTS, TOOLS, VERSIONS, DAYS = 2000, 2, 3, 6
_BATCH = 2000
_COUNTED = (
    *("runs/ok/", "runs/violated/", "runs/inconclusive/content_off", "matched", "lost", "missing"),
    *("error", "covered_turns", "version/runs/1.2", "version/matched/1.2", "version/missing/1.2"),
)
_KINDS = (LOST,) * 7 + (DETACHED, TRUNCATED, UNCONFIRMED)


def _entries(count: int, now: float) -> Iterator[JournalEntry]:
    """One finding per trace of five spans, with random ids and times; one in 50 is resolved."""
    chance = random.Random(0)
    (model,) = map(to_record, findings(trace(one_call(spanned=False))))
    for number in range(count):
        when = now - DAYS * 86400 * (1 - number / count)
        # Half of all findings belong to ten agents.
        agent, kind = chance.randrange(chance.choice((10, AGENTS))), chance.choice(_KINDS)
        tool = f"tool_{agent}_{chance.randrange(TOOLS)}"
        ids = [chance.randbytes(8) for _ in range(5)]
        at = sorted(int(when * 1e9) - chance.randrange(5 * 10**9) for _ in range(10))
        gap = {"gap_start_unix_nano": str(at[5]), "gap_end_unix_nano": str(at[6])}
        gap |= {"call": f"{ids[2].hex()}/0", "gap_ms": round((at[6] - at[5]) / 1e6, 1)}
        finding = structs.replace(
            model,
            id=chance.randbytes(12).hex(),
            kind=kind.name,
            severity=kind.severity,
            trace_id=chance.randbytes(16).hex(),
            span_id=ids[1].hex(),
            run_span_id=ids[1].hex(),
            service=f"service-{agent // 20}",
            agent=f"agent-{agent}",
            tool=tool,
            call_id=f"call_{chance.randbytes(12).hex()}",
            message=model.message.replace("search", tool),
            evidence=model.evidence | gap,
            service_version=f"1.{number * VERSIONS // count}",
        )
        outlines = [
            SpanOutline(ids[0], b"", "POST /chat", "other", at[0], at[9], "", ""),
            SpanOutline(
                ids[1], ids[0], f"invoke_agent agent-{agent}", "agent", at[1], at[8], "", ""
            ),
            SpanOutline(ids[2], ids[1], "chat model", "model", at[4], at[5], "model", ""),
            SpanOutline(ids[3], ids[1], "GET /session", "other", at[2], at[3], "", ""),
            SpanOutline(ids[4], ids[1], "chat model", "model", at[6], at[7], "model", ""),
        ]
        yield JournalEntry(when, [finding], [], encode(outlines), 5)
        if number % 50 == 0:
            yield JournalEntry(when + 0.001, [], [(finding, "late_span")], encode(outlines), 5)


def fill(data: Path, url: str | None, count: int) -> None:
    settings, now = Settings(), time.time()
    budget = Budget(settings.memory_limit, Size.parse(DISK_LIMIT))
    limits = Limits(round(settings.retention * SECOND), count, budget.findings)
    clock = [now]
    store = Store(postgres_url(url) if url else data / "findings.db", limits, 1, lambda: clock[0])
    # A tenth more than fits, so that the end shows the cost with an eviction for each finding.
    costs: list[float] = []
    # As in the hop.
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)
    batch: list[JournalEntry] = []
    raised = 0
    for entry in _entries(count + count // 10, now):
        batch.append(entry)
        raised += len(entry.raised)
        if raised == _BATCH:
            row, before = encode(batch), time.process_time()
            store.write([row])
            costs.append((time.process_time() - before) / _BATCH * 1e6)
            batch, raised = [], 0
    for hour in range(DAYS * 24):
        clock[0] = now - (DAYS * 24 - hour) * HOUR / SECOND
        counts = dict.fromkeys(_COUNTED, hour + 1.0) | {"last_run": clock[0]}
        totals: Totals = {Who(f"service-{n // 20}", f"agent-{n}"): counts for n in range(AGENTS)}
        store.record_totals(totals, {})
    before = time.perf_counter()
    clock[0] = now
    store.enforce_limits()
    print(f"Checking the limits: {(time.perf_counter() - before) * 1000:.0f} ms")
    size = sum(path.stat().st_size for path in data.iterdir())
    groups = store.summary(Filters(), count).groups
    stored = sum(group.open + group.resolved for group in groups)
    store.close()
    tenth = max(1, len(costs) // 11)
    first, last, evicting = costs[:tenth], costs[-2 * tenth : -tenth], costs[-tenth:]
    print(
        "CPU per stored finding: {:.0f} µs while nearly empty, {:.0f} µs while nearly full, "
        "{:.0f} µs while evicting".format(*map(statistics.median, (first, last, evicting)))
    )
    print(f"Stored: {stored:,} findings in {len(groups):,} groups")
    if not url:
        print(f"On disk, with the log: {size / 2**20:.0f} MiB, {size // stored} bytes a finding")


def measure(hop: Hop) -> bool:
    """Each view makes these requests, one after the other at worst."""
    names = [(f"service-{n // 20}", f"agent-{n}") for n in range(AGENTS)]
    runs = [agent_span(0, 900, chat(5, 895, service=s), name=a, service=s) for s, a in names]
    send(hop, "http/protobuf", request([sent for run in runs for sent in trace(run)]))
    hop.wait_until(lambda: hop.get("/api/overview", limit=1).json()["totals"]["runs"]["ok"], 60)
    hop.wait_until(lambda: hop.get("/metrics").text.count("spanguard_tool_spans_total{") == AGENTS)
    (one,) = hop.get("/api/findings", until="3d", limit=1, agent="agent-7").json()["findings"]
    who, lead = {"service": "service-0", "agent": "agent-7"}, (f"findings/{one['id']}", {})
    changes = "summary", who | {"kind": one["kind"]}
    views = {
        "Overview, 24 hours": [("overview", {"since": "24h", "limit": 20}), ("status", {})],
        "Overview, 7 days": [("overview", {"since": "7d", "limit": 20}), ("status", {})],
        "Overview, searched": [("overview", {"since": "7d", "limit": 20, "q": "service-0"})],
        "An agent, 7 days": [("overview", who | {"since": "7d", "limit": 10})],
        "All findings": [("findings", {"limit": 50})],
        "Open findings of one kind": [("findings", {"kind": LOST.name, "status": "open"})],
        "An alert's link": [("findings", who | {"status": "open"}), lead, changes],
        "An id": [("findings", {"id": one["trace_id"]}), (f"traces/{one['trace_id']}", {}), lead],
        "One finding": [lead, changes],
    }

    def timed(requests) -> float:
        times = []
        for _ in range(5):
            before = time.perf_counter()
            for path, params in requests:
                hop.get(path if path[0] == "/" else f"/api/{path}", **params).raise_for_status()
            times.append((time.perf_counter() - before) * 1000)
        return statistics.median(times)

    print("\n| View | ms, the median of five |\n| --- | ---: |")
    times = {title: timed(requests) for title, requests in views.items()}
    others = {"`/metrics`": timed([("/metrics", {})]), "`/api/summary`": timed([("summary", {})])}
    for title, ms in (times | others).items():
        print(f"| {title} | {ms:.0f} |")
    return max(times.values()) < VIEW_MS and others["`/metrics`"] < SCRAPE_MS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--findings", type=int, default=1_000_000)
    parser.add_argument("--folder", type=Path, help="Keep the filled store here, for the next run.")
    parser.add_argument("--store", metavar="URL", help="An empty PostgreSQL database.")
    arguments = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        flags = ("--store", arguments.store) if arguments.store else ()
        limits = ("--max-findings", str(arguments.findings), "--disk-limit", DISK_LIMIT)
        hop = Hop(arguments.folder or Path(folder), *limits, *flags)
        if not hop.data_dir.exists():
            hop.data_dir.mkdir(parents=True)
            fill(hop.data_dir, arguments.store, arguments.findings)
        with hop:
            met = measure(hop)
    print(f"Views under {VIEW_MS} ms and a scrape under {SCRAPE_MS}: {'yes' if met else 'no'}")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
