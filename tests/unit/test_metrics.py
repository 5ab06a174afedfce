"""What `/metrics` shows, and the rules that change it while the hop runs."""

import sqlite3

import pytest

from spanguard.server.rules import RuleWatcher
from spanguard.settings.load import load
from tests.support.rig import Rig
from tests.support.scrape import scrape, values
from tests.support.shapes import agent, chat, one_call, trace

A_WEEK = 7 * 86400


def run(name):
    return trace(agent(0, 900, chat(5, 300), name=name))


def agents(rig):
    return {s.labels["agent"]: s.value for s in scrape(rig, "runs_total", verdict="ok")}


def test_the_hops_own_series_exist_before_any_span():
    rig = Rig()
    assert values(rig, "spans_received_total") == [0]
    assert values(rig, "spans_dropped_total", reason="damaged") == [0]
    assert values(rig, "requests_refused_total", reason="disk") == [0]


def test_an_agents_first_loss_is_a_step_from_zero_with_an_exemplar():
    rig, spans = Rig(), trace(one_call(spanned=False))
    rig.send(spans)
    rig.wait(5)
    [before] = scrape(rig, "findings_total", kind="tool_span_lost")
    rig.wait(30)
    [after] = scrape(rig, "findings_total", kind="tool_span_lost")
    assert (before.value, before.exemplar, after.value) == (0, None, 1)
    for sample in (
        after,
        *scrape(rig, "runs_total", verdict="violated"),
        *scrape(rig, "tool_calls_total", outcome="lost"),
    ):
        assert sample.exemplar.labels == {"trace_id": spans[0].span.trace_id.hex()}


def test_a_severity_that_a_rule_gives_starts_at_zero_too(tmp_path):
    config = tmp_path / "settings.yaml"
    config.write_text("rules: [{severity: {usage_mismatch: error}}]")
    rig = Rig(config=str(config))
    rig.send(run("planner"))
    rig.wait(3)
    assert values(rig, "findings_total", kind="usage_mismatch", severity="error") == [0]


def test_agents_past_the_cap_share_one_series_over_restarts(tmp_path):
    rig = Rig(tmp_path, max_agents="2")
    rig.elapsed = 5000
    for name in "abcd":
        rig.send(run(name))
        rig.wait(3)
        rig.crash()
    assert agents(rig) == {"b": 1, "_other": 2}


def test_an_agent_that_is_silent_for_a_week_gives_up_its_series(tmp_path):
    rig = Rig(tmp_path, max_agents="1")
    for name in "ab":
        rig.send(run(name))
        rig.wait(3)
        rig.elapsed += A_WEEK + 1
    rig.crash()
    assert agents(rig) == {"b": 1}


def test_a_label_value_stays_text_of_a_limited_length():
    rig, name = Rig(), 'x"} 1\n\\' + "y" * 5000
    rig.send(trace(one_call(service=name)))
    rig.wait(3)
    [shown] = {s.labels["service_name"] for s in scrape(rig, "runs_total")}
    assert name.startswith(shown)
    assert 10 < len(shown) <= 256


def test_counters_that_could_not_be_committed_are_not_shown(tmp_path, monkeypatch):
    def full(values):
        raise sqlite3.OperationalError("database or disk is full")

    def shown():
        return values(rig, "spans_forwarded_total"), agents(rig)

    rig = Rig(tmp_path)
    rig.elapsed = 5000
    rig.send(run("a"))
    rig.wait(3)
    monkeypatch.setattr(rig.spool, "set_state", full)
    rig.send(run("a"))
    rig.wait(3, checkpoints=False)
    assert shown() == ([2], {"a": 1})
    rig.crash()
    assert shown() == ([2], {"a": 1})
    rig.wait(3)
    assert shown() == ([4], {"a": 2})


class TestRules:
    EXEMPT = "rules: [{exempt_tools: [search]}]"

    @pytest.fixture
    def watched(self, tmp_path):
        self.config = tmp_path / "settings.yaml"
        self.config.write_text(self.EXEMPT)
        flags = {"config": str(self.config)}
        self.rig = Rig(**flags)
        return RuleWatcher(flags["config"], lambda: load(flags, {}), self.rig.pipeline)

    def lose_a_span(self):
        self.rig.send(trace(one_call(spanned=False)))
        self.rig.wait(40)
        return self.rig.raised()

    def test_a_change_applies_once_the_file_holds_still(self, watched):
        self.config.write_text("")
        watched.poll()
        assert self.lose_a_span() == []
        watched.poll()
        assert self.lose_a_span() == ["tool_span_lost"]

    @pytest.mark.parametrize("content", [b"rules: [", b"rules: [{tool: x}]", b"\xff", None])
    def test_a_bad_or_missing_file_keeps_the_rules_in_use(self, watched, content, caplog):
        self.config.unlink()
        if content is not None:
            self.config.write_bytes(content)
        for _ in range(3):
            watched.poll()
        assert caplog.text.count("the rules in use are kept") == 1
        assert values(self.rig, "rules_loaded") == [0]
        assert self.lose_a_span() == []


def test_a_service_that_names_each_agent_anew_leaves_the_others_their_series(caplog):
    rig = Rig(max_agents="6")
    for number in range(20):
        rig.send(trace(agent(0, 9, name=f"agent-{number}", service="noisy")))
        rig.wait(3)
    for name in "abc":
        rig.send(trace(agent(0, 9, name=name, service="shop")))
        rig.send(trace(agent(0, 9, name=f"more-{name}", service="noisy")))
        rig.wait(3)
    series = sorted(who[:2] for who in rig.pipeline.tally.agents)
    assert series[3:] == [("shop", "a"), ("shop", "b"), ("shop", "c")]
    assert (len(series), series[0]) == (6, ("noisy", "_other"))
    (said,) = caplog.messages
    assert "--max-agents" in said
    assert "'noisy'" in said


def test_what_is_held_back_is_counted_over_restarts(tmp_path):
    rig = Rig(tmp_path)
    rig.refuse()
    rig.send(trace(one_call(spanned=False)))
    rig.wait(90)
    rig.crash()
    assert values(rig, "held_back_total", tenant="", service_name="shop", cause="refused") == [1]
