"""`spanguard check`: what it prints, and how it exits."""

import json
import re

from spanguard.otlp.json_codec import to_json
from tests.support.shapes import agent, chat, one_call, request, span, tool, trace

BROKEN = [request([sent]) for sent in trace(one_call(spanned=False))]
LINES = b"".join(to_json(body) + b"\n" for body in BROKEN)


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
