"""What the scenarios share: a hop between the two ends, a watch on it, and the final audit."""

import os
import random
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

import httpx
import psutil

from tests.chaos import loads
from tests.chaos.ends import Downstream, Sender
from tests.support.processes import Hop, OtlpPorts, wait_until

MIB = 2**20
# The Collector's time limit for a call, and a generous one for a liveness probe.
_HEALTH_LIMIT = 5
_PATIENCE = 400
_PRESSURES = ("overload", "memory", "disk")

T = TypeVar("T")


@dataclass
class Trial:
    """One run of a scenario. The short form also shortens every wait, on both ends."""

    directory: Path
    short: bool
    rng: random.Random
    violations: list[str] = field(default_factory=list)

    def pick(self, full: T, short: T) -> T:
        return short if self.short else full

    @property
    def grace(self) -> int:
        return self.pick(30, 4)

    def sender(self, target: OtlpPorts, **options) -> Sender:
        return Sender(target, self.rng, self.pick(1, 0.05), **options)

    def say(self, name: str, value: object) -> None:
        print(f"  {name}: {value:,}" if type(value) is int else f"  {name}: {value}", flush=True)

    def expect(self, kept: object, promise: str) -> None:
        if not kept:
            self.violations.append(promise)
            self.say("VIOLATED", promise)

    def tell_losses(self, sender: Sender, downstream: Downstream) -> tuple[int, int]:
        """Return how many acknowledged spans were lost, and how many spans came twice."""
        delivered = set(downstream.ids)
        lost = len(sender.acknowledged) - sum(map(delivered.__contains__, sender.acknowledged))
        twice = len(downstream.ids) - len(delivered)
        self.say("spans acknowledged", len(sender.acknowledged))
        self.say("lost", f"{lost:,} ({lost / max(1, len(sender.acknowledged)):.2%})")
        self.say("duplicates", f"{twice:,} ({twice / max(1, len(delivered)):.2%})")
        if sender.failures:
            self.say("failed attempts", dict(sender.failures))
        self.expect(sender.acknowledged, "some spans are acknowledged")
        return lost, twice


def folder_size(path: Path) -> int:
    total = 0
    for folder, _, names in os.walk(path):
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(folder, name).stat().st_size
    return total


