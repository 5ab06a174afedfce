"""Validates logs and metrics, which are relayed as they came."""

from typing import Any

from google.protobuf.message import DecodeError

from spanguard.otlp.errors import Malformed
from spanguard.otlp.signals import LOGS, Signal
from spanguard.validate.census import counted
from spanguard.validate.repair import repaired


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
