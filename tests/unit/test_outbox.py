"""Delivery on an injected clock."""

import itertools
import random
import re

import pytest

from spanguard.export.batch_size import MAX_BATCH
from spanguard.export.outcome import Answer, Outcome
from spanguard.otlp.signals import LOGS, METRICS, TRACES
from spanguard.otlp.tenants import tenant_of
from tests.support.rig import Rig
from tests.support.shapes import one_call, request, span, trace
from tests.support.wire import envelope, sized

DELIVERED, LATER = Outcome(Answer.DELIVERED), Outcome(Answer.LATER)
RED, BLUE = (tenant_of(["x-scope-orgid"], {"x-scope-orgid": name}) for name in ("red", "blue"))


@pytest.fixture(autouse=True)
def seeded_jitter():
    random.seed(0)


def spans(count, name="healthy", size=0):
    return trace(*(span(name, 0, 1, attributes={"pad": "x" * size}) for _ in range(count)))


def names(rig):
    return sorted(span.name for span in rig.spans())


def dropped(rig):
    counts = rig.pipeline.counts.items()
    return {key.rpartition("/")[2]: n for key, n in counts if "/dropped/" in key and n}


def poisoned(answer):
    return lambda batch: Outcome(answer) if b"poison" in batch.body else DELIVERED


def pauses(outcome, attempts):
    """The wait that follows each failed attempt."""
    rig, waits = Rig(), []
    rig.answer = lambda batch: outcome
    rig.send(spans(1))
    rig.pipeline.drain()
    (queue,) = rig.pipeline.outbox.queues.values()
    for _ in range(attempts):
        rig.deliver()
        rig.pipeline.checkpoint()
        assert rig.pipeline.delivery.take(queue, queue.retry_at - 0.001) is None
        waits.append(queue.retry_at - rig.pipeline.now)
        rig.pipeline.now = queue.retry_at
    return waits


def test_backoff_doubles_up_to_a_cap_with_jitter():
    waits = pauses(LATER, 20)
    shares = [wait / min(10, 0.25 * 2**n) for n, wait in enumerate(waits)]
    assert 0.5 <= min(shares) < 0.8 < 1.2 < max(shares) <= 1.5


@pytest.mark.parametrize(("hint", "wait"), [(20, 20), (1e9, 300)])
def test_a_hint_is_honoured_up_to_five_minutes(hint, wait):
    assert pauses(Outcome(Answer.LATER, retry_after=hint), 3) == pytest.approx([wait] * 3)


@pytest.mark.parametrize("answer", [Answer.LATER, Answer.FAULT])
def test_an_outage_expires_nothing(tmp_path, answer):
    rig = Rig(tmp_path)
    rig.answer = lambda batch: Outcome(answer, retry_after=300)
    rig.send(spans(5))
    rig.wait(400)
    rig.crash(down_for=30 * 86400)
    rig.wait(400)
    assert rig.flow() == (5, 0, 5)
    rig.answer = lambda batch: DELIVERED
    rig.wait(301)
    assert (rig.flow(), len(rig.spans())) == ((5, 5, 0), 5)


def test_a_quota_never_costs_a_span_however_often_others_get_through():
    rig = Rig()
    quota = Outcome(Answer.LATER, try_smaller=True)
    rig.answer = lambda batch: quota if b"unlucky" in batch.body else DELIVERED
    rig.send(spans(1, "unlucky"))
    for _ in range(30):
        rig.wait(5)
        rig.send(spans(1))
    rig.answer = lambda batch: DELIVERED
    rig.wait(20)
    assert rig.flow() == (31, 31, 0)


def test_batches_fit_a_collectors_limit():
    rig = Rig()
    rig.send(spans(100, size=100_000))
    rig.send(envelope(*[sized(3, b"x" * 100_000)] * 100), signal=LOGS)
    rig.wait(5)
    assert max(len(body) for _, body in rig.delivered) <= MAX_BATCH
    assert (len(rig.spans()), rig.pipeline.counts["logs/forwarded"]) == (100, 100)


def test_a_lower_limit_is_found_and_only_a_span_over_it_is_set_aside():
    rig = Rig()
    rig.answer = lambda batch: Outcome(Answer.TOO_LARGE) if len(batch.body) > 99_000 else DELIVERED
    rig.send(spans(200, size=2000) + spans(1, "huge", size=100_000))
    rig.wait(20)
    assert (names(rig), dropped(rig)) == (["healthy"] * 200, {"rejected": 1})
    assert rig.pipeline.delivery.sizes[TRACES].limit < 99_000


