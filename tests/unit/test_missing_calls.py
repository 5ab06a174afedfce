"""What the loss alerts count, and the call ids that they quote."""

import pytest

from spanguard.metrics.missing import MAX_ID_LENGTH, RECENT_SECONDS, REFRESH_SECONDS, SAMPLE_SIZE
from tests.support.rig import Rig
from tests.support.shapes import EPOCH, agent, call_id, chat, one_call, tool, trace


def counted(rig):
    counts = rig.counts()
    return counts.missing, counts.missing_resolved


def sample(rig):
    rig.counts().sample.refresh(EPOCH / 1e9 + rig.elapsed)
    return rig.counts().sample.shown_ids() or None


def traced(*arguments, **settings):
    """A hop that has seen the agent trace a tool, so that its losses page."""
    rig = Rig(*arguments, **settings)
    rig.send(trace(one_call(call="c0")))
    return rig


def lose(rig, *calls):
    for call in calls:
        rig.send(trace(one_call(spanned=False, call=call)))
    rig.wait(40)


def test_a_late_span_takes_its_call_out_of_the_count_and_the_sample():
    rig = traced()
    spans = trace(one_call())
    late = [sent for sent in spans if sent.span.name.startswith("execute_tool")]
    rig.send([sent for sent in spans if sent not in late])
    rig.wait(40)
    assert (counted(rig), sample(rig)) == ((1, 0), [call_id("c1")])
    rig.send(late)
    rig.wait(5)
    assert (counted(rig), sample(rig)) == ((1, 1), None)


@pytest.mark.parametrize(
    ("severity", "expected"),
    [
        ({}, (2, 1)),
        ({"tool_span_lost": "warning"}, (1, 0)),
        ({"tool_span_detached": "warning"}, (1, 1)),
        ({"tool_span_lost": "off", "tool_span_detached": "off"}, (0, 0)),
    ],
)
def test_a_lost_call_that_turns_out_detached_is_open_only_as_an_error(severity, expected):
    rig = traced(rules=[{"severity": severity}])
    lose(rig, "c1")
    rig.send(trace(tool(305, 500, "c1")))
    rig.wait(80)
    assert counted(rig) == expected


@pytest.mark.parametrize("apart", [0, 120])
def test_a_detached_call_with_content_off_counts_against_its_agent(apart):
    rig = Rig()
    rig.send(trace(tool(305, 500, "c1")))
    rig.wait(apart)
    blind = chat(5, 300, calls=["c1"], content=False), chat(505, 895, content=False)
    rig.send(trace(agent(0, 900, *blind)))
    rig.wait(80)
    assert [(f.kind, f.agent) for f in rig.open_findings()] == [("tool_span_orphaned", "planner")]
    assert (counted(rig), sample(rig)) == ((1, 0), [call_id("c1")])


def test_an_ingest_gap_lowers_no_coverage():
    rig = Rig()
    rig.send(trace(one_call(spanned=False)))
    rig.refuse()
    rig.wait(40)
    assert rig.verdicts() == {"inconclusive/hop_trouble": 1}
    assert (counted(rig), rig.counts().uncovered_turns) == ((0, 0), 0)


def test_the_sample_holds_still_between_refreshes_and_goes_when_nothing_is_recent():
    rig = traced()
    lose(rig, "call_first_0123456789")
    assert sample(rig) == ["call_first_0123456789"]
    flood = [f"call_flood_0123456789_{number}" for number in range(50)]
    lose(rig, *flood)
    assert sample(rig) == ["call_first_0123456789"]
    rig.wait(REFRESH_SECONDS)
    assert len(sample(rig)) == SAMPLE_SIZE
    assert set(sample(rig)) < set(flood)
    rig.elapsed += RECENT_SECONDS
    assert sample(rig) is None


def test_the_sample_is_plain_and_short_and_survives_a_restart(tmp_path):
    rig = traced(tmp_path)
    lose(rig, '<b>@all {{"é"}}\n' + "x" * 100)
    since = rig.counts().since
    rig.restart()
    assert sample(rig) == ["?b??all?????????".ljust(MAX_ID_LENGTH, "x")]
    assert rig.counts().since == since > 0
