"""Each error's cause. A wrong one is worse than none."""

import json
from collections import Counter

import pytest

from benchmarks.faults import cases_of
from spanguard.checks.causes import CAUSE_RULES
from spanguard.checks.rules import first_match
from spanguard.model.causes import CAUSES, advice
from spanguard.otlp.json_codec import to_protobuf
from spanguard.otlp.signals import TRACES
from tests.support.captures import captures
from tests.support.rig import Rig, findings
from tests.support.shapes import agent, chat, missing, new_id, request, span, step, tool, trace


@pytest.mark.parametrize("rule", CAUSE_RULES, ids=lambda rule: rule.id)
def test_a_row_is_the_first_to_match_its_example(rule):
    assert first_match(CAUSE_RULES, rule.example) is rule
    assert rule.outcome in CAUSES


def run(number, *lost, version="1.2", service="shop", child=False, name="planner"):
    """Two turns that each call a tool, and an answer. `lost` are the names of what is left out."""
    at, (one, two) = number * 2000, (f"call_{new_id(12).hex()}" for _ in "ab")
    below = [span("GET", at + 410, at + 490)] if child else []
    parts = {
        "first": chat(at + 5, at + 100, calls=[f"{one}:search"]),
        "search": tool(at + 105, at + 200, one),
        "second": chat(at + 205, at + 400, calls=[f"{two}:refund"], gets=[one]),
        "refund": tool(at + 405, at + 500, two, *below, name="refund"),
        "last": chat(at + 505, at + 895, gets=[one, two]),
    }
    for part in lost:
        parts[part].absent = True
    top = agent(at, at + 900, *parts.values())
    top.attributes["gen_ai.agent.name"] = name
    spans = trace(top)
    for sent in spans:
        sent.shape.service = service
    return request(spans).replace(b"\n\x031.2", b"\n\x03" + version.encode())


def runs(numbers, *lost, **options):
    return [run(number, *lost, **options) for number in numbers]


def causes(*traces):
    return Counter(f.cause for f in findings(*traces) if f.cause)


def at_once(first, count):
    """Return the numbers of runs that are all under way together."""
    return [first + n / 1000 for n in range(count)]


HISTORIES = {
    "a burst that takes only tool spans": (
        runs(range(10)) + runs(at_once(10, 40), "refund"),
        "unknown",
    ),
    "a filter under heavy traffic": (
        runs(range(10)) + runs([10 + n / 100 for n in range(60)], "refund"),
        "filtered",
    ),
    "a burst just after a release": (
        runs(range(20)) + runs(at_once(20, 6), "refund", version="1.3"),
        "unknown",
    ),
    "an overflow just after a release": (
        runs(range(20)) + runs(range(20, 26), "second", "refund", version="1.3"),
        "queue_overflow",
    ),
    "an agent that does not trace another's tool": (
        runs(range(10)) + runs(range(10, 16), "refund", name="clerk"),
        "unknown",
    ),
    "one loss": ([*runs(range(20)), run(20, "refund")], "unknown"),
    "a child": ([run(0, "refund", child=True)], "dropped"),
    "a turn and its tool": ([run(0, "second", "refund")], "queue_overflow"),
    "always, then never": (runs(range(10)) + runs(range(10, 16), "refund"), "filtered"),
    "a filter on every tool": (
        runs(range(10)) + runs(range(10, 16), "refund", "search"),
        "filtered",
    ),
    "a filter, then a release": (
        runs(range(10))
        + runs(range(10, 16), "refund")
        + runs((16, 17, 18), "refund", version="1.3"),
        "filtered",
    ),
    "never": (runs(range(4), "refund"), "not_instrumented"),
    "never, but with children": (runs(range(4), "refund", child=True), "dropped"),
    "twice is not never": (runs(range(2), "refund"), "unknown"),
    "no tool at all": (runs(range(9), "refund", "search"), "unknown"),
    "a release": (runs(range(10)) + runs(range(10, 14), "refund", version="1.3"), "regression"),
    "a canary": (runs(range(0, 20, 2)) + runs((5, 9, 13), "refund", version="1.3"), "regression"),
    "a release that was whole for long": (
        runs(range(30))
        + runs(range(30, 50), version="1.3")
        + [run(n, *["refund"] * (n % 2), version="1.3") for n in range(50, 70)],
        "unknown",
    ),
    "steady losses": ([run(n, *["refund"] * (n % 2 or n > 30)) for n in range(36)], "unknown"),
}