@pytest.mark.parametrize("crash_after", [None, 3, 4, 5])
def test_bisection_sets_aside_only_the_rejected_spans(tmp_path, crash_after):
    rig = Rig(tmp_path)
    rig.answer = poisoned(Answer.REJECTED)
    rig.send(spans(20) + spans(2, "poison") + spans(21))
    if crash_after:
        rig.wait(crash_after)
        rig.crash()
    rig.wait(20)
    assert (names(rig), dropped(rig)) == (["healthy"] * 41, {"rejected": 2})
    assert (rig.flow(), rig.pipeline.outbox.set_aside_items) == ((43, 41, 0), 2)


def test_a_span_that_always_faults_while_others_pass_is_set_aside():
    rig = Rig()
    rig.answer = poisoned(Answer.FAULT)
    rig.send(spans(1) + spans(1, "poison"))
    for _ in range(40):
        rig.wait(5)
        rig.send(spans(1))
    rig.wait(20)
    assert (rig.flow(), dropped(rig)) == ((42, 41, 0), {"rejected": 1})


def test_what_was_set_aside_is_resent_in_steps_after_a_restart(tmp_path):
    rig = Rig(tmp_path)
    rig.answer = poisoned(Answer.REJECTED)
    rig.send(spans(3, "poison"), RED)
    rig.wait(10)
    rig.restart()
    outbox = rig.pipeline.outbox
    through, steps = outbox.dead_letters.last_row, []
    while outbox.dead_letters.holds(through):
        steps.append(outbox.resend(through, 1))
        # Each is rejected again before the next step, and must not be taken a second time.
        rig.wait(2)
    assert (steps, outbox.set_aside_items) == ([1, 1, 1], 3)
    rig.answer = lambda batch: DELIVERED
    assert outbox.resend(outbox.dead_letters.last_row, 2**20) == 3
    rig.pipeline.checkpoint()
    rig.crash()
    rig.wait(5)
    assert (names(rig), rig.pipeline.outbox.set_aside_items) == (["poison"] * 3, 0)
    assert {queue.tenant for queue, _ in rig.delivered} == {RED}
    assert (rig.flow(), dropped(rig)) == ((9, 3, 0), {"rejected": 6})


def test_what_is_set_aside_is_bounded():
    rig = Rig(disk_limit="16MiB")
    rig.answer = poisoned(Answer.REJECTED)
    for _ in range(20):
        rig.send(spans(1, "poison", size=100_000))
        rig.wait(4)
    assert (rig.pipeline.outbox.set_aside_items, dropped(rig)) == (8, {"rejected": 20})


def test_a_partial_success_is_counted_and_never_resent():
    rig = Rig()
    rig.answer = lambda batch: Outcome(Answer.DELIVERED, refused_items=2)
    rig.send(spans(5))
    rig.wait(60)
    assert (rig.flow(), dropped(rig), len(rig.delivered)) == ((5, 3, 0), {"partial_success": 2}, 1)


def test_a_throttled_tenant_blocks_no_other_and_keeps_its_headers_over_a_crash(tmp_path):
    rig = Rig(tmp_path)
    throttled = Outcome(Answer.LATER, retry_after=60)
    rig.answer = lambda batch: throttled if batch.queue.tenant == RED else DELIVERED
    for _, tenant in itertools.product(range(3), (RED, BLUE)):
        rig.send(spans(1, tenant.name), tenant)
        rig.wait(3)
    assert names(rig) == ["blue"] * 3
    rig.send(spans(1, "red"), RED)
    rig.crash()
    rig.answer = lambda batch: DELIVERED
    rig.wait(5)
    assert names(rig) == ["blue"] * 3 + ["red"] * 4
    for queue, body in rig.delivered:
        assert queue.tenant == (RED if b"red" in body else BLUE)


def test_observe_mode_judges_and_neither_spools_nor_forwards():
    rig = Rig(mode="observe")
    rig.send(trace(one_call(spanned=False)))
    rig.send(envelope(sized(3, b"INFO")), signal=LOGS)
    assert (rig.flow(), rig.spool.backlogs("inbox")) == ((3, 0, 3), [])
    rig.wait(60)
    assert (rig.raised(), rig.delivered, rig.flow()) == (["tool_span_lost"], [], (3, 0, 0))
    counts = rig.pipeline.counts
    assert (counts["traces/dropped/observe"], counts["logs/dropped/observe"]) == (3, 1)


def test_a_downstream_that_rejects_everything_for_an_hour_costs_little_of_the_backlog():
    rig = Rig()
    rig.answer = lambda batch: Outcome(Answer.REJECTED)
    for _ in range(4):
        rig.send(spans(500))
    rig.wait(3600)
    assert dropped(rig).get("rejected", 0) < 400
    rig.answer = lambda batch: DELIVERED
    rig.wait(60)
    assert len(rig.spans()) + dropped(rig).get("rejected", 0) == 2000


