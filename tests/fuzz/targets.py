"""What is fuzzed. Any exception other than a `Refusal` is a crash."""

import json
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import NamedTuple

import msgspec

from spanguard.dialects.reader import reader_for
from spanguard.formats import InputError, requests_in
from spanguard.otlp.envelopes import pack
from spanguard.otlp.errors import Refusal
from spanguard.otlp.json_codec import to_json, to_protobuf
from spanguard.otlp.requests import sound_body
from spanguard.otlp.signals import LOGS, SIGNALS, TRACES
from spanguard.otlp.tenants import NO_TENANT
from spanguard.otlp.validation import parse_traces
from spanguard.server.pipeline import Request, validated
from tests.fuzz import mutations
from tests.support.captures import captures
from tests.support.exports import WRITERS
from tests.support.rig import Rig, reports
from tests.support.sink import spans_of

_MAX_SEED = 48 * 1024
_METRICS = {
    "resourceMetrics": [
        {
            "scopeMetrics": [
                {
                    "metrics": [
                        {"gauge": {"dataPoints": [{"asInt": "1", "exemplars": [{"spanId": ""}]}]}},
                        {"histogram": {"dataPoints": [{"sum": 0.5, "bucketCounts": ["1", 2]}]}},
                    ]
                }
            ]
        }
    ]
}


class Target(NamedTuple):
    run: Callable[[bytes], None]
    seeds: Callable[[], Iterator[bytes]]
    mutate: Callable[..., bytes]


def _forwarded(request: Request) -> bytes:
    if request.traces is None:
        return request.body
    return pack((group.envelope, group.spans) for group in request.traces.scopes)


def read_json(data: bytes) -> None:
    for signal in SIGNALS.values():
        with suppress(Refusal):
            if body := _forwarded(validated(signal, NO_TENANT, to_protobuf(signal, data)[0])):
                to_json(body, signal)


def read_view(data: bytes) -> None:
    """What is accepted is also what the full classes read."""
    for signal in SIGNALS.values():
        try:
            request = validated(signal, NO_TENANT, data)
        except Refusal:
            continue
        whole = signal.request.FromString(_forwarded(request))
        if request.traces is not None:
            groups = request.traces.scopes
            summaries = [reader_for(group).read(raw) for group in groups for raw in group.spans]
            assert sorted(s.id for s in summaries) == sorted(s.span_id for s in spans_of(whole))
            assert all(len(group.trace_ids) == len(group.spans) for group in groups)
            assert request.items == len(summaries)


def judge(data: bytes) -> None:
    """`data` is a trace request and a logs request. Both `check` and the hop judge them."""
    try:
        traces, logs = msgspec.msgpack.decode(data, type=tuple[bytes, bytes])
        traces, logs = parse_traces(traces), sound_body(LOGS, logs)
    except (Refusal, msgspec.DecodeError):
        return
    for report in reports(traces.body, logs=[logs]):
        msgspec.json.encode(report.raised)
    rig = Rig(settle="1s", grace="1s", max_hold="2s", remember="2s")
    with closing(rig.spool):
        rig.send(traces.body)
        rig.send(logs, signal=LOGS)
        rig.wait(8, checkpoints=False)
        rig.pipeline.checkpoint()
        assert rig.pipeline.counts["check_failures"] == 0
        assert rig.flow() == (traces.count, traces.count, 0)


def read_export(data: bytes) -> None:
    with suppress(InputError):
        found = [item.body for item in requests_in(data, "export") if not isinstance(item, bytes)]
        reports(*found)


def _json_seeds() -> Iterator[bytes]:
    yield json.dumps(_METRICS).encode()
    for capture in captures():
        for request in capture.requests[-1:]:
            if len(seed := json.dumps(request).encode()) < _MAX_SEED // 8:
                yield seed


def _view_seeds() -> Iterator[bytes]:
    for seed in _json_seeds():
        yield from filter(None, (to_protobuf(signal, seed)[0] for signal in SIGNALS.values()))


def _judge_seeds() -> Iterator[bytes]:
    for capture in captures():
        documents = [json.dumps(request).encode() for request in capture.requests]
        pair = [b"".join(to_protobuf(s, d)[0] for d in documents) for s in (TRACES, LOGS)]
        if len(seed := msgspec.msgpack.encode(pair)) < _MAX_SEED:
            yield seed


def _export_seeds() -> Iterator[bytes]:
    for seed in _json_seeds():
        if body := to_protobuf(TRACES, seed)[0]:
            yield from (json.dumps(write(body)).encode() for write in WRITERS.values())


TARGETS = {
    "exports": Target(read_export, _export_seeds, mutations.of_json),
    "json": Target(read_json, _json_seeds, mutations.of_json),
    "view": Target(read_view, _view_seeds, mutations.of_wire),
    "dialects": Target(judge, _judge_seeds, mutations.of_telemetry),
}
