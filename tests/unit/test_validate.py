"""Validation, and the view schema against the full protobuf classes."""

import json
import random

import pytest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from spanguard.dialects import known
from spanguard.dialects.reader import read_span, reader_for
from spanguard.otlp.envelopes import unpack
from spanguard.otlp.errors import Malformed, TooLarge
from spanguard.otlp.item_limit import MAX_ITEMS
from spanguard.otlp.json_codec import to_protobuf
from spanguard.otlp.requests import sound_body, validated
from spanguard.otlp.signals import LOGS, METRICS, SIGNALS, TRACES
from spanguard.otlp.tenants import NO_TENANT
from spanguard.otlp.validation import is_root, parse_traces
from tests.support import wire
from tests.support.captures import captures
from tests.support.rig import Rig
from tests.support.shapes import any_value, new_id
from tests.support.sink import spans_of
from tests.support.wire import SIZED, VARINT, envelope, sized

UNKNOWN = (77, SIZED, b"from a later OTLP")
ATTRIBUTES, EVENTS = 9, 11


def raw_span(**fields) -> bytes:
    return Span(**{"trace_id": new_id(16), "span_id": new_id(8)} | fields).SerializeToString()


def attribute(key: bytes, text: bytes) -> bytes:
    return sized(1, key) + sized(2, sized(1, text))


def kept(traces) -> list[bytes]:
    return [span for group in traces.scopes for span in group.spans]


# ---- The view against the full classes ----


def shuffled(fields, rng):
    """Any order, except that the occurrences of one field keep theirs."""
    numbers = [field[0] for field in fields]
    queues = {number: [field for field in fields if field[0] == number] for number in numbers}
    return [queues[number].pop(0) for number in rng.sample(numbers, len(numbers))]


def scrambled(message: bytes, rng, oddity, attributes=ATTRIBUTES) -> bytes:
    """Another encoding of a span or event, with the same meaning to the full classes."""
    fields = []
    for number, kind, content in wire.fields(message):
        if number == attributes:
            entry = wire.fields(content)
            if rng.random() < 0.2:
                fields.append((number, kind, attribute(entry[0][2], b"an earlier value")))
            if rng.random() < 0.2:
                entry.insert(0, (1, SIZED, b"an earlier key"))
            if oddity.get(attributes) and rng.random() < 0.5:
                entry.append(oddity[attributes])
            content = wire.encode(shuffled(entry, rng))
        elif number == EVENTS:
            content = scrambled(content, rng, oddity, attributes=3)
        elif rng.random() < 0.3 and number != 13:
            earlier = bytes(len(content)) if kind == SIZED else 1
            fields.append((number, kind, sized(2, b"merged") if number == 15 else earlier))
        fields.append((number, kind, content))
    return wire.encode(shuffled(fields + oddity.get("beside", []), rng))


def canonical(raw: bytes) -> bytes:
    """The span as the full classes read it, written plainly."""
    span = Span.FromString(raw)
    span.DiscardUnknownFields()
    for holder in (span, *span.events):
        last = {item.key: item.value.SerializeToString() for item in holder.attributes}
        del holder.attributes[:]
        for key, value in last.items():
            holder.attributes.add(key=key, value=AnyValue.FromString(value))
    return span.SerializeToString()


def in_full(summary):
    summary.read()
    return summary


ODDITIES = {
    "only order and repeats": {},
    "unknown span fields": {"beside": [UNKNOWN]},
    "unknown attribute fields": {ATTRIBUTES: UNKNOWN},
    "unknown event attribute fields": {3: UNKNOWN},
    "a key index": {ATTRIBUTES: (3, VARINT, 7), 3: (3, VARINT, 7)},
}


