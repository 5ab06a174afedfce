"""OTLP, also as Tempo, Jaeger's v3 API and protobuf's own JSON printer write it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Final

from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import BytesValue

from spanguard.formats.values import Fields, Unusable, any_id, exact_id, first, objects
from spanguard.otlp.errors import Refusal
from spanguard.otlp.json_codec import to_protobuf
from spanguard.otlp.requests import sound_body
from spanguard.otlp.signals import LOGS, TRACES
from spanguard.otlp.validation import Traces, parse_traces

# A trace request, or the protobuf of a logs request.
Request = Traces | bytes

LINE: Final = re.compile(rb'\s*\{\s*"resource_?(spans|logs|metrics)"\s*:', re.I)
# First fields, down to the key of a resource's attribute. A bare request has one level less.
_WRAPPED: Final = re.compile(rb"(?:\n[\x80-\xff]{0,4}[\x00-\x7f]){5}")
_SCOPES: Final = ("scopespans", "instrumentationlibraryspans")
_KEYS: Final = frozenset(("resourcespans", "resourcelogs", "resourcemetrics", *_SCOPES))
# Nearly an id in hex. Hashing it would part the span from its trace, so it is refused.
_DAMAGED: Final = re.compile(r"[0-9a-f]{15}", re.I)
_ID_SIZES: Final = {
    **dict.fromkeys(("traceId", "trace_id"), 16),
    **dict.fromkeys(("spanId", "span_id", "parentSpanId", "parent_span_id"), 8),
}


def of_protobuf(body: bytes) -> Traces:
    try:
        traces = parse_traces(body)
    except Refusal as error:
        raise Unusable(str(error)) from None
    if traces.rejected:
        raise Unusable(traces.why)
    return traces


def unwrapped(body: bytes) -> bytes:
    """Tempo's v2 API wraps a request in a message, as that message's first field."""
    with suppress(DecodeError, Unusable):
        if _WRAPPED.match(body):
            inner = BytesValue.FromString(body).value
            return inner if of_protobuf(inner).count else body
    return body


def of_json(text: bytes, *, logs: bool) -> Request:
    try:
        body = to_protobuf(LOGS if logs else TRACES, text)[0]
        return sound_body(LOGS, body) if logs else of_protobuf(body)
    except Refusal as error:
        raise Unusable(str(error)) from None


def matches(fields: Fields) -> bool:
    batches = objects(fields.get("batches"))
    return not _KEYS.isdisjoint(fields) or any("resource" in batch for batch in batches[:1])


def read(document: Fields, fields: Fields) -> Iterator[Request]:
    alone = [document] if first(fields, *_SCOPES) is not None else None
    for key, resources in (
        ("resourceLogs", fields.get("resourcelogs")),
        ("resourceSpans", first(fields, "resourcespans", "batches") or alone),
    ):
        if resources:
            _use_hex_ids(objects(resources))
            yield of_json(json.dumps({key: resources}).encode(), logs=key == "resourceLogs")


def _use_hex_ids(nodes: list[Fields]) -> None:
    for node in nodes:
        for key, value in node.items():
            if key in _ID_SIZES:
                if exact_id(value, _ID_SIZES[key]) or not _DAMAGED.search(str(value)):
                    node[key] = any_id(value, _ID_SIZES[key]).hex()
            elif type(value) is list and key != "attributes":
                _use_hex_ids(objects(value))
