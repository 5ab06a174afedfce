"""OTLP/JSON to protobuf and back.

`json_format` reads ids as base64, rounds large numbers and takes hundreds of microseconds per
span. Here msgspec checks the types, and a copy of the request class whose fields have their JSON
names builds the message from the result, both in C.
"""

import math
import re
import typing
from collections.abc import Callable
from decimal import Decimal
from functools import cache
from typing import Any, Final

import msgspec
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto
from opentelemetry.proto.trace.v1.trace_pb2 import ScopeSpans, Span

from spanguard.otlp.errors import Malformed, TooLarge
from spanguard.otlp.signals import TRACES, Signal
from spanguard.otlp.variants import variant

_ID_FIELDS: Final = ("traceId", "spanId", "parentSpanId")
_SCALARS: Final = {
    FieldDescriptor.TYPE_STRING: str,
    FieldDescriptor.TYPE_BYTES: bytes,
    FieldDescriptor.TYPE_BOOL: bool,
    FieldDescriptor.TYPE_DOUBLE: float,
    FieldDescriptor.TYPE_ENUM: int | str,
}
# Other accepted spellings of keys: those from before OTLP 0.15, and the snake_case ones, which
# `_shape` adds.
_ALIASES: Final = {
    "instrumentationLibrarySpans": "scopeSpans",
    "instrumentation_library_spans": "scopeSpans",
    "instrumentationLibrary": "scope",
    "instrumentation_library": "scope",
}
_ESCAPE: Final = re.compile(
    r"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})|\\.", re.I | re.S
)
# Each takes up to 250 bytes of memory, however few it takes in the request.
MAX_CONTAINERS: Final = 1_500_000
_OFFSET: Final = re.compile(r"\(byte (\d+)\)")
_ERRORS: Final = (ValueError, TypeError, OverflowError, RecursionError)


class _Id(bytes):
    """An id that is written in hex."""


def _read_id(_: type, written: Any) -> _Id:
    try:
        return _Id.fromhex(written)
    except (TypeError, ValueError):
        # A wrong length costs only the item that it is in.
        return _Id() if written is None else _Id(b"?")


def _use_json_name(field: FieldDescriptorProto) -> None:
    field.name = field.json_name = re.sub(r"_(.)", lambda match: match[1].upper(), field.name)


def _shape(descriptor: Any, made: dict[str, Any]) -> Any:
    if descriptor.full_name in made:
        return made[descriptor.full_name]
    shape = made[descriptor.full_name] = typing.cast(Any, typing.TypedDict)(
        descriptor.name, {}, total=False
    )
    keys: dict[str, Any] = {}
    for field in descriptor.fields:
        kind: Any = _SCALARS.get(field.type, int)
        if field.message_type is not None:
            kind = _shape(field.message_type, made)
        kind = list[kind] if field.is_repeated else kind
        keys[field.json_name] = _Id if field.json_name in _ID_FIELDS else kind | None
        if field.name != field.json_name:
            _ALIASES[field.name] = field.json_name
    # An alias must not be skipped as unknown. Kept, it fails `_convert`, and is then renamed.
    keys |= {other: msgspec.Raw for other, usual in _ALIASES.items() if usual in keys}
    shape.__annotations__ = keys
    return shape


def _decoder_of(shape: Any) -> Callable[[bytes], Any]:
    return msgspec.json.Decoder(shape, strict=False, dec_hook=_read_id).decode


@cache
def _decoder(signal: Signal, span_by_span: bool) -> Callable[[bytes], Any]:
    """A span that is decoded just as it is built stays in the CPU's cache.

    An error then lacks the span's place in the request, so the last attempt decodes all at once.
    """
    shapes: dict[str, Any] = {}
    request = _shape(signal.request.DESCRIPTOR, shapes)
    if not span_by_span:
        return _decoder_of(request)
    shapes[ScopeSpans.DESCRIPTOR.full_name].__annotations__["spans"] = list[msgspec.Raw]
    outline, span = _decoder_of(request), _decoder_of(shapes[Span.DESCRIPTOR.full_name])

    def decode(body: bytes) -> Any:
        document = outline(body)
        for resource in document.get("resourceSpans") or ():
            for scope in resource.get("scopeSpans") or ():
                scope["spans"] = map(span, scope.get("spans", ()))
        return document

    return decode


