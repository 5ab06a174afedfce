"""Reads one span's bytes into a summary, through the dialects that its scope shows."""

import re
from functools import lru_cache, partial

from msgspec import Struct
from opentelemetry.proto.trace.v1 import trace_pb2

from spanguard.dialects import Dialect, known, shown_by
from spanguard.dialects.parsing.origins import origin_of
from spanguard.model.names import declared_name, span_name
from spanguard.model.spans import (
    AGENT,
    CALLS_IN_TEXT,
    DROPPED,
    EXPORTED,
    FAILED,
    MAX_NAME,
    MAYBE_REMOTE,
    MODEL,
    REMOTE_PARENT,
    REQUEST,
    Origin,
    SpanSummary,
)
from spanguard.otlp.envelopes import Envelope
from spanguard.otlp.validation import REMOTE_FLAG, ScopeSpans
from spanguard_proto.view_pb2 import Span, Status

REMOTENESS_KNOWN = 0x100
# A bit that OTLP reserves. It marks a span that was rebuilt from another format.
EXPORTED_FLAG = 1 << 31
_ENTRY_KINDS = (trace_pb2.Span.SPAN_KIND_SERVER, trace_pb2.Span.SPAN_KIND_CONSUMER)
_INTERNAL = trace_pb2.Span.SPAN_KIND_INTERNAL
_ERROR = trace_pb2.Status.STATUS_CODE_ERROR
_NOT_FAILED = (b"", Status(code=trace_pb2.Status.STATUS_CODE_OK).SerializeToString())
_NO_PARENT = bytes(8)
_MAX_LINKS = 128
# How ReAct, Hermes, Llama, Claude's older format, smolagents and DSPy have a model write a call.
_TEXT_CALLS = (
    *(b"Action Input", b"<tool_call>", b"<function=", b"<function_calls>", b"[TOOL_CALLS]"),
    *(b"final_answer(", b"<code>", b"```tool_code", b"next_tool_name"),
)
_THRESHOLD = re.compile(r"(?:^|,)\s*ot=(?:[^,]*;)?th:([0-9a-f]{1,14})")


class SpanReader(Struct, frozen=True, gc=False):
    """Reads the spans of one scope."""

    envelope: Envelope
    origin: Origin
    # The dialects that the scope's attribute keys show. With none, its spans are not GenAI spans.
    dialects: tuple[Dialect, ...]
    odd: bool

    def read(self, raw: bytes) -> SpanSummary:
        return read_span(readable(raw) if self.odd else raw, self.origin, self.dialects)


_origin_cached = lru_cache(maxsize=2048)(origin_of)


def reader_for(
    scope: ScopeSpans, described: tuple[Dialect, ...] = (), owners: tuple[str, ...] = ()
) -> SpanReader:
    envelope = scope.envelope
    read_origin = _origin_cached if envelope.is_small else origin_of
    origin = read_origin(envelope.resource, envelope.scope, owners)
    dialects = known() if scope.odd else shown_by(scope.keys, origin.scope)
    if described:
        shown = tuple(d for d in described if scope.odd or d.markers[0] in scope.keys)
        dialects = shown + dialects
    return SpanReader(envelope, origin, dialects, scope.odd)


def end_of(raw: bytes) -> int:
    return Span.FromString(raw).end_time_unix_nano


def readable(raw: bytes) -> bytes:
    """Return a copy without unknown fields, which would hide an attribute from the view."""
    span = trace_pb2.Span.FromString(raw)
    span.DiscardUnknownFields()
    for attributes in (span.attributes, *(event.attributes for event in span.events)):
        for item in attributes:
            # Newer OTLP has this field for profiles, and the view's map entries do not.
            if getattr(item, "key_strindex", 0):
                item.ClearField("key_strindex")
    return span.SerializeToString()


def read_span(raw: bytes, origin: Origin, dialects: tuple[Dialect, ...]) -> SpanSummary:
    span = Span.FromString(raw)
    parent = span.parent_span_id
    summary = SpanSummary(
        span.span_id,
        b"" if parent == _NO_PARENT else parent,
        span.start_time_unix_nano,
        span.end_time_unix_nano,
        span.name[:MAX_NAME],
        origin,
    )
    flags, kind = span.flags, span.kind
    if parent:
        # An SDK that predates the flags still says that a server span starts a process's part.
        if flags & REMOTE_FLAG or (not flags & REMOTENESS_KNOWN and kind in _ENTRY_KINDS):
            summary.traits = REMOTE_PARENT
    if kind > _INTERNAL:
        summary.traits |= REQUEST
    if flags >= EXPORTED_FLAG:
        summary.traits |= EXPORTED if flags & REMOTENESS_KNOWN else EXPORTED | MAYBE_REMOTE
    if (status := span.status) not in _NOT_FAILED and Status.FromString(status).code == _ERROR:
        summary.traits |= FAILED
    if span.dropped_attributes_count:
        summary.traits |= DROPPED
    if (state := span.trace_state) and (match := _THRESHOLD.search(state)):
        summary.threshold = match[1].ljust(14, "0")
    if links := span.links:
        summary.links = tuple(
            sorted({link.trace_id for link in links[:_MAX_LINKS]} - {span.trace_id})
        )
    if dialects:
        attributes = span.attributes
        for dialect in dialects:
            dialect.read(span, attributes, summary)
        if summary.role == MODEL or summary.role == AGENT:
            # Some dialects record messages as events.
            if span.dropped_events_count:
                summary.traits |= DROPPED
            summary.reader = partial(_read_messages, raw, dialects)
        if summary.label:
            summary.label = declared_name(summary.label)
    summary.name = span_name(summary.name, summary.label)
    return summary


def _read_messages(raw: bytes, dialects: tuple[Dialect, ...], summary: SpanSummary) -> None:
    span = Span.FromString(raw)
    attributes = span.attributes
    for dialect in dialects:
        dialect.read_messages(span, attributes, summary)
    if not (summary.output and summary.output.calls) and any(map(raw.__contains__, _TEXT_CALLS)):
        summary.traits |= CALLS_IN_TEXT
