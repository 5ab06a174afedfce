"""Parent before child, enclosure, joins across traces, and counts."""

import pytest

from tests.support.rig import findings, kinds, reports
from tests.support.shapes import agent, chat, missing, new_id, one_call, span, step, tool, trace

REMOTE = {"parent_span_id": b"\1" * 8, "flags": 0x300}


@pytest.mark.parametrize(
    ("start", "end", "instance", "expected"),
    [
        (-2, 910, "one", []),
        (-2.1, 500, "one", ["child_before_parent"]),
        (5, 910.1, "one", ["agent_truncated"]),
        (-250, 1150, "two", []),
        (-251, 1151, "two", ["agent_truncated", "child_before_parent"]),
    ],
)
def test_tolerances_depend_on_the_process(start, end, instance, expected):
    deep = span("pool", 0, 900, step(0, 900, tool(start, end, instance=instance)))
    assert kinds(trace(agent(0, 900, deep))) == expected


def test_nested_spans_of_one_call_overrun_once():
    assert kinds(trace(agent(0, 900, tool(5, 2000, "c1", tool(6, 1990))))) == ["agent_truncated"]


def test_a_run_that_admits_its_truncation_is_info():
    [finding] = findings(
        trace(agent(0, 900, tool(5, 2000), attributes={"gen_ai.agent.truncated": True}))
    )
    assert (finding.kind, finding.severity) == ("agent_truncated", "info")


@pytest.mark.parametrize(("end", "expected"), [(1000, []), (1200, ["agent_truncated"])])
def test_a_model_span_whose_tokens_the_run_has_counted_may_close_a_little_late(end, expected):
    assert kinds(trace(agent(0, 900, chat(5, end, tokens=(9, 9)), tokens=(9, 9)))) == expected


def test_a_tool_belongs_to_its_nearest_run():
    inner = agent(310, 400, tool(315, 490), name="helper")
    [finding] = findings(trace(agent(0, 900, tool(305, 500, "", inner))))
    assert (finding.kind, finding.agent) == ("agent_truncated", "helper")


def test_a_tool_that_the_application_calls_is_no_finding():
    assert kinds(trace(tool(0, 100))) == []
    assert kinds(trace(tool(0, 100, "0b7f6c1e-3d2a-4f5b-8c9d-1e2f3a4b5c6d"))) == []
    assert kinds(trace(span("request", 0, 1000, one_call(), tool(100, 200, name="audit")))) == []
    assert kinds(trace(tool(0, 100, "c1", **REMOTE))) == []


def test_a_root_with_a_models_call_id_is_an_orphan():
    assert kinds(trace(tool(0, 100, "c1"))) == ["tool_span_orphaned"]


def test_a_tool_beside_the_agent_that_asked_for_it_is_an_orphan_and_not_lost():
    beside = trace(span("request", 0, 910, one_call(spanned=False), tool(305, 500, "c1")))
    assert kinds(beside) == ["tool_span_orphaned"]


@pytest.mark.parametrize("call", ["c1", ""])
def test_a_span_in_another_trace_is_one_finding_on_the_run(call):
    run, detached = trace(one_call(spanned=False)), trace(tool(305, 500, call))
    [finding] = findings(detached, run)
    assert (finding.kind, finding.span_id) == ("tool_span_detached", run[-1].span.span_id.hex())
    assert finding.other_trace_id == detached[0].span.trace_id.hex()


def test_traces_are_never_joined_by_an_id_that_is_not_unique():
    run = trace(one_call(spanned=False, call="call_0"))
    assert "tool_span_lost" in kinds(run, trace(tool(305, 500, "call_0", instance="two")))


def test_a_join_without_ids_needs_an_instance():
    run = one_call(spanned=False, instance=None)
    assert kinds(trace(run), trace(tool(305, 500, instance=None))) == ["tool_span_lost"]


@pytest.mark.parametrize("call", ["c1", ""])
def test_a_link_in_either_direction_joins_the_traces(call):
    first, second = new_id(16), new_id(16)
    worker = {"instance": "worker"}
    to_run = tool(305, 500, call, links=[{"trace_id": first, "span_id": b"\1" * 8}], **worker)
    assert kinds(trace(one_call(spanned=False), trace_id=first), trace(to_run)) == []
    to_tool = one_call(spanned=False, links=[{"trace_id": second, "span_id": b"\1" * 8}])
    assert kinds(trace(to_tool), trace(tool(305, 500, call, **worker), trace_id=second)) == []