def test_a_span_that_faults_does_not_hold_up_its_batch_on_a_quiet_queue():
    rig = Rig()
    rig.answer = poisoned(Answer.FAULT)
    rig.send(spans(7) + spans(1, "poison"))
    rig.wait(120)
    assert (names(rig), dropped(rig)) == (["healthy"] * 7, {})


def firewall(batch):
    return Outcome(Answer.BLOCKED) if b"<script>" in batch.body else DELIVERED


@pytest.mark.parametrize("every", [2, 100, 2000])
def test_what_a_firewall_blocks_is_set_aside_and_the_rest_is_delivered(every):
    rig = Rig()
    rig.answer = firewall
    for number in range(1, 2001):
        rig.send(spans(1, "healthy" if number % every else "<script>", size=2000))
    rig.wait(10)
    blocked = 2000 // every
    assert (names(rig), dropped(rig)) == (["healthy"] * (2000 - blocked), {"rejected": blocked})


def test_a_run_of_blocked_spans_holds_up_neither_its_batch_nor_later_ones():
    rig = Rig()
    rig.answer = firewall
    rig.send(spans(60, "<script>") + spans(3))
    for _ in range(6):
        rig.wait(15)
        rig.send(spans(1))
    rig.wait(20)
    assert (names(rig), dropped(rig)) == (["healthy"] * 9, {"rejected": 60})


@pytest.mark.parametrize("answer", [Answer.BLOCKED, Answer.FAULT])
def test_nothing_is_set_aside_while_only_empty_requests_pass(answer):
    rig, attempts = Rig(), []
    rig.send(spans(1))
    rig.wait(5)
    rig.answer = lambda batch: attempts.append(1) or (Outcome(answer) if batch.body else DELIVERED)
    for _ in range(20):
        rig.send(spans(50))
        rig.wait(60)
    assert (dropped(rig), len(attempts) < 1200) == ({}, True)
    rig.answer = lambda batch: DELIVERED
    rig.wait(20)
    assert (rig.flow(), len(rig.spans())) == ((1001, 1001, 0), 1001)


@pytest.mark.parametrize("answer", [Answer.BLOCKED, Answer.FAULT])
def test_a_downstream_that_fails_at_random_gets_every_span_once(answer):
    rig, luck = Rig(), random.Random(1)
    rig.answer = lambda batch: Outcome(answer) if luck.random() < 0.4 else DELIVERED
    for _ in range(60):
        rig.send(spans(20))
        rig.wait(3)
    rig.wait(120)
    assert (rig.flow(), len(rig.spans())) == ((1200, 1200, 0), 1200)


def test_batches_shrink_for_a_thin_link_and_grow_again():
    rig = Rig()
    timeout = Outcome(Answer.LATER, try_smaller=True)
    rig.answer = lambda batch: timeout if len(batch.body) > 200_000 else DELIVERED
    rig.send(spans(300, size=10_000))
    rig.wait(30)
    assert (rig.flow(), len(rig.spans())) == ((300, 300, 0), 300)
    rig.answer = lambda batch: DELIVERED
    for _ in range(30):
        rig.send(spans(300, size=10_000))
        rig.wait(3)
    assert max(len(body) for _, body in rig.delivered) > 1_000_000


def numbered(*numbers, size=0):
    return envelope(*(sized(1, b"item%03d" % number + b" " * size) for number in numbers))


def order(rig):
    return [int(n) for _, body in rig.delivered for n in re.findall(rb"item(\d+)", body)]


@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.parametrize(
    "outage", [LATER, LATER._replace(try_smaller=True), Outcome(Answer.BLOCKED)]
)
def test_metrics_leave_oldest_first(tmp_path, outage, crash):
    rig = Rig(tmp_path)
    rig.answer = lambda batch: outage
    for number in range(0, 60, 2):
        rig.send(numbered(number, number + 1, size=30_000), signal=METRICS)
        rig.wait(1.5)
    rig.send(numbered(60), signal=METRICS)
    if crash:
        rig.crash()
    rig.answer = lambda batch: DELIVERED
    for number in range(61, 80):
        rig.send(numbered(number), signal=METRICS)
        rig.wait(1)
    assert order(rig) == list(range(80))


@pytest.mark.parametrize("answer", [Answer.BLOCKED, Answer.FAULT, Answer.REJECTED])
def test_one_bad_metric_does_not_stop_the_others_for_good(answer):
    rig = Rig()
    rig.answer = lambda batch: Outcome(answer) if b"item000" in batch.body else DELIVERED
    for number in range(15):
        rig.send(numbered(number), signal=METRICS)
        rig.wait(20)
    assert (order(rig), dropped(rig)) == (list(range(1, 15)), {"rejected": 1})


