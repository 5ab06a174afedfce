"""A trace of many runs is judged run by run, as `check` judges it whole."""

import random

import pytest

from spanguard.detector import evaluator
from tests.support.rig import Rig, findings, reports
from tests.support.shapes import agent, chat, missing, new_id, span, step, tool, trace


def run(at, *, lose=False, make=agent, call=None):
    call = call or f"call_{new_id(12).hex()}"
    turns = chat(at + 5, at + 300, calls=[call]), chat(at + 505, at + 895, gets=[call])
    tools = [] if lose else [tool(at + 305, at + 500, call, span("query", at + 310, at + 320))]
    return make(at, at + 900, *turns, *tools)


HEADS = {
    "missing parent": lambda runs, end: [missing(*runs)],
    "root": lambda runs, end: [span("session", 0, end, *runs)],
    "agent": lambda runs, end: [agent(0, end, *runs, name="conversation")],
    "no parent": lambda runs, end: runs,
    "a span for each turn": lambda runs, end: [
        missing(*(span("turn", r.start, r.end, r) for r in runs))
    ],
}


@pytest.fixture
def judged_spans(monkeypatch):
    sizes, judge = [], evaluator.judge
    monkeypatch.setattr(
        evaluator, "judge", lambda spans, *a, **k: sizes.append(len(spans)) or judge(spans, *a, **k)
    )
    return sizes


@pytest.mark.parametrize("head", HEADS)
def test_a_new_run_costs_no_more_than_its_own_spans(head, judged_spans):
    spans = trace(*HEADS[head]([run(n * 1000) for n in range(300)], 300_000))
    rig = Rig()
    heads = [sent for sent in spans if sent.shape.end == 300_000]
    rig.send(heads + spans[:1200])
    rig.wait(70)
    judged_spans.clear()
    for start in range(1200, len(spans) - len(heads), 6):
        rig.send(spans[start : start + 6])
        rig.wait(3)
    rig.wait(70)
    assert (rig.verdicts(), rig.raised()) == ({"ok": 300}, [])
    assert max(judged_spans) < 20


def test_a_model_span_beside_the_runs_does_not_tie_them_together(judged_spans):
    spans = trace(missing(chat(0, 1), *(run(n * 1000) for n in range(1, 100))))
    rig = Rig()
    for part in (spans[:-5], spans[-5:]):
        judged_spans.clear()
        rig.send(part)
        rig.wait(70)
    assert (rig.verdicts(), max(judged_spans) < 20) == ({"ok": 99}, True)


def test_every_one_of_ten_thousand_runs_gets_its_verdict():
    spans = trace(missing(*(run(n * 1000, lose=n % 100 == 7) for n in range(10_000))))
    rig = Rig()
    for start in range(0, len(spans), 512):
        rig.send(spans[start : start + 512])
        rig.wait(0.1)
    rig.wait(70)
    assert rig.verdicts() == {"ok": 9900, "violated": 100}
    assert rig.flow() == (len(spans), len(spans), 0)


def varied(rng, at, head):
    """Runs of every sort that refers to a span outside itself."""
    call = f"call_{new_id(12).hex()}"
    inner = run(at + 310, lose=rng.random() < 0.3)
    delegating = (
        chat(at + 5, at + 300, calls=[f"{call}:planner"]),
        chat(at + 1300, at + 1400, gets=[call]),
    )
    # Under an agent, this tool span would make the whole trace one run.
    beside = [] if head == "agent" else [tool(at + 305, at + 500, call)]
    return rng.choice(
        [
            [run(at)],
            [run(at)],
            [run(at, lose=True)],
            [
                agent(
                    at,
                    at + 400,
                    chat(at + 5, at + 300, calls=[call]),
                    tool(at + 305, at + 700, call),
                )
            ],
            [agent(at, at + 1500, *delegating, inner)],
            [
                agent(
                    at,
                    at + 1500,
                    *delegating,
                    tool(at + 305, at + 1250, call, inner, name="planner"),
                )
            ],
            [
                run(at, lose=True, call=call),
                agent(at + 950, at + 1200, tool(at + 960, at + 1100, call)),
            ],
            [span("turn", at, at + 950, run(at))],
            [span("turn", at, at + 950, run(at, lose=True, call=call), *beside)],
            [span("audio", at, at + 10), agent(at, at + 900, step(at + 1, at + 899, run(at + 2)))],
        ]
    )


def serious(found):
    """A missing parent is reported on whichever of its children was decided first."""
    named = ((f, f.evidence.get("missing_span_id", f.id)) for f in found)
    return sorted((f.kind, name) for f, name in named if f.severity != "info")


@pytest.mark.parametrize("seed", range(24))
def test_late_spans_resent_spans_and_restarts_end_in_the_findings_of_check(seed, tmp_path):
    rng = random.Random(seed)
    head = rng.choice(["missing parent", "root", "agent"])
    runs = [shape for n in range(60) for shape in varied(rng, n * 2000, head)]
    spans = trace(*HEADS[head](runs, 130_000))
    lost = [sent for sent in spans if sent.shape.name == "chat model" and rng.random() < 0.02]
    elsewhere = [trace(tool(s.shape.end + 5, s.shape.end + 100, "c1")) for s in lost[:1]]
    late = rng.sample(spans, 12)
    order = [sent for sent in spans if not any(sent is other for other in late)]
    for sent in late + rng.sample(spans, 12):
        order.insert(rng.randint(min(spans.index(sent), len(order)), len(order)), sent)
    rig = Rig(tmp_path)
    rig.elapsed = 10**6
    while order:
        size = rng.randint(1, 20)
        rig.send(list({id(sent): sent for sent in order[:size]}.values()))
        del order[:size]
        rig.wait(rng.choice((0, 0, 3, 3, 3, 45)))
        if rng.random() < 0.1:
            rng.choice((rig.crash, rig.restart))()
    for other in elsewhere:
        rig.send(other)
    assert rig.pipeline.detector._evaluator.store._archive_keys
    rig.wait_for_good()
    assert serious(rig.open_findings()) == serious(findings(spans, *elsewhere))
    assert rig.pipeline.counts["check_failures"] == 0
    assert sum(rig.verdicts().values()) >= sum(len(judged.verdicts) for judged in reports(spans))


def test_a_tool_span_in_another_trace_reclassifies_an_archived_runs_finding():
    rig, call = Rig(), f"call_{new_id(12).hex()}"
    rig.send(trace(missing(run(0, lose=True, call=call), *(run(n * 1000) for n in range(1, 40)))))
    rig.wait(70)
    rig.send(trace(tool(305, 500, call)))
    rig.wait(70)
    assert [finding.kind for finding in rig.open_findings()] == ["tool_span_detached"]