@pytest.mark.parametrize("name", HISTORIES)
def test_check_and_the_hop_name_the_cause(name, tmp_path):
    traces, cause = HISTORIES[name]
    assert causes(*traces).keys() == {cause}
    rig = Rig(tmp_path)
    rig.elapsed = 10**6
    for body in traces:
        rig.send(body)
        rig.wait(35)
        if body is traces[len(traces) // 2]:
            rig.restart()
    raised = [finding.cause for finding in rig.open_findings() if finding.severity == "error"]
    assert raised[-1] == cause
    assert set(raised) <= {cause, "unknown"}


def test_a_filter_on_every_step_is_no_overflow():
    def turn(*arguments, **options):
        return missing(chat(*arguments, **options))

    filtered = step(0, 900, turn(5, 300, calls=["c1"]), turn(505, 895, gets=["c1"]))
    assert causes(trace(filtered)) == {"unknown": 1}


def test_a_lost_tool_that_called_a_model_is_no_overflow():
    lost = missing(chat(310, 490))
    run = agent(0, 900, chat(5, 300, calls=["c1"]), lost, chat(505, 895, gets=["c1"]))
    assert causes(trace(run)) == {"unknown": 1}


def test_a_tool_whose_spans_go_astray_is_instrumented():
    astray = trace(tool(10**6, 10**6 + 95, "call_other", name="refund"))
    assert causes(astray, *runs(range(4), "refund")) == {"context_lost": 1, "unknown": 4}


def test_a_run_that_breaks_off_blames_its_process_only_if_that_fell_silent():
    broken = trace(missing(chat(5, 300, calls=["c1"]), tool(305, 500, "c1")))
    assert causes(broken) == {"process_exited": 1}
    assert causes(broken, trace(span("GET", 5000, 5010))) == {}
    assert causes(trace(missing(chat(5, 300)))) == {}


@pytest.mark.parametrize(
    ("services", "headless", "cause"),
    [("ab", 9, "queue_overflow"), ("abc", 0, "queue_overflow"), ("abc", 9, "split_routing")],
)
def test_a_split_takes_many_services_and_both_halves_and_pages_no_agent(services, headless, cause):
    traces = [trace(missing(chat(5, 300))) for _ in range(headless)]
    for number in range(10):
        traces += [run(number, *["second", "refund"] * (number % 2), service=s) for s in services]
    assert causes(*traces).keys() == {cause}
    rig = Rig()
    rig.elapsed = 10**6
    for body in traces:
        rig.send(body)
    rig.wait(40)
    assert {finding.cause for finding in rig.open_findings()} == {cause}
    assert (rig.counts("a").missing == 0) == (cause == "split_routing")


def test_an_agent_pages_only_once_it_has_had_a_tool_span():
    rig = Rig()
    rig.elapsed = 10**6
    missing_calls = []
    for body in (run(0, "search", "refund"), run(1), run(2, "search", "refund")):
        rig.send(body)
        rig.wait(35)
        missing_calls.append(rig.counts().missing)
    assert missing_calls == [0, 0, 2]


def test_a_cause_has_one_team_and_one_fix():
    assert advice("tool_span_lost", "filtered").fixed_by == "pipeline"
    assert "execute_tool" not in advice("tool_span_lost", "filtered").fix
    assert advice("tool_span_lost", "unknown").fixed_by == ""
    assert "gen_ai.agent.truncated" in advice("agent_truncated", "unknown").fix


# What may rightly be said of each planted fault, beside `unknown`.
PLANTED = {
    "lost": {"dropped"},
    "no-model": {"dropped"},
    "burst": {"dropped", "queue_overflow", "process_exited"},
    "detached": {"context_lost"},
    "cut-off": {"process_exited"},
    **{column: set() for column in ("late", "early", "blind")},
}


@pytest.mark.parametrize("archive", ["corpus", "wider"])
def test_no_planted_fault_gets_a_wrong_cause(archive):
    wrong = []
    for capture in captures(archive)[::3]:
        for case in cases_of(capture):
            if case.group in PLANTED:
                spans = (json.dumps(r).encode() for r in case.requests if "resourceSpans" in r)
                found = causes(*(to_protobuf(TRACES, text)[0] for text in spans))
                wrong += [(str(capture), case.group, c) for c in found.keys() - PLANTED[case.group]]
    assert [row for row in wrong if row[2] != "unknown"] == []
