"""Validates a trace request without building an object per attribute."""

from collections.abc import Collection, Iterator
from functools import lru_cache
from operator import contains
from typing import Final

from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from msgspec import Struct, structs
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from spanguard.otlp.envelopes import Bundle, Envelope, pack, unpack
from spanguard.otlp.errors import Malformed
from spanguard.otlp.item_limit import counted
from spanguard.otlp.repair import repaired, valid_text
from spanguard_proto.view_pb2 import Placed, SpanSummary, SummaryRequest

NO_TRACE: Final = frozenset((b"", bytes(16)))
NO_SPAN: Final = frozenset((b"", bytes(8)))
REMOTE_FLAG: Final = 0x200
_LENGTH_DELIMITED: Final = 2
_TRACE_ID_SIZES: Final = frozenset((0, 16))
_SPAN_ID_SIZES: Final = frozenset((0, 8))


class ScopeSpans(Struct, gc=False):
    envelope: Envelope
    spans: list[bytes]
    # Whether some span has unknown fields, which can hide an attribute from the view.
    odd: bool
    trace_ids: list[bytes]
    # Whether all or none of the spans are local roots; None if `is_root` must tell.
    all_roots: bool | None
    # Those of all the spans' attributes. It keeps the request alive: use it once and let it go.
    keys: Collection[str]


def is_root(raw: bytes) -> bool:
    """Whether a span has no parent in its own process."""
    place = Placed.FromString(raw)
    return not place.parent_span_id or bool(place.flags & REMOTE_FLAG)


class Traces(Struct, gc=False):
    """A valid request. `body` holds exactly the spans in `scopes`."""

    body: bytes
    scopes: list[ScopeSpans]
    count: int
    repaired: int = 0
    rejected: int = 0
    why: str = ""

    def slices(self, size: int) -> Iterator[list[ScopeSpans]]:
        """Yield the scopes, about so many spans at a time."""
        found, spans = [], 0
        for scope in self.scopes if self.count > size else ():
            for start in range(0, len(scope.spans), size):
                part = slice(start, start + size)
                found.append(
                    structs.replace(scope, spans=scope.spans[part], trace_ids=scope.trace_ids[part])
                )
                spans += len(found[-1].spans)
                if spans >= size:
                    yield found
                    found, spans = [], 0
        yield found if self.count > size else self.scopes


def _checked(envelope: Envelope) -> Envelope:
    envelope.resource_schema.decode(), envelope.scope_schema.decode()
    Resource.FromString(envelope.resource), InstrumentationScope.FromString(envelope.scope)
    return envelope


_checked_cached = lru_cache(maxsize=2048)(_checked)


def _bad_ids(summary: SpanSummary, trace_ids: list[bytes], parents: list[bytes]) -> str:
    if not _TRACE_ID_SIZES.issuperset(map(len, trace_ids)):
        return "its trace id is not 16 bytes (32 hex digits in JSON)"
    if not _SPAN_ID_SIZES.issuperset(map(len, summary.span_id[:] + parents)):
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
    scopes = []
    try:
        for (envelope, spans), summary in zip(bundles, _summaries(body), strict=True):
            unknown = UnknownFieldSet(summary)
            odd, trace_ids, parents = (
                len(unknown) > 0,
                summary.trace_id[:],
                summary.parent_span_id[:],
            )
            if _bad_ids(summary, trace_ids, parents) or (odd and _wrong_type(unknown)):
                return None
            envelope = (_checked_cached if envelope.is_small else _checked)(envelope)
            if summary.HasField("events"):
                odd = odd or len(UnknownFieldSet(summary.events.attributes)) > 0
            # A span may leave the field out, or repeat it.
            if len(trace_ids) != len(spans) or not all(map(contains, spans, trace_ids)):
                trace_ids = [Placed.FromString(raw).trace_id for raw in spans]
            all_roots = None if any(parents) else True
            if len(parents) == len(spans) and all(parents):
                all_roots = None if max(summary.flags[:], default=0) >= REMOTE_FLAG else False
            scopes.append(
                ScopeSpans(envelope, spans, odd, trace_ids, all_roots, summary.attributes)
            )
    except (DecodeError, UnicodeDecodeError):
        return None
    return Traces(body, scopes, count)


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
        return _checked(envelope)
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
        ids = summary.trace_id[:], summary.parent_span_id[:]
        return _bad_ids(summary, *ids) or _wrong_type(UnknownFieldSet(summary))

    try:
        return raw, fault(raw)
    except DecodeError:
        pass
    try:
        raw = repaired(Span, raw)
        return raw, fault(raw)
    except DecodeError:
        return b"", "it is not valid protobuf, or is nested over 100 messages deep"