@pytest.mark.parametrize("oddity", ODDITIES.values(), ids=ODDITIES)
def test_the_view_reads_the_facts_that_the_full_classes_hold(oddity):
    rng = random.Random(1)
    documents = [json.dumps(r).encode() for capture in captures() for r in capture.requests]
    with_events = [document for document in documents if b"gen_ai.choice" in document]
    compared = 0
    for document in rng.sample(documents, 40) + rng.sample(with_events, 10):
        for _, spans in unpack(to_protobuf(TRACES, document)[0])[0]:
            spans = [scrambled(raw, rng, oddity) for raw in spans]
            (group,) = parse_traces(envelope(*spans)).scopes
            (plain,) = parse_traces(envelope(*map(canonical, spans))).scopes
            assert group.spans == spans
            source = reader_for(group)
            dialects = known() if source.odd else reader_for(plain).dialects
            for raw, trace_id in zip(spans, group.trace_ids, strict=True):
                expected = read_span(canonical(raw), source.origin, dialects)
                assert in_full(source.read(raw)) == in_full(expected)
                assert trace_id == Span.FromString(raw).trace_id
                assert plain.all_roots in (None, is_root(raw))
                compared += 1
    assert compared > 100


@pytest.mark.parametrize("oddity", ODDITIES.values(), ids=ODDITIES)
def test_spans_resources_and_scopes_leave_byte_for_byte(oddity):
    rng = random.Random(2)
    fields = {"name": "n", "flags": 2**32 - 1, "attributes": [{"key": "k", "value": any_value(1)}]}
    spans = [scrambled(raw_span(**fields), rng, oddity) for _ in range(50)]
    header = wire.encode([UNKNOWN])
    rig = Rig()
    rig.send(envelope(*spans, resource=header, scope=header))
    rig.wait(5)
    ((_, body),) = rig.delivered
    ((under, left),) = unpack(body)[0]
    assert (under.resource, under.scope, sorted(left)) == (header, header, sorted(spans))


def test_concatenated_requests_and_a_repeated_resource_merge():
    halves = [sized(1, sized(1, attribute(key, b"x"))) for key in (b"service.name", b"other")]
    split = sized(1, sized(2, sized(2, raw_span())), *halves)
    body = split + envelope(raw_span())
    rig = Rig()
    rig.send(body)
    rig.wait(5)
    sent, left = (TRACES.request.FromString(b).resource_spans for b in (body, rig.delivered[0][1]))
    assert [by.resource for by in left] == [by.resource for by in sent]
    assert reader_for(parse_traces(body).scopes[0]).origin.service == "x"


# ---- Repairs and rejections ----

BAD = b"a\xffb"
MENDED = "a\ufffdb".encode()
TEXT_IN_A_SPAN = {
    "name": lambda text: sized(5, text),
    "state": lambda text: sized(3, text),
    "key": lambda text: sized(9, attribute(text, b"v")),
    "value": lambda text: sized(9, attribute(b"k", text)),
    "array": lambda text: sized(9, sized(2, sized(5, sized(1, sized(1, text))))),
    "event": lambda text: sized(11, sized(3, attribute(b"k", text))),
    "link": lambda text: sized(13, sized(3, text)),
    "status": lambda text: sized(15, sized(2, text)),
}


@pytest.mark.parametrize("place", TEXT_IN_A_SPAN.values(), ids=TEXT_IN_A_SPAN)
def test_invalid_text_is_repaired_and_other_spans_are_untouched(place):
    healthy, ids = raw_span() + wire.encode([UNKNOWN]), raw_span()
    traces = parse_traces(envelope(healthy, ids + place(BAD)))
    assert (kept(traces), traces.repaired) == ([healthy, ids + place(MENDED)], 1)


@pytest.mark.parametrize("signal", SIGNALS.values(), ids=SIGNALS)
def test_invalid_text_is_repaired_in_every_part_of_every_signal(signal):
    def request(text):
        item = {TRACES: sized(5, text), LOGS: sized(3, text), METRICS: sized(1, text)}[signal]
        return envelope(item, resource=sized(1, attribute(b"k", text)), scope=sized(1, text))

    assert validated(signal, NO_TENANT, request(BAD)).body == request(MENDED)


