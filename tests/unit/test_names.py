"""Free text that an instrumentation puts where a name belongs is not stored or exposed."""

import json

import pytest

from spanguard.metrics.counts import AgentCounts
from spanguard.model.names import WITHHELD_NAME, declared_name, span_name
from spanguard.model.owners import Who
from spanguard.otlp.json_codec import to_protobuf
from spanguard.otlp.signals import TRACES
from tests.support.captures import captures
from tests.support.rig import Rig
from tests.support.shapes import agent, chat, span, step, tool, trace

PROMPTS = ("Reset the password of Zoe", "Zoe Smith", "zoe@example.com", "为Zoe订一张机票")


def kept(rig) -> bytes:
    rig.wait(70)
    assert rig.raised()
    stored = b"".join(content for _, content in rig.spool.journal(0, 10**9))
    return (stored + repr(rig.pipeline.tally.agents).encode()).lower()


@pytest.mark.parametrize("prompt", PROMPTS)
@pytest.mark.parametrize("pattern", ["{}", "{}.task", "invoke_agent {}", "GET /search?q={}"])
def test_a_prompt_in_a_spans_name(prompt, pattern):
    name = pattern.format(prompt)
    calls = chat(5, 300, calls=["c1"]), chat(505, 895, gets=["c1"])
    unnamed = {"gen_ai.operation.name": "invoke_agent"}
    late = span(name, 5, 990, attributes={"gen_ai.operation.name": "chat"})
    rig = Rig()
    rig.send(trace(span(name, 0, 900, *calls, span(name, 1, 2), late, attributes=unnamed)))
    rig.send(
        trace(step(0, 900, chat(5, 300, calls=["c2"]), chat(505, 895, gets=["c2"]), name=name))
    )
    assert b"zoe" not in kept(rig)


def test_a_sentence_in_an_attribute_that_is_meant_for_a_name():
    text = "Find Zoe's address, please."
    rig = Rig()
    calls = chat(5, 300, calls=[f"c1:{text}"]), chat(505, 895, gets=["c1"])
    rig.send(trace(agent(0, 900, *calls, tool(600, 990, "c2", name=text), name=text)))
    assert b"zoe" not in kept(rig)


@pytest.mark.parametrize("task", ["What is the weather?", "zoe"])
def test_a_crewai_task_of_any_length(task):
    rig = Rig()
    for capture in captures("holdout"):
        if capture.stack == "crewai-openllmetry":
            for request in capture.requests:
                text = json.dumps(request).replace("What is the weather?", task)
                rig.send(to_protobuf(TRACES, text.encode())[0])
    assert task.lower().encode() not in kept(rig)


@pytest.mark.parametrize(
    "name",
    ["LangGraph", "CodeAgent.run", "chat gpt-4o", "POST /orders/{id}", "SELECT orders", "Step 2"],
)
def test_span_names_that_are_names_stay(name):
    assert span_name(name, "") == name


@pytest.mark.parametrize(
    "name", ["Senior Data Researcher", "Ask coworker", "助手", "crew.v2", "Sr. Analyst, EMEA"]
)
def test_declared_names_stay(name):
    assert (declared_name(f"{name}\n"), span_name(f"invoke_agent {name}", name)) == (
        name,
        f"invoke_agent {name}",
    )


@pytest.mark.parametrize(
    "text", ["Refund card 4111 1111 1111", "请为身份证号110101199003077777的用户退款"]
)
def test_prose_without_punctuation(text):
    assert declared_name(text) == WITHHELD_NAME


def test_a_tasks_text_as_an_entity_name():
    attributes = {"traceloop.span.kind": "task", "traceloop.entity.name": "Refund Zoe"}
    calls = chat(5, 300, calls=["c1"]), chat(505, 895, gets=["c1"])
    rig = Rig()
    rig.send(trace(span("Refund Zoe.task", 0, 900, *calls, attributes=attributes)))
    assert b"zoe" not in kept(rig)


def test_a_query_keeps_its_verb():
    assert span_name("SELECT * FROM users WHERE name = 'Zoe'", "") == "SELECT"
    assert span_name("Ask Zoe", "") == WITHHELD_NAME


def test_a_series_that_an_earlier_version_named_after_a_task_goes(tmp_path):
    rig = Rig(tmp_path)
    tally = rig.pipeline.tally
    for name in ("planner", "Book a flight for Zoe.task"):
        who = Who("shop", name)
        tally.agents[who] = AgentCounts(*who)
        tally.unsaved.add(who)
    rig.restart()
    assert list(rig.pipeline.tally.agents) == [Who("shop", "planner")]
