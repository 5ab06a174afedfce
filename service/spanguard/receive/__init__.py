"""The OTLP listeners. Both hand each request to an `Intake`."""

from collections.abc import Mapping
from typing import Final, Protocol

from google.rpc.code_pb2 import Code
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from spanguard.otlp.errors import Refusal
from spanguard.otlp.signals import Signal
from spanguard.otlp.tenants import Tenant
from spanguard.receive.admission import AdmissionQueue

RETRY_AFTER: Final = 1
# How many spans were rejected singly, and why.
Partial = tuple[int, str]


class Intake(Protocol):
    """What the listeners need from the server. `server.intake` implements it."""

    max_size: int
    timeout: float
    memory: int
    admission: AdmissionQueue

    def readers(self) -> int: ...

    def open(self, headers: Mapping[str, str]) -> Tenant: ...

    async def submit(
        self, signal: Signal, tenant: Tenant, body: bytes, *, json: bool = False
    ) -> Partial | None: ...

    def refusal_for(
        self, error: Exception, signal: Signal | None, headers: Mapping[str, str]
    ) -> Refusal | None: ...


def success(partial: Partial | None) -> ExportTraceServiceResponse:
    """Only traces are accepted in part, and an empty response is the same for every signal."""
    response = ExportTraceServiceResponse()
    if partial is not None:
        response.partial_success.rejected_spans, response.partial_success.error_message = partial
    return response


def failure(refusal: Refusal) -> Status:
    return Status(code=Code.Value(refusal.code), message=str(refusal))
