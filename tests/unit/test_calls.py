"""The call-id invariant: what is lost, what is unconfirmed, and what needs no span."""

import json

import pytest

from tests.support.rig import findings, kinds, reports
from tests.support.shapes import agent, call_id, chat, one_call, span, step, tool, trace

LOST, UNCONFIRMED = ["tool_span_lost"], ["tool_span_unconfirmed"]
SEARCH = {
    "name": "search",
    "parameters": {"required": ["q"], "properties": {"q": {"type": "string"}}},
}


def answered(result="Sunny", *, call="c1", gap=200, **attributes):
    first = chat(5, 300, calls=[call], attributes=attributes)
    return trace(agent(0, 900, first, chat(300 + gap, 895, gets={call.split(":")[0]: result})))


def offering(*tools):
    return {"gen_ai.tool.definitions": json.dumps(tools)}


def idle_runs(number=30):
    return [trace(agent(0, 100 + n % 5, calls=[])) for n in range(number)]


def test_a_lost_call_says_who_owns_it():
    spans = trace(run := one_call(spanned=False))
    [finding] = findings(spans)
    assert (finding.kind, finding.severity) == ("tool_span_lost", "error")
    assert (finding.trace_id, finding.span_id) == (spans[0].span.trace_id.hex(), run.id.hex())
    assert (finding.service, finding.agent, finding.tool) == ("shop", "planner", "search")
    assert (finding.call_id, finding.service_version) == (call_id("c1"), "1.2")
    assert (finding.instance, finding.scope) == ("one", "framework")
    assert "private" not in repr(finding)


@pytest.mark.parametrize(("gap", "expected"), [(9, UNCONFIRMED), (10, LOST)])
def test_a_call_needs_time_to_have_run(gap, expected):
    assert kinds(answered(gap=gap)) == expected


@pytest.mark.parametrize(
    "refusal",
    [
        "Unknown tool name: 'search'. Available tools: 'find'",
        "Error: search is not a valid tool, try one of [find].",
        "Tool 'search' not found.",
        "AI_NoSuchToolError: Model tried to call unavailable tool 'search'.",
        "Invalid input for tool search: Type validation failed",
        "The tool call was denied.",
        "User rejected the tool call for `search` with id c1.",
        {"denied": True},
        "Tool call limit exceeded. Do not call 'search' again.",
    ],
)
def test_a_refusal_needs_no_span(refusal):
    [report] = reports(answered(refusal))
    assert (report.raised, report.verdicts[0].exempt) == ([], 1)


@pytest.mark.parametrize("result", [{"error": None, "rows": 3}, {"is_error": False}, "", [], 0])
def test_these_are_ordinary_results(result):
    assert kinds(answered(result)) == LOST


def test_an_error_is_the_tools_own_only_if_the_call_was_valid():
    strict = {"name": "search", "parameters": {"required": ["city"]}}
    assert kinds(answered("Error: upstream is down", **offering(SEARCH))) == LOST
    assert kinds(answered("Error: upstream is down", **offering(strict))) == UNCONFIRMED
    assert kinds(answered("Error: upstream is down")) == UNCONFIRMED
    assert kinds(answered("Error: argument trouble", **offering(SEARCH))) == UNCONFIRMED


def test_a_tool_that_was_not_offered_is_never_lost():
    assert kinds(answered("Pardon?", call="c1:fly", **offering(SEARCH))) == UNCONFIRMED
    assert kinds(answered("Error", call="c1:fly", **offering(SEARCH))) == []


def test_a_provider_call_needs_no_span():
    assert kinds(answered(call="srvtoolu_01AbCdEfGh2345:lookup")) == []


def test_a_handoff_needs_no_span_and_is_unconfirmed_if_its_own_run_goes_on():
    assert kinds(trace(agent(0, 900, chat(5, 300, calls=["c1:transfer_to_billing"])))) == []
    assert kinds(answered(call="c1:transfer_to_billing")) == UNCONFIRMED


def test_a_run_that_goes_on_decides_where_inputs_are_not_recorded():
    silent = chat(500, 895, attributes={"gen_ai.input.messages": None})
    assert kinds(trace(agent(0, 900, chat(5, 300, calls=["c1"]), silent))) == LOST


def test_a_call_used_for_structured_output_is_not_lost_when_an_unrelated_prompt_follows():
    assert (
        kinds(trace(agent(0, 900, chat(5, 300, calls=["c1:Route"]), chat(500, 895)))) == UNCONFIRMED
    )


def test_a_slow_run_that_paused_lost_nothing():
    paused = trace(agent(0, 60_000, chat(5, 300, calls=["c1"])))
    assert kinds(*idle_runs(), paused).count("tool_span_lost") == 0
    assert kinds(*idle_runs(), paused, loss_rule="baseline").count("tool_span_lost") == 1


def test_history_declares_nothing():
    history = json.loads(chat(0, 0, gets=["c1"]).attributes["gen_ai.input.messages"])
    history += [{"role": "assistant", "parts": []}, {"role": "user", "parts": []}]
    again = chat(300, 895, attributes={"gen_ai.input.messages": json.dumps(history)})
    assert kinds(trace(agent(0, 900, again))) == []


