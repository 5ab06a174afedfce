"""Each row of the rule tables, by its own example and by a trace."""

import pytest

from spanguard.checks.rules import LOSS_RULES, ORPHAN_RULES, TURN_RULES, first_match
from tests.support.rig import findings, reports
from tests.support.shapes import agent, call_id, chat, new_id, one_call, span, tool, trace

ROWS = [(table, rule) for table in (LOSS_RULES, TURN_RULES, ORPHAN_RULES) for rule in table]


@pytest.mark.parametrize(("table", "rule"), ROWS, ids=[rule.id for _, rule in ROWS])
def test_a_row_is_the_first_to_match_its_example(table, rule):
    assert first_match(table, rule.example) is rule
    assert [other.id for other in table].count(rule.id) == 1


def asks(call="c1", result="Sunny", pause=200, *more, **options):
    short = call.partition(":")[0]
    gets = {} if result is None else {short: result}
    turns = chat(5, 300, calls=[call], **options), chat(300 + pause, 895, gets=gets)
    return trace(agent(0, 900, *turns, *more))


def ends_with(call, **options):
    return trace(agent(0, 900, chat(5, 300, calls=[call], **options)))


def link(spans=None):
    return [{"trace_id": spans[-1].span.trace_id if spans else new_id(16), "span_id": new_id(8)}]


def offering(*names):
    return {"gen_ai.tool.definitions": str([{"name": name} for name in names]).replace("'", '"')}


def idle(duration):
    return [trace(agent(0, duration + n, calls=[])) for n in range(30)]


def repeated():
    first = (
        chat(5, 100, calls=["c1"]),
        tool(105, 400, "c1"),
        chat(405, 500, calls=["c2"], gets=["c1"]),
    )
    history = (
        '[{"role":"tool","parts":[{"type":"tool_call_response","id":"a","response":"Sunny"}]},'
        '{"role":"assistant","parts":[]},{"role":"tool","parts":[{"type":"tool_call_response",'
        f'"id":"{call_id("c2")}","response":"Sunny"}}]}}]'
    )
    return [
        trace(agent(0, 900, *first, chat(530, 895, attributes={"gen_ai.input.messages": history})))
    ]


def sampled():
    run = one_call(spanned=False, trace_state="ot=th:8")
    run.children[0].fields["trace_state"] = "ot=th:c"
    return [trace(run)]


REMOTE = {"kind": 3, "attributes": {"server.address": "agents.example.com"}}
TRACES = {
    "has_span": lambda: [trace(one_call())],
    "linked": lambda: [run := asks(), trace(tool(305, 500, "c1", links=link(run)))],
    "ran_later": lambda: [ends_with("c1"), trace(tool(5000, 5100, "c1"))],
    "exempted": lambda: [asks("c1:cached")],
    "joined_by_call_id": lambda: [asks(), trace(tool(305, 500, "c1"))],
    "provider": lambda: [asks(f"srvtoolu_{'0' * 20}:search")],
    "refused": lambda: [asks(result="Unknown tool: search")],
    "joined_by_time": lambda: [asks(), trace(tool(305, 500))],
    "approval": lambda: [ends_with("c1", finish="interrupt")],
    "not_offered": lambda: [asks(result="Error: no", attributes=offering("other"))],
    "handed_off": lambda: [ends_with("c1:transfer_to_billing")],
    "output_tool": lambda: [ends_with("c1:final_result")],
    "already_reported": lambda: [
        trace(
            agent(
                0,
                900,
                chat(5, 200, calls=["call_a1b2c3d4e5f6"]),
                chat(205, 300, calls=["call_a1b2c3d4e5f6"]),
                chat(505, 895, gets=["call_a1b2c3d4e5f6"]),
            )
        )
    ],
    "uncovered_turn": lambda: [asks(content=False)],
    "resumed": lambda: [trace(agent(0, 900, chat(200, 895, gets=["c1"])))],
    "unknown_tool": lambda: [asks(attributes=offering("other"))],
    "handoff": lambda: [asks("c1:transfer_to_billing")],
    "sampling": sampled,
    "link_not_arrived": lambda: [trace(one_call(spanned=False, links=link()))],
    "linked_traces_sampled": lambda: [asks(), *(trace(tool(1, 9, links=link())) for _ in "ab")],
    "remote_agent": lambda: [trace(agent(0, 900, calls=["c1"], **REMOTE))],
    "attributes_dropped": lambda: [
        asks("c1", "Sunny", 200, span("?", 305, 495, dropped_attributes_count=3))
    ],
    "bare_model_spans": lambda: [trace(span("GET", 0, 900, *one_call(spanned=False).children))],
    "error_result": lambda: [asks(result="Error: it broke")],
    "slower_than_baseline": lambda: [*idle(100), trace(agent(0, 900, calls=["c1"]))],
    "within_baseline": lambda: [*idle(2000), trace(agent(0, 900, calls=["c1"]))],
    "no_baseline": lambda: [trace(agent(0, 900, calls=["c1"]))],
    "run_ended": lambda: [ends_with("c1")],
    "maybe_provider": lambda: [asks("c1:web_search", None)],
    "not_answered": lambda: [asks(result=None)],
    "repeated_call": repeated,
    "no_time_to_run": lambda: [asks(pause=2)],
    "run_went_on": lambda: [asks(result="[REDACTED]")],
    "result_returned": lambda: [asks()],
}


@pytest.mark.parametrize("name", TRACES)
def test_a_trace_gives_the_evidence_for_its_rule(name):
    """`split` and `hop_trouble` need a running hop; see the tests of the fleet and of gaps."""
    judged = reports(*TRACES[name](), rules=[{"exempt_tools": ["cached"]}])
    rulings = [call for one in judged for run in one.verdicts for call in run.explanation.calls]
    (rule,) = (rule for rule in LOSS_RULES if rule.id == name)
    assert (name, rule.outcome) in [(ruling.rule, ruling.outcome) for ruling in rulings]
    raised = {f.evidence.get("rule"): f.kind for one in judged for f in one.raised}
    quiet = rule.outcome in ("matched", "exempt")
    assert raised.get(name) == (None if quiet else f"tool_span_{rule.outcome}")


@pytest.mark.parametrize(
    ("name", "traces"),
    [
        (
            "sibling_of_agent",
            [trace(span("GET", 0, 950, one_call(spanned=False), tool(305, 500, "c1")))],
        ),
        ("coincides_with_turn", [asks(content=False), trace(tool(305, 500))]),
        ("root_with_call_id", [trace(tool(305, 500, "c1"))]),
        (None, [asks(), trace(tool(305, 500, "c1"))]),
        (None, [trace(tool(305, 500))]),
    ],
)
def test_a_tool_span_without_a_run(name, traces):
    orphans = [f.evidence["rule"] for f in findings(*traces) if f.kind == "tool_span_orphaned"]
    assert orphans == ([name] if name else [])