def test_a_caller_run_tool_after_its_run_is_healthy():
    run = trace(agent(0, 305, chat(5, 300, calls=["c1"])))
    assert kinds(run, trace(tool(5000, 5500, "c1"))) == []


def test_each_missing_parent_is_reported_once_and_a_remote_one_never():
    assert kinds(trace(missing(chat(0, 10), chat(20, 30)))) == ["parent_missing"]
    assert kinds(trace(one_call(**REMOTE))) == []


def test_a_tool_call_recorded_twice_is_a_duplicate():
    run = one_call()
    run.children += (tool(306, 499, "c1", scope="other"),)
    assert kinds(trace(run)) == ["duplicate_span"]


@pytest.mark.parametrize(("tokens", "pattern"), [((900, 90), "cumulative"), ((250, 25), "short")])
def test_usage_patterns(tokens, pattern):
    turns = chat(5, 300, tokens=(100, 10)), chat(302, 895, tokens=(200, 20))
    [finding] = findings(trace(agent(0, 900, *turns, tokens=tokens)))
    assert (finding.severity, finding.evidence["pattern"]) == ("warning", pattern)


def test_a_parent_cycle_is_survived_and_its_tool_covers_its_call():
    looped = tool(305, 500, "c1")
    looped.fields["parent_span_id"] = looped.id
    assert kinds(trace(one_call(spanned=False), looped)) == []


def test_a_tree_ten_thousand_deep_is_judged():
    deep = tool(5, 2000)
    for _ in range(10_000):
        deep = span("frame", 1, 899, deep)
    assert kinds(trace(agent(0, 900, deep))) == ["agent_truncated"]


@pytest.mark.parametrize(
    "value",
    [7, True, 1.5, b"\xff", None, "{", "null", "[1]", "[" * 5000, [[]], {"a": 1}, '[{"parts": 3}]'],
    ids=lambda value: repr(value)[:20],
)
def test_odd_values_never_crash_a_check(value):
    for key in {key for sent in trace(one_call(tokens=(1, 1))) for key in sent.shape.attributes}:
        run = one_call()
        for shape in (run, *run.children):
            shape.attributes[key] = value
        found = [f.kind for report in reports(trace(run)) for f in report.raised]
        assert "tool_span_lost" not in found


@pytest.mark.parametrize(
    ("call", "kind"), [("call_1", "tool_span_detached"), ("search_0", "tool_span_lost")]
)
def test_a_short_id_joins_only_with_name_resource_and_time(call, kind):
    run = one_call(spanned=False, call=call, instance=None)
    assert kinds(trace(run), trace(tool(305, 500, call, instance=None))) == [kind]


def test_a_link_joins_a_tool_that_is_under_a_run_of_its_own():
    first = new_id(16)
    worker = agent(
        302, 502, tool(305, 500, "c1"), links=[{"trace_id": first, "span_id": b"\1" * 8}]
    )
    assert kinds(trace(one_call(spanned=False), trace_id=first), trace(worker)) == []


def test_the_number_of_linked_spans_is_no_finding():
    first, calls = new_id(16), [f"call_{n:024x}" for n in range(600)]
    run = agent(0, 900, chat(5, 300, calls=calls), chat(505, 895, gets=calls))
    links = [{"trace_id": first, "span_id": run.id}]
    assert (
        kinds(trace(run, trace_id=first), *(trace(tool(305, 500, c, links=links)) for c in calls))
        == []
    )


@pytest.mark.parametrize("tokens", [None, (10, 5)])
def test_a_model_span_recorded_twice_declares_its_calls_once(tokens):
    twice = [chat(5, 300, calls=["c1"], tokens=tokens) for _ in range(2)]
    run = agent(0, 505, *twice, tool(305, 500, "c1"), tokens=tokens)
    assert kinds(trace(run)) == ["duplicate_span"]


def test_a_brief_root_tool_does_not_explain_a_long_pause():
    turns = chat(5, 300, content=False), chat(505, 895, content=False)
    assert kinds(trace(agent(0, 900, *turns)), trace(tool(400, 410))) == ["tool_span_unconfirmed"]
