"""A valid request of any signal. Logs and metrics are relayed as they came."""

from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from spanguard.otlp.envelopes import unpack
from spanguard.otlp.errors import Malformed
from spanguard.otlp.item_limit import counted
from spanguard.otlp.repair import repaired
from spanguard.otlp.signals import LOGS, TRACES, Signal
from spanguard.otlp.tenants import Tenant
from spanguard.otlp.validation import Traces, parse_traces


class Request(NamedTuple):
    signal: Signal
    tenant: Tenant
    body: bytes
    items: int
    traces: Traces | None


def validated(signal: Signal, tenant: Tenant, body: bytes) -> Request:
    if signal is TRACES:
        traces = parse_traces(body)
        return Request(signal, tenant, traces.body, traces.count, traces)
    body = sound_body(signal, body)
    return Request(signal, tenant, body, sum(len(items) for _, items in unpack(body)[0]), None)


def sound_body(signal: Signal, body: bytes) -> bytes:
    """Return the request, changed only where a Collector would otherwise refuse all of it."""
    try:
        counted(body)
        try:
            request = signal.request.FromString(body)
        except DecodeError:
            body = repaired(signal.request, body)
            request = signal.request.FromString(body)
    except DecodeError:
        raise Malformed(f"the body is not an OTLP {signal.name} request in protobuf") from None
    return request.SerializeToString() if signal is LOGS and _uncorrelate(request) else body


def _uncorrelate(request: Any) -> bool:
    """Keep a record whose ids have the wrong length, without them."""
    changed = False
    for resource in request.resource_logs:
        for scope in resource.scope_logs:
            for record in scope.log_records:
                if len(record.trace_id) not in (0, 16) or len(record.span_id) not in (0, 8):
                    record.trace_id = record.span_id = b""
                    changed = True
    return changed