class Bed:
    """A running hop with its downstream and sender, whose memory, disk and health are watched."""

    def __init__(
        self, trial: Trial, *flags: str, memory: int = 512, disk: int = 2048, files=False, **sending
    ) -> None:
        self.trial, self.memory, self.disk = trial, memory * MIB, disk * MIB
        self.downstream = Downstream()
        self.hop = Hop(
            trial.directory / f"hop-{self.downstream.grpc_port}",
            *("--memory-limit", f"{memory}MiB", "--disk-limit", f"{disk}MiB"),
            *trial.pick((), ("--settle", "300ms", "--grace", f"{trial.grace}s")),
            *trial.pick((), ("--max-hold", f"{2 * trial.grace}s")),
            *(() if files else ("--forward", self.downstream.url("grpc"))),
            *("--forward-protocol", "grpc", *flags),
        )
        self.sender = trial.sender(self.hop, **sending)
        self.peak_memory = self.peak_disk = 0
        self.slowest_health = 0.0
        # Off while a scenario takes the hop down on purpose.
        self.probing = True
        # Seconds since the start, resident bytes and bytes in the data folder.
        self.samples: list[tuple[float, int, int]] = []
        self._over = threading.Event()
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for part in (self.downstream, self.hop):
                stack.enter_context(part)
            self._threads = ThreadPoolExecutor(8)
            stack.callback(self._threads.shutdown, wait=False)
            stack.enter_context(self.sender)
            for watch in (self._measure, self._probe):
                stack.callback(self._threads.submit(watch).result)
            stack.callback(self._over.set)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.__exit__(*error)

    def _measure(self) -> None:
        start = time.monotonic()
        while not self._over.wait(0.02):
            size = folder_size(self.hop.data_dir)
            self.peak_disk = max(self.peak_disk, size)
            if time.monotonic() - start >= len(self.samples) / 4:
                with suppress(psutil.Error, OSError):
                    self.peak_memory = max(self.peak_memory, self.hop.peak_rss())
                    resident = psutil.Process(self.hop.pid).memory_info().rss
                    self.samples.append((time.monotonic() - start, resident, size))

    def _probe(self) -> None:
        while not self._over.wait(0.25):
            start, answered = time.monotonic(), False
            if self.probing:
                with suppress(httpx.TransportError):
                    answered = self.hop.get("/healthz").status_code == 200
            if self.probing:
                taken = time.monotonic() - start if answered else float("inf")
                self.slowest_health = max(self.slowest_health, taken)

    def in_background(self, work: Callable, *arguments: object) -> Future:
        return self._threads.submit(work, *arguments)

    def flow(self, rate: float, **shape) -> Callable[[], None]:
        """Start mixed traffic. Return a function that ends it after a whole lap."""
        enough, rng = threading.Event(), random.Random(self.trial.rng.random())
        bodies = loads.mixed(rng, lambda: not enough.is_set(), **shape)
        offering = self.in_background(self.sender.offer, bodies, rate)
        return lambda: enough.set() or offering.result()

    def send(self, bodies: Iterable[bytes], rate: float = float("inf")) -> None:
        self.sender.offer(bodies, rate)
        self.wait_for(lambda: self.sender.idle, "the sender to finish")

    def wait_for(self, condition: Callable[[], T], what: str) -> T:
        def met() -> T:
            if not self.hop.running:
                raise RuntimeError("the hop has exited")
            with suppress(httpx.TimeoutException):
                return condition()

        return wait_until(met, self.trial.pick(_PATIENCE, 60), what, interval=0.2)

    def count(self, name: str, **labels: str) -> int:
        return int(self.hop.metric(f"spanguard_{name}", **labels))

    def drain(self) -> None:
        self.wait_for(lambda: self.sender.idle, "the sender to finish")
        self.wait_for(lambda: not self.count("spans_held"), "the hop to deliver what it holds")

    def checker(self, *, every_run: bool = True, true_findings: str = "") -> int:
        """Check the promises that hold in every scenario, and return the number of duplicates.

        `true_findings` is a kind that the traffic deserves.
        """
        trial, sender = self.trial, self.sender
        self.drain()
        if sender.given_up:
            # Their absence is judged only after the grace.
            trial.say("spans that the sender gave up", sender.given_up)
            time.sleep(trial.grace + 2)
        self._expect_recovery()
        lost, twice = trial.tell_losses(sender, self.downstream)
        trial.expect(not lost, "no acknowledged span is lost")
        self._expect_no_blame(true_findings, every_run and not sender.given_up)
        received, forwarded = (
            self.count("spans_received_total"),
            self.count("spans_forwarded_total"),
        )
        trial.expect(
            len(sender.acknowledged) <= received == forwarded <= len(self.downstream.ids),
            f"the counters add up (received {received}, forwarded {forwarded})",
        )
        self.expect_limits()
        return twice

    def _expect_recovery(self) -> None:
        before, laps = self.sender.given_up, iter((True, False))
        self.send(loads.mixed(self.trial.rng, lambda: next(laps)), 20_000)
        self.trial.expect(self.sender.given_up == before, "the hop accepts spans afterwards")
        self.drain()

    def _expect_no_blame(self, true_findings: str, every_run: bool) -> None:
        trial = self.trial
        found = {}
        for sample in self.hop.metrics():
            if sample.name == "spanguard_findings_total" and sample.value:
                kind = sample.labels["kind"], sample.labels["severity"]
                found[kind] = found.get(kind, 0) + int(sample.value)
        runs, unsure = self.count("runs_total"), self.count("runs_total", verdict="inconclusive")
        trial.say("findings", {"/".join(kind): number for kind, number in found.items()} or 0)
        trial.say("runs judged", f"{runs:,}, of which {unsure:,} inconclusive")
        # Once spans were turned away, a run may be inconclusive and its call unconfirmed (`info`).
        refused = sum(self.count("requests_refused_total", reason=r) for r in _PRESSURES)
        unseen = "tool_span_unconfirmed" if unsure and (refused or self.sender.given_up) else ""
        false = [kind for kind, _ in found if kind not in (true_findings, unseen)]
        trial.expect(not false, "nothing is blamed")
        trial.expect(true_findings or not self.downstream.marks, "no span is marked")
        trial.expect(not self.count("check_failures_total"), "no check fails")
        if every_run:
            trial.expect(
                runs == self.sender.runs, f"each of {self.sender.runs} runs is judged once"
            )

    def expect_limits(self) -> None:
        trial = self.trial
        self.peak_memory = max(self.peak_memory, self.hop.peak_rss())
        trial.say("peak memory", f"{self.peak_memory / MIB:.0f} of {self.memory // MIB} MiB")
        trial.say("peak disk", f"{self.peak_disk / MIB:.1f} of {self.disk // MIB} MiB")
        trial.expect(self.peak_memory <= self.memory, "memory stays under --memory-limit")
        trial.expect(self.peak_disk <= self.disk, "the data folder stays under --disk-limit")
        if self.slowest_health:
            trial.say("slowest /healthz", f"{self.slowest_health:.2f} s")
            trial.expect(self.slowest_health < _HEALTH_LIMIT, "/healthz answers")
