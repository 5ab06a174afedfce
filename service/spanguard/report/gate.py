"""Decides `check`'s exit status."""

from collections import Counter
from collections.abc import Iterator
from typing import Final, NamedTuple

import msgspec
from msgspec import Struct

from spanguard.report.totals import Row, Totals

PASSED, FAILED, TOO_FEW_RUNS = 0, 1, 3
# Each level fails those before it too.
LEVELS: Final = ("error", "warning", "inconclusive")


class Fault(NamedTuple):
    """What is compared with a baseline. A cause is left out, since history may change it."""

    level: str
    service: str
    agent: str
    # A kind of finding, or why runs are inconclusive.
    what: str
    tool: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, (self.what, self.tool and f"of {self.tool}")))


class _Group(Struct):
    severity: str
    service: str
    agent: str
    kind: str
    tool: str
    count: int


class Baseline(Struct):
    """The part of a JSON report that a later one is compared with."""

    rows: list[Row]
    groups: list[_Group]

    @classmethod
    def read(cls, document: bytes) -> "Baseline":
        """Raises `ValueError`."""
        return msgspec.json.decode(document, type=_Report).summary

    def runs(self) -> Counter[tuple[str, str]]:
        return Counter({(r.service, r.agent): r.runs for r in self.rows if r.tool is None})

    def faults(self) -> Counter[Fault]:
        found: Counter[Fault] = Counter()
        for group in self.groups:
            found[Fault(*msgspec.structs.astuple(group)[:5])] += group.count
        for row in self.rows:
            for reason, count in row.inconclusive.items():
                if reason != "accepted":
                    found[Fault("inconclusive", row.service, row.agent, reason)] += count
        return found


class _Report(Struct):
    summary: Baseline


class Outcome(NamedTuple):
    status: int
    # Each fault that fails the gate, with a sentence about it.
    failures: dict[Fault, str]
    summary: str


class Gate(NamedTuple):
    fail_on: str = "error"
    min_runs: int | None = None
    max_loss_rate: float | None = None
    baseline: Baseline | None = None

    def judge(self, totals: Totals) -> Outcome:
        runs, failures = totals.verdicts.total(), dict(self._failures(totals))
        least = 1 if self.min_runs is None else self.min_runs
        if runs < least and not (failures and self.min_runs is None):
            said = f"{runs} run(s) are fewer than --min-runs {least}" if runs else "it found no run"
            return Outcome(TOO_FEW_RUNS, failures, f"Too little to judge: {said}.")
        which = " that are new or worse" if self.baseline else ""
        said = f"{len(failures) or 'no'} fault(s){which} at --fail-on {self.fail_on}"
        if (most := self.max_loss_rate) is not None:
            said += f"; the loss rate is {totals.loss_rate:.2%}, and may be {most:.2%}"
        status = FAILED if failures else PASSED
        return Outcome(status, failures, f"{'Failed' if failures else 'Passed'}: {said}.")

    def _failures(self, totals: Totals) -> Iterator[tuple[Fault, str]]:
        now = msgspec.convert(totals.as_json(), Baseline)
        before = self.baseline or Baseline([], [])
        runs, runs_before, faults_before = now.runs(), before.runs(), before.faults()
        is_within = self.max_loss_rate is not None and totals.loss_rate <= self.max_loss_rate
        allowed = {Fault(*group[:5]) for group in totals.missing if is_within}
        for fault, count in now.faults().items():
            if fault.level not in LEVELS[: LEVELS.index(self.fail_on) + 1] or fault in allowed:
                continue
            who, was = (fault.service, fault.agent), faults_before[fault]
            # More than the same share of the runs would make, rounded up.
            if count > -(-was * max(1, runs[who]) // max(1, runs_before[who])):
                change = f", up from {was} in {runs_before[who]}" if was else ", which is new"
                said = f"{fault}: {count} in {runs[who]} run(s)"
                yield fault, said + (change if self.baseline else "")
