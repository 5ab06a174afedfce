"""Stacks with no captures, in the shapes that their source and documentation give."""

import json

import pytest

from tests.support.rig import reports
from tests.support.shapes import Shape, agent, call_id, chat, missing, request, span, tool, trace

ID = call_id("c1")
OK = (["ok"], [])
LOST = (["violated"], ["tool_span_lost"])
UNSEEN = (["content_off"], [])
UNCONFIRMED = (["content_off"], ["tool_span_unconfirmed"])


def judged(*tops: Shape):
    """Return the verdicts and findings, which must not depend on how spans are batched."""
    spans, found = trace(*tops), []
    for requests in ([spans], [request([sent]) for sent in spans]):
        (report,) = reports(*requests)
        verdicts = ["violated" if v.violated else v.reason or "ok" for v in report.verdicts]
        found.append((sorted(verdicts), sorted(finding.kind for finding in report.raised)))
    assert found[0] == found[1]
    return found[0]


def spans_of(scope):
    def make(name, start, end, attributes=None, *children, **options):
        return span(name, start, end, *children, attributes=attributes, scope=scope, **options)

    return make


quarkus = spans_of("io.quarkus.opentelemetry")
QUARKUS_TOOL = {
    "gen_ai.operation.name": "execute_tool",
    "gen_ai.tool.name": "search",
    "gen_ai.tool.call.id": ID,
}


def completion(start, end, finish):
    attributes = {"gen_ai.request.model": "m", "gen_ai.response.finish_reasons": finish}
    return quarkus("completion m", start, end, attributes)


@pytest.mark.parametrize("attributes", [{}, QUARKUS_TOOL])
@pytest.mark.parametrize("streamed", [False, True])
def test_quarkus(attributes, streamed):
    def run(*tools):
        calls = completion(25, 300, "TOOL_EXECUTION"), *tools, completion(505, 895, "STOP")
        name = "langchain4j.aiservices.Bot.chat"
        below = [quarkus(name, 1, 20), *calls] if streamed else [quarkus(name, 1, 900, {}, *calls)]
        return quarkus("GET /chat", 0, 910, {}, *below)

    assert judged(run(quarkus("langchain4j.tools.search", 305, 500, attributes))) == UNSEEN
    assert judged(run()) == UNCONFIRMED


litellm = spans_of("litellm")
WRITTEN = {"metadata.user_api_key_hash": "", "llm.request.type": "acompletion"}
FLAT_CALL = {"gen_ai.completion.0.function_call.name": "search"}


def litellm_calls(result="Sunny", operation="acompletion"):
    """Return the attributes of a request that asks for a tool, and of the next."""
    call = {"id": ID, "type": "function", "function": {"name": "search", "arguments": "{}"}}
    prompt = [{"role": "user", "parts": [{"type": "text", "content": "Hi"}]}]
    answer = {"role": "tool", "parts": [{"type": "text", "content": result}], "tool_call_id": ID}
    history = [*prompt, {"role": "assistant", "parts": [], "tool_calls": [call]}, answer]
    first, second = (
        WRITTEN
        | {
            "gen_ai.system": "openai",
            "gen_ai.operation.name": operation,
            "gen_ai.input.messages": json.dumps(told),
            "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": []}]),
            "gen_ai.response.finish_reasons": json.dumps([finish]),
        }
        for told, finish in ((prompt, "tool_calls"), (history, "stop"))
    )
    return first | FLAT_CALL, second


def raw_request(start, end):
    return litellm("raw_gen_ai_request", start, end, {"llm.openai.messages": "[]"})


def litellm_requests(first, second):
    return (
        litellm("litellm_request", 5, 300, first, raw_request(5, 300)),
        litellm("litellm_request", 505, 895, second, raw_request(505, 895)),
    )


@pytest.mark.parametrize("operation", ["chat", "acompletion"])
def test_litellms_own_spans(operation):
    def run(*tools, result="Sunny"):
        return agent(0, 900, *litellm_requests(*litellm_calls(result, operation)), *tools)

    assert judged(run(tool(305, 500, "c1"))) == OK
    assert judged(run()) == LOST
    assert judged(run(result="The tool call was denied.")) == OK


def test_litellm_asks_for_tools_and_names_none():
    first, second = litellm_calls()
    first = {key: value for key, value in first.items() if key not in FLAT_CALL}
    run = agent(0, 900, *litellm_requests(first, second))
    assert judged(run) == (["content_cut"], ["tool_span_unconfirmed"])


def test_litellm_writes_on_the_callers_span():
    def run(*tools):
        first, second = litellm_calls(operation="chat")
        requests = raw_request(5, 300), raw_request(505, 895)
        return agent(0, 900, *requests, *tools, attributes=first | second)

    assert judged(run(tool(305, 500, "c1"))) == UNSEEN
    assert judged(run()) == UNCONFIRMED


