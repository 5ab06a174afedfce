"""A trace that waits for a span is judged once, unless something that it depends on changes."""

import pytest

from spanguard.detector import evaluator
from spanguard.model.policy import Rule
from tests.support.rig import Rig
from tests.support.shapes import one_call, tool, trace


class Waiting:
    """A hop that holds a run which lacks its tool span, and has judged it once."""

    def __init__(self, monkeypatch) -> None:
        self.rig, self._judged = Rig(), []
        judge = evaluator.judge

        def counting(spans, logs, policy, lookups, **options):
            self._judged.append(lookups.trace_id)
            return judge(spans, logs, policy, lookups, **options)

        monkeypatch.setattr(evaluator, "judge", counting)
        # The service has shown a tool span before.
        self.rig.send(trace(one_call(call="c0")))
        self.rig.wait(5)
        spans = trace(one_call())
        self._trace_id = spans[0].span.trace_id
        self.absent = [sent for sent in spans if sent.span.name.startswith("execute_tool")]
        self.present = [sent for sent in spans if sent not in self.absent]
        self.rig.send(self.present)
        self.rig.wait(5)
        assert self.judgements == 1
        assert len(self.kept) == 1

    @property
    def judgements(self) -> int:
        return self._judged.count(self._trace_id)

    @property
    def kept(self) -> dict:
        return self.rig.pipeline.detector._evaluator.waiting


@pytest.fixture
def waiting(monkeypatch):
    waiting = Waiting(monkeypatch)
    yield waiting
    assert not waiting.kept


def test_the_judgement_stands_if_nothing_changes(waiting):
    waiting.rig.wait(40)
    assert waiting.judgements == 1
    assert waiting.rig.raised() == ["tool_span_lost"]
    assert waiting.rig.verdicts() == {"ok": 1, "violated": 1}


CHANGES = {
    "a late span": (lambda w: w.rig.send(w.absent), []),
    "a resent span": (lambda w: w.rig.send(w.present[:1]), ["tool_span_lost"]),
    "a gap": (lambda w: w.rig.refuse(), ["tool_span_unconfirmed"]),
    "a rule": (lambda w: w.rig.pipeline.detector.set_rules((Rule(exempt_tools=("*",)),)), []),
    "a span in another trace": (
        lambda w: w.rig.send(trace(tool(305, 500, "c1"))),
        ["tool_span_detached"],
    ),
}


@pytest.mark.parametrize(("change", "raised"), CHANGES.values(), ids=CHANGES)
def test_a_change_has_it_judged_again(waiting, change, raised):
    change(waiting)
    waiting.rig.wait(60)
    assert waiting.judgements > 1
    assert waiting.rig.raised() == raised


def test_a_trace_that_leaves_early_takes_its_judgement_along(waiting):
    pipeline = waiting.rig.pipeline
    assert pipeline.detector.release(0, pipeline.now) == len(waiting.present)
    assert not waiting.kept
    waiting.rig.wait(40)
    assert waiting.rig.raised() == ["tool_span_lost"]
