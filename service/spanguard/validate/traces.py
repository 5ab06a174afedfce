"""Validates a trace request without building an object per attribute."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Final

from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from msgspec import Struct
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from spanguard.facts.dialects import Dialect, known, shown_by
from spanguard.facts.model import Fact, Origin
from spanguard.facts.origins import origin_of
from spanguard.facts.reader import read_span, readable
from spanguard.otlp.envelopes import Bundle, Envelope, pack, unpack
from spanguard.otlp.errors import Malformed
from spanguard.validate.census import counted
from spanguard.validate.repair import repaired, valid_text
from spanguard_proto.view_pb2 import Placed, PlacedRequest, SpanSummary, SummaryRequest

NO_TRACE: Final = frozenset((b"", bytes(16)))
NO_SPAN: Final = frozenset((b"", bytes(8)))
_CACHED_ENVELOPE: Final = 8192
_LENGTH_DELIMITED: Final = 2
_TRACE_ID_SIZES: Final = frozenset((0, 16))
_SPAN_ID_SIZES: Final = frozenset((0, 8))


class Source(Struct, frozen=True, gc=False):
    """What the spans of one scope share."""

    envelope: Envelope
    origin: Origin
    # The dialects that the scope's attribute keys show. With none, its spans are not GenAI spans.
    dialects: tuple[Dialect, ...]
    # Whether some span has unknown fields, which can hide an attribute from the view.
    odd: bool

    def read(self, raw: bytes) -> Fact:
        return read_span(readable(raw) if self.odd else raw, self.origin, self.dialects)


class Group(Struct, gc=False):
    source: Source
    spans: list[bytes]
    # Views into the request, which they keep alive: use them once and let them go.
    places: Sequence[Placed]


class Traces(Struct, gc=False):
    """A valid request. `body` holds exactly the spans in `groups`."""

    body: bytes
    groups: list[Group]
    count: int
    repaired: int = 0
    rejected: int = 0
    why: str = ""


def _open(envelope: Envelope) -> tuple[Envelope, Origin]:
    for schema in (envelope.resource_schema, envelope.scope_schema):
        schema.decode()
    return envelope, origin_of(envelope.resource, envelope.scope)


_open_cached = lru_cache(maxsize=2048)(_open)


def _bad_ids(summary: SpanSummary) -> str:
    if not _TRACE_ID_SIZES.issuperset(map(len, summary.trace_id[:])):
        return "its trace id is not 16 bytes (32 hex digits in JSON)"
    if not _SPAN_ID_SIZES.issuperset(map(len, summary.span_id[:] + summary.parent_span_id[:])):
        return "its span id or parent id is not 8 bytes (16 hex digits in JSON)"
    if summary.HasField("links") and not (
        _TRACE_ID_SIZES.issuperset(map(len, summary.links.trace_id))
        and _SPAN_ID_SIZES.issuperset(map(len, summary.links.span_id))
    ):
        return "a link's trace id is not 16 bytes or its span id not 8"
    return ""


def _wrong_type(unknown: UnknownFieldSet) -> str:
    """The library keeps such a field as unknown, and a Collector refuses the batch that has it."""
    for index in range(len(unknown)):
        field = unknown[index]
        declared = Span.DESCRIPTOR.fields_by_number.get(field.field_number)
        # So it does with a whole attribute that has an unknown field.
        if declared and (declared.name, field.wire_type) != ("attributes", _LENGTH_DELIMITED):
            return f"its {declared.name} has the wrong wire type"
    return ""


def _summaries(body: bytes) -> list[SpanSummary]:
    resources = SummaryRequest.FromString(body).resource_spans
    return [scope.spans for resource in resources for scope in resource.scope_spans]


def _whole(body: bytes, bundles: list[Bundle], count: int) -> Traces | None:
    """Return the request if nothing at all is wrong with it."""
    groups = []
    try:
        summaries = _summaries(body)
        resources = PlacedRequest.FromString(body).resource_spans
        places = [scope.spans for resource in resources for scope in resource.scope_spans]
        for (envelope, spans), summary, placed in zip(bundles, summaries, places, strict=True):
            unknown = UnknownFieldSet(summary)
            odd = len(unknown) > 0
            if _bad_ids(summary) or (odd and _wrong_type(unknown)):
                return None
            small = len(envelope.resource) + len(envelope.scope) < _CACHED_ENVELOPE
            envelope, origin = (_open_cached if small else _open)(envelope)
            if summary.HasField("events"):
                odd = odd or len(UnknownFieldSet(summary.events.attributes)) > 0
            dialects = known() if odd else shown_by(summary.attributes)
            groups.append(Group(Source(envelope, origin, dialects, odd), spans, placed))
    except (DecodeError, UnicodeDecodeError):
        return None
    return Traces(body, groups, count)


def parse_traces(body: bytes) -> Traces:
    try:
        bundles, retired, count = counted(body)
    except DecodeError:
        raise Malformed("the body is not an OTLP trace request in protobuf") from None
    return (not retired and _whole(body, bundles, count)) or _sift(bundles)


def _sift(bundles: list[Bundle]) -> Traces:
    """Go through a faulty request span by span."""
    kept: list[Bundle] = []
    repairs = rejected = undecodable = 0
    why = ""
    for envelope, spans in bundles:
        try:
            sound = _sound_envelope(envelope)
        except DecodeError:
            raise Malformed("a resource or scope is not valid protobuf") from None
        kept.append((sound, []))
        for raw in spans:
            span, fault = _sound_span(raw)
            if fault:
                rejected += 1
                undecodable += not span
                why = why or f"span {rejected + sum(len(s) for _, s in kept)} was rejected: {fault}"
            else:
                kept[-1][1].append(span)
                repairs += span is not raw or sound != envelope
    count = sum(len(spans) for _, spans in kept)
    if undecodable and not count:
        raise Malformed(why)
    body = pack(bundle for bundle in kept if bundle[1])
    traces = _whole(body, unpack(body)[0], count)
    if traces is None:
        raise Malformed("a resource or scope is nested too deeply")
    traces.repaired, traces.rejected, traces.why = repairs, rejected, why
    return traces


def _sound_envelope(envelope: Envelope) -> Envelope:
    try:
        return _open(envelope)[0]
    except (DecodeError, UnicodeDecodeError):
        return Envelope(
            repaired(Resource, envelope.resource),
            valid_text(envelope.resource_schema),
            repaired(InstrumentationScope, envelope.scope),
            valid_text(envelope.scope_schema),
        )


def _sound_span(raw: bytes) -> tuple[bytes, str]:
    """Return the span, repaired if need be, and what is wrong with it, if anything still is."""

    def fault(span: bytes) -> str:
        # Inside a request, so that the nesting limit is the one that a receiver applies.
        summary = _summaries(pack([(Envelope(b"", b"", b"", b""), [span])]))[0]
        return _bad_ids(summary) or _wrong_type(UnknownFieldSet(summary))

    try:
        return raw, fault(raw)
    except DecodeError:
        pass
    try:
        raw = repaired(Span, raw)
        return raw, fault(raw)
    except DecodeError:
        return b"", "it is not valid protobuf, or is nested over 100 messages deep"
