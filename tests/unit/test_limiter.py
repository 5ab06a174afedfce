"""Under pressure spans leave early, and then senders are refused, within the limits."""

import asyncio
import math
import random
from contextlib import closing, suppress
from types import SimpleNamespace

import psutil
import pytest

from spanguard.detector.timers import TimerQueue, Trace
from spanguard.export.outcome import Answer, Outcome
from spanguard.otlp.errors import TooLarge, Unavailable
from spanguard.otlp.signals import LOGS, TRACES
from spanguard.otlp.tenants import NO_TENANT, tenant_of
from spanguard.receive.admission import MAX_WAIT, TURN, AdmissionQueue
from spanguard.server.budget import MIB
from spanguard.server.limiter import ResourceLimiter
from spanguard.spool.folder import Folder
from tests.support.rig import Rig
from tests.support.shapes import chat, missing, one_call, request, span, trace

# The inbox is compressed, so only noise takes up its own size.
NOISE = random.Random(0)


@pytest.fixture
def memory(monkeypatch):
    """What the process reports as resident."""
    reported = SimpleNamespace(rss=100 * MIB)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda process: reported)
    return reported


@pytest.fixture
def hop(tmp_path, memory):
    with closing(Folder(str(tmp_path))) as folder:
        rig = Rig(tmp_path, disk_limit="16MiB")
        yield rig, ResourceLimiter(rig.pipeline, folder, max_tenants=3)


def tenant(name):
    return tenant_of(("x-scope-orgid",), {"x-scope-orgid": name})


def heavy(size, *, orphan=False):
    shape = span("GET", 0, 9, attributes={"noise": NOISE.randbytes(size)})
    return request(trace(missing(shape) if orphan else shape))


def offer(rig, limiter, body, who=NO_TENANT):
    limiter.check(TRACES, who, len(body), 4 * len(body))
    limiter.took(len(body))
    rig.send(body, who)


