"""OTLP/JSON in and out."""

import base64
import json
import math
import random

import pytest
from google.protobuf import json_format

from spanguard.otlp.errors import Malformed, TooLarge
from spanguard.otlp.json_codec import MAX_CONTAINERS, to_json, to_protobuf
from spanguard.otlp.signals import SIGNALS, TRACES
from tests.support.shapes import any_value
from tests.support.sink import spans_of

IDS = {"trace_id": 16, "span_id": 8, "parent_span_id": 8}
ID_KEYS = {*IDS, "traceId", "spanId", "parentSpanId"}


def around(span: str) -> bytes:
    return b'{"resourceSpans":[{"scopeSpans":[{"spans":[%s]}]}]}' % span.encode("latin-1")


def read(span: str):
    (found,) = spans_of(TRACES.request.FromString(to_protobuf(TRACES, around(span))[0]))
    return found


def with_value(value: str) -> str:
    return f'{{"attributes":[{{"key":"traceId","value":{{{value}}}}}]}}'


def scalar(field, rng):
    if field.name in IDS:
        return rng.randbytes(IDS[field.name])
    return rng.choice(
        {
            field.CPPTYPE_STRING: [b"", rng.randbytes(5)]
            if field.type == field.TYPE_BYTES
            else ["", "traceId", "null", 'né "😀" \\ud83d\n'],
            field.CPPTYPE_BOOL: [False, True],
            field.CPPTYPE_DOUBLE: [0.0, -0.0, 0.1, 1e19, 1e308, math.inf, -math.inf, math.nan],
            field.CPPTYPE_ENUM: [0, 1, 2, 99],
            field.CPPTYPE_INT32: [0, -(2**31), 2**31 - 1],
            field.CPPTYPE_UINT32: [0, 2**32 - 1],
            field.CPPTYPE_INT64: [0, -(2**63), 2**53 + 1],
            field.CPPTYPE_UINT64: [0, 2**64 - 1, 1_790_000_000_123_456_789],
        }[field.cpp_type]
    )


def fill(message, rng, depth=0):
    for field in message.DESCRIPTOR.fields:
        if depth > 8 or (depth > 2 and rng.random() < 0.5):
            continue
        target = getattr(message, field.name)
        for _ in range(rng.randint(1, 2) if field.is_repeated else 1):
            if field.message_type is not None:
                fill(target.add() if field.is_repeated else target, rng, depth + 1)
            elif field.is_repeated:
                target.append(scalar(field, rng))
            else:
                setattr(message, field.name, scalar(field, rng))
    return message


def reference(message, **options) -> dict:
    """What json_format writes, with OTLP's one departure from it: ids in hex."""

    def hex_ids(found):
        return {k: base64.b64decode(v).hex() if k in ID_KEYS else v for k, v in found.items()}

    return json.loads(json_format.MessageToJson(message, **options), object_hook=hex_ids)


@pytest.mark.parametrize("signal", SIGNALS.values(), ids=SIGNALS)
def test_the_codec_agrees_with_json_format_on_random_requests(signal):
    rng = random.Random(4)
    for number in range(24):
        message = fill(signal.request(), rng)
        body = message.SerializeToString()
        spelling = {"use_integers_for_enums": number & 1, "preserving_proto_field_name": number & 2}
        written = json.dumps(reference(message, **spelling), ensure_ascii=bool(number & 4))
        converted, repaired = to_protobuf(signal, written.encode())
        assert (signal.request.FromString(converted).SerializeToString(), repaired) == (body, False)
        assert json.loads(to_json(body, signal)) == reference(message, use_integers_for_enums=True)


def test_ids_are_hex_in_either_case_and_spelling():
    span = read('{"traceId":"AB01","span_id":"cd02","links":[{"trace_id":"Ef03"}]}')
    assert (span.trace_id, span.span_id) == (b"\xab\x01", b"\xcd\x02")
    assert span.links[0].trace_id == b"\xef\x03"


@pytest.mark.parametrize(
    "written", ["{}", '"{}"', "{}.0", "1.790000000123456789e18", "17900000001234567890e-1"]
)
def test_a_timestamp_is_exact_to_the_nanosecond(written):
    nanos = 1_790_000_000_123_456_789
    assert read(f'{{"endTimeUnixNano":{written.format(nanos)}}}').end_time_unix_nano == nanos


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ('"stringValue":"ab01"', "ab01"),
        ('"doubleValue":"nan"', math.nan),
        ('"doubleValue":1', 1.0),
        ('"intValue":-5', -5),
        ('"bytesValue":"+/8="', b"\xfb\xff"),
        ('"stringValue":null', None),
        ("", None),
        ('"stringValue":"a","stringValue":"b"', "b"),
        ('"stringValue":"a","intValue":1', 1),
        ('"[a.b]":{"c":[]},"boolValue":true', True),
    ],
)
def test_values(written, value):
    found = read(with_value(written)).attributes[0].value
    assert found.SerializeToString() == any_value(value).SerializeToString()


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (r"cut \ud83d", "cut \ufffd"),
        (r"\ude00\ud83d\ude00", "\ufffd😀"),
        (r"\\ud83d\ude00", "\\ud83d\ufffd"),
        ("a\xffb", "a\ufffdb"),
    ],
)
def test_broken_text_is_replaced_and_reported(written, text):
    span = f'{{"name":"{written}"}}'
    assert read(span).name == text
    assert to_protobuf(TRACES, around(span))[1]


@pytest.mark.parametrize(
    "span",
    [
        *("[]", "null", '""', '{"status":"abc"}', '{"status":[]}', '{"kind":"NO_SUCH"}', "{"),
        *(f'{{"endTimeUnixNano":{n}}}' for n in (-1, 0.5, 2**64, "1e999", "9" * 5000, "true")),
        *map(with_value, ('"bytesValue":"!!!!"', '"doubleValue":NaN', '"stringValue":5')),
        with_value('"arrayValue":{"values":[{' * 5000 + "}]}" * 5000),
        '{"unknown":' + "[" * 100_000 + "]" * 100_000 + "}",
    ],
    ids=lambda span: span[:60],
)
def test_what_is_not_otlp_is_malformed(span):
    with pytest.raises(Malformed, match="not an OTLP/JSON traces request"):
        to_protobuf(TRACES, around(span))


def test_a_bad_span_among_good_ones_is_named_by_its_place():
    with pytest.raises(Malformed, match=r"scopeSpans\[0\]\.spans\[1\]\.name"):
        to_protobuf(TRACES, around('{"name":"a"},{"name":5},{"name":"c"}'))


def test_keys_from_before_scopes_and_a_byte_order_mark_are_read():
    old = b'{"resourceSpans":[{"instrumentationLibrarySpans":[{"spans":[{"name":"a"}]}]}]}'
    assert to_protobuf(TRACES, b"\xef\xbb\xbf" + old) == to_protobuf(TRACES, around('{"name":"a"}'))


def test_millions_of_empty_objects_are_refused_unparsed():
    with pytest.raises(TooLarge, match="JSON objects"):
        to_protobuf(TRACES, around("{}," * MAX_CONTAINERS + "{}"))
