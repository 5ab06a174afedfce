"""Shapes of broken traces that users of agent frameworks have reported. Model-labelled."""

import pytest

from tests.support.rig import Rig, findings, kinds, reports
from tests.support.shapes import agent, chat, missing, new_id, one_call, span, step, tool, trace


def openinference(kind, start, end, *children, **attributes):
    attributes |= {"openinference.span.kind": kind}
    return span(kind.lower(), start, end, *children, attributes=attributes)


def test_one_output_that_holds_a_call_and_its_result_lost_the_span():
    assert kinds(trace(agent(0, 900, chat(5, 895, calls=["c1"], answers=["c1"])))) == [
        "tool_span_lost"
    ]


def test_a_validation_error_is_no_loss():
    result = '1 validation error: [{"type": "missing", "loc": ["q"], "msg": "Field required"}]'
    run = agent(0, 600, chat(5, 250, calls=["c1"]), chat(255, 595, gets={"c1": result}))
    assert kinds(trace(run)) == ["tool_span_unconfirmed"]


def test_a_shell_call_without_a_span_leaves_its_time_unaccounted():
    run = agent(0, 2000, chat(5, 400, calls=["c1:shell"]), chat(1500, 1995, gets=["c1"]))
    [finding] = findings(trace(run))
    assert (finding.kind, finding.tool) == ("tool_span_lost", "shell")
    assert finding.evidence["unaccounted_ms"] == pytest.approx(1100, abs=15)


def test_bare_model_spans_that_ask_for_tools_are_unconfirmed():
    ends = ("tool_use", "tool_use", "end_turn")
    turns = [chat(n * 900, n * 900 + 400, content=False, finish=end) for n, end in enumerate(ends)]
    for traces in ([trace(span("session", 0, 2300, *turns))], [trace(turn) for turn in turns]):
        assert kinds(*traces) == ["tool_span_unconfirmed"] * 2
        assert sum(v.uncovered_turns for r in reports(*traces) for v in r.verdicts) == 2


def test_hosted_calls_without_results_are_no_error():
    run = agent(0, 33100, step(5, 33050, chat(10, 33010, calls=["c1:web_search", "c2:browse"])))
    assert {finding.severity for finding in findings(trace(run))} <= {"info"}


def test_a_tool_root_without_ids_is_joined_by_process_and_time():
    tokens = {"llm.token_count.prompt": 10}
    first = openinference("CHAIN", 5, 1000, openinference("LLM", 10, 600, **tokens))
    second = openinference("CHAIN", 1005, 1998, openinference("LLM", 1010, 1995, **tokens))
    run = trace(openinference("AGENT", 0, 2000, first, second))
    [finding] = findings(run, trace(openinference("TOOL", 610, 990)))
    assert finding.kind == "tool_span_orphaned"
    assert finding.other_trace_id == run[0].span.trace_id.hex()


def test_two_whole_traces_that_overlap_are_no_error():
    inner = agent(500, 1500, tool(600, 900, "c1"), name="helper")
    assert kinds(trace(agent(0, 3000)), trace(inner)) == []


def test_an_agent_span_that_never_ends_is_one_missing_parent_once_the_trace_is_silent():
    rig = Rig()
    rig.send(trace(missing(step(0, 600, chat(5, 300, calls=["c1"]), tool(305, 595, "c1")))))
    rig.wait(3500)
    assert (len(rig.spans()), rig.raised()) == (3, [])
    rig.wait(200)
    assert rig.raised() == ["parent_missing"]


def test_a_result_whose_call_was_declared_by_a_lost_model_span_is_no_loss():
    resumed = agent(5000, 6000, step(5005, 5995, chat(5010, 5990, gets=["c1"])))
    assert "tool_span_lost" not in kinds(trace(missing(span("http", 10, 300)), resumed))