def test_a_signal_that_the_downstream_lacks_is_set_aside_within_its_bound(caplog):
    rig, attempts = Rig(disk_limit="16MiB"), []

    def traces_only(batch):
        attempts.append(batch.queue.signal)
        return DELIVERED if batch.queue.signal is TRACES else Outcome(Answer.UNSUPPORTED)

    rig.answer = traces_only
    for number in range(100):
        rig.send(numbered(number, size=100_000), signal=METRICS)
        rig.send(spans(1))
        rig.wait(10)
    outbox = rig.pipeline.outbox
    assert (rig.flow(), outbox.backlog(), outbox.set_aside_items) == ((100, 100, 0), (0, 0), 8)
    assert 5 < attempts.count(METRICS) < 20
    (said,) = caplog.messages
    assert "--forward-metrics" in said
    rig.answer = lambda batch: DELIVERED
    rig.wait(460)
    assert (order(rig), outbox.set_aside_items) == (list(range(92, 100)), 0)


def test_traces_wait_at_a_wrong_path():
    rig = Rig(disk_limit="16MiB")
    rig.answer = lambda batch: Outcome(Answer.UNSUPPORTED)
    rig.send(spans(20, size=100_000))
    rig.wait(60)
    assert (rig.flow(), rig.pipeline.outbox.set_aside_items) == ((20, 0, 20), 0)


def test_passed_headers_divide_batches_but_not_the_verdict(tmp_path):
    rig = Rig(tmp_path)
    rig.answer = lambda batch: LATER
    run = trace(one_call())
    routes = [tenant_of([], {"x-project-name": name}, ["x-project-name"]) for name in "ab"]
    for sent in run:
        rig.send([sent], routes["tool" in sent.span.name])
    rig.wait(60)
    rig.crash()
    rig.answer = lambda batch: DELIVERED
    rig.wait(5)
    assert (rig.verdicts(), rig.raised(), len(rig.spans())) == ({"ok": 1}, [], 4)
    by_route = {queue.tenant: b"execute_tool search" in body for queue, body in rig.delivered}
    assert by_route == {routes[0]: False, routes[1]: True}


def test_nothing_is_deleted_while_traces_have_no_endpoint_either():
    rig = Rig(disk_limit="16MiB")
    rig.answer = lambda batch: Outcome(Answer.UNSUPPORTED)
    for number in range(20):
        rig.send(numbered(number, size=100_000), signal=METRICS)
        rig.send(spans(1))
        rig.wait(3)
    rig.answer = lambda batch: DELIVERED
    rig.wait(20)
    assert order(rig) == list(range(20))


def test_metrics_that_wait_share_a_request():
    rig = Rig()
    for number in range(500):
        rig.send(numbered(number), signal=METRICS)
    rig.wait(1)
    assert (order(rig), len(rig.delivered)) == (list(range(500)), 1)


def test_no_metric_is_set_aside_while_only_empty_requests_pass():
    rig = Rig()
    rig.answer = lambda batch: Outcome(Answer.FAULT) if batch.body else DELIVERED
    for number in range(60):
        rig.send(numbered(number), signal=METRICS)
        rig.wait(10)
    rig.answer = lambda batch: DELIVERED
    rig.wait(20)
    assert (order(rig), dropped(rig)) == (list(range(60)), {})


def test_blocked_spans_that_lead_a_batch_are_passed_at_once_and_cost_few_requests():
    rig, attempts = Rig(), []
    rig.answer = lambda batch: attempts.append(1) or firewall(batch)
    for _ in range(2):
        rig.send(request(spans(60, "<script>")) + request(spans(540)))
    rig.wait(5)
    rig.send(request(spans(60, "<script>")) + request(spans(540)))
    rig.wait(5)
    assert (len(rig.spans()), dropped(rig), len(attempts) < 2000) == (1620, {"rejected": 180}, True)


@pytest.mark.parametrize("others_pass", [False, True])
def test_a_senders_own_credential_is_given_up_on_only_while_others_pass(others_pass):
    rig, void = Rig(), Outcome(Answer.LATER, unauthenticated=True)
    rig.answer = lambda batch: void if batch.queue.tenant.headers or not others_pass else DELIVERED
    rig.send(spans(2), tenant_of([], {"authorization": "expired"}, ["authorization"]))
    for _ in range(6):
        rig.send(spans(1))
        rig.wait(60)
    assert dropped(rig) == ({"rejected": 2} if others_pass else {})
