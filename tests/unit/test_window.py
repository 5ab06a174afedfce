"""When spans leave, how they are marked, and what late spans change. The clock is injected."""

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from spanguard.otlp.envelopes import unpack
from spanguard.otlp.tenants import Tenant
from tests.support.rig import Rig, marks
from tests.support.shapes import EPOCH, agent, call_id, chat, one_call, request, span, tool, trace

MINUTE = 60_000


def without(spans, name):
    return [sent for sent in spans if not sent.shape.name.startswith(name)]


def only(spans, name):
    return [sent for sent in spans if sent.shape.name.startswith(name)]


def test_a_whole_trace_leaves_in_one_batch_after_settle_byte_for_byte():
    rig, spans = Rig(), trace(span("GET", 0, 910, one_call()))
    spans[0].span.MergeFromString(b"\xf8\x07\x01")
    for sent in spans:
        rig.send([sent])
    rig.wait(1.9)
    assert rig.delivered == []
    rig.wait(0.5)
    [(_, body)] = rig.delivered
    assert unpack(body) == unpack(request(spans))
    assert (rig.verdicts(), rig.flow()) == ({"ok": 1}, (5, 5, 0))


def test_a_plain_trace_waits_for_its_root_up_to_grace():
    rig = Rig()
    rig.send(trace(span("GET", 0, 9, span("query", 1, 5)))[:1])
    rig.wait(29)
    assert rig.spans() == []
    rig.wait(2)
    assert len(rig.spans()) == 1


def test_no_span_waits_longer_than_max_hold():
    rig, spans = Rig(), trace(agent(0, 9000, *(tool(n, n + 1) for n in range(80))))
    for sent in spans[:61]:
        rig.send([sent])
        rig.wait(1)
    assert spans[0].span in rig.spans()


def test_an_absence_waits_for_grace_and_then_marks_the_run():
    rig = Rig()
    rig.send(trace(one_call(spanned=False)))
    rig.wait(29)
    assert (rig.spans(), rig.raised()) == ([], [])
    rig.wait(2)
    assert rig.marks() == {
        "invoke_agent planner": {
            "spanguard.findings": ["tool_span_lost"],
            "spanguard.verdict": "violated",
            "spanguard.lost_call_ids": [call_id("c1")],
            "spanguard.unaccounted_time_ms": 215.0,
        }
    }
    assert rig.verdicts() == {"violated": 1}


def test_a_span_that_comes_within_grace_is_simply_on_time():
    rig, spans = Rig(), trace(one_call())
    rig.send(without(spans, "execute_tool"))
    rig.wait(20)
    rig.send(only(spans, "execute_tool"))
    rig.wait(2.5)
    assert (len(rig.spans()), rig.marks(), rig.raised(), rig.verdicts()) == (4, {}, [], {"ok": 1})


def test_an_overrun_marks_the_run_and_the_tool_and_changes_nothing_else():
    rig, spans = Rig(), trace(agent(0, 900, tool(5, 2000)))
    rig.send(spans)
    rig.wait(3)
    assert rig.marks() == {
        "invoke_agent planner": {
            "spanguard.findings": ["agent_truncated"],
            "spanguard.verdict": "violated",
            "gen_ai.agent.truncated": True,
        },
        "execute_tool search": {"spanguard.findings": ["agent_truncated"]},
    }
    for sent, left in zip(spans, rig.spans(), strict=True):
        del left.attributes[len(sent.span.attributes) :]
        events = [(event.name, event.time_unix_nano) for event in left.events]
        assert events == [("spanguard.agent_truncated", EPOCH + 2000 * 10**6)] * (
            not left.parent_span_id
        )
        del left.events[:]
        assert left == sent.span


def test_a_second_hop_adds_nothing_and_still_finds_the_error():
    run = one_call(spanned=False, tokens=(1, 1))
    run.children = (*run.children, tool(600, 2000, name="slow"))
    first, second = Rig(), Rig()
    first.send(trace(run))
    first.wait(40)
    for _, body in first.delivered:
        second.send(body)
    second.wait(40)
    assert second.spans() == first.spans()
    assert {f.severity for f in second.open_findings()} == {"error"}


