"""The hop without sockets, on a clock that the test turns; and `check` without files."""

from collections import Counter
from contextlib import closing
from pathlib import Path

from msgspec.structs import asdict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from spanguard.detector import Gap
from spanguard.dialects.parsing.values import plain
from spanguard.export.outcome import Answer, Outcome
from spanguard.metrics.exposition import held
from spanguard.model.findings import Finding
from spanguard.model.owners import Who
from spanguard.offline.checker import BatchChecker
from spanguard.otlp.requests import validated
from spanguard.otlp.signals import TRACES
from spanguard.otlp.tenants import NO_TENANT
from spanguard.otlp.validation import parse_traces
from spanguard.server.pipeline import Pipeline
from spanguard.settings.load import load
from spanguard.spool.database import Spool
from spanguard.store.journal import decode_entries
from tests.support.shapes import EPOCH, Sent, request
from tests.support.sink import spans_of


def reports(*traces: list[Sent] | bytes, logs=(), **settings):
    """Judge traces, or trace requests, as `check` does."""
    with closing(BatchChecker(load(settings, {}).policy())) as checker:
        for spans in traces:
            checker.add(parse_traces(spans if isinstance(spans, bytes) else request(spans)))
        for body in logs:
            checker.add(body)
        return [judged for _, judged in checker.results(explain=True)]


def findings(*traces, **settings):
    return [finding for report in reports(*traces, **settings) for finding in report.raised]


def kinds(*traces, **settings) -> list[str]:
    return sorted(finding.kind for finding in findings(*traces, **settings))


def marks(span) -> dict:
    ours = ("spanguard.", "gen_ai.agent.truncated")
    return {a.key: plain(a.value) for a in span.attributes if a.key.startswith(ours)}


class Rig:
    """`answer` is the downstream: it takes a batch and returns an outcome."""

    def __init__(self, folder: Path | None = None, *, started=-3600.0, **settings) -> None:
        self.settings = load(settings, {})
        self.answer = lambda batch: Outcome(Answer.DELIVERED)
        # The queue and body of each batch that the downstream took.
        self.delivered = []
        # Seconds since the spans' epoch, which go on while the hop is down.
        self.elapsed = started
        self._path = folder / "spool.db" if folder else Path(":memory:")
        self._slots = bytearray(1 << 16)
        self._start()
        self.elapsed = max(started, 1.0)

    def _start(self) -> None:
        self.spool = Spool(self._path, 1 << 20)
        wall_clock = lambda: EPOCH / 1e9 + self.elapsed  # noqa: E731
        self.pipeline = Pipeline(self.settings, self.spool, self._slots, wall_clock)
        self.pipeline.resume()

    def crash(self, *, down_for: float = 1.0) -> None:
        self.spool.close()
        self.elapsed += down_for
        self._start()

    def restart(self, *, down_for: float = 1.0) -> None:
        self.pipeline.drain()
        self.deliver()
        self.pipeline.checkpoint(final=True)
        self.crash(down_for=down_for)

    def send(self, spans: list[Sent] | bytes, tenant=NO_TENANT, signal=TRACES) -> None:
        requests = [
            validated(signal, tenant, spans if isinstance(spans, bytes) else request(spans))
        ]
        self.pipeline.admit(requests, self.pipeline.store(requests))

    def refuse(self, tenant=None, signal="traces") -> None:
        self.pipeline.note_gap(Gap("refused", tenant=tenant, signal=signal))

    def deliver(self) -> None:
        delivery, now = self.pipeline.delivery, self.pipeline.now
        for queue in list(delivery.outbox.queues.values()):
            while batch := delivery.take(queue, now):
                outcome = self.answer(batch)
                if outcome.answer is Answer.DELIVERED:
                    self.delivered.append((queue, batch.body))
                delivery.complete(batch, outcome, now)

    def wait(self, seconds: float, *, checkpoints: bool = True) -> None:
        """Let time pass, stopping wherever something is due."""
        pipeline = self.pipeline
        end = pipeline.now + seconds
        while True:
            while pipeline.detector.next_due <= pipeline.now:
                pipeline.step()
            self.deliver()
            if checkpoints:
                pipeline.checkpoint()
            if pipeline.now >= end:
                return
            busy = any(queue.waiting for queue in pipeline.outbox.queues.values())
            stride = 1 if busy else max(5, seconds / 8)
            later = min(end, pipeline.detector.next_due, pipeline.now + stride)
            self.elapsed += later - pipeline.now
            pipeline.now = later

    def wait_for_good(self) -> None:
        self.wait(self.settings.remember + self.settings.grace + self.settings.max_hold)

    def spans(self) -> list:
        bodies = (body for queue, body in self.delivered if queue.signal is TRACES)
        return [s for body in bodies for s in spans_of(ExportTraceServiceRequest.FromString(body))]

    def marks(self) -> dict[str, dict]:
        return {span.name: marks(span) for span in self.spans() if marks(span)}

    def entries(self) -> list:
        return [e for _, content in self.spool.journal(0, 10**9) for e in decode_entries(content)]

    def raised(self) -> list[str]:
        return [finding.kind for entry in self.entries() for finding in entry.raised]

    def resolved(self) -> list[tuple[str, str]]:
        return [(finding.kind, by) for entry in self.entries() for finding, by in entry.resolved]

    def open_findings(self) -> list:
        found = {}
        for entry in self.entries():
            for finding, _ in entry.resolved:
                found.pop(finding.id, None)
            found |= {finding.id: finding for finding in entry.raised}
        return [Finding(**asdict(record)) for record in found.values()]

    def verdicts(self) -> dict[str, int]:
        runs = sum((Counter(c.runs) for c in self.pipeline.tally.agents.values()), Counter())
        return {key.rstrip("/"): number for key, number in runs.items()}

    def counts(self, service="shop", agent="planner", **labels):
        return self.pipeline.tally.agents[Who(service, agent, **labels)]

    def gauge(self, name: str) -> float:
        return self.pipeline.detector.gauges(self.pipeline.now)[name]

    def flow(self) -> tuple[int, int, int]:
        """Spans received, forwarded and held."""
        counts = self.pipeline.counts
        return counts["traces/received"], counts["traces/forwarded"], held(counts, "traces")
