"""Builds OTLP requests from the spans of any reader."""

import json
from typing import Any, Final

from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1 import trace_pb2

from spanguard.dialects.reader import EXPORTED_FLAG, REMOTENESS_KNOWN
from spanguard.formats.spans import Span
from spanguard.formats.tags import restore
from spanguard.formats.values import Fields, Unusable, any_id, utf8
from spanguard.otlp.envelopes import Envelope, pack
from spanguard.otlp.validation import REMOTE_FLAG

_FULL: Final = 2**19
_KINDS: Final = {"internal": 1, "server": 2, "client": 3, "producer": 4, "consumer": 5}


class Batch:
    """Gathers spans into a request."""

    def __init__(self) -> None:
        self._groups: dict[str, tuple[Envelope, dict[bytes, bytes]]] = {}
        self.size = 0

    @property
    def is_full(self) -> bool:
        return self.size > _FULL

    def add(self, span: Span) -> None:
        restore(span)
        # Dialects are chosen by scope. Without one, a trace is the most that is known to be alike.
        origin = repr((span.resource, span.scope or span.trace_id, span.scope_version))
        if origin not in self._groups:
            self._groups[origin] = _envelope(span), {}
            self.size += len(origin)
        message = _message(span)
        raw = message.SerializeToString()
        # A backend stores a span again when its sender retries, which is no fault of the agent's.
        self._groups[origin][1].setdefault(message.trace_id + message.span_id, raw)
        self.size += len(raw) + 1

    def take(self) -> bytes:
        groups, self._groups, self.size = self._groups, {}, 0
        return pack((envelope, list(spans.values())) for envelope, spans in groups.values())


def _value(value: Any) -> Fields:
    if isinstance(value, str):
        return {"string_value": value.encode(errors="replace")}
    if isinstance(value, bool):
        return {"bool_value": value}
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return {"int_value": value}
    if isinstance(value, float):
        return {"double_value": value}
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return {"array_value": {"values": [_value(item) for item in value]}}
    return {"string_value": utf8(json.dumps(value, ensure_ascii=False))}


def _pairs(attributes: Fields) -> Any:
    return [{"key": utf8(k), "value": _value(v)} for k, v in attributes.items() if v is not None]


def _envelope(span: Span) -> Envelope:
    resource = Resource(attributes=_pairs(span.resource))
    scope = InstrumentationScope(
        name=utf8(span.scope).decode(), version=utf8(span.scope_version).decode()
    )
    return Envelope(resource.SerializeToString(), b"", scope.SerializeToString(), b"")


def _kind(written: Any) -> Any:
    if type(written) is int:
        return written if written in _KINDS.values() else 0
    return _KINDS.get(str(written).lower().replace("_", ".").rpartition(".")[2], 0)


def _message(span: Span) -> trace_pb2.Span:
    if not all(0 <= time < 2**63 for time in (span.start, span.end)):
        raise Unusable("a span's start or end is out of range")
    message = trace_pb2.Span(
        trace_id=any_id(span.trace_id, 16),
        span_id=any_id(span.id, 8),
        parent_span_id=any_id(span.parent, 8),
        name=utf8(span.name).decode(),
        kind=_kind(span.kind),
        start_time_unix_nano=span.start,
        end_time_unix_nano=span.end,
        attributes=_pairs(span.attributes),
        dropped_attributes_count=int(span.dropped),
        trace_state=utf8(span.trace_state).decode(),
        flags=EXPORTED_FLAG,
    )
    if span.remote_parent is not None:
        message.flags |= REMOTENESS_KNOWN | (REMOTE_FLAG if span.remote_parent else 0)
    if span.failed:
        message.status.code = trace_pb2.Status.STATUS_CODE_ERROR
    for event in span.events:
        message.events.add(
            name=utf8(event.name).decode(),
            time_unix_nano=event.time % 2**64,
            attributes=_pairs(event.attributes),
        )
    for trace_id, span_id in span.links:
        message.links.add(trace_id=any_id(trace_id, 16), span_id=any_id(span_id, 8))
    return message
