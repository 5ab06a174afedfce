"""Conventions that the captures do not show, each as a run that lost its one call or did not."""

import json

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from benchmarks.accuracy import results
from spanguard.otlp.signals import LOGS
from tests.support.rig import Rig, findings, kinds, reports
from tests.support.shapes import agent, any_value, call_id, chat, key_values, span, tool, trace

ID = call_id("c1")
FUNCTION = {"id": ID, "type": "function", "function": {"name": "search", "arguments": "{}"}}


def openai(result):
    call = {"role": "assistant", "content": None, "tool_calls": [FUNCTION]}
    return [call], [call, {"role": "tool", "tool_call_id": ID, "content": result}]


def responses(result):
    call = {"type": "function_call", "id": "fc_1", "call_id": ID, "name": "search"}
    return [call], [call, {"type": "function_call_output", "call_id": ID, "output": result}]


def anthropic(result):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": ID, "name": "search"}]}
    answer = {"type": "tool_result", "tool_use_id": ID, "content": result}
    return [call], [call, {"role": "user", "content": [answer]}]


def gemini(result):
    call = {"role": "model", "parts": [{"functionCall": {"name": "search", "args": {}}}]}
    answer = {"functionResponse": {"name": "search", "response": {"output": result}}}
    return [call], [call, {"role": "user", "parts": [answer]}]


def model(start, end, attributes=None, events=()):
    events = [{"name": name, "attributes": key_values(values)} for name, values in events]
    return chat(start, end, content=False, finish=None, attributes=attributes or {}, events=events)


REFUSAL = "The tool call was denied."


def verdicts(run_with, logs=lambda spans, result: ()):
    """Return the findings with the tool's span, without it, and with a refusal in its place."""
    found = []
    for tools, result in (([tool(305, 500, "c1")], "Sunny"), ([], "Sunny"), ([], REFUSAL)):
        spans = trace(agent(0, 900, *run_with(result), *tools))
        found.append(kinds(spans, logs=logs(spans, result)))
    return found


EXPECTED = [[], ["tool_span_lost"], []]


@pytest.mark.parametrize("shape", [openai, responses, anthropic, gemini])
def test_a_providers_own_message_shape(shape):
    def run_with(result):
        said, told = map(json.dumps, shape(result))
        answer = {"gen_ai.input.messages": told, "gen_ai.output.messages": "[]"}
        return model(5, 300, {"gen_ai.output.messages": said}), model(505, 895, answer)

    assert verdicts(run_with) == EXPECTED


def test_openllmetrys_flattened_messages():
    def run_with(result):
        first = {
            "llm.request.type": "chat",
            "gen_ai.completion.0.finish_reason": "tool_calls",
            "gen_ai.completion.0.tool_calls.0.id": ID,
            "gen_ai.completion.0.tool_calls.0.name": "search",
        }
        second = {
            "gen_ai.prompt.0.role": "assistant",
            "gen_ai.prompt.1.role": "tool",
            "gen_ai.prompt.1.tool_call_id": ID,
            "gen_ai.prompt.1.content": result,
            "gen_ai.completion.0.role": "assistant",
            "gen_ai.completion.0.content": "Done",
        }
        return span("chat", 5, 300, attributes=first), span("chat", 505, 895, attributes=second)

    assert verdicts(run_with) == EXPECTED


def test_openllmetrys_decorators_give_roles():
    def decorated(kind, start, end, *children):
        attributes = {"traceloop.span.kind": kind, "traceloop.entity.name": "search"}
        return span(kind, start, end, *children, attributes=attributes)

    assert kinds(trace(decorated("agent", 0, 900, decorated("tool", 5, 2000)))) == [
        "agent_truncated"
    ]


def older_events(result):
    choice = {"finish_reason": "tool_calls", "message": {"tool_calls": [FUNCTION]}}
    done = {"finish_reason": "stop", "message": {"content": "Done"}}
    answer = "gen_ai.tool.message", {"id": ID, "content": result}
    return [("gen_ai.choice", choice)], [answer, ("gen_ai.choice", done)]


def test_older_events_on_spans():
    def run_with(result):
        first, second = (
            [(name, {"gen_ai.event.content": json.dumps(body)}) for name, body in events]
            for events in older_events(result)
        )
        return model(5, 300, events=first), model(505, 895, events=second)

    assert verdicts(run_with) == EXPECTED


def records(spans, result):
    models = [sent.span for sent in spans if sent.shape.name == "chat model"]
    message = ExportLogsServiceRequest()
    scope = message.resource_logs.add().scope_logs.add()
    for owner, events in zip(models, older_events(result), strict=True):
        for name, body in events:
            scope.log_records.add(
                trace_id=owner.trace_id,
                span_id=owner.span_id,
                body=any_value(body),
                attributes=key_values({"event.name": name}),
            )
    return [message.SerializeToString()]


def test_older_events_in_log_records():
    assert verdicts(lambda result: (model(5, 300), model(505, 895)), records) == EXPECTED


def test_the_hop_relays_log_records_unchanged_and_keeps_their_evidence_over_a_crash(tmp_path):
    rig, spans = Rig(tmp_path), trace(agent(0, 900, model(5, 300), model(505, 895)))
    [logs] = records(spans, "Sunny")
    rig.elapsed = 5000
    rig.send(logs, signal=LOGS)
    rig.wait(0.3)
    rig.crash()
    rig.send(spans)
    rig.wait(50)
    assert (rig.delivered[0][1], rig.raised()) == (logs, ["tool_span_lost"])


def test_no_clean_capture_has_an_error_and_every_real_fault_has_one():
    judged = list(results("corpus", groups=("healthy", "real-fault")))
    assert len(judged) > 800
    failed = [(case.name, column) for case, column, passed in judged if not passed]
    assert [name for name, column in failed if column in ("healthy", "real-fault")] == []


@pytest.mark.parametrize(
    "keys", [("inputTokens", "outputTokens"), ("promptTokens", "completionTokens")]
)
def test_the_ai_sdks_tokens_are_read_under_either_name(keys):
    attributes = {"ai.operationId": "ai.generateText.doGenerate"}
    attributes |= {f"ai.usage.{key}": count for key, count in zip(keys, (7, 2), strict=True)}
    (judged,) = reports(trace(span("ai.generateText.doGenerate", 0, 9, attributes=attributes)))
    assert [(s.tokens_in, s.tokens_out) for s in judged.spans.values()] == [(7, 2)]


def test_mlflows_quoted_call_id_tells_parallel_calls_apart():
    second = tool(305, 500, attributes={"tool_call_id": json.dumps(call_id("c2"))})
    turns = chat(5, 300, calls=["c1", "c2"]), chat(505, 895, gets=["c1", "c2"])
    assert [f.call_id for f in findings(trace(agent(0, 900, second, *turns)))] == [ID]
