"""One cell of the table: a fresh subject between the load generator and a fresh sink."""

import asyncio
import math
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.load import offer
from benchmarks.rows import Row
from benchmarks.subjects import Setup, Subject
from tests.support.processes import Process
from tests.support.sink import CountingSink, Counts
from tests.support.traffic import Replay

_WAIT = 2
_BATCH_BYTES = 2 << 20
# How long past its own wait a subject may deliver nothing before the rest counts as lost.
_PATIENCE = 35
_POLL = 0.1


@dataclass(frozen=True)
class Cell:
    """CPU time runs from the first request to the last delivery. Peak RSS covers the whole life."""

    row: str
    subject: str
    spans_sent: int
    spans_delivered: int
    spans_marked: int
    spans_held: int
    bytes_per_span: int
    cpu_seconds: float
    peak_rss: int
    planned_seconds: float
    sending_seconds: float
    retries: int
    ack_p99_seconds: float

    @property
    def spans_per_cpu_second(self) -> float:
        return self.spans_delivered / self.cpu_seconds


def measure(
    row: Row, replay: Replay, subject: Subject, scale: float, wrapper: Sequence[str] = ()
) -> Cell:
    laps = math.ceil(row.rate * row.seconds * scale / replay.spans_per_lap)
    spans = laps * replay.spans_per_lap
    planned = spans / row.rate
    wait = math.ceil(1.5 * planned) + _WAIT if row.holds else _WAIT
    bytes_per_span = replay.protobuf_bytes_per_lap // replay.spans_per_lap

    with tempfile.TemporaryDirectory(prefix="spanguard-bench-") as scratch:
        directory = Path(scratch)
        sink = CountingSink(directory)
        forward = sink.url(row.forward_protocol)
        process, ports = subject.prepare(
            Setup(row, directory, forward, wait, _BATCH_BYTES // bytes_per_span, wrapper)
        )
        with sink, process:
            print(f"{row.name}: {subject.name} is pid {process.pid}", file=sys.stderr, flush=True)
            interval = planned / (laps * replay.requests_per_lap)
            cpu_before = once_idle(process)
            bodies = replay.bodies(laps, seed=0)
            sent = asyncio.run(offer(row, ports.url(row.protocol), bodies, interval))
            held = spans - sink.counts().spans
            counts = _drain(process, sink, spans, wait + _PATIENCE)
            return Cell(
                row=row.name,
                subject=subject.name,
                spans_sent=spans,
                spans_delivered=counts.spans,
                spans_marked=counts.marked,
                spans_held=held,
                bytes_per_span=bytes_per_span,
                cpu_seconds=max(process.cpu_seconds() - cpu_before, 0.01),  # One clock tick.
                peak_rss=process.peak_rss(),
                planned_seconds=planned,
                sending_seconds=sent.seconds,
                retries=sent.retries,
                ack_p99_seconds=sorted(sent.latencies)[len(sent.latencies) * 99 // 100],
            )


def once_idle(process: Process) -> float:
    """Wait for whatever a subject still loads after it is ready. Return its CPU time so far."""
    for _ in range(40):
        before = process.cpu_seconds()
        time.sleep(0.25)
        if process.cpu_seconds() - before < 0.015:
            break
    return process.cpu_seconds()


def _drain(process: Process, sink: CountingSink, spans: int, patience: float) -> Counts:
    """Wait until the sink has every span, or has had no new one for `patience` seconds."""
    counts = sink.counts()

    def progressed() -> Counts | None:
        time.sleep(_POLL)
        latest = sink.counts()
        return latest if latest.spans > counts.spans else None

    try:
        while counts.spans < spans:
            counts = process.wait_until(progressed, patience)
    except TimeoutError:
        print(process.output()[-2000:], file=sys.stderr)
    return counts
