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
    row named by `against`. On a row that `holds` every span until the last has been sent, it is
    the greatest ratio of peak memory.
    """

    name: str
    title: str
    lap: Callable[[], list[ExportTraceServiceRequest]]
    rate: int
    target: float
    protocol: str = "grpc"
    compression: str = "none"
    connections: int = 4
    seconds: float = SENDING_SECONDS
    against: str | None = None
    holds: bool = False
    faulty: bool = False

    @property
    def forward_protocol(self) -> str:
        return "grpc" if self.protocol == "grpc" else "http/protobuf"


_MIXED = Row("mixed-grpc", "20% agent traces, gRPC", synthetic, rate=15_000, target=2)
_AGENT_LAP = partial(synthetic, agent_share=1, prompt_bytes=4000)
_AGENT = Row("agent", "Agent traces, 4 kB prompts", _AGENT_LAP, rate=10_000, target=1.5)

ROWS = {
    row.name: row
    for row in (
        _MIXED,
        replace(_MIXED, name="mixed-grpc-gzip", title=f"{_MIXED.title}, gzip", compression="gzip"),
        replace(
            _MIXED, name="mixed-http", title="20% agent traces, HTTP", protocol="http/protobuf"
        ),
        replace(
            _MIXED,
            name="mixed-http-gzip",
            title="20% agent traces, HTTP, gzip",
            protocol="http/protobuf",
            compression="gzip",
        ),
        Row("web", "Web spans only", partial(synthetic, agent_share=0), rate=20_000, target=3),
        _AGENT,
        Row(
            "agent-20k",
            "Agent traces, 20 kB prompts, 128-span requests",
            # 512 such spans would exceed gRPC's 4 MiB.
            partial(synthetic, 1024, agent_share=1, prompt_bytes=20_000, spans_per_request=128),
            rate=5000,
            target=1.5,
        ),
        Row(
            "corpus", "Captured corpus", partial(captured, 512), rate=6000, target=1.5, faulty=True
        ),
        replace(
            _AGENT,
            name="broken",
            title="Agent traces, 4 kB prompts, every run broken",
            lap=partial(_AGENT_LAP, broken=True),
            target=0.5,
            against=_AGENT.name,
            faulty=True,
        ),
        Row(
            "small",
            "20% agent traces, 8-span requests from 100 connections",
            partial(synthetic, spans_per_request=8, by_process=True),
            rate=5000,
            target=0.7,
            connections=100,
        ),
        replace(
            _MIXED,
            name="json",
            title="20% agent traces, OTLP/JSON in",
            protocol="http/json",
            rate=8000,
            target=0.7,
        ),
        replace(
            _MIXED,
            name="hold",
            title="20% agent traces, all held at once",
            rate=25_000,
            seconds=8,
            target=0.5,
            holds=True,
        ),
    )
}
