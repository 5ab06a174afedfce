"""What each backend does to a span, and that it causes no finding."""

import json
import tarfile

import pytest

from spanguard.formats import requests_in
from spanguard.formats.shapes import found_in
from spanguard.otlp.json_codec import to_protobuf
from spanguard.otlp.signals import TRACES
from tests.support import exports
from tests.support.captures import FOLDER, captures
from tests.support.exports import judged, lines
from tests.support.shapes import (
    EPOCH,
    agent,
    call_id,
    chat,
    missing,
    one_call,
    request,
    span,
    tool,
    trace,
)

BODY = request(trace(one_call(spanned=False)))
LOST = 3, [("tool_span_lost", call_id("c1"))]
CONSOLE = exports.console(BODY)


def test_saved_exports():
    with tarfile.open(FOLDER / "exports.tar.xz") as tar:
        found = {member.name: judged(tar.extractfile(member).read()) for member in tar}
    reference = found.pop("reference.pb")
    assert (reference[0], [kind for kind, _ in reference[1]]) == (7, ["tool_span_lost"])
    for name in "jaeger", "zipkin", "base64-ids", "tempo-v1", "tempo-v2":
        assert found.pop(f"{name}.json") == reference
    assert found.pop("phoenix-spans.json") == found["phoenix-otlpv1.json"]
    assert {name: (spans, len(raised)) for name, (spans, raised) in found.items()} == {
        "phoenix-otlpv1.json": (4, 2),
        "python-console.txt": (8, 0),
        "mlflow.json": (2, 0),
        "file-exporter.json.zst": (12, 0),
    }


@pytest.mark.parametrize("backend", exports.WRITERS)
def test_what_a_backend_loses_causes_no_finding_in_the_captures(backend):
    for capture in captures() + captures("wider"):
        body = b"".join(to_protobuf(TRACES, lines([sent]))[0] for sent in capture.requests)
        if not judged(body)[1]:
            assert judged(exports.WRITERS[backend](body))[1] == [], str(capture)


def quick_tool(start, pause):
    turns = chat(5, 300.1, calls=["c1"]), chat(300.9 + pause, 2000, gets=["c1"])
    return agent(0, 2000.1, *turns, tool(start, start + 0.2, "c1"))


def across_processes():
    served = span("POST /", 200, 400, tool(200, 1000, "c1", instance="two"), instance="two")
    return agent(0, 900, chat(5, 300, calls=["c1"]), served, chat(800, 895, gets=["c1"]))


HEALTHY = {
    "a tool within a millisecond": quick_tool(300.3, 0),
    "a quick tool in a long pause": quick_tool(300.3, 1500),
    "a remote caller": one_call(parent_span_id=b"\1" * 8, flags=0x300),
    "another host's clock": across_processes(),
}


@pytest.mark.parametrize("backend", exports.WRITERS)
@pytest.mark.parametrize("run", HEALTHY)
def test_lost_precision_flags_and_resources_cause_no_finding(run, backend):
    body = request(trace(HEALTHY[run]))
    assert judged(body)[1] == judged(exports.WRITERS[backend](body))[1] == []


def test_a_lost_parent_of_tool_and_model_spans_is_still_found():
    body = request(trace(missing(*one_call().children)))
    assert judged(exports.jaeger(body)) == judged(body) == (3, [("parent_missing", "")])


def plain_spans(times):
    return [
        {"traceId": "run one", "id": f"step {start}", "parentId": "step 0" if start else None}
        | {"name": sent["name"], "attributes": json.dumps(sent["attributes"])}
        | times(EPOCH + start * 10**6, (end - start) * 10**6)
        for sent, (start, end) in zip(CONSOLE, [(5, 300), (505, 895), (0, 900)], strict=True)
    ]


