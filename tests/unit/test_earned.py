"""A run is `ok` only if it was seen to be whole."""

import json

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from spanguard.checks.rules import TURN_RULES
from spanguard.otlp.json_codec import to_protobuf
from spanguard.otlp.signals import TRACES
from tests.support.bug_reports import assert_reported, reported
from tests.support.rig import Rig, findings, kinds, reports
from tests.support.shapes import (
    EPOCH,
    agent,
    any_value,
    call_id,
    chat,
    missing,
    new_id,
    one_call,
    span,
    step,
    tool,
    trace,
)

LOST, MODEL_LOST = "tool_span_lost", "model_span_lost"


def verdicts(*traces, **settings):
    return [v.reason or v.name for one in reports(*traces, **settings) for v in one.verdicts]


@pytest.mark.parametrize("live", [False, True], ids=["check", "hop"])
@pytest.mark.parametrize("name", reported())
def test_a_shape_from_a_bug_report(name, live):
    lines, expected = reported()[name]
    bodies = [to_protobuf(TRACES, line)[0] for line in lines]
    found, runs = findings(*bodies), verdicts(*bodies)
    if live:
        rig = Rig()
        for body in bodies:
            rig.send(body)
        rig.wait_for_good()
        found, runs = rig.open_findings(), list(rig.verdicts())
    assert_reported(expected, [(f.kind, f.severity) for f in found], runs)


def prompt(text="Hello"):
    return {"gen_ai.input.messages": json.dumps([{"role": "user", "content": text}])}


CALL = "call_Jx3kQ9vT2mZ8pL5wRb7YcD1f"
BEFORE_A_LOST_ANSWER = {
    "a retry": [chat(5, 300, calls=[CALL]), tool(305, 309, CALL), tool(310, 500, CALL)],
    "plain steps": [
        span("step", 4, 501, chat(5, 300, calls=[CALL]), tool(305, 500, CALL)),
        span("step", 502, 899),
    ],
}


@pytest.mark.parametrize("name", BEFORE_A_LOST_ANSWER)
def test_a_run_that_lost_its_last_model_span_is_not_ok(name):
    (report,) = reports(trace(agent(0, 900, *BEFORE_A_LOST_ANSWER[name])))
    assert [verdict.reason for verdict in report.verdicts] == ["room_for_a_turn"]


REASONS = {
    "call_unconfirmed": agent(0, 900, chat(5, 300, calls=["c1"])),
    "maybe_resumed": agent(0, 900, tool(305, 500), chat(505, 895, gets=["c1", "c2"])),
    "room_for_a_turn": agent(0, 900, chat(5, 300, calls=["c1"]), tool(305, 500, "c1")),
    "run_span_missing": missing(*one_call().children),
    "no_model_spans": agent(0, 900, tool(5, 500)),
    "empty_run": agent(0, 5000, calls=[]),
    "content_off": agent(0, 900, chat(5, 895, content=False)),
    "no_output": agent(0, 900, chat(5, 895, content=False, attributes=prompt())),
    "calls_in_text": agent(0, 900, chat(5, 300, attributes={"p": "Action Input:"}), chat(505, 895)),
    "warning": agent(0, 4005, chat(5, 300, calls=["c1"]), tool(4000, 4000, "c1")),
}


@pytest.mark.parametrize("reason", REASONS)
def test_what_was_not_seen_has_its_own_reason(reason):
    assert verdicts(trace(REASONS[reason])) == [reason]


def after(call, **options):
    return chat(505, 895, gets=[call], **options)


