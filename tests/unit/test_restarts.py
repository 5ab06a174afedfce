"""A restart resumes from one consistent point."""

import pytest

from spanguard.detector import core
from spanguard.export.outcome import Answer, Outcome
from tests.support.rig import Rig
from tests.support.shapes import agent, one_call, span, tool, trace


def ids(spans):
    return sorted(getattr(sent, "span", sent).span_id for sent in spans)


def test_held_spans_survive_a_crash_and_are_judged_once(tmp_path):
    rig, spans = Rig(tmp_path), trace(one_call(spanned=False))
    rig.send(spans)
    for _ in range(3):
        rig.wait(20)
        rig.crash()
    rig.wait(50)
    assert (ids(rig.spans()), rig.raised(), rig.flow()) == (
        ids(spans),
        ["tool_span_lost"],
        (3, 3, 0),
    )


def test_replaying_part_of_a_trace_does_not_make_it_look_broken(tmp_path):
    rig, spans = Rig(tmp_path), trace(one_call())
    unfinished = trace(span("GET", 0, 9, span("query", 1, 5)))[:1]
    rig.send(spans[1:2])
    rig.send(spans[:1] + spans[2:] + unfinished)
    rig.wait(2.5)
    rig.crash()
    rig.wait(100)
    assert (rig.raised(), rig.verdicts(), rig.flow()) == ([], {"ok": 1}, (5, 5, 0))
    assert set(ids(rig.spans())) == set(ids(spans + unfinished))
    assert rig.pipeline.counts["spans_replayed"] == len(rig.spans()) - 5 == 3


def test_a_crash_between_delivery_and_checkpoint_counts_nothing_twice(tmp_path):
    rig = Rig(tmp_path)
    rig.send(trace(agent(0, 900, tool(5, 2000))))
    rig.wait(3, checkpoints=False)
    rig.crash()
    rig.wait(3)
    assert (rig.raised(), rig.verdicts(), rig.flow()) == (
        ["agent_truncated"],
        {"violated": 1},
        (2, 2, 0),
    )
    assert rig.spans()[:2] == rig.spans()[2:]


def test_a_clean_stop_sends_nothing_twice_and_decides_after_the_start(tmp_path):
    rig, healthy, broken = (
        Rig(tmp_path),
        trace(one_call()),
        trace(one_call(spanned=False, call="c2")),
    )
    rig.elapsed = 5000
    rig.send(healthy[:2] + broken)
    rig.restart()
    rig.send(healthy[2:])
    rig.wait(50)
    assert (ids(rig.spans()), rig.raised()) == (ids(healthy + broken), ["tool_span_lost"])
    assert rig.verdicts() == {"ok": 1, "violated": 1}


@pytest.mark.parametrize("stop", [Rig.crash, Rig.restart])
def test_time_spent_down_does_not_count_towards_grace(tmp_path, stop):
    rig, spans = Rig(tmp_path), trace(one_call())
    rig.elapsed = 5000
    rig.send(spans[:1] + spans[2:])
    rig.wait(25)
    stop(rig, down_for=600)
    rig.wait(25)
    rig.send(spans[1:2])
    rig.wait(50)
    assert (rig.raised(), rig.verdicts()) == ([], {"ok": 1})


def test_a_span_that_was_due_during_a_long_downtime_is_not_called_lost(tmp_path):
    rig = Rig(tmp_path)
    rig.wait(1)
    rig.crash(down_for=60)
    rig.send(trace(one_call(spanned=False)))
    rig.wait(50)
    assert rig.verdicts() == {"inconclusive/hop_trouble": 1}


def test_the_index_and_baselines_are_kept(tmp_path):
    rig = Rig(tmp_path)
    rig.elapsed = 5000
    for _ in range(30):
        rig.send(trace(agent(0, 100, calls=[])))
    rig.send(trace(span("worker", 300, 510, tool(305, 500, "c1"))))
    rig.wait(50)
    rig.crash()
    rig.send(trace(one_call(spanned=False)) + trace(agent(0, 900, calls=["c2"])))
    rig.wait(50)
    assert sorted(rig.raised()) == ["tool_span_detached", "tool_span_lost"]


def test_one_long_held_span_does_not_pin_its_request(tmp_path):
    rig = Rig(tmp_path)
    unfinished = trace(span("GET", 0, 9, span("query", 1, 5)))[:1]
    rig.send([*unfinished, *(sent for _ in range(99) for sent in trace(span("GET", 0, 9)))])
    rig.wait(15)
    assert [backlog.items for backlog in rig.spool.backlogs("inbox")] == [1]
    rig.crash()
    rig.wait(50)
    assert (len(rig.spans()), rig.flow(), rig.spool.backlogs("inbox")) == (100, (100, 100, 0), [])


def test_a_backlog_survives_a_crash(tmp_path):
    rig, spans = Rig(tmp_path), trace(one_call())
    healthy, rig.answer = rig.answer, lambda batch: Outcome(Answer.LATER)
    rig.send(spans)
    rig.wait(600)
    rig.crash()
    assert rig.flow() == (4, 0, 4)
    rig.answer = healthy
    rig.wait(1)
    assert (ids(rig.spans()), rig.flow()) == (ids(spans), (4, 4, 0))


def test_a_retry_after_the_collectors_longest_pause_is_not_called_lost(tmp_path):
    rig, spans = Rig(tmp_path), trace(one_call())
    rig.elapsed = 5000
    rig.send(spans[:1] + spans[2:])
    rig.wait(3)
    rig.crash()
    rig.wait(44.9)
    rig.send(spans[1:2])
    rig.wait(50)
    assert (rig.raised(), rig.verdicts()) == ([], {"ok": 1})


def test_a_slow_stop_counts_as_downtime(tmp_path):
    rig = Rig(tmp_path)
    rig.pipeline.close_intake()
    rig.wait(10)
    rig.restart()
    rig.send(trace(one_call(spanned=False)))
    rig.wait(50)
    assert rig.verdicts() == {"inconclusive/hop_trouble": 1}


@pytest.mark.parametrize(
    ("diverted", "verdict"), [("0", "violated"), ("15s", "inconclusive/hop_trouble")]
)
def test_the_gap_of_a_restart_is_longer_for_senders_that_go_round_the_hop(
    tmp_path, diverted, verdict
):
    rig = Rig(tmp_path, diverted_for=diverted)
    rig.elapsed = -11
    rig.wait(1)
    rig.crash(down_for=2)
    rig.send(trace(one_call(spanned=False)))
    rig.wait(100)
    assert rig.verdicts() == {verdict: 1}


@pytest.mark.parametrize(("later", "verdict"), [(44, "inconclusive/hop_trouble"), (46, "violated")])
def test_a_refusal_excuses_gaps_for_as_long_as_its_sender_may_pause(later, verdict):
    rig = Rig()
    rig.refuse()
    rig.wait(later)
    rig.send(trace(one_call(spanned=False)))
    rig.wait(50)
    assert rig.verdicts() == {verdict: 1}


def test_state_in_another_layout_is_a_gap_and_never_misread(tmp_path, monkeypatch):
    rig = Rig(tmp_path)
    *children, run = trace(one_call())
    rig.send(children)
    rig.wait(70)
    rig.restart()
    monkeypatch.setattr(core, "LAYOUT", b"another")
    rig.crash()
    assert not rig.gauge("remembered_traces")
    rig.send([run])
    rig.wait(70)
    assert (rig.verdicts(), rig.flow()) == ({"inconclusive/hop_trouble": 1}, (4, 4, 0))
