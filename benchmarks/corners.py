"""Times what users wait for, at its usual size and at ten times that.

Each line gives both figures and their ratio, which shows whether cost grows faster than input.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import report
from benchmarks.load import offer
from benchmarks.measure import once_idle
from benchmarks.rows import ROWS
from spanguard.otlp.json_codec import to_json
from tests.support.exports import WRITERS, lines
from tests.support.processes import Hop, free_port
from tests.support.senders import post
from tests.support.shapes import Shape, agent, chat, missing, new_id, request, tool, trace
from tests.support.sink import CountingSink
from tests.support.traffic import Replay, synthetic

MIB = 2**20
MIXED = ROWS["mixed-grpc"]
# A title, a unit, and the figures at the usual size and at ten times that.
Line = tuple[str, str, float, float | None]


def _timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _median(action: Callable[[], object], times: int = 5) -> float:
    return statistics.median(_timed(action) for _ in range(times))


def _send(hop: Hop, replay: Replay, spans: float, rate: float, connections: int = 4):
    laps = max(1, round(spans / replay.spans_per_lap))
    interval = replay.spans_per_lap / replay.requests_per_lap / rate
    bodies = list(replay.bodies(laps))
    return asyncio.run(
        offer(replace(MIXED, connections=connections), hop.url("grpc"), bodies, interval)
    )


@contextmanager
def _watched(hop: Hop) -> Iterator[None]:
    """Scrape, and load what the page loads, once a second."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(1):
            for path in ("/metrics", "/api/overview", "/api/summary", "/api/findings"):
                hop.get(path).raise_for_status()

    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def latency(folder: Path) -> Iterator[Line]:
    replay = Replay(synthetic())
    sink = CountingSink(folder)
    with sink, Hop(folder, "--forward", sink.url("grpc"), "--forward-protocol", "grpc") as hop:
        once_idle(hop)
        most = 300_000 / _send(hop, replay, 300_000, 1e9).seconds
        hop.wait_until(lambda: hop.metric("spanguard_spans_held") == 0)
        yield "Spans per second with senders that never pause", "", most, None
        with _watched(hop):
            waits = sorted(_send(hop, replay, most * 10, most / 2).latencies)
    for name, share in (("median", 0.5), ("p99", 0.99)):
        wait = waits[int(len(waits) * share)] * 1000
        yield (
            f"Acknowledgement at half of that, scraped and with the page in use: {name}",
            "ms",
            wait,
            None,
        )


def start(folder: Path) -> Iterator[Line]:
    hop, times = Hop(folder), []
    for _ in range(5):
        times.append(_timed(hop.start))
        hop.terminate()
    yield "Time to ready", "s", statistics.median(times), None
    with hop:
        before = once_idle(hop)
        time.sleep(15)
        yield "Idle CPU", "% of a core", (hop.cpu_seconds() - before) / 0.15, None
        yield "Idle memory", "MiB", hop.peak_rss() / MIB, None


def restart(folder: Path) -> Iterator[Line]:
    replay, figures = Replay(synthetic()), []
    nowhere = f"http://127.0.0.1:{free_port()}"
    for size in (150 * MIB, 1500 * MIB):
        with Hop(folder / str(size), "--forward", nowhere) as hop:
            while hop.metric("spanguard_disk_used_bytes") < size - 40 * MIB:
                _send(hop, replay, 50_000, 1e9)
            hop.kill()
            figures.append(_timed(hop.start))
    yield "Time to ready after a crash with 150 MiB in the spool", "s", *figures


def _check(*arguments: str | Path, status: int = 0) -> tuple[float, float]:
    """Return seconds and peak MiB."""
    command = [Path(sysconfig.get_path("scripts"), "spanguard"), "check", *arguments]
    started, peak = time.perf_counter(), 0
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while child.poll() is None:
        report = Path(f"/proc/{child.pid}/status").read_text()
        peak = max(peak, int((report.partition("VmHWM:")[2].split() or [0])[0]))
        time.sleep(0.005)
    if child.returncode != status:
        sys.exit(f"check {arguments} exited {child.returncode}")
    return time.perf_counter() - started, peak / 1024


def check(folder: Path) -> Iterator[Line]:
    file = folder / "traces.jsonl"

    def fill(replay: Replay, size: int) -> None:
        with file.open("wb") as out:
            while out.tell() < size:
                out.writelines(body + b"\n" for body in replay.bodies())

    small = []
    for spans in (50, 500):
        fill(Replay(synthetic(spans), as_json=True), 1)
        small.append(statistics.median(_check(file)[0] for _ in range(5)))
    yield "`check` on 50 spans", "s", *small
    large, replay = [], Replay(synthetic(), as_json=True)
    for size in (10**8, 10**9):
        fill(replay, size)
        large.append(_check(file))
    yield "`check` on 100 MB of JSON lines", "s", large[0][0], large[1][0]
    yield "Its peak memory", "MiB", large[0][1], large[1][1]