TURNS = {
    "turn_in_later_prompt": agent(
        0, 900, chat(5, 100, calls=["c1"]), tool(105, 200, "c1"), tool(405, 500, "c2"), after("c2")
    ),
    "call_after_prompt": agent(0, 900, tool(305, 500, "c1"), after("c1"), attributes=prompt()),
    "call_and_tokens": agent(
        0, 900, tool(305, 500, "c1"), after("c1", tokens=(9, 1)), tokens=(15, 2)
    ),
    "empty_model_step": step(
        0,
        900,
        step(5, 300, name="model"),
        tool(305, 500, "c1"),
        step(504, 896, after("c1"), name="model"),
    ),
    "answer_after_call": agent(
        0,
        900,
        chat(5, 300, calls=["c1"]),
        tool(305, 500, "c1"),
        attributes={"gen_ai.response.finish_reasons": ["stop"]},
    ),
    "result_after_prompt": agent(0, 900, after("c1"), attributes=prompt()),
    "tokens_beyond": agent(0, 900, chat(5, 300, tokens=(9, 1)), tokens=(15, 2)),
    "stretch_before_call": agent(0, 900, tool(305, 500, "c1"), after("c1")),
}


@pytest.mark.parametrize("name", TURNS)
def test_a_trace_gives_the_evidence_for_its_rule(name):
    (rule,) = (rule for rule in TURN_RULES if rule.id == name)
    (finding,) = (f for f in findings(trace(TURNS[name])) if f.severity != "info")
    severity = "error" if rule.outcome == "lost" else "warning"
    assert (finding.kind, finding.evidence["rule"], finding.severity) == (
        MODEL_LOST,
        name,
        severity,
    )


def test_a_lost_turns_tool_span_is_lost_too_and_both_count_towards_a_page():
    rig = Rig()
    rig.elapsed = 5000
    rig.send(trace(agent(0, 900, after("c1", tokens=(9, 1)), tokens=(15, 2))))
    rig.wait(40)
    assert sorted(rig.raised()) == [MODEL_LOST, LOST]
    assert rig.counts().missing == 2


HEALTHY = {
    "a prefetch": [span("query", 2, 300), tool(305, 500, "c1"), after("c1")],
    "a result that the application made": [tool(305, 500, "prefetch_1"), after("prefetch_1")],
}


@pytest.mark.parametrize("name", HEALTHY)
def test_an_applications_own_calls_are_no_evidence(name):
    assert kinds(trace(agent(0, 900, *HEALTHY[name], attributes=prompt()))) == []


def test_an_earlier_runs_call_is_no_evidence():
    paused = trace(agent(-900, -500, chat(-895, -505, calls=["c1"])))
    assert kinds(paused, trace(TURNS["stretch_before_call"])) == []
    assert kinds(trace(agent(0, 900, tool(2, 500, "c1"), after("c1")))) == []


def test_a_logged_answer_proves_its_model_call():
    spans = trace(agent(0, 900, tool(305, 500, "c1"), after("c1")))
    record = {
        "trace_id": spans[0].span.trace_id,
        "span_id": new_id(8),
        "time_unix_nano": EPOCH + 300 * 10**6,
        "event_name": "gen_ai.choice",
        "body": any_value({"finish_reason": "tool_calls", "message": {}}),
    }
    logs = ExportLogsServiceRequest(resource_logs=[{"scope_logs": [{"log_records": [record]}]}])
    (finding,) = findings(spans, logs=[logs.SerializeToString()])
    assert (finding.severity, finding.evidence["rule"]) == ("error", "logged_answer")


def mastra_step(start, end, *children, calls=()):
    asked = [{"toolCallId": call_id(call), "toolName": "search"} for call in calls]
    output = {"mastra.model_step.output": json.dumps({"toolCalls": asked})}
    return span("step", start, end, *children, attributes=output | {"mastra.span.type": "step"})


def test_mastras_result_chunk_proves_a_call_and_its_step_is_no_model_span():
    def run(*children):
        last = mastra_step(504, 896, chat(505, 895, content=False, tokens=(9, 1)))
        return trace(agent(0, 900, mastra_step(4, 502, *children, calls=["c1"]), last))

    asks = chat(5, 300, content=False, tokens=(5, 1))
    chunk = {"mastra.span.type": "model_chunk", "mastra.metadata.toolCallId": call_id("c1")}
    assert kinds(run(asks, span("chunk", 501, 501, attributes=chunk))) == [LOST]
    assert kinds(run(asks)) == ["tool_span_unconfirmed"]
    assert verdicts(run(tool(305, 500, "c1"))) == ["no_model_spans"]


