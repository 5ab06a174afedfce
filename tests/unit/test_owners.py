"""Owners, versions and mutes, as the metrics and the marks show them."""

from datetime import UTC, datetime
from functools import partial

import pytest
from msgspec import structs

from spanguard.dialects.parsing.values import plain
from spanguard.metrics.counts import AgentCounts
from spanguard.settings.load import SettingError, load
from tests.support.page import body, runs
from tests.support.rig import Rig, findings, kinds
from tests.support.scrape import values
from tests.support.shapes import EPOCH, agent, call_id, chat, one_call, request, tool, trace

MUTE = {"agent": "plan*", "environment": "staging", "tool": "search", "kind": "tool_span_*"}
MUTE |= {"reason": "Fixed in 1.3"}


def test_each_environment_namespace_and_team_has_series_of_its_own():
    rig = Rig(owner_attributes="team,cost.center")
    owners = {"service.namespace": "retail", "team": "pay", "cost.center": "7"}
    rig.send(body(*runs(whole=1, lost=2), environment="staging", **owners))
    rig.send(body(*runs(whole=4), **{"deployment.environment": "production"}))
    rig.wait(60)
    labels = {"environment": "staging", "namespace": "retail", "team": "pay", "cost_center": "7"}
    assert values(rig, "tool_calls_total", outcome="lost", **labels) == [2]
    assert values(rig, "runs_total", verdict="ok", environment="production") == [4]
    assert sum(values(rig, "runs_total")) == 7


def test_versions_are_counted_apart_and_survive_a_restart(tmp_path):
    rig = Rig(tmp_path)
    rig.send(body(*runs(whole=9, lost=1), version="old") + body(*runs(lost=3), version="new"))
    rig.wait(60)
    rig.restart()
    damaged = partial(values, rig, "version_runs_total", damaged="true")
    assert (damaged(service_version="old"), damaged(service_version="new")) == ([1], [3])
    assert sum(values(rig, "version_runs_total", service_version="old")) == 10


@pytest.mark.parametrize("content", [True, False])
def test_a_late_span_ends_its_versions_fault_and_its_turns_doubt(content):
    rig = Rig()
    asks = chat(5, 300, calls=["c1"], content=content)
    gets = chat(505, 895, gets=["c1"], content=content)
    rig.send(body(*runs(whole=1)))
    spans = trace(agent(0, 900, asks, tool(305, 500, "c1"), gets))
    late = spans.pop(1)
    rig.send(spans)
    rig.wait(60)
    assert values(rig, "version_open_faults") == [1]
    rig.send([late])
    rig.wait(60)
    assert values(rig, "version_open_faults") == [0]
    figures = rig.counts().figures
    undone = sum(n for name, n in figures.items() if name.endswith("/unproven"))
    assert figures.get("unproven", 0) == undone == (not content)


@pytest.mark.parametrize("key", ["service", "agent", "environment", "namespace", "tool"])
def test_a_mute_hides_only_what_all_its_patterns_match(key):
    lost = body(*runs(whole=1, lost=1), environment="staging")
    assert kinds(lost, rules=[MUTE]) == []
    assert kinds(lost, rules=[MUTE | {key: "other"}]) == ["tool_span_lost"]
    assert kinds(lost, rules=[MUTE | {"kind": "agent_*"}]) == ["tool_span_lost"]


def test_what_a_mute_hides_is_accepted_until_its_end():
    end = datetime.fromtimestamp(EPOCH / 1e9 + 600, UTC).isoformat()
    rig = Rig(rules=[MUTE | {"until": end}])
    rig.send(body(*runs(whole=1, lost=2), environment="staging"))
    rig.wait(60)
    assert (rig.raised(), rig.marks()) == ([], {})
    assert rig.verdicts() == {"ok": 1, "inconclusive/accepted": 2}
    assert values(rig, "findings_accepted_total") == [2]
    assert values(rig, "tool_calls_total", outcome="accepted") == [2]
    rig.wait(600)
    rig.send(body(*runs(lost=1), environment="staging"))
    rig.wait(60)
    assert rig.raised() == ["tool_span_lost"]


def test_a_resolution_counts_only_in_the_windows_that_hold_its_finding():
    (finding,) = findings(trace(agent(0, 600, tool(300, 1000, "c3"))))
    counts = AgentCounts("shop", "planner")
    for age in (60, 7 * 3600):
        counts.resolve(structs.replace(finding, raised_at=10**9 - age), "rule", 10**9)
    assert counts.resolved_within("6h", 10**9, "agent_truncated") == 1
    assert (counts.resolved_within("3d", 10**9), counts.accepted_findings) == (0, 2)


def test_an_exempt_call_in_another_trace_is_not_matched():
    rig = Rig(rules=[{"exempt_tools": ["search"]}])
    rig.send(body(one_call(spanned=False), tool(305, 500, "c1")))
    rig.wait(60)
    assert (rig.raised(), rig.counts().matched, rig.counts().exempt) == ([], 0, 1)


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        ({"tool": "search"}, "a mute needs a `reason`"),
        (MUTE | {"until": "next week"}, "`until` must be a date"),
        (MUTE | {"kind": "lost"}, "unknown kind 'lost'"),
    ],
)
def test_a_wrong_mute_is_refused(rule, said):
    with pytest.raises(SettingError, match=said):
        load({"rules": [rule]}, {})


def test_a_violated_run_has_an_event_for_each_error_and_a_second_hop_adds_none():
    first, second = Rig(), Rig()
    run, detached = trace(one_call(spanned=False)), trace(tool(305, 500, "c1"))
    healthy = trace(one_call(call="c2"))
    first.send(request(run + detached + healthy))
    first.wait(60)
    (marked,) = (span for span in first.spans() if span.events)
    (event,) = marked.events
    said = {item.key.removeprefix("spanguard."): plain(item.value) for item in event.attributes}
    assert (event.name, event.time_unix_nano) == (
        "spanguard.tool_span_detached",
        EPOCH + 300 * 10**6,
    )
    assert (
        said.items()
        >= {"tool": "search", "call_id": call_id("c1"), "cause": "context_lost"}.items()
    )
    assert said["other_trace_id"] == detached[0].span.trace_id.hex()
    assert first.marks()["invoke_agent planner"]["spanguard.verdict"] == "violated"
    assert all(sent.span in first.spans() for sent in healthy)
    for _, forwarded in first.delivered:
        second.send(forwarded)
    second.wait(60)
    assert [span for span in second.spans() if span.events] == [marked]