def nested(depth):
    value = b""
    for _ in range(depth):
        value = sized(5, sized(1, value))
    return raw_span() + sized(9, sized(2, value))


@pytest.mark.parametrize(
    ("span", "why"),
    [
        (raw_span(trace_id=bytes(24)), "trace id is not 16 bytes"),
        (raw_span(span_id=b"abc"), "span id or parent id"),
        (raw_span(parent_span_id=b"abc"), "span id or parent id"),
        (raw_span(links=[{"trace_id": b"abc"}]), "a link's"),
        (raw_span() + wire.encode([(5, VARINT, 1)]), "name has the wrong wire type"),
        (raw_span() + wire.encode([(9, VARINT, 1)]), "attributes has the wrong wire type"),
        (raw_span() + b"\x2a\x7fcut", "not valid protobuf"),
        (nested(48), "nested over 100"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_span_is_rejected_alone(span, why):
    healthy = [raw_span(), nested(47)]
    traces = parse_traces(envelope(healthy[0], span, healthy[1]))
    assert (kept(traces), traces.count, traces.rejected) == (healthy, 2, 1)
    assert traces.why.startswith("span 2 was rejected")
    assert why in traces.why
    assert len(list(spans_of(TRACES.request.FromString(traces.body)))) == 2


def test_spans_without_ids_are_forwarded_at_once():
    rig = Rig()
    rig.send(envelope(raw_span(trace_id=b""), raw_span(trace_id=bytes(16), span_id=bytes(8))))
    rig.wait(0.5)
    assert rig.flow() == (2, 2, 0)


def test_spans_in_the_retired_field_move_unless_the_current_one_has_any():
    old, new = raw_span(), raw_span()
    assert parse_traces(envelope(old, field=1000)).body == envelope(old)
    both = sized(1, sized(1000, sized(2, old)), sized(2, sized(2, new)))
    assert kept(parse_traces(both)) == [new]


def test_a_log_record_with_a_wrong_id_is_kept_without_it():
    text = sized(3, b"INFO")
    assert sound_body(LOGS, envelope(text + sized(9, b"abc"))) == envelope(text)


@pytest.mark.parametrize("signal", SIGNALS.values(), ids=SIGNALS)
class TestWholeRequests:
    @pytest.mark.parametrize("body", [b"\xff", b"\x0a\x7fcut", envelope(b"\xff")])
    def test_bytes_that_are_not_protobuf_are_malformed(self, signal, body):
        with pytest.raises(Malformed):
            validated(signal, NO_TENANT, body)

    @pytest.mark.parametrize("body", [b"", sized(1), envelope()])
    def test_an_empty_request_has_no_items(self, signal, body):
        assert validated(signal, NO_TENANT, body).items == 0

    def test_too_many_items_are_refused(self, signal):
        with pytest.raises(TooLarge, match=f"over {MAX_ITEMS} items"):
            validated(signal, NO_TENANT, sized(1, sized(2, sized(2) * (MAX_ITEMS + 1))))


def test_millions_of_empty_spans_are_refused_unparsed(monkeypatch):
    monkeypatch.delattr("spanguard.otlp.item_limit.unpack")
    with pytest.raises(TooLarge):
        parse_traces(sized(1, sized(2, sized(2) * 8_000_000)))


def test_a_request_crowded_with_attributes_passes():
    span = raw_span() + sized(9, attribute(b"k", b"v")) * 100
    assert parse_traces(envelope(*[span] * 5000)).count == 5000


def test_a_span_without_a_trace_id_takes_none_from_a_span_that_repeats_its_own():
    twice = Span(trace_id=b"t" * 16).SerializeToString() * 2
    (group,) = parse_traces(envelope(Span(name="none").SerializeToString(), twice)).scopes
    assert group.trace_ids == [b"", b"t" * 16]
