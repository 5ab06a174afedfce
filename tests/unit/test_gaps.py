"""What the hop may itself have missed is inconclusive, for just those that it concerns."""

import random
from collections import Counter

import pytest

from spanguard.detector import Gap
from spanguard.otlp.tenants import Tenant
from tests.support.fleet import Fleet
from tests.support.rig import Rig, kinds, reports
from tests.support.shapes import agent, chat, new_id, one_call, span, tool, trace

LOST, UNCONFIRMED, IN_GAP = "tool_span_lost", "tool_span_unconfirmed", "inconclusive/hop_trouble"


def tenant(name):
    return Tenant(name, (("x-scope-orgid", name),))


def lossy(at=0.0, **options):
    call = f"call_{new_id(12).hex()}"
    turns = chat(at + 5, at + 300, calls=[call]), chat(at + 505, at + 895, gets=[call])
    return trace(agent(at, at + 900, *turns, **options))


def tail_of_a_run():
    """The first turn and the tool of a healthy run went to wherever its service sent before."""
    last = chat(4000, 4900, gets=["c1"], tokens=(20, 5))
    return trace(agent(0, 5000, last, tokens=(30, 9), attributes={"gen_ai.conversation.id": "c"}))


class TestTheFirstStart:
    def test_a_run_that_was_under_way_is_inconclusive_and_unmarked(self, caplog):
        rig = Rig(started=3)
        rig.send(tail_of_a_run() + lossy(2500))
        rig.wait(40)
        assert (rig.verdicts(), rig.marks()) == ({IN_GAP: 2}, {})
        assert set(rig.raised()) == {UNCONFIRMED}
        assert rig.pipeline.tally.held_back == {("", "shop", "first_start"): 2}
        (said,) = caplog.messages
        assert "service 'shop' are held back (first_start)" in said

    @pytest.mark.parametrize("at", [-3_600_000, 3100])
    def test_an_old_capture_and_a_new_run_are_judged(self, at):
        rig = Rig(started=3)
        rig.send(lossy(at))
        rig.wait(40)
        assert rig.raised() == [LOST]

    def test_a_service_that_is_switched_over_later(self):
        rig = Rig()
        rig.elapsed = 5
        rig.send(trace(agent(0, 5000, calls=["c1"], answers=["c1"])))
        for n in range(30):
            rig.send(trace(agent(6000, 6100 + n, calls=[])))
        rig.send(trace(agent(7000, 12_000, calls=["c2"], answers=["c2"])))
        rig.wait(40)
        assert rig.verdicts() == {"ok": 30, IN_GAP: 1, "violated": 1}

    def test_its_tokens_are_not_called_wrong(self):
        rig = Rig()
        rig.elapsed = 5
        rig.send(tail_of_a_run())
        rig.wait(40)
        assert (rig.verdicts(), rig.marks()) == ({IN_GAP: 1}, {})

    def test_neither_other_new_services_nor_a_wrong_clock_widen_the_gap(self):
        rig = Rig()
        rig.elapsed = -1
        rig.send(trace(agent(10**6, 10**6 + 1)))
        rig.elapsed = 5
        for number in range(100):
            rig.send(trace(agent(0, 5000, service=f"new-{number}")))
        rig.send(tail_of_a_run())
        rig.wait(40)
        assert "model_span_lost" in rig.raised()


@pytest.mark.parametrize("down_for", [2, 4])
def test_a_short_clean_restart_covers_the_senders_wait(tmp_path, down_for):
    rig = Rig(tmp_path)
    rig.restart(down_for=down_for)
    for second in (-5, 2, 2 * down_for, 30):
        rig.send(lossy(second * 1000))
    rig.wait(60)
    assert rig.verdicts() == {IN_GAP: 3, "violated": 1}


def test_refused_logs_concern_only_runs_without_messages():
    rig = Rig()
    rig.refuse(signal="logs")
    rig.send(lossy() + trace(agent(0, 900, chat(5, 300, content=False))))
    rig.wait(90)
    assert rig.verdicts() == {"violated": 1, IN_GAP: 1}


def test_many_refused_tenants_concern_no_other(tmp_path):
    rig = Rig(tmp_path)
    rig.elapsed = 5000
    for number in range(300):
        rig.refuse(f"t{number}")
    rig.restart()
    for name in ("accepted", "t299"):
        rig.send(lossy(), tenant(name))
    rig.wait(90)
    assert {f.tenant: f.kind for f in rig.open_findings()} == {
        "accepted": LOST,
        "t299": UNCONFIRMED,
    }


def test_in_a_fleet_a_refusal_concerns_that_tenant_on_every_replica(tmp_path):
    a, b = fleet = Fleet(tmp_path, 2)
    for name in ("accepted", "refused"):
        a.send(lossy(), tenant(name))
    for _ in range(6):
        b.refuse("refused")
        fleet.wait(4)
    found = {finding.tenant: finding.kind for finding in fleet.open_findings()}
    assert found == {"accepted": LOST, "refused": UNCONFIRMED}