def test_a_tool_under_a_filtered_step_still_covers_its_call():
    turns = chat(5, 300, calls=["c1"]), chat(505, 895, gets=["c1"])
    assert kinds(trace(agent(0, 900, *turns, missing(tool(305, 500, "c1"))))) == ["parent_missing"]


def test_a_run_whose_http_parent_is_not_exported_is_judged_without_waiting():
    rig = Rig()
    rig.send(trace(missing(one_call())))
    rig.wait(2.5)
    assert (rig.verdicts(), len(rig.spans()), rig.raised()) == ({"ok": 1}, 4, [])


def test_an_agent_that_never_became_current_has_an_orphan_and_lost_nothing():
    beside = chat(5, 300, calls=["c1"]), tool(305, 500, "c1"), chat(520, 895, gets=["c1"])
    found = kinds(trace(span("request", 0, 910, agent(2, 900), *beside)))
    assert found == ["agent_childless", "tool_span_orphaned"]


def test_a_model_span_that_ends_3_ms_late_is_within_tolerance():
    assert kinds(trace(agent(0, 900, chat(5, 903, tool(305, 500))))) == []


def test_a_model_call_recorded_by_two_scopes_is_a_duplicate_whose_tokens_count_once():
    inner = chat(7, 498, tokens=(100, 10), scope="client")
    run = agent(0, 505, chat(5, 500, inner, tokens=(100, 10)), tokens=(100, 10))
    assert kinds(trace(run)) == ["duplicate_span"]


def test_a_tool_and_its_mcp_span_are_one_call():
    mcp = span("tools/call find", 307, 498, attributes={"mcp.method.name": "tools/call"})
    [report] = reports(trace(agent(0, 505, chat(5, 300, calls=["c1"]), tool(305, 500, "c1", mcp))))
    assert (report.raised, report.verdicts[0].matched, report.verdicts[0].tool_spans) == (
        [],
        1,
        1,
    )


def test_a_run_that_reports_its_last_call_only_gets_the_sum():
    first = chat(5, 300, calls=["c1"], tokens=(2239, 192))
    last = chat(505, 895, gets=["c1"], tokens=(2569, 99))
    [finding] = findings(trace(agent(0, 900, first, tool(305, 500, "c1"), last, tokens=(2569, 99))))
    evidence = finding.evidence
    assert (finding.kind, evidence["pattern"]) == ("usage_mismatch", "last_call_only")
    assert (evidence["input_tokens"], evidence["output_tokens"]) == (4808, 291)


def test_tokens_are_summed_through_cycles():
    first = step(2, 502, chat(5, 300, calls=["c1"], tokens=(100, 10)), tool(305, 500, "c1"))
    second = step(503, 898, chat(505, 895, gets=["c1"], tokens=(200, 20)))
    assert kinds(trace(agent(0, 900, first, second, tokens=(300, 30)))) == []


def test_a_trace_that_never_ends_has_each_run_judged_in_bounded_memory(monkeypatch):
    for module in ("evaluator", "window"):
        monkeypatch.setattr(f"spanguard.detector.{module}.MAX_SPANS", 100)
    rig, leaked, parent = Rig(), new_id(16), missing()
    for number in range(150):
        at, call = number * 1000, f"call_{new_id(12).hex()}"
        tools = [] if number == 140 else [tool(at + 305, at + 500, call)]
        turns = chat(at + 5, at + 300, calls=[call]), chat(at + 505, at + 895, gets=[call])
        parent.children = (agent(at, at + 900, *turns, *tools),)
        rig.send(trace(parent, trace_id=leaked))
        rig.send(other := trace(span("GET", at, at + 5)))
        rig.wait(2.5)
        assert other[0].span in rig.spans()[-5:]
    rig.wait(60)
    assert (rig.verdicts(), rig.raised()) == ({"ok": 149, "violated": 1}, ["tool_span_lost"])
    assert len(rig.pipeline.detector._evaluator.recall(leaked, 0).spans) <= 100
