"""Scenarios that press on the hop's memory and time."""

import itertools
import signal
import time
from collections.abc import Callable

from tests.chaos import loads
from tests.chaos.trial import Bed, Trial

_PERIOD, _SHARE = 0.1, 0.1


def _throttle(bed: Bed, going: Callable[[], bool]) -> None:
    """Let the hop run a tenth of the time, as a CPU quota does, so that one sender outruns it."""
    while going():
        bed.hop.send_signal(signal.SIGSTOP)
        time.sleep(_PERIOD * (1 - _SHARE))
        bed.hop.send_signal(signal.SIGCONT)
        time.sleep(_PERIOD * _SHARE)


def _sustainable(trial: Trial) -> float:
    """Spans a second that a throttled hop takes from a sender that never waits."""
    seconds = trial.pick(20, 2)
    with Bed(trial, queue_size=1) as bed:
        stop = bed.flow(float("inf"), spans_per_request=512)
        before = bed.wait_for(lambda: len(bed.sender.acknowledged), "the first request")
        _throttle(bed, loads.lasting(seconds))
        taken = len(bed.sender.acknowledged) - before
        stop()
    return taken / seconds


def overload(trial: Trial) -> None:
    """Three times the sustainable load, from 20 connections whose queue drops what does not fit."""
    rate = _sustainable(trial)
    trial.say("sustainable with a tenth of a core", f"{rate:,.0f} spans/s")
    seconds = trial.pick(120, 6)
    for memory in trial.pick((512, 192), (192,)):
        trial.say("--memory-limit", f"{memory}MiB")
        with Bed(trial, memory=memory, consumers=200, queue_size=20, lossy=True) as bed:
            stop = bed.flow(3 * rate, spans_per_request=512)
            _throttle(bed, loads.lasting(seconds))
            trial.say("offered", f"{bed.sender.offered / seconds:,.0f} spans/s")
            trial.say("taken", f"{len(bed.sender.acknowledged) / seconds:,.0f} spans/s")
            stop()
            bed.checker(every_run=False)


def endless(trial: Trial) -> None:
    """A plain trace and an agent run that never end."""
    for memory in trial.pick((512, 192), (192,)):
        trial.say("--memory-limit", f"{memory}MiB")
        with Bed(trial, memory=memory, queue_size=10) as bed:
            for genai, count in (
                (False, trial.pick(500_000, 5000)),
                (True, trial.pick(200_000, 5000)),
            ):
                bed.send(loads.endless_trace(trial.rng, count, genai=genai))
            bed.checker(every_run=False)


def singles(trial: Trial) -> None:
    """A million one-span traces of each sort: plain and GenAI, without and with a parent."""
    for memory in trial.pick((512, 192), (192,)):
        trial.say("--memory-limit", f"{memory}MiB")
        with Bed(trial, memory=memory, queue_size=10) as bed:
            for genai, parents in itertools.product((False, True), repeat=2):
                count = trial.pick(1_000_000, 15_000 if genai else 80_000)
                bed.send(loads.one_span_traces(trial.rng, count, genai=genai, parents=parents))
            bed.checker(every_run=False, true_findings="parent_missing")


def large(trial: Trial) -> None:
    """Requests of 4 MiB from 50 senders at once, over gRPC and HTTP; then one of tiny traces."""
    memories = trial.pick((512, 256, 192), (192,))
    for memory, protocol in itertools.product(memories, ("grpc", "http/protobuf")):
        trial.say("--memory-limit", f"{memory}MiB, {protocol}")
        with Bed(trial, memory=memory, consumers=50, queue_size=50, protocol=protocol) as bed:
            laps = iter(range(trial.pick(200, 20), -1, -1))
            shape = {"spans_per_request": 2048, "prompt_bytes": 2000, "agent_share": 1}
            bed.send(loads.mixed(trial.rng, laps.__next__, **shape))
            tiny = trial.pick(memory * 120, 10_000)
            bed.send(loads.one_span_traces(trial.rng, tiny, genai=True, parents=False, each=tiny))
            bed.checker(every_run=False)