def fill(rig, limiter, size, who=NO_TENANT, pause=0.3, orphan=False):
    """Offer spans for a while. Return how many were taken, and the folder's greatest size."""
    taken = peak = 0
    for _ in range(40):
        with suppress(Unavailable):
            for _ in range(1 + 400_000 // size):
                offer(rig, limiter, heavy(size, orphan=orphan), who)
                taken += 1
        rig.wait(pause)
        limiter.measure()
        peak = max(peak, sum(limiter.folder.sizes()))
    return taken, peak


@pytest.mark.parametrize("size", [33_000, 300_000, 4_000_000])
@pytest.mark.parametrize("orphan", [False, True])
def test_an_outage_fills_the_disk_up_to_its_limit_and_the_room_comes_back(hop, size, orphan):
    rig, limiter = hop
    healthy, rig.answer = rig.answer, lambda batch: Outcome(Answer.LATER)
    taken, peak = fill(rig, limiter, size, orphan=orphan)
    assert 4_000_000 <= taken * size < peak <= 16 * MIB
    with pytest.raises(Unavailable, match="--disk-limit"):
        offer(rig, limiter, heavy(max(size, 1_000_000)))
    rig.answer = healthy
    for _ in range(100):
        rig.wait(1)
        limiter.measure()
    assert rig.flow() == (taken, taken, 0)
    assert limiter.disk_free > 12 * MIB
    assert sum(limiter.folder.sizes()) < 4 * MIB


def test_on_a_small_disk_spans_leave_early_before_any_is_refused(hop):
    rig, limiter = hop
    taken, _ = fill(rig, limiter, 300_000, orphan=True)
    assert taken == 80
    assert rig.pipeline.counts["spans_left_early"]


def test_one_stuck_tenant_leaves_room_for_the_others(hop):
    rig, limiter = hop
    rig.answer = lambda batch: Outcome(Answer.LATER)
    fill(rig, limiter, 100_000, tenant("stuck"), pause=3)
    with pytest.raises(Unavailable):
        offer(rig, limiter, heavy(100), tenant("stuck"))
    offer(rig, limiter, heavy(500_000), tenant("other"))


def test_a_volume_that_is_smaller_than_the_limit_is_the_limit(hop, monkeypatch):
    rig, limiter = hop
    monkeypatch.setattr(limiter.folder, "free", lambda: 4 * MIB - sum(limiter.folder.sizes()))
    limiter.measure()
    rig.answer = lambda batch: Outcome(Answer.LATER)
    taken, peak = fill(rig, limiter, 100_000)
    assert (taken > 20, peak <= 4 * MIB) == (True, True)
    with pytest.raises(Unavailable, match="the volume is full"):
        offer(rig, limiter, heavy(200_000))


@pytest.mark.parametrize(
    ("size", "parsing", "limit"), [(6 * MIB, 0, "--disk-limit"), (1, 385 * MIB, "--memory-limit")]
)
def test_a_request_that_can_never_fit_is_not_worth_a_retry(hop, size, parsing, limit):
    with pytest.raises(TooLarge, match=limit):
        hop[1].check(TRACES, NO_TENANT, size, parsing)


def test_near_the_memory_limit_spans_leave_and_then_senders_wait(tmp_path, memory):
    rig = Rig()
    limiter = ResourceLimiter(rig.pipeline, Folder(str(tmp_path)), max_tenants=1)
    for _ in range(8):
        rig.send(trace(one_call())[:1])
    memory.rss = 420 * MIB
    rig.wait(1)
    limiter.measure()
    assert rig.pipeline.counts["spans_left_early"] == 2
    limiter.check(TRACES, NO_TENANT, 1000, 4000)
    for _ in range(8):
        rig.send(heavy(4 * MIB, orphan=True))
    memory.rss = 460 * MIB
    limiter.measure()
    with pytest.raises(Unavailable, match="--memory-limit"):
        limiter.check(TRACES, NO_TENANT, 1000, 4000)
    memory.rss = 200 * MIB
    limiter.measure()
    limiter.check(TRACES, NO_TENANT, 1000, 4000)


def test_one_request_of_many_tiny_traces_never_overfills_the_window(monkeypatch):
    rig, sizes = Rig(memory_limit="192MiB"), []
    detector, add = rig.pipeline.detector, rig.pipeline.detector.add_spans
    monkeypatch.setattr(
        detector, "add_spans", lambda *given: (add(*given), sizes.append(detector.held_size))
    )
    rig.send([sent for _ in range(30_000) for sent in trace(chat(0, 9, content=False))])
    assert max(sizes) < rig.pipeline.budget.window + 8 * MIB
    rig.wait(5)
    assert rig.flow() == (30_000, 30_000, 0)


def test_an_idle_tenant_gives_its_place_to_a_new_one(hop):
    rig, limiter = hop
    for name in "abc":
        limiter.check(LOGS, tenant(name), 1, 1)
    with pytest.raises(Unavailable, match="--max-tenants"):
        limiter.check(TRACES, tenant("d"), 1, 1)
    rig.wait(61)
    limiter.check(TRACES, tenant("d"), 1, 1)


def test_high_memory_that_does_not_grow_leaves_the_window_alone(hop, memory):
    rig, limiter = hop
    memory.rss = 420 * MIB
    rig.wait(1)
    limiter.measure()
    rig.send(trace(one_call())[:1])
    rig.wait(1)
    limiter.measure()
    assert rig.pipeline.counts["spans_left_early"] == 0


def test_an_empty_hop_takes_small_requests_whatever_memory_it_has_kept(hop, memory):
    memory.rss = 500 * MIB
    hop[1].measure()
    hop[1].check(TRACES, NO_TENANT, 1000, 4000)
    with pytest.raises(Unavailable, match="--memory-limit"):
        hop[1].check(TRACES, NO_TENANT, 8 * MIB, 32 * MIB)


def test_trace_states_go_when_there_are_no_spans_left_to_shed(hop, memory):
    rig, limiter = hop
    rig.send(trace(one_call()))
    rig.wait(3)
    assert rig.gauge("remembered_traces") == 1
    memory.rss = 460 * MIB
    limiter.measure()
    assert rig.gauge("remembered_traces") == 0


def test_traces_that_left_early_do_not_pile_up_in_the_timers():
    timers, gone = TimerQueue(), [Trace(b"", [], 0, 0, 0) for _ in range(20_000)]
    timers.add(staying := Trace(b"staying", [], 0, 0, 0), 30)
    for early in gone:
        timers.add(early, 30)
        early.due = -1
    for _ in range(32):
        timers.add(Trace(b"", [], 0, 0, 0), 1)
        timers.take(128)
    assert timers.take(128) == (30, [staying])


class TestGate:
    def outcomes(self, sizes, *, memory=100 * MIB, waited=0):
        """Return in which turn of the loop each request is let in, or why it is not."""

        async def all_at_once():
            loop, queue, turn = asyncio.get_running_loop(), AdmissionQueue(memory), 0

            async def one(size):
                try:
                    await queue.enter(size, loop.time() - waited)
                except Unavailable as refusal:
                    return refusal.reason
                queue.spend(size, 1)
                return turn

            requests = asyncio.gather(*map(one, sizes))
            while not requests.done():
                await asyncio.sleep(0)
                turn += 1
            return requests.result()

        return asyncio.run(all_at_once())

    def test_nobody_passes_while_an_earlier_request_is_being_handled(self):
        async def behind_another():
            queue = AdmissionQueue(MIB)
            queue.occupied = True
            entering = asyncio.create_task(queue.enter(1, math.inf))
            for _ in range(10):
                await asyncio.sleep(0)
            assert not entering.done()
            queue.occupied = False
            await entering

        asyncio.run(behind_another())

    def test_a_call_with_too_little_time_left_is_refused_only_while_answers_are_slow(self):
        async def slow_then_quick():
            queue = AdmissionQueue(MIB)
            queue.check_deadline(0.1)
            for _ in range(10):
                queue.answered(1)
            queue.check_deadline(4)
            with pytest.raises(Unavailable, match="overloaded"):
                queue.check_deadline(1)
            for _ in range(10):
                queue.answered(0.01)
            queue.check_deadline(1)

        asyncio.run(slow_then_quick())

    def test_small_requests_share_a_turn(self):
        assert self.outcomes([1000] * 100) == [0] * 100

    def test_large_requests_each_have_their_own_in_order(self):
        turns = self.outcomes([TURN] * 5)
        assert turns == sorted(set(turns))

    def test_one_that_would_be_answered_too_late_is_refused(self):
        assert self.outcomes([TURN] * 2, waited=MAX_WAIT + 1) == [0, "overload"]

    def test_those_that_wait_fit_their_memory(self):
        assert self.outcomes([TURN] * 4, memory=2 * TURN)[3] == "overload"


@pytest.mark.parametrize("tenants", [[NO_TENANT], [tenant("a")], [tenant("a"), tenant("b")]])
def test_a_hop_that_refuses_everybody_for_disk_says_so_until_it_has_room(hop, tenants):
    rig, limiter = hop
    healthy, rig.answer = rig.answer, lambda batch: Outcome(Answer.LATER)
    for who in tenants * 2:
        fill(rig, limiter, 100_000, who, pause=1)
    rig.wait(60)
    limiter.measure()
    assert limiter.exhausted == "--disk-limit"
    rig.answer = healthy
    for _ in range(30):
        rig.wait(1)
        limiter.measure()
    assert not limiter.exhausted


def test_one_stuck_tenant_does_not_make_the_hop_unready(hop):
    rig, limiter = hop
    rig.answer = lambda batch: Outcome(
        Answer.LATER if batch.queue.tenant.name else Answer.DELIVERED
    )
    offer(rig, limiter, heavy(100))
    for _ in range(60):
        with suppress(Unavailable):
            offer(rig, limiter, heavy(400_000), tenant("stuck"))
        rig.wait(1)
        limiter.measure()
    assert (rig.flow()[0] < 40, limiter.exhausted) == (True, "")


def test_a_hop_that_refuses_for_memory_says_so_until_it_has_room(hop, memory):
    rig, limiter = hop
    memory.rss = 500 * MIB
    limiter.measure()
    rig.answer = lambda batch: Outcome(Answer.LATER)
    rig.pipeline.outbox.memory += 100 * MIB
    with pytest.raises(Unavailable):
        offer(rig, limiter, heavy(100))
    assert limiter.exhausted == "--memory-limit"
    memory.rss = 100 * MIB
    rig.wait(6)
    limiter.measure()
    assert not limiter.exhausted
