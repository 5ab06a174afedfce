"""The workloads, each with the load that every subject is offered and spanguard's target."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.corpus import captured
from tests.support.traffic import synthetic

SENDING_SECONDS = 5


@dataclass(frozen=True)
class Row:
    """One workload.

    `rate` is in spans per second, and keeps the Collector to about half a core. `target` is
    the least ratio of spanguard's spans per CPU-second to the Collector's, or to its own on the
    row named by `against`, and `queue_target` to that of the Collector with a queue. On a row
    that `holds` every span until the last has been sent, it is the greatest ratio of peak memory.
    """

    name: str
    title: str
    lap: Callable[[], list[ExportTraceServiceRequest]]
    rate: int
    target: float
    protocol: str = "grpc"
    compression: str = "none"
    # The compression of what the subject forwards.
    onward: str = "none"
    queue_target: float | None = None
    connections: int = 4
    seconds: float = SENDING_SECONDS
    against: str | None = None
    holds: bool = False
    faulty: bool = False

    @property
    def forward_protocol(self) -> str:
        return "grpc" if self.protocol == "grpc" else "http/protobuf"


_MIXED = Row("mixed-grpc", "20% agent traces, gRPC", synthetic, rate=15_000, target=2)
_HTTP = replace(_MIXED, name="mixed-http", title="20% agent traces, HTTP", protocol="http/protobuf")
_AGENT_LAP = partial(synthetic, agent_share=1, prompt_bytes=4000)
_AGENT = Row("agent", "Agent runs, 4 kB", _AGENT_LAP, rate=10_000, target=1, queue_target=1.5)


def _like(row: Row, name: str, how: str, **changes) -> Row:
    return replace(row, name=name, title=f"{row.title}, {how}", **changes)


_contiguous = partial(synthetic, contiguous=True)
ROWS = {
    row.name: row
    for row in (
        _MIXED,
        _HTTP,
        _like(_MIXED, "contiguous-grpc", "contiguous", lap=_contiguous),
        _like(_HTTP, "contiguous-http", "contiguous", lap=_contiguous),
        _like(_MIXED, "gzip-in", "gzip in", compression="gzip"),
        _like(_MIXED, "gzip", "gzip both ways", compression="gzip", onward="gzip", target=1.5),
        Row("web", "Web spans only", partial(synthetic, agent_share=0), rate=20_000, target=3),
        _AGENT,
        replace(
            _AGENT,
            name="agent-20k",
            title="Agent runs, 20 kB",
            # 512 such spans would exceed gRPC's 4 MiB.
            lap=partial(synthetic, 1024, agent_share=1, prompt_bytes=20_000, spans_per_request=128),
            rate=5000,
        ),
        replace(
            _AGENT,
            name="corpus",
            title="Captures of 26 set-ups",
            lap=partial(captured, 512),
            rate=6000,
            faulty=True,
        ),
        _like(
            _AGENT,
            "broken",
            "all broken",
            lap=partial(_AGENT_LAP, broken=True),
            target=0.5,
            queue_target=None,
            against=_AGENT.name,
            faulty=True,
        ),
        Row(
            "small",
            "8-span requests from 100 connections",
            partial(synthetic, spans_per_request=8, by_process=True),
            rate=5000,
            target=1,
            connections=100,
        ),
        replace(
            _MIXED, name="json", title="OTLP/JSON in", protocol="http/json", rate=8000, target=1
        ),
        replace(
            _MIXED, name="hold", title="Peak RSS", rate=25_000, seconds=8, target=0.5, holds=True
        ),
    )
}