@pytest.mark.parametrize(
    ("samples", "duration", "expected"),
    [(30, 900, LOST), (30, 102, UNCONFIRMED), (29, 900, UNCONFIRMED)],
)
def test_the_baseline_decides_where_only_the_agent_speaks(samples, duration, expected):
    found = kinds(trace(agent(0, duration, calls=["c1"])), *idle_runs(samples))
    assert [kind for kind in found if kind != "unexplained_latency"] == expected


def test_runs_whose_calls_cannot_be_seen_stay_out_of_the_baseline():
    unseen = [trace(agent(0, 100)) for _ in range(40)]
    assert kinds(*unseen, trace(agent(0, 900, calls=["c1"]))) == UNCONFIRMED


def test_a_slow_run_without_calls_is_unexplained():
    same = [trace(agent(0, 100, calls=[])) for _ in range(30)]
    assert kinds(*same, trace(agent(0, 5000, calls=[]))) == ["unexplained_latency"]


def test_calls_are_a_multiset():
    calls = [":search", ":search", ":clock"]
    turns = chat(5, 300, calls=calls), chat(505, 895, gets=[""])
    [finding] = findings(trace(agent(0, 900, *turns, tool(305, 500), tool(305, 500, name="clock"))))
    assert (finding.kind, finding.tool, finding.call_id) == ("tool_span_lost", "search", None)


def test_an_id_that_restarts_each_turn_is_matched_by_turn():
    first = chat(5, 100, calls=["search:0:search"])
    second = chat(300, 400, calls=["search:0:search"], gets=["search:0"])
    run = agent(
        0, 900, first, second, tool(405, 600, "search:0"), chat(605, 895, gets=["search:0"])
    )
    [finding] = findings(trace(run))
    assert finding.evidence["call"] == f"{first.id.hex()}/0"


def test_ids_invented_on_one_side_fall_back_to_names():
    invented = tool(305, 500, "adk-3f1c2b9e-5d4a-4c3b-9a8f-7e6d5c4b3a21")
    turns = chat(5, 300, calls=["search_0:search"]), chat(505, 895, gets=["search_0"])
    assert kinds(trace(agent(0, 900, *turns, invented))) == []


def test_a_retry_after_a_failure_is_one_call_and_covers_no_other():
    tries = tool(305, 400, "c1", status={"code": 2}), tool(405, 500, "c1")
    turns = chat(5, 300, calls=["c1", "c2"]), chat(505, 895, gets=["c1", "c2"])
    [finding] = findings(trace(agent(0, 900, *turns, *tries)))
    assert (finding.kind, finding.call_id) == ("tool_span_lost", call_id("c2"))


def test_a_tool_without_an_operation_name_covers_its_call():
    run = one_call(spanned=False)
    run.children += (tool(305, 500, "c1", attributes={"gen_ai.operation.name": None}),)
    assert kinds(trace(run)) == ["tool_span_unlabelled"]


def test_a_call_recorded_as_an_event_is_covered():
    attributes = [{"key": "gen_ai.tool.call.id", "value": {"string_value": call_id("c1")}}]
    events = [{"name": "gen_ai.tool.call", "attributes": attributes}]
    assert kinds(trace(one_call(spanned=False, events=events))) == []


def test_a_streamed_run_may_close_before_its_calls_are_dispatched():
    run = agent(2, 305, chat(5, 300, calls=["c1"]))
    assert kinds(trace(span("request", 0, 900, run, tool(310, 800, "c1")))) == []


def test_structured_values_read_like_json_strings():
    run = one_call(spanned=False)
    for turn in run.children:
        for key in ("gen_ai.input.messages", "gen_ai.output.messages"):
            turn.attributes[key] = json.loads(turn.attributes[key])
    assert kinds(trace(run)) == LOST


def test_cut_json_never_yields_half_an_id():
    run = one_call(spanned=False)
    whole = chat(0, 0, calls=["c1", "c2"]).attributes["gen_ai.output.messages"]
    for size in range(len(whole)):
        run.children[0].attributes["gen_ai.output.messages"] = whole[:size]
        [report] = reports(trace(run))
        assert {f.call_id for f in report.raised} <= {None, call_id("c1"), call_id("c2")}
        assert report.verdicts[0].reason in ("content_cut", "no_output")


def test_with_content_off_an_uncovered_turn_is_unconfirmed():
    for finish in ("tool_calls", "stop"):
        turns = chat(5, 300, content=False, finish=finish), chat(505, 895, content=False)
        [report] = reports(trace(agent(0, 900, *turns)))
        assert [finding.kind for finding in report.raised] == UNCONFIRMED
        assert (report.verdicts[0].reason, report.verdicts[0].uncovered_turns) == ("content_off", 1)