@pytest.mark.parametrize(
    "times",
    [
        lambda start, took: {"start": start / 1e9, "end": (start + took) / 1e9},
        lambda start, took: {"startTime": start // 10**6, "duration_ms": took / 1e6},
        lambda start, took: {"timestamp": start // 1000, "duration": took // 1000},
        lambda start, took: {"StartTime": divmod(start, 10**9), "Duration": (0, took)},
        lambda start, took: {"timestamp": str(start), "duration": f"PT{took / 1e9}S"},
    ],
)
def test_plain_spans_may_have_any_ids_and_any_usual_times(times):
    assert judged(plain_spans(times)) == LOST


def test_spans_may_be_nested_in_their_parents():
    *children, root = plain_spans(lambda start, took: {"start_ns": start, "end_ns": start + took})
    bare = [child | {"traceId": None, "parentId": None} for child in children]
    assert judged(root | {"children": bare}) == LOST


def test_phoenixs_dataframe_has_its_messages_nested():
    call = {"tool_call.id": call_id("c1"), "tool_call.function.name": "search"}
    asked = {"message.role": "assistant", "message.tool_calls": [call]}
    told = {"message.role": "tool", "message.tool_call_id": call_id("c1"), "message.content": "Hi"}
    columns = [
        {"span_kind": "LLM", "attributes.llm.output_messages": [asked]},
        {"span_kind": "LLM", "attributes.llm.input_messages": [asked, told]},
        {"span_kind": "AGENT", "attributes.llm.input_messages": None},
    ]
    rows = [
        {key: sent[key] for key in ("name", "parent_id", "start_time", "end_time")}
        | {f"context.{key}": value[2:] for key, value in sent["context"].items()}
        | more
        for sent, more in zip(CONSOLE, columns, strict=True)
    ]
    assert judged(lines(rows)) == LOST


def only_span(document):
    (found,) = requests_in(lines([document]), "answer")
    (resource,) = TRACES.request.FromString(found.body).resource_spans
    return resource.resource, resource.scope_spans[0].spans[0]


@pytest.mark.parametrize("text", ['{"e.x": {"a": 1}}', '"e.x":{"a":1}', 'e.x|{"a":1}|0'])
def test_events_and_links_come_back_out_of_strings(text):
    sent = exports.zipkin(BODY)[0] | {"annotations": [{"timestamp": 1, "value": text}]}
    sent["tags"]["otlp.link.0"] = "0a|0b||{}|0"
    found = only_span(sent)[1]
    assert (found.events[0].name, found.events[0].attributes[0].key) == ("e.x", "a")
    assert found.links[0].span_id == bytes(7) + b"\x0b"


def test_phoenixs_flattened_metadata_is_joined():
    (found,) = only_span(CONSOLE[0] | {"attributes": {"metadata.id": "c"}})[1].attributes
    assert (found.key, found.value.string_value) == ("metadata", '{"id": "c"}')


def test_phoenixs_own_span_gets_its_kind_back_despite_added_attributes():
    attributes = {"gen_ai.operation.name": "execute_tool", "input.value": "Oslo"}
    found = only_span(CONSOLE[0] | {"span_kind": "TOOL", "attributes": attributes})[1]
    assert found.attributes[-1].key == "openinference.span.kind"


def test_mlflows_tags_hold_the_resource():
    tags = {"service.name": "shop", "mlflow.traceName": "run"}
    (found,) = only_span(exports.mlflow(BODY) | {"info": {"tags": tags}})[0].attributes
    assert found.value.string_value == "shop"


def test_a_span_that_a_backend_stored_twice_is_no_duplicate():
    assert judged(exports.zipkin(BODY) * 2) == LOST


def test_clickhouse_has_events_and_links_as_parallel_columns():
    row = {
        "Timestamp": "2026-05-01 09:00:00.123456789",
        "Duration": "5000000",
        "TraceId": "ab" * 16,
        "SpanId": "cd" * 8,
        "SpanName": "chat",
        "SpanAttributes": {},
        "Events.Timestamp": ["2026-05-01 09:00:00.124"],
        "Events.Name": ["gen_ai.choice"],
        "Events.Attributes": [{"index": "0"}],
        "Links.TraceId": ["12" * 16],
        "Links.SpanId": ["34" * 8],
    }
    (read,) = found_in(row)
    assert [(e.name, e.attributes) for e in read.events] == [("gen_ai.choice", {"index": "0"})]
    assert read.links == [("12" * 16, "34" * 8)]


def test_without_resources_a_detached_span_that_fills_its_pause_is_found():
    run = trace(one_call(spanned=False))
    for stray, kind in (tool(305, 500), "tool_span_detached"), (tool(400, 410), "tool_span_lost"):
        found = judged(exports.phoenix(request(run + trace(stray))))[1]
        assert (kind, call_id("c1")) in found
