"""What a downstream's answer means for a batch."""

from enum import Enum
from typing import NamedTuple, Protocol

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from spanguard.otlp.signals import Signal
from spanguard.otlp.tenants import Tenant


class Answer(Enum):
    DELIVERED = "delivered"
    # An outage, throttling or a wrong setting. None of them is about the data, which is kept.
    LATER = "later"
    # An error inside the downstream, which may or may not be about the data.
    FAULT = "fault"
    TOO_LARGE = "too_large"
    REJECTED = "rejected"


class Outcome(NamedTuple):
    answer: Answer
    # For the log. It never quotes the downstream, whose text can echo data or credentials.
    status: str = ""
    retry_after: float = 0.0
    # Items that a delivered batch's `partial_success` turned down.
    refused_items: int = 0
    # A fault that may be a size limit or a quota: worth smaller batches, but never giving up.
    may_be_quota: bool = False


def delivered(response: bytes) -> Outcome:
    """The three signals' responses have the same fields."""
    try:
        refused = ExportTraceServiceResponse.FromString(response).partial_success.rejected_spans
    except DecodeError:
        refused = 0
    return Outcome(Answer.DELIVERED, refused_items=max(0, refused))


class Sender(Protocol):
    async def send(self, signal: Signal, tenant: Tenant, body: bytes) -> Outcome: ...

    async def close(self) -> None: ...
