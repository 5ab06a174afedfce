"""`spanguard check`: the files that it reads, what it prints, and how it exits."""

import gzip
import json
import re
import subprocess
import sys

import pytest

from spanguard.cli.main import main
from spanguard.otlp.json_codec import to_json
from tests.support.shapes import agent, call_id, chat, one_call, request, span, tool, trace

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
    "framed protobuf": b"".join(len(body).to_bytes(4) + body for body in BROKEN),
}


@pytest.mark.parametrize("squeeze", [bytes, gzip.compress])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_result(check, form, squeeze):
    status, out, _ = check(squeeze(FORMS[form]), "--format", "json")
    result = json.loads(out)
    assert (status, result["summary"]["spans"]) == (1, 3)
    assert [(f["kind"], f["call_id"]) for f in result["findings"]] == [
        ("tool_span_lost", call_id("c1"))
    ]


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (LINES + b'{"resourceSpans": [{"scopeSpans": 3}]}\n', "line 4: not an OTLP/JSON"),
        (b'{"result": %b}' % LINES.splitlines()[0], "no resourceSpans at its top level"),
        (LINES[:-40], "line 3: not an OTLP/JSON"),
        (LINES[:50] + b"\n" + LINES, "line 1: not an OTLP/JSON"),
        (b'{\n "resourceSpans": [\n  oops\n ]\n}\n', "line 3: not an OTLP/JSON"),
        (b'{"data": [{"traceID": "1"}]}', "line 1: not OTLP/JSON: it has no resourceSpans"),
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


def test_a_clean_file_exits_0_with_its_coverage(check):
    status, out, _ = check(
        request(trace(one_call()) + trace(agent(0, 900, chat(5, 890, content=False))))
    )
    assert status == 0
    assert "Coverage of shop: structure 2/2, calls 1/2" in out
    assert "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT" in out


def test_the_tree_shows_the_gap_between_the_turns(check):
    rows = check(LINES)[1].splitlines()[6:10]
    assert [row.split("  ")[1] for row in rows] == [
        "invoke_agent planner",
        "├─ chat model",
        "├─ [lost] search",
        "└─ chat model",
    ]


def test_names_cannot_steer_the_terminal(check):
    run = agent(0, 9, tool(1, 99, name="\x1b[2J"), name="\x1b]0\a", service="\x1b[2J\n")
    out = check(request(trace(run)))[1]
    assert "\x1b" not in out
    assert r"\x1b[2J\n" in out


def test_an_unexpected_failure_exits_2_and_quotes_nothing(check, monkeypatch):
    monkeypatch.setattr("spanguard.detector.batch.judge", lambda *_, **__: int("a prompt"))
    status, _, error = check(LINES)
    assert (status, "a prompt" in error) == (2, False)
    assert error.startswith("spanguard check: stopped by an unexpected ValueError in spanguard.det")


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
    assert (status, error.endswith("the file is cut short\n")) == (2, True), error


@pytest.mark.parametrize("command", ["check", "backfill"])
def test_running_out_of_memory_exits_2_and_says_so(tmp_path, command):
    (path := tmp_path / "long line").write_bytes(gzip.compress(b"x" * 2**20) * 200)
    status, error = with_little_memory(command, path)
    assert (status, error.count("\n")) == (2, 1), error
    assert error.startswith(f"spanguard {command}: out of memory")


def test_explain_names_every_calls_rule_and_every_runs_invariants(check):
    turns = (
        chat(5, 300, calls=["c1", "c2", "c3:transfer_to_sales"]),
        chat(505, 895, gets=["c1", "c2"]),
    )
    body = request(trace(agent(0, 900, *turns, tool(305, 500, "c1"))))
    out = check(body, "--explain")[1]
    assert "turns holds, calls fails, enclosure holds, durations holds" in out
    assert re.findall(r"(\w+) by rule (\w+)", out) == [
        ("matched", "has_span"),
        ("lost", "result_returned"),
        ("unconfirmed", "handoff"),
    ]
    (run,) = json.loads(check(body, "--explain", "--format", "json")[1])["runs"]
    assert (run["invariants"]["calls"], run["calls"][2]["rule"]) == ("fails", "handoff")


def test_no_run_exits_3_and_lists_the_scopes(check):
    status, out, _ = check(request(trace(span("ask", 0, 9, attributes={"prompt_tokens": 5}))))
    assert (status, out.count("shop, scope framework: 1 span(s)")) == (3, 2)
