"""The three signals. Their requests nest alike: resources, then scopes, then items."""

from dataclasses import dataclass
from typing import Any, Final

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


@dataclass(frozen=True, slots=True, eq=False)
class Signal:
    name: str
    request: Any
    service: str

    @property
    def path(self) -> str:
        return f"/v1/{self.name}"


_COLLECTOR: Final = "opentelemetry.proto.collector"
TRACES: Final = Signal("traces", ExportTraceServiceRequest, f"{_COLLECTOR}.trace.v1.TraceService")
LOGS: Final = Signal("logs", ExportLogsServiceRequest, f"{_COLLECTOR}.logs.v1.LogsService")
METRICS: Final = Signal(
    "metrics", ExportMetricsServiceRequest, f"{_COLLECTOR}.metrics.v1.MetricsService"
)
SIGNALS: Final = {signal.name: signal for signal in (TRACES, LOGS, METRICS)}