def test_a_model_span_in_a_trace_of_its_own_is_detached_and_not_lost():
    (finding,) = findings(trace(TURNS["call_after_prompt"]), trace(chat(5, 300, calls=["c1"])))
    assert (finding.kind, finding.severity) == ("span_detached", "warning")


def test_one_turns_calls_under_each_other():
    chained = tool(305, 500, "c1", tool(400, 495, "c2"))
    run = agent(
        0, 900, chat(5, 300, calls=["c1", "c2"]), chained, chat(505, 895, gets=["c1", "c2"])
    )
    assert kinds(trace(run)) == ["wrong_parent"]


def test_a_tool_span_that_stays_open_after_its_result():
    assert kinds(
        trace(agent(0, 900, chat(5, 300, calls=["c1"]), tool(305, 899, "c1"), after("c1")))
    ) == ["wrong_duration"]


@pytest.mark.parametrize("name", ["transfer_to_savings", "web_search"])
def test_a_name_excuses_no_tool_that_was_offered_as_a_function(name):
    offered = {"gen_ai.tool.definitions": json.dumps([{"type": "function", "name": name}])}
    run = agent(0, 900, chat(5, 300, calls=[f"c1:{name}"], attributes=offered), after("c1"))
    assert kinds(trace(run)) == [LOST]


def test_a_plain_span_that_is_named_after_a_call_is_its_span_unless_it_is_a_request():
    def run(end, **options):
        work = span("search", 305, end, **options)
        return trace(agent(0, 900, chat(5, 300, calls=["c1"]), work, after("c1")))

    assert (verdicts(run(500)), kinds(run(1500))) == (["ok"], ["agent_truncated"])
    assert kinds(run(500, kind=3)) == [LOST]


def test_a_search_span_does_not_cover_a_research_call():
    assert kinds(
        trace(agent(0, 900, chat(5, 300, calls=["c1:research"]), tool(305, 500), after("c1")))
    ) == [LOST]


class TestAKilledProcess:
    def test_it_is_reported_within_minutes_and_resolved_if_the_span_comes(self):
        rig, spans = Rig(), trace(one_call(call="c2"))
        rig.send(trace(one_call()))
        rig.send(spans[:2])
        rig.wait(100)
        assert rig.raised() == []
        rig.wait(60)
        assert rig.raised() == ["parent_missing"]
        rig.send(spans[2:])
        rig.wait(5)
        assert (rig.open_findings(), rig.verdicts()) == ([], {"ok": 2})

    def test_a_service_whose_runs_are_silent_for_long_is_waited_for(self):
        rig = Rig()
        rig.send(trace(agent(0, 600_000, chat(5, 599_000))))
        rig.send(trace(one_call())[:2])
        rig.wait(1800)
        assert rig.raised() == []
        rig.wait_for_good()
        assert rig.verdicts() == {"ok": 1, "inconclusive/run_span_missing": 1}


def in_house():
    call = {"type": "tool_call", "id": call_id("c1"), "name": "search"}
    said = {"acme.kind": "llm", "prompt_tokens": 5, "acme.reply": json.dumps([call])}
    told = [{"role": "tool", "tool_call_id": call["id"], "content": "Sunny"}]
    again = {"acme.kind": "llm", "acme.prompt": json.dumps(told), "acme.reply": "[]"}
    turns = span("ask", 5, 300, attributes=said), span("ask", 505, 895, attributes=again)
    return trace(span("run", 0, 900, *turns, attributes={"acme.kind": "job"}))


def test_in_house_spans_are_counted_until_they_are_described():
    rig = Rig()
    rig.send(in_house())
    rig.wait(40)
    assert (rig.verdicts(), rig.pipeline.tally.unrecognised) == ({}, {("shop", "framework"): 1})
    keys = {"role": "acme.kind", "input": "acme.prompt", "output": "acme.reply"}
    dialects = [keys | {"roles": {"job": "agent", "llm": "model"}}]
    rig = Rig(dialects=dialects)
    rig.send(in_house())
    rig.wait(40)
    assert rig.raised() == kinds(in_house(), dialects=dialects) == [LOST]
    assert rig.pipeline.tally.unrecognised == {}