def test_a_tool_that_calls_litellm_stays_a_tool():
    asking = tool(305, 500, "c1", attributes=litellm_calls(operation="chat")[1])
    run = agent(0, 900, chat(5, 300, calls=["c1"]), asking, chat(505, 895, gets=["c1"]))
    assert judged(run) == OK


def test_litellms_proxy_sees_no_tools():
    received = [
        litellm("Received Proxy Server Request", s.start, s.end, {}, s, flags=0x300)
        for s in litellm_requests(*litellm_calls())
    ]
    assert judged(missing(*received)) == (["call_unconfirmed", "ok"], ["tool_span_unconfirmed"])
    client = span("POST /ask", 0, 900, *received, service="client")
    assert judged(client) == (["call_unconfirmed"], ["tool_span_unconfirmed"])


def claude(kind, start, end, attributes, *children):
    make = spans_of("com.anthropic.claude_code.tracing")
    return make(f"claude_code.{kind}", start, end, {"span.type": kind} | attributes, *children)


def claude_request(start, end, stop):
    attributes = {"gen_ai.system": "anthropic", "gen_ai.response.finish_reasons": [stop]}
    return claude("llm_request", start, end, attributes | {"input_tokens": 9, "output_tokens": 3})


def claude_tool(start, end, call, *children, name="Read"):
    ids = dict.fromkeys(("tool_use_id", "gen_ai.tool.call.id"), call_id(call))
    waiting = claude("tool.blocked_on_user", start, start + 5, {"decision": "accept"})
    execution = claude("tool.execution", start + 5, end, ids, *children)
    return claude("tool", start, end, ids | {"tool_name": name}, waiting, execution)


def interaction(*tools):
    requests = claude_request(5, 300, "tool_use"), claude_request(505, 895, "end_turn")
    return claude("interaction", 0, 900, {}, *requests, *tools)


def test_claude_code():
    assert judged(interaction(claude_tool(305, 500, "c1"))) == UNSEEN
    assert judged(interaction()) == UNCONFIRMED
    only_children = missing(*claude_tool(305, 500, "c1").children)
    assert judged(interaction(only_children)) == (["content_off"], ["parent_missing"])


@pytest.mark.parametrize(("delay", "findings"), [(0, set()), (2000, {"agent_truncated"})])
def test_claude_codes_subagent_may_run_in_the_background(delay, findings):
    subagent = (
        claude_request(315, 350, "tool_use"),
        claude_tool(355 + delay, 400 + delay, "c2"),
        claude_request(405 + delay, 490 + delay, "end_turn"),
    )
    verdicts, found = judged(interaction(claude_tool(305, 500, "c1", *subagent, name="Agent")))
    assert (verdicts, set(found)) == (["content_off"] * 2, findings)


def test_codex():
    codex = spans_of("codex_cli_rs")

    def sampling(start, end, *events):
        usage = {"gen_ai.usage.output_tokens": 3, "codex.usage.total_tokens": 12}
        completed = codex("completed", start + 280, start + 290, usage)
        stream = codex("receiving_stream", start + 20, end, {}, *events, completed)
        return codex("try_run_sampling_request", start, end, {"turn_id": "1", "model": "m"}, stream)

    def run(*tools):
        item = {"from": "output_item_done", "tool_name": "shell"}
        first = sampling(5, 500, codex("function_call", 250, 280, item, *tools))
        return codex("session_task.turn", 0, 900, {"turn.id": "1"}, first, sampling(505, 895))

    dispatch = codex("shell", 275, 495, {"tool_name": "shell", "call_id": ID, "aborted": False})
    assert judged(run(dispatch)) == UNSEEN
    assert judged(run()) == UNCONFIRMED


@pytest.mark.parametrize(
    ("content", "whole", "damaged"), [(True, OK, LOST), (False, UNSEEN, UNCONFIRMED)]
)
def test_agentcore(content, whole, damaged):
    """ADOT takes messages off spans only on their way to X-Ray."""
    name = "orders___search"

    def run(*tools):
        first = chat(5, 300, calls=[f"c1:{name}"], content=content)
        inside = agent(1, 900, first, *tools, chat(505, 895, gets=["c1"], content=content))
        return span("POST /invocations", 0, 905, inside)

    gateway = {"attributes": {"tool.name": name}, "service": "gateway"}
    target = span(f"AgentCore.Gateway.InvokeTool.{name}", 320, 480, **gateway)
    served = span("AgentCore.Gateway.InvokeTool", 310, 490, target, flags=0x300, **gateway)
    assert judged(run(tool(305, 500, "c1", served, name=name))) == whole
    assert judged(run()) == damaged
    assert judged(served) == ([], [])
