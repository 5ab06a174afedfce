"""Reads one span's bytes into a fact, through the dialects that its scope shows."""

import re
from functools import partial

from opentelemetry.proto.trace.v1 import trace_pb2

from spanguard.facts.dialects import Dialect
from spanguard.facts.model import (
    AGENT,
    DROPPED,
    FAILED,
    MAX_NAME,
    MODEL,
    REMOTE_PARENT,
    Fact,
    Origin,
)
from spanguard.facts.names import declared_name, span_name
from spanguard_proto.view_pb2 import Span

REMOTE_FLAG = 0x200
_REMOTENESS_KNOWN = 0x100
_ENTRY_KINDS = (trace_pb2.Span.SPAN_KIND_SERVER, trace_pb2.Span.SPAN_KIND_CONSUMER)
_ERROR = trace_pb2.Status.STATUS_CODE_ERROR
_NO_PARENT = bytes(8)
_MAX_LINKS = 128
_THRESHOLD = re.compile(r"(?:^|,)\s*ot=(?:[^,]*;)?th:([0-9a-f]{1,14})")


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


def read_span(raw: bytes, origin: Origin, dialects: tuple[Dialect, ...]) -> Fact:
    span = Span.FromString(raw)
    parent = span.parent_span_id
    fact = Fact(
        span.span_id,
        b"" if parent == _NO_PARENT else parent,
        span.start_time_unix_nano,
        span.end_time_unix_nano,
        span.name[:MAX_NAME],
        origin,
    )
    if parent:
        flags = span.flags
        # An SDK that predates the flags still says that a server span starts a process's part.
        if flags & REMOTE_FLAG or (not flags & _REMOTENESS_KNOWN and span.kind in _ENTRY_KINDS):
            fact.traits = REMOTE_PARENT
    if span.status.code == _ERROR:
        fact.traits |= FAILED
    if span.dropped_attributes_count:
        fact.traits |= DROPPED
    if (state := span.trace_state) and (match := _THRESHOLD.search(state)):
        fact.threshold = match[1].ljust(14, "0")
    if links := span.links:
        fact.links = tuple(sorted({link.trace_id for link in links[:_MAX_LINKS]} - {span.trace_id}))
    if dialects:
        attributes = span.attributes
        for dialect in dialects:
            dialect.read(span, attributes, fact)
        if fact.role == MODEL or fact.role == AGENT:
            # Some dialects record messages as events.
            if span.dropped_events_count:
                fact.traits |= DROPPED
            fact.reader = partial(_read_messages, raw, dialects)
        if fact.label:
            fact.label = declared_name(fact.label)
    fact.name = span_name(fact.name, fact.label)
    return fact


def _read_messages(raw: bytes, dialects: tuple[Dialect, ...], fact: Fact) -> None:
    span = Span.FromString(raw)
    attributes = span.attributes
    for dialect in dialects:
        dialect.read_messages(span, attributes, fact)