def _convert(signal: Signal, body: bytes, *, span_by_span: bool = False) -> bytes:
    message = variant(signal.request, _use_json_name)(**_decoder(signal, span_by_span)(body))
    return bytes(message.SerializeToString())


def _without_aliases(found: Any) -> Any:
    if isinstance(found, dict):
        return {_ALIASES.get(key, key): _without_aliases(value) for key, value in found.items()}
    return [_without_aliases(item) for item in found] if isinstance(found, list) else found


def exact_number(written: str) -> int | float:
    """A timestamp such as 1.790000000123456789e18 has more digits than a float."""
    number = float(written)
    if math.isinf(number):
        raise ValueError("a number is out of range")
    if 2**53 <= abs(number) <= 2**64 and (exact := Decimal(written)) == int(exact):
        return int(exact)
    return number


def to_protobuf(signal: Signal, body: bytes) -> tuple[bytes, bool]:
    """Return the request as protobuf, and whether broken text in it had to be replaced."""
    if len(body) > 2 * MAX_CONTAINERS and body.count(b"{") + body.count(b"[") > MAX_CONTAINERS:
        raise TooLarge(
            f"the request has over {MAX_CONTAINERS} JSON objects and arrays; "
            "send smaller batches, or protobuf"
        )
    try:
        return _convert(signal, body, span_by_span=signal is TRACES), False
    except _ERRORS:
        pass
    text = body.decode("utf-8-sig", "replace")
    text = _ESCAPE.sub(lambda match: "\\ufffd" if match[1] else match[0], text)
    try:
        document = _without_aliases(msgspec.json.Decoder(float_hook=exact_number).decode(text))
        converted = _convert(signal, msgspec.json.encode(document))
        return converted, text.encode() != body.removeprefix(b"\xef\xbb\xbf")
    except _ERRORS as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
        refusal = Malformed(f"not an OTLP/JSON {signal.name} request: {cause}")
        if match := _OFFSET.search(cause):
            refusal.offset = int(match[1])
        elif "truncated" in cause:
            refusal.offset = len(body.rstrip())
        raise refusal from None


def _double(number: float) -> float | str:
    return number if math.isfinite(number) else _NON_FINITE.get(number, "NaN")


@cache
def _writer(field: Any) -> tuple[str, Callable[[Any], Any] | None]:
    """Return a field's JSON key, and a converter for its value if msgspec needs one."""
    one: Any = bytes.hex if field.json_name in _ID_FIELDS else _WRITTEN_AS.get(field.type)
    many = (lambda values: [*map(one, values)]) if one else list
    return field.json_name, many if field.is_repeated else one


def _document(message: Any) -> dict[str, Any]:
    document = {}
    for field, value in message.ListFields():
        key, convert = _writer(field)
        document[key] = value if convert is None else convert(value)
    return document


_NON_FINITE: Final = {math.inf: "Infinity", -math.inf: "-Infinity"}
_WRITTEN_AS: Final = {
    FieldDescriptor.TYPE_MESSAGE: _document,
    FieldDescriptor.TYPE_DOUBLE: _double,
    FieldDescriptor.TYPE_INT64: str,
    FieldDescriptor.TYPE_UINT64: str,
    FieldDescriptor.TYPE_SINT64: str,
    FieldDescriptor.TYPE_FIXED64: str,
    FieldDescriptor.TYPE_SFIXED64: str,
}


def to_json(body: bytes, signal: Signal = TRACES) -> bytes:
    return msgspec.json.encode(_document(signal.request.FromString(body)))
