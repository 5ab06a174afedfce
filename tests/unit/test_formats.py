"""The files that `spanguard check` reads."""

import gzip
import json
import subprocess
import sys

import pytest
import zstandard
from google.protobuf.wrappers_pb2 import BytesValue

from spanguard.cli.main import main
from spanguard.formats import InputError, documents
from spanguard.otlp.json_codec import to_json
from tests.support import exports
from tests.support.exports import judged, lines
from tests.support.shapes import (
    call_id,
    one_call,
    request,
    trace,
)

BROKEN = [request([sent]) for sent in trace(one_call(spanned=False))]
LINES = b"".join(to_json(body) + b"\n" for body in BROKEN)
WHOLE = json.loads(to_json(b"".join(BROKEN)))


def framed(bodies):
    return b"".join(len(body).to_bytes(4) + body for body in bodies)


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
