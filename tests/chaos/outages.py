"""Scenarios in which spans cannot leave."""

import statistics
import time

from tests.chaos import loads
from tests.chaos.ends import span_ids
from tests.chaos.restarts import RATE
from tests.chaos.trial import MIB, Bed, Trial
from tests.support.traffic import from_json


def outage(trial: Trial) -> None:
    """A downstream that is down for 10 minutes, then flapping, then slow."""
    with Bed(trial) as bed:
        downstream, rng = bed.downstream, trial.rng
        stop = bed.flow(RATE)
        downstream.stop()
        time.sleep(trial.pick(600, 3))
        trial.say("backlog after the outage", f"{bed.count('spans_held'):,} spans")
        flapping = loads.lasting(trial.pick(60, 2))
        downstream.delay = 0.2
        while flapping():
            downstream.start()
            downstream.fail(rng.choice((429, 500, 503)), times=rng.randrange(2))
            time.sleep(rng.uniform(0.5, trial.pick(8, 1)))
            downstream.stop()
            time.sleep(rng.uniform(0, trial.pick(4, 0.5)))
        downstream.delay = trial.pick(3, 0.5)
        downstream.start()
        time.sleep(trial.pick(60, 2))
        downstream.delay, began = 0, time.monotonic()
        left = bed.count("spans_held")
        bed.wait_for(lambda: bed.count("backlog_bytes") == 0, "the backlog to drain")
        trial.say("drained under load", f"{left:,} spans in {time.monotonic() - began:.0f} s")
        stop()
        trial.expect(not bed.sender.failures, "the sender notices nothing")
        bed.checker()


def _fill(bed: Bed, **shape) -> None:
    """Send until the hop has refused for want of disk, and has stayed full for a while."""
    stop, before = bed.flow(30_000, **shape), 0
    bed.wait_for(lambda: bed.count("requests_refused_total", reason="disk"), "a full disk")
    while before < (before := len(bed.sender.acknowledged)):
        time.sleep(bed.trial.pick(15, 1))
    bed.in_background(stop)
    bed.trial.say("spans held when full", bed.count("spans_held"))
    bed.trial.expect(set(bed.sender.failures) == {"UNAVAILABLE"}, "refusals are retryable")


def full(trial: Trial) -> None:
    """The downstream is down until the spool is full; then a crash, and the downstream returns."""
    for disk in trial.pick((16, 128, 2048), (16,)):
        trial.say("--disk-limit", f"{disk}MiB")
        with Bed(trial, disk=disk, memory=256, queue_size=20) as bed:
            bed.downstream.stop()
            _fill(bed, prompt_bytes=1000 if disk < 2048 else 20_000)
            bed.expect_limits()
            bed.probing, bed.slowest_health = False, 0
            bed.hop.kill()
            began = time.monotonic()
            bed.downstream.start()
            bed.hop.start(120)
            trial.say("restart with a full spool", f"{time.monotonic() - began:.1f} s")
            bed.checker(every_run=False)


def files(trial: Trial) -> None:
    """With no downstream the JSON lines fill the data folder, until they are moved away."""
    with Bed(trial, disk=trial.pick(128, 16), files=True, queue_size=20) as bed:
        _fill(bed)
        taken = bed.hop.data_dir / "output" / "traces.jsonl"
        moved = []

        def move_away() -> None:
            while bed.probing:
                if taken.exists():
                    moved.append(taken.rename(trial.directory / f"{len(moved)}.jsonl"))
                time.sleep(0.2)

        mover = bed.in_background(move_away)
        try:
            bed.drain()
        finally:
            bed.probing = False
            mover.result()
        for path in (*moved, *taken.parent.glob(taken.name)):
            for line in path.read_bytes().splitlines():
                bed.downstream.ids += span_ids(from_json(line).SerializeToString())
        lost, _ = trial.tell_losses(bed.sender, bed.downstream)
        trial.expect(not lost, "no acknowledged span is lost")
        bed.expect_limits()


def soak(trial: Trial) -> None:
    """Steady load for 30 minutes, with `--remember 3m` so that what is remembered levels off."""
    seconds = trial.pick(1800, 6)
    with Bed(trial, "--remember", trial.pick("3m", "1s")) as bed:
        bed.send(loads.mixed(trial.rng, loads.lasting(seconds)), RATE)
        for column, name in ((1, "memory"), (2, "disk")):
            sixths = [
                statistics.median(s[column] for s in bed.samples if n <= s[0] * 6 / seconds < n + 1)
                for n in range(6)
            ]
            trial.say(f"{name} by sixth, MiB", " ".join(f"{size / MIB:.1f}" for size in sixths))
            # A few seconds are all warm-up.
            trial.expect(trial.short or sixths[5] <= sixths[2] * 1.05, f"{name} stays flat")
        bed.checker()