class TestEviction:
    @pytest.fixture
    def flooded(self):
        """A tool server with untraced callers has filled the index."""
        rig = Rig(memory_limit="192MiB")
        rig.elapsed = 5000
        spans = [
            s for _ in range(4000) for s in trace(tool(305, 500, name="search", service="tools"))
        ]
        rig.send(spans, tenant("a"))
        rig.wait(5)
        return rig

    @pytest.mark.parametrize(
        ("name", "service", "kind"),
        [("b", "tools", LOST), ("a", "shop", LOST), ("a", "tools", UNCONFIRMED)],
    )
    def test_it_concerns_only_calls_that_the_spans_could_have_covered(
        self, flooded, name, service, kind
    ):
        run = lossy()
        for sent in run:
            sent.shape.service, sent.shape.instance = service, "another"
        flooded.send(run, tenant(name))
        for _ in range(40):
            flooded.send(trace(tool(305, 500, service="tools")), tenant("a"))
            flooded.wait(1)
        assert flooded.raised() == [kind]

    def test_forgotten_traces_concern_no_trace_that_was_not_seen_before(self):
        rig = Rig()
        rig.send(trace(one_call()))
        rig.wait(5)
        rig.pipeline.detector.trim(rig.pipeline.now, 0, 0)
        rig.send(lossy())
        rig.wait(40)
        assert rig.raised() == [LOST]


class TestSampledLinks:
    @pytest.mark.parametrize("link_on", ["run", "tool"])
    def test_a_tool_in_a_trace_that_is_sampled_apart_is_never_lost(self, link_on):
        rig, sampler, kept = Rig(), random.Random(0), []
        for _ in range(200):
            call, ids = f"call_{new_id(12).hex()}", (new_id(16), new_id(16))
            to_run, to_tool = ([{"trace_id": i, "span_id": new_id(8)}] for i in ids)
            run = one_call(spanned=False, call=f"{call}:search", links=to_tool * (link_on == "run"))
            called = tool(305, 500, call, links=to_run * (link_on == "tool"))
            for shape, trace_id in zip((run, called), ids, strict=True):
                if sampler.random() < 0.25:
                    kept.append(trace(shape, trace_id=trace_id))
                    rig.send(kept[-1])
        rig.wait(40)
        assert Counter(rig.raised()).keys() - {"tool_span_orphaned"} == {UNCONFIRMED}
        assert LOST not in kinds(*kept)

    def test_a_link_to_a_trace_that_came_excuses_nothing(self):
        rig, other = Rig(), trace(one_call(call="c2"))
        link = {"trace_id": other[0].span.trace_id, "span_id": new_id(8)}
        rig.send(run := lossy(links=[link]))
        rig.wait(40)
        rig.send(other)
        rig.wait(40)
        assert [f.kind for f in rig.open_findings()] == kinds(run, other) == [LOST]


@pytest.mark.parametrize(("flags", "found"), [(0x300, []), (0x100, ["agent_truncated"])])
def test_a_remote_parent_gets_the_allowance_between_processes(flags, found):
    assert kinds(trace(agent(0, 900, span("POST", 5, 920, tool(6, 920), flags=flags)))) == found


def test_check_and_the_hop_learn_no_baseline_from_runs_with_mixed_sampling():
    def idle(n):
        return trace(
            agent(
                0, 100 + n, span("x", 1, 2, trace_state="ot=th:c"), calls=[], trace_state="ot=th:8"
            )
        )

    traces = [*map(idle, range(30)), trace(agent(0, 900, calls=["c1"]))]
    rig = Rig()
    rig.elapsed = 5000
    for spans in traces:
        rig.send(spans)
    rig.wait(40)
    offline = [finding for judged in reports(*traces) for finding in judged.raised]
    assert [f.evidence["rule"] for f in rig.open_findings() + offline] == ["no_baseline"] * 2


def test_gaps_are_bounded_and_never_shrink():
    rig = Rig()
    for number in range(500):
        rig.pipeline.note_gap(Gap("stall", number * 10**11, number * 10**11 + 1))
    gaps = rig.pipeline.detector._evaluator.gaps
    assert len(gaps.all()) <= 64
    assert all(gaps.find("", "traces", "", n * 10**11, n * 10**11, "") for n in range(500))


def test_in_a_fleet_a_linked_run_on_another_replica_is_no_sign_of_sampling(tmp_path):
    a, b = fleet = Fleet(tmp_path, 2)
    for _ in range(10):
        call = f"call_{new_id(12).hex()}"
        a.send(run := trace(one_call(spanned=False, call=call)))
        link = {"trace_id": run[0].span.trace_id, "span_id": run[0].span.span_id}
        b.send(trace(tool(305, 500, call, links=[link])))
    b.send(lossy())
    fleet.wait(20)
    assert fleet.raised() == [LOST]