def test_bare_model_spans_lose_a_call_only_in_a_service_that_has_tool_spans():
    bare = trace(span("request", 0, 900, *one_call(spanned=False).children))
    assert kinds(bare) == UNCONFIRMED
    assert kinds(bare, trace(one_call(call="c2"))) == LOST


def test_mixed_sampling_thresholds_excuse_an_absence_and_equal_ones_do_not():
    for threshold, expected in (("8", LOST), ("80", LOST), ("c", UNCONFIRMED)):
        run = one_call(spanned=False, trace_state="ot=th:8")
        run.children[0].fields["trace_state"] = f"vendor=1,ot=rv:0123456789abcd;th:{threshold}"
        assert kinds(trace(run)) == expected


def test_a_span_that_lost_its_attributes_may_be_the_tool():
    run = one_call(spanned=False)
    run.children += (span("work", 305, 500, dropped_attributes_count=9),)
    assert kinds(trace(run)) == UNCONFIRMED


def test_an_empty_dispatch_step_beside_full_ones_is_unconfirmed():
    turns = chat(5, 300, content=False, finish="tool_calls"), chat(505, 895, content=False)
    steps = step(302, 502, tool(305, 500), name="tools"), step(303, 400, name="tools")
    assert kinds(trace(agent(0, 900, *turns, *steps))) == UNCONFIRMED


def test_rules_exempt_tools_and_change_severities_per_service():
    lost = trace(one_call(spanned=False))
    assert kinds(lost, rules=[{"service": "sh*", "exempt_tools": ["sea*"]}]) == []
    assert kinds(lost, rules=[{"service": "other", "exempt_tools": ["*"]}]) == LOST
    [report] = reports(lost, rules=[{"severity": {"tool_span_lost": "warning"}}])
    assert (report.raised[0].severity, report.verdicts[0].name) == ("warning", "inconclusive")


@pytest.mark.parametrize(
    ("pause", "again", "expected"), [(15, "A", UNCONFIRMED), (15, "B", LOST), (150, "A", LOST)]
)
def test_the_same_answer_much_sooner_is_probably_a_cache_hit(pause, again, expected):
    last = chat(600 + pause, 895)
    told = [
        chat(0, 0, gets=results).attributes["gen_ai.input.messages"]
        for results in ({"c1": "A"}, {"c2": again})
    ]
    last.attributes["gen_ai.input.messages"] = json.dumps(
        json.loads(told[0]) + json.loads(told[1])[1:]
    )
    first = (
        chat(5, 300, calls=["c1"]),
        tool(305, 500, "c1"),
        chat(505, 600, calls=["c2"], gets={"c1": "A"}),
    )
    assert kinds(trace(agent(0, 900, *first, last))) == expected


def test_a_paused_runs_call_is_covered_by_the_run_that_resumes_it():
    paused = trace(agent(0, 305, chat(5, 300, calls=["c1"])))
    resumed = trace(agent(9000, 9900, tool(9005, 9200, "c1"), chat(9205, 9895, gets=["c1"])))
    assert (kinds(paused), kinds(paused, resumed)) == (UNCONFIRMED, [])


def test_a_loop_inside_a_tool_span_is_a_run():
    assert kinds(trace(tool(0, 900, "", *one_call(spanned=False).children, name="ask"))) == LOST


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ("The user did not approve this call", UNCONFIRMED),
        ("The user doesn't want to proceed with this tool use.", UNCONFIRMED),
        ("Too many tool calls", UNCONFIRMED),
        ("Bad arguments: city must be a string", UNCONFIRMED),
        ("Flight cancelled, call the desk", UNCONFIRMED),
        ("12 passed, 1 skipped; execution time 0.3s", UNCONFIRMED),
        ("The tool call was denied. Or so the letter says", UNCONFIRMED),
        ("Result:\nDenied by user", UNCONFIRMED),
        ({"status": "userRejected"}, UNCONFIRMED),
        ("Der Aufruf wurde vom Benutzer abgelehnt.", UNCONFIRMED),
        ("用户拒绝了", UNCONFIRMED),
        ("Form has 3 required fields", LOST),
        ("Forbidden by policy", UNCONFIRMED),
        ("Payment declined", UNCONFIRMED),
        ({"flights": [{"cancelled": False}]}, LOST),
        ({"transaction": "t1", "coupon": "not found"}, LOST),
    ],
)
def test_a_result_that_may_be_a_refusal_is_unconfirmed(result, expected):
    assert kinds(answered(result)) == expected


@pytest.mark.parametrize(
    "call", ["c1:transfer", "c1:transfer_tokens", "fs_read_1:read", "c1:web_search"]
)
def test_names_and_ids_that_only_resemble_an_excuse(call):
    assert kinds(answered(call=call)) == LOST


@pytest.mark.parametrize(("name", "expected"), [("shop-Search", []), (None, []), ("audit", LOST)])
def test_a_span_without_an_id_covers_a_call_under_another_spelling_only(name, expected):
    run = one_call(spanned=False)
    run.children += (tool(305, 500, attributes={"gen_ai.tool.name": name}),)
    assert kinds(trace(run)) == expected
