"""What a downstream's answer means for a batch."""

from enum import Enum
from typing import NamedTuple, Protocol

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from spanguard.otlp.signals import Signal
from spanguard.otlp.tenants import Tenant


class Answer(Enum):
    DELIVERED = "delivered"
    # An outage, throttling or a wrong setting. None of them is about the data, which is kept.
    LATER = "later"
    # An error inside the downstream, which may or may not be about the data.
    FAULT = "fault"
    # A firewall or a login page in the way, which may or may not be about the data.
    BLOCKED = "blocked"
    TOO_LARGE = "too_large"
    REJECTED = "rejected"
    # The downstream has no such path or service.
    UNSUPPORTED = "unsupported"


class Outcome(NamedTuple):
    answer: Answer
    # For the log. It never quotes the downstream, whose text can echo data or credentials.
    status: str = ""
    retry_after: float = 0.0
    # Items that a delivered batch's `partial_success` turned down.
    refused_items: int = 0
    # A timeout, a cut connection or a quota: a smaller batch may pass.
    try_smaller: bool = False
    unauthenticated: bool = False


def delivered(response: bytes) -> Outcome:
    """The three signals' responses have the same fields. Raises DecodeError."""
    refused = ExportTraceServiceResponse.FromString(response).partial_success.rejected_spans
    return Outcome(Answer.DELIVERED, refused_items=max(0, refused))


class Sender(Protocol):
    async def send(self, signal: Signal, tenant: Tenant, body: bytes) -> Outcome: ...

    async def close(self) -> None:
        # Only a sender that keeps a connection has anything to close.
        return
