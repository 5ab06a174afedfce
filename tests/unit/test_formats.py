"""The files that `spanguard check` reads."""

import gzip
import json
import subprocess
import sys
import tarfile
from contextlib import closing

import pytest
import zstandard
from google.protobuf.wrappers_pb2 import BytesValue

from spanguard.cli.main import main
from spanguard.formats import InputError, documents, requests_in
from spanguard.model.policy import Policy
from spanguard.offline.checker import BatchChecker
from spanguard.otlp.json_codec import to_json, to_protobuf
from spanguard.otlp.signals import TRACES
from tests.support import exports
from tests.support.captures import FOLDER, captures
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

BROKEN = [request([sent]) for sent in trace(one_call(spanned=False))]
LINES = b"".join(to_json(body) + b"\n" for body in BROKEN)
WHOLE = json.loads(to_json(b"".join(BROKEN)))


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    def run(content, *flags):
        (path := tmp_path / "traces").write_bytes(content)
        monkeypatch.setattr(sys, "argv", ["spanguard", "check", str(path), *flags])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def framed(bodies):
    return b"".join(len(body).to_bytes(4) + body for body in bodies)


def lines(spans, between="\n", **options):
    return between.join(json.dumps(item, **options) for item in spans).encode()


def judged(content):
    """Return the number of spans, and the findings that are more than information."""
    with closing(BatchChecker(Policy())) as checker:
        for found in requests_in(content if type(content) is bytes else lines([content]), "answer"):
            checker.add(found)
        raised = [f for _, result in checker.results() for f in result.raised]
        return checker.spans, sorted(
            (f.kind, f.call_id or "") for f in raised if f.severity != "info"
        )


BODY = b"".join(BROKEN)
LOST = 3, [("tool_span_lost", call_id("c1"))]
CONSOLE = exports.console(BODY)
CHATTER = '\n\x1b[32m[INFO]\x1b[0m {"level": "info"} {\'a\': 1} [{"cut": ...}]\nno newline'
FORMS = {
    "lines": LINES,
    "windows": b"\xef\xbb\xbf\r\n" + LINES.replace(b"\n", b"\r\n\r\n"),
    "utf-16": LINES.decode().encode("utf-16"),
    "indented": json.dumps(WHOLE, indent=2).encode(),
    "unindented": json.dumps(WHOLE, indent=0).encode(),
    "several indented": b"\n".join(
        json.dumps(json.loads(d), indent=1).encode() for d in LINES.splitlines()
    ),
    "with metrics": LINES + b'{"resourceMetrics": []}\n{}\n',
    "protobuf": b"".join(BROKEN),
    "framed protobuf": framed(BROKEN),
    "tempo v2 protobuf": BytesValue(value=BODY).SerializeToString(),
    "zstd frames of protobuf": framed(map(zstandard.compress, BROKEN)),
    "zstd frames of JSON": framed(map(zstandard.compress, LINES.splitlines())),
    "array": b"[%b]" % b",".join(LINES.splitlines()),
    "jaeger v3": b"\n".join(b'{"result": %b}' % line for line in LINES.splitlines()),
    "jaeger trace": lines(exports.jaeger(BODY)["data"]),
    "zipkin traces": lines([[exports.zipkin(BODY)]]),
    "printed": lines(CONSOLE, indent=4) + b"\n",
    "printed among prints": b"Starting\n" + lines(CONSOLE, CHATTER, indent=4) + b"\nDone.\n",
    "mlflow traces": lines([{"traces": [exports.mlflow(BODY)]}]),
    "langfuse trace": lines([{"id": "t", "observations": exports.langfuse(BODY)["data"]}]),
    **{name: lines([write(BODY)]) for name, write in exports.WRITERS.items()},
}