def formats(folder: Path) -> Iterator[Line]:
    file, replay = folder / "export", Replay(synthetic(2000))
    for name, write in {"OTLP/JSON": lambda body: json.loads(to_json(body)), **WRITERS}.items():
        figures = []
        for laps in (5, 50):
            file.write_bytes(lines(map(write, replay.bodies(laps))))
            figures.append(_check(file)[0])
        yield f"`check` on 10,000 spans, as {name}", "s", *figures


def reports(folder: Path) -> Iterator[Line]:
    file, replay = folder / "traces", Replay(synthetic(2000, broken=True), as_json=True)
    for form in ("text", "html"):
        figures = []
        for laps in (5, 50):
            file.write_bytes(b"\n".join(replay.bodies(laps)))
            figures.append(_check(file, "--format", form, status=1)[0])
        yield f"The same with every run broken, as a report in {form}", "s", *figures


def metrics(folder: Path) -> Iterator[Line]:
    figures = []
    for cap in (250, 2500):
        flags = "--mode", "observe", "--max-agents", str(cap), "--owner-attributes", "team"
        with Hop(folder / str(cap), *flags) as hop:
            runs = [sent for n in range(cap + 10) for sent in trace(agent(0, 9, name=f"agent-{n}"))]
            post(hop, request(runs, environment="production", team="payments"))
            hop.wait_until(lambda hop=hop: b'agent="_other"' in hop.get("/metrics").content)
            once_idle(hop)
            figures.append(_median(partial(hop.get, "/metrics")) * 1000)
    yield "`/metrics` with 250 agents and owner labels", "ms", *figures


def _add_runs(hop: Hop, trace_ids: list[bytes], numbers: range, at_once: int) -> float:
    """Add runs to each trace, and return the CPU seconds until all have their verdicts."""
    parents = [replace(missing(), id=trace_id[:8]) for trace_id in trace_ids]
    before, judged = once_idle(hop), hop.metric("spanguard_runs_total")
    for first in numbers[::at_once]:
        spans = []
        for parent, trace_id in zip(parents, trace_ids, strict=True):
            parent.children = [_run(n * 1000) for n in range(first, first + at_once)]
            spans += trace(parent, trace_id=trace_id)
        post(hop, request(spans)).raise_for_status()
        time.sleep(0.3)
    time.sleep(5)
    used = hop.cpu_seconds() - before
    judged += len(numbers) * len(trace_ids)
    hop.wait_until(lambda: hop.metric("spanguard_runs_total", verdict="ok") == judged)
    return used


def _run(at: int) -> Shape:
    call = f"call_{new_id(12).hex()}"
    turns = chat(at + 5, at + 300, calls=[call]), chat(at + 505, at + 895, gets=[call])
    return agent(at, at + 900, *turns, tool(at + 305, at + 500, call))


def long_traces(folder: Path) -> Iterator[Line]:
    figures = []
    for held in (0, 2000, 20_000):
        flags = "--mode", "observe", "--settle", "100ms", "--grace", "200ms"
        with Hop(folder / str(held), *flags) as hop:
            trace_ids = [new_id(16) for _ in range(5)]
            _add_runs(hop, trace_ids, range(held), 200)
            figures.append(_add_runs(hop, trace_ids, range(held, held + 15), 1) * 1000)
    yield "CPU for 75 runs in five new traces", "ms", figures[0], None
    yield "The same in traces that hold 2,000 runs each", "ms", *figures[1:]


CORNERS = {
    c.__name__: c for c in (start, latency, restart, check, formats, reports, metrics, long_traces)
}


def _figure(value: float, unit: str) -> str:
    return f"{value:,.{0 if value >= 10 else 2}f} {unit}".strip()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.corners", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CORNERS), default=list(CORNERS))
    names = parser.parse_args().only
    print("| What | Measured | At ten times the size | Ratio |\n| --- | ---: | ---: | ---: |")
    for name in names:
        with tempfile.TemporaryDirectory(prefix="spanguard-bench-") as folder:
            for title, unit, usual, tenfold in CORNERS[name](Path(folder)):
                more = f"{_figure(tenfold, unit)} | {tenfold / usual:.1f}x" if tenfold else "| "
                print(f"| {title} | {_figure(usual, unit)} | {more} |", flush=True)
    print(f"\n{report.hardware()}.")


if __name__ == "__main__":
    main()
