"""Changes that keep most of an input's structure, since a broken length is refused at once."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from random import Random

import msgspec
from google.protobuf.message import DecodeError

from spanguard.dialects import known
from spanguard.otlp.signals import LOGS, TRACES
from tests.support import wire
from tests.support.shapes import any_value
from tests.support.sink import spans_of

Mutate = Callable[[bytes], bytes]

_VALUES = (
    *(None, True, 0, -1, 2**63 - 1, -(2**63), 0.5, 1e308, math.nan, math.inf),
    *("", "0", "null", "[", "[[]]", "{}", "[{}]", "[null]", "é" * 300, "[" * 3000, "9" * 5000),
    *([], {}, [None], [[]], [{}], ["tool_calls"], [1], {"type": 1}, {"parts": "x"}),
)
_TIMES = (0, 1, 2**63 - 1, 2**63, 2**64 - 1)


def _slots(node: object) -> list[tuple]:
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    return [slot for key in keys for slot in ((node, key), *_slots(node[key]))]


def of_json(data: bytes, rng: Random, mutate: Mutate) -> bytes:
    with suppress(ValueError, RecursionError):
        if rng.random() < 0.7 and (slots := _slots(document := json.loads(data))):
            (node, key), (other, other_key) = rng.choice(slots), rng.choice(slots)
            match rng.randrange(5):
                case 0:
                    del node[key]
                case 1:
                    node[key] = json.loads(json.dumps(other[other_key]))
                case 2 if isinstance(node, dict):
                    node[str(other_key)] = node.pop(key)
                case 3:
                    node[key] = mutate(str(node[key]).encode()).decode(errors="surrogateescape")
                case _:
                    node[key] = rng.choice((*_VALUES, 10**30))
            return json.dumps(document).encode()
    return mutate(data)


def of_wire(data: bytes, rng: Random, mutate: Mutate) -> bytes:
    try:
        fields = wire.fields(data)
    except DecodeError:
        fields = []
    if not fields or rng.random() < 0.05:
        return mutate(data)
    at = rng.randrange(len(fields))
    number, kind, content = fields[at]
    if kind == wire.SIZED and rng.random() < 0.8:
        fields[at] = number, kind, of_wire(content, rng, mutate)
    elif rng.random() < 0.3:
        fields.insert(rng.randrange(len(fields) + 1), fields[at])
    elif rng.random() < 0.5:
        fields[at] = rng.choice((*range(1, 18), 1000)), kind, content
    else:
        del fields[at]
    return wire.encode(fields)


def of_telemetry(data: bytes, rng: Random, mutate: Mutate) -> bytes:
    try:
        pair = msgspec.msgpack.decode(data, type=tuple[bytes, bytes])
        traces, logs = TRACES.request.FromString(pair[0]), LOGS.request.FromString(pair[1])
    except (DecodeError, msgspec.DecodeError):
        return data
    spans = list(spans_of(traces))
    records = [r for by in logs.resource_logs for scope in by.scope_logs for r in scope.log_records]
    holders = [*spans, *records, *(event for span in spans for event in span.events)]
    attributes = [item for holder in holders for item in holder.attributes]
    for _ in range(rng.randint(1, 4) if spans and attributes else 0):
        item, other = rng.choice(attributes), rng.choice(attributes)
        match rng.randrange(8):
            case 0 | 1:
                _change_span(rng.choice(spans), rng.choice(spans), rng)
            case 2:
                item.key = rng.choice((other.key, *rng.choice(known()).markers))
            case 3:
                item.key = mutate(item.key.encode()).decode(errors="replace")
            case 4:
                target = rng.choice(records).body if records and rng.random() < 0.5 else item.value
                _change_value(target, rng)
            case _:
                documents = [a for a in attributes if a.value.string_value[:1] in ("[", "{")]
                value = rng.choice(rng.choice((documents or attributes, attributes))).value
                changed = of_json(value.string_value.encode(), rng, mutate)
                value.string_value = changed.decode(errors="replace")
    return msgspec.msgpack.encode((traces.SerializeToString(), logs.SerializeToString()))


def _change_value(value, rng: Random) -> None:
    inside = [*value.array_value.values, *(item.value for item in value.kvlist_value.values)]
    if inside and rng.random() < 0.8:
        _change_value(rng.choice(inside), rng)
    else:
        value.CopyFrom(any_value(rng.choice((*_VALUES, b"\xff"))))


def _change_span(span, other, rng: Random) -> None:
    match rng.randrange(8):
        case 0:
            span.parent_span_id = rng.choice((other.span_id, b"", rng.randbytes(8)))
        case 1:
            span.span_id = rng.choice((other.span_id, b"", bytes(8)))
        case 2:
            span.trace_id = rng.choice((other.trace_id, b"", rng.randbytes(16)))
        case 3:
            span.start_time_unix_nano = rng.choice((other.end_time_unix_nano, *_TIMES))
        case 4:
            span.end_time_unix_nano = rng.choice((other.start_time_unix_nano, *_TIMES))
        case 5:
            span.links.add(trace_id=other.trace_id, span_id=other.span_id)
        case 6:
            span.attributes.extend([item for item in other.attributes[:] if rng.random() < 0.5])
        case _:
            span.status.code, span.flags = rng.randrange(3), rng.randrange(4) << 8
            span.dropped_attributes_count, span.name = rng.randrange(2), other.name
