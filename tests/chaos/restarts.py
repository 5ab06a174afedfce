"""Scenarios in which the process is killed, stopped or frozen under load."""

import random
import signal
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from benchmarks.rows import ROWS
from benchmarks.subjects import SUBJECTS, Setup
from tests.chaos import loads
from tests.chaos.ends import Downstream, Sender
from tests.chaos.trial import Bed, Trial
from tests.support.processes import Hop, Process, wait_until

RATE = 2000
# The share of kills that land while the process starts.
_DURING_START = 0.1


def _counters(hop: Hop) -> dict[str, float]:
    return {
        f"{sample.name}{sample.labels}": sample.value
        for sample in hop.metrics()
        if sample.name.startswith("spanguard_") and sample.name.endswith("_total")
    }


def _await_traffic(trial: Trial, sender: Sender) -> None:
    """Wait until the sender is back from its pause, and then for a random time."""
    before = len(sender.acknowledged)
    wait_until(lambda: len(sender.acknowledged) > before, 180, "the sender to come back")
    time.sleep(trial.rng.uniform(0, trial.pick(6, 1)))


def _kill_repeatedly(
    trial: Trial, process: Process, sender: Sender, started: Callable[[], None] = lambda: None
) -> None:
    kills, starting = trial.pick(100, 5), 0.0
    for _ in range(kills):
        _await_traffic(trial, sender)
        process.kill()
        if trial.rng.random() < _DURING_START:
            with suppress(subprocess.TimeoutExpired), process.log.open("ab") as log:
                lifetime = trial.rng.uniform(0.5, 1) * starting
                command, env = process.command, process.env
                subprocess.run(command, env=env, stdout=log, stderr=log, timeout=lifetime)
            kills += 1
        began = time.monotonic()
        process.start(120)
        starting = time.monotonic() - began
        started()
    trial.say(
        "kills", f"{trial.pick(100, 5)} under load, {kills - trial.pick(100, 5)} during a start"
    )


def kills(trial: Trial) -> None:
    """`kill -9` at random moments under load."""
    shown, fallen = {}, set()
    with Bed(trial) as bed:

        def compare_counters() -> None:
            now = _counters(bed.hop)
            fallen.update(name for name, value in shown.items() if now.get(name, 0) < value)
            shown.update(now)

        bed.probing = False
        stop = bed.flow(RATE)
        _kill_repeatedly(trial, bed.hop, bed.sender, compare_counters)
        stop()
        bed.checker()
        trial.expect(not fallen, f"no counter falls back {sorted(fallen)}")
        trial.expect(not bed.count("spool_damaged_total"), "a crash does not damage the spool")


def collector(trial: Trial) -> None:
    """The same kills on the Collector with groupbytrace and a synced queue. It only reports."""
    with Downstream() as downstream:
        setup = Setup(ROWS["mixed-grpc"], trial.directory, downstream.url("grpc"), 2, 3000, ())
        process, ports = SUBJECTS["collector-queue"].prepare(setup)
        with process, trial.sender(ports) as sender, ThreadPoolExecutor(1) as background:
            going = [True]
            bodies = loads.mixed(random.Random(trial.rng.random()), lambda: bool(going))
            offering = background.submit(sender.offer, bodies, RATE)
            try:
                _kill_repeatedly(trial, process, sender)
            finally:
                going.clear()
            offering.result()
            wait_until(lambda: sender.idle, 400, "the sender to finish")
            seen = -1
            while seen < (seen := len(downstream.ids)):
                time.sleep(trial.pick(30, 4))
            trial.tell_losses(sender, downstream)


def stops(trial: Trial) -> None:
    """SIGTERM and a restart under load."""
    with Bed(trial) as bed:
        bed.probing = False
        stop, times = bed.flow(RATE), trial.pick(20, 2)
        for _ in range(times):
            _await_traffic(trial, bed.sender)
            trial.expect(bed.hop.terminate() == 0, "a stop exits with 0")
            bed.hop.start(120)
        stop()
        trial.say("stops", times)
        trial.expect(not bed.checker(), "a clean stop sends nothing twice")


def freeze(trial: Trial) -> None:
    """SIGSTOP for longer than the grace, while the sender's queue overflows."""
    with Bed(trial, lossy=True, queue_size=8) as bed:
        bed.probing = False
        stop = bed.flow(RATE)
        _await_traffic(trial, bed.sender)
        bed.hop.send_signal(signal.SIGSTOP)
        try:
            time.sleep(trial.grace * 1.5)
        finally:
            bed.hop.send_signal(signal.SIGCONT)
        _await_traffic(trial, bed.sender)
        stop()
        bed.checker()