@pytest.mark.parametrize("squeeze", [bytes, gzip.compress, zstandard.compress])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_result(check, form, squeeze):
    status, out, error = check(squeeze(FORMS[form]), "--format", "json")
    result = json.loads(out)
    assert (status, result["summary"]["spans"], error) == (1, 3, "")
    assert [(f["kind"], f["call_id"]) for f in result["findings"]] == [
        ("tool_span_lost", call_id("c1"))
    ]


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (LINES + b'{"resourceSpans": [{"scopeSpans": 3}]}\n', "line 4: not an OTLP/JSON"),
        (LINES[:90], "line 1: the JSON is cut short"),
        (LINES[:50] + b"\n" + LINES, "line 1: not valid JSON"),
        (b'{\n "resourceSpans": [\n  oops\n ]\n}\n', "line 3: not valid JSON"),
        (LINES[:-2] + b",}", "line 3: not valid JSON"),
        (b'{"data": [{"traceID": "1"}]}', "data is an array of objects with the keys traceID"),
        (b"id,name\n1,chat\n", "text that is not JSON. These formats are read: OTLP"),
        (b"PAR1\x15\x04\x15", "no spans in binary data"),
        (lines([CONSOLE[0] | {"end_time": "noon"}]), "line 1: a time is neither"),
        (b'{"a":' * 10**5, "nested too deeply"),
        (LINES.replace(b'"traceId":"', b'"traceId":"zz', 1), "line 1: span 1 was rejected"),
        (b"\n\x05\x01\x02", "not an OTLP trace request"),
        (gzip.compress(LINES)[:-20], "ended before"),
        (b"", "no traces or logs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_input_is_named_with_its_line(check, content, says):
    status, out, error = check(content)
    assert (status, out) == (2, "")
    assert "traces" in error
    assert says in error


def with_little_memory(command, path):
    """Run a command that has 64 MiB of address space beyond what its modules take."""
    program = (
        f"import psutil, resource, spanguard.cli.main, spanguard.cli.{command};"
        "limit = psutil.Process().memory_info().vms + 2**26;"
        "resource.setrlimit(resource.RLIMIT_AS, (limit, limit)); spanguard.cli.main.main()"
    )
    arguments = [sys.executable, "-c", program, command, path]
    done = subprocess.run(arguments, capture_output=True, text=True)
    return done.returncode, done.stderr


@pytest.mark.parametrize("squeeze", [bytes, gzip.compress])
@pytest.mark.parametrize("form", ["lines", "protobuf", "framed protobuf"])
def test_a_small_file_takes_little_memory(tmp_path, form, squeeze):
    (path := tmp_path / "traces").write_bytes(squeeze(FORMS[form]))
    assert with_little_memory("check", path) == (1, "")


def test_the_length_that_a_frame_states_is_not_reserved(tmp_path):
    (path := tmp_path / "traces").write_bytes(FORMS["framed protobuf"] + (2**27).to_bytes(4))
    status, error = with_little_memory("check", path)
    assert (status, "request 4: the file is cut short" in error) == (1, True), error


@pytest.mark.parametrize("command", ["check", "backfill"])
def test_running_out_of_memory_exits_2_and_says_so(tmp_path, command):
    (path := tmp_path / "long line").write_bytes(
        gzip.compress(b'{"a": "') + gzip.compress(b"x" * 2**20) * 200
    )
    status, error = with_little_memory(command, path)
    assert (status, error.count("\n")) == (2, 1), error
    assert error.startswith(f"spanguard {command}: out of memory")


def test_a_document_larger_than_memory_is_read_in_pieces(tmp_path):
    (found,) = exports.jaeger(BODY)["data"]
    many = gzip.compress(lines([found | {"warnings": ["x" * 2**20]}]) + b",") * 100
    last = gzip.compress(lines([found]) + b"]}")
    (path := tmp_path / "traces").write_bytes(gzip.compress(b'{"data": [') + many + last)
    assert with_little_memory("check", path) == (1, "")


@pytest.mark.parametrize("window", [200, 333, 1000])
@pytest.mark.parametrize("form", FORMS)
def test_pieces_give_what_the_whole_does(monkeypatch, form, window):
    monkeypatch.setattr(documents, "_WINDOW", window)
    monkeypatch.setattr(documents, "_PIECE", 1)
    monkeypatch.setattr("spanguard.formats.inputs._CHUNK", 64)
    assert judged(FORMS[form]) == LOST


def test_a_value_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(documents, "MAX_VALUE", 2**22)
    with pytest.raises(InputError, match="over 4 MiB"):
        judged({"blob": "x" * 2**24})


@pytest.mark.parametrize("form", ["lines", "printed", "zstd frames of JSON", "framed protobuf"])
@pytest.mark.parametrize("kept", [1, 3, 20, 41, 150])
def test_a_half_written_end_is_a_warning(check, form, kept):
    status, out, error = check(FORMS[form] + FORMS[form][:kept], "--format", "json")
    assert (status, json.loads(out)["summary"]["spans"]) == (1, 3)
    assert error.endswith("is cut short; the rest is judged\n")


def test_an_unknown_shape_is_told_by_its_keys_alone(check):
    error = check(lines([{"runs": [{"prompt": "secret"}], "a secret question?": 1}]))[2]
    assert "keys runs, …, whose runs is an array of objects with the keys prompt." in error
    assert "secret" not in error


@pytest.mark.parametrize("answer", [b"[]", b"{}", b'{"data": [], "total": 0}', b'{"trace": {}}'])
def test_an_empty_answer_has_no_spans(answer):
    assert judged(answer) == (0, [])


def test_a_folder_is_read_to_its_depth(tmp_path, monkeypatch, capsys):
    (tmp_path / "a/b").mkdir(parents=True)
    files = {"a/b/1": BROKEN[0], "a/2": BROKEN[1], "3": BROKEN[2], ".hidden": b"\n\x05"}
    others = {"notes.md": LINES, "a/logo.png": b"\x89PNG\0", "package.json": b'{"name": "x"}'}
    for name, content in (files | others).items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.setattr(sys, "argv", ["spanguard", "check", str(tmp_path), "--format", "json"])
    with pytest.raises(SystemExit, match="1"):
        main()
    out, error = capsys.readouterr()
    assert (json.loads(out)["summary"]["spans"], error.count("skipped")) == (3, 3)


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