def test_a_late_span_leaves_at_once_resolves_its_finding_and_is_no_new_run():
    rig, spans = Rig(), trace(one_call())
    rig.send(without(spans, "execute_tool"))
    rig.wait(600)
    rig.send(only(spans, "execute_tool"))
    rig.wait(0.3)
    assert len(rig.spans()) == 4
    assert (rig.resolved(), rig.verdicts()) == ([("tool_span_lost", "late_span")], {"violated": 1})


def test_a_late_span_carries_the_mark_that_its_run_could_not():
    rig, spans = Rig(), trace(agent(0, 900, tool(5, 90_000)))
    rig.send(spans[:1])
    rig.wait(90)
    rig.send(spans[1:])
    rig.wait(0.3)
    assert rig.marks() == {"execute_tool search": {"spanguard.findings": ["agent_truncated"]}}


@pytest.mark.parametrize("lone_first", [True, False])
@pytest.mark.parametrize("apart", [1, 300])
def test_a_detached_span_is_one_open_finding_whichever_half_comes_first(lone_first, apart):
    rig, halves = Rig(), [trace(one_call(spanned=False)), trace(tool(305, 500, "c1"))]
    for half in halves[:: -1 if lone_first else 1]:
        rig.send(half)
        rig.wait(apart)
    rig.wait(60)
    assert [finding.kind for finding in rig.open_findings()] == ["tool_span_detached"]
    assert [by for _, by in rig.resolved()] == ["reclassified"] * (apart > 30)


def test_a_resent_span_is_forwarded_again_and_checked_once():
    rig, spans = Rig(), trace(one_call(spanned=False))
    for _ in range(2):
        rig.send(spans)
        rig.wait(40)
    assert (len(rig.spans()), rig.raised()) == (6, ["tool_span_lost"])
    assert rig.verdicts() == {"violated": 1}


@pytest.mark.parametrize(("dropped", "verdict"), [(None, "ok"), (7, "violated")])
def test_a_run_of_45_minutes_whose_agent_span_comes_last(dropped, verdict):
    children = []
    for n in range(15):
        at, call, earlier = n * 3 * MINUTE, f"call_{n:024x}", [f"call_{n - 1:024x}"] * (n > 0)
        children.append(chat(at + 5, at + 2000, calls=[call] * (n < 14), gets=earlier))
        children += [tool(at + 2005, at + 3 * MINUTE, call)] * (n not in (14, dropped))
    rig, clock = Rig(), 0
    for sent in trace(agent(0, 45 * MINUTE, *children)):
        rig.wait((sent.shape.end - clock) / 1000)
        assert rig.verdicts() == {}
        clock = sent.shape.end
        rig.send([sent])
    rig.wait(31)
    assert rig.verdicts() == {verdict: 1}
    lost = marks(rig.spans()[-1]).get("spanguard.lost_call_ids")
    assert lost == (dropped and [f"call_{dropped:024x}"])


def test_a_background_run_does_not_miss_the_request_span_that_left_before_it():
    rig, spans = Rig(), trace(span("POST", 0, 3, one_call()))
    rig.send(only(spans, "POST"))
    rig.wait(120)
    rig.send(without(spans, "POST"))
    rig.wait_for_good()
    assert (rig.raised(), rig.verdicts()) == ([], {"ok": 1})


def test_a_run_that_outlasts_the_memory_of_its_start_is_not_blamed():
    rig = Rig(remember="10m")
    for n in range(30):
        rig.send(trace(agent(0, 100 + n, calls=[])))
    spans = trace(agent(0, 40 * MINUTE, tool(5, 500, "c1"), calls=["c1"]))
    rig.send(spans[:1])
    rig.wait(1500)
    rig.wait(900)
    rig.send(spans[1:])
    rig.wait(60)
    assert "tool_span_lost" not in rig.raised()
    assert rig.verdicts()["inconclusive/hop_trouble"] == 1


def test_tenants_share_no_trace_and_no_batch():
    rig, spans = Rig(), trace(one_call())
    rig.send(without(spans, "execute_tool"), Tenant("a", (("x-scope-orgid", "a"),)))
    rig.send(only(spans, "execute_tool"), Tenant("b", (("x-scope-orgid", "b"),)))
    rig.wait(40)
    assert [(f.kind, f.tenant) for f in rig.open_findings()] == [("tool_span_lost", "a")]
    assert sorted(queue.tenant.name for queue, _ in rig.delivered) == ["a", "b"]


def test_a_refusal_makes_an_absence_inconclusive():
    rig = Rig()
    rig.send(trace(one_call(spanned=False)))
    rig.refuse()
    rig.wait(100)
    assert (rig.marks(), rig.verdicts()) == ({}, {"inconclusive/hop_trouble": 1})
    rig.send(trace(one_call(spanned=False, call="c2")))
    rig.wait(40)
    assert rig.raised() == ["tool_span_unconfirmed", "tool_span_lost"]


def test_a_later_gap_does_not_undo_a_finding():
    rig, spans = Rig(), trace(one_call(spanned=False))
    rig.send(spans)
    rig.wait(40)
    rig.refuse()
    rig.send(spans)
    rig.wait(40)
    assert (rig.raised(), rig.resolved()) == (["tool_span_lost"], [])


def test_spans_that_leave_early_keep_their_summaries():
    rig, spans = Rig(), trace(one_call())
    for sent in spans:
        rig.send([sent])
        rig.pipeline.shed(0)
    rig.wait(40)
    assert (len(rig.spans()), rig.raised(), rig.verdicts()) == (4, [], {"ok": 1})


def test_spans_that_are_forgotten_early_make_the_run_inconclusive():
    rig, spans = Rig(), trace(one_call())
    rig.send(only(spans, "execute_tool"))
    rig.wait(40)
    rig.pipeline.detector.trim(rig.pipeline.now, 0, 0)
    rig.send(without(spans, "execute_tool"))
    rig.wait(40)
    assert (rig.marks(), rig.verdicts()) == ({}, {"inconclusive/hop_trouble": 1})


@pytest.mark.parametrize("where", ["detector.evaluator.judge", "dialects.reader.read_span"])
def test_an_exception_in_a_check_forwards_the_trace_unmarked(monkeypatch, caplog, where):
    def broken(*arguments, **options):
        raise ValueError("A private question")

    monkeypatch.setattr(f"spanguard.{where}", broken)
    rig = Rig()
    rig.send(trace(one_call(spanned=False)))
    rig.wait(40)
    assert (len(rig.spans()), rig.marks(), rig.raised()) == (3, {}, [])
    assert rig.pipeline.counts["check_failures"] > 0
    assert "ValueError" in caplog.text
    assert "private" not in caplog.text
    if where.endswith("judge"):
        assert rig.verdicts() == {"inconclusive/check_failed": 1}


@pytest.mark.parametrize("trace_id", [b"", bytes(16)])
def test_spans_without_a_trace_id_are_forwarded_and_never_grouped(trace_id):
    rig, spans = Rig(), trace(one_call(spanned=False))
    for sent in spans:
        sent.span.trace_id = trace_id
    rig.send(spans)
    rig.wait(0.3)
    assert (rig.spans(), rig.verdicts()) == (
        [Span.FromString(s.span.SerializeToString()) for s in spans],
        {},
    )


def test_both_halves_of_a_detached_call_are_marked():
    rig = Rig()
    rig.send(trace(one_call(spanned=False)) + trace(tool(305, 500, "c1")))
    rig.wait(40)
    assert [m["spanguard.findings"] for m in rig.marks().values()] == [["tool_span_detached"]] * 2


@pytest.mark.parametrize(("grace", "delay"), [("30s", 29.5), ("2s", 0)])
def test_a_tool_span_elsewhere_that_arrives_within_grace_is_never_first_called_lost_or_orphaned(
    grace, delay
):
    rig = Rig(grace=grace)
    run, lone = trace(one_call(spanned=False)), trace(tool(305, 500, "c1"))
    rig.send(run if delay else lone)
    rig.wait(delay)
    rig.send(lone if delay else run)
    rig.wait(60)
    assert rig.raised() == ["tool_span_detached"]


def test_one_tenants_refusals_hold_nothing_back_from_another():
    rig = Rig()
    for name in "ab":
        rig.send(trace(one_call(spanned=False)), Tenant(name, (("x-scope-orgid", name),)))
    rig.refuse("a")
    rig.wait(40)
    found = sorted((finding.tenant, finding.kind) for finding in rig.open_findings())
    assert found == [("a", "tool_span_unconfirmed"), ("b", "tool_span_lost")]
