"""Histories of the hop's metrics, and whether an alert fires at their end. Times are minutes."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from spanguard.metrics.counts import TICKETED, WINDOWS, AgentCounts, VersionCounts
from spanguard.metrics.exposition import Scrape, expose
from spanguard.metrics.missing import Sample

HOUR, DAY, GIB = 60, 1440, 2**30
Curve = Callable[[int], float]
# Series by short name: the metric, and the labels that single it out.
NAMES = {
    "calls": ("tool_calls_total", {"outcome": "matched"}),
    "lost_outcomes": ("tool_calls_total", {"outcome": "lost"}),
    "exempt": ("tool_calls_total", {"outcome": "exempt"}),
    "missing": ("missing_calls_total", {}),
    "covered": ("tool_turns_total", {"covered": "true"}),
    "uncovered": ("tool_turns_total", {"covered": "false"}),
    "late": ("findings_resolved_total", {"kind": "tool_span_unconfirmed", "by": "late_span"}),
    "runs": ("runs_total", {"verdict": "ok"}),
    "blind_runs": ("runs_total", {"reason": "content_off"}),
    "held_back_runs": ("runs_total", {"reason": "hop_trouble"}),
    "truncated": ("findings_total", {"kind": "agent_truncated"}),
    "orphaned": ("findings_total", {"kind": "tool_span_orphaned"}),
    "no_parent": ("findings_total", {"kind": "parent_missing"}),
    "accepted": ("tool_calls_total", {"outcome": "accepted"}),
    "accepted_runs": ("runs_total", {"reason": "accepted"}),
    "broken_runs": ("runs_total", {"verdict": "violated"}),
    "old_whole": ("version_runs_total", {"service_version": "1", "damaged": "false"}),
    "old_damaged": ("version_runs_total", {"service_version": "1", "damaged": "true"}),
    "new_whole": ("version_runs_total", {"service_version": "2", "damaged": "false"}),
    "new_damaged": ("version_runs_total", {"service_version": "2", "damaged": "true"}),
    "new_open": ("version_open_faults", {"service_version": "2"}),
    "muted": ("findings_resolved_total", {"kind": "tool_span_unconfirmed", "by": "rule"}),
    "rules": ("rules_loaded", {}),
    "tool_spans": ("tool_spans_total", {}),
    "split": ("causes_total", {"cause": "split_routing"}),
    "rejected": ("spans_dropped_total", {"reason": "rejected"}),
    "observed": ("spans_dropped_total", {"reason": "observe"}),
    "damaged": ("spool_damaged_total", {}),
    "refused": ("requests_refused_total", {"reason": "disk"}),
    "free": ("disk_free_bytes", {}),
    "backlog": ("backlog_bytes", {}),
    "waited": ("fleet_oldest_wait_seconds", {}),
    "age": ("oldest_held_span_age_seconds", {}),
}


def steady(rate: float, start: float = 0, end: float = math.inf, base: float = 0) -> Curve:
    return lambda minute: base + int(rate * max(0, min(minute, end) - start))


def burst(count: int, at: int, base: int = 0) -> Curve:
    return lambda minute: base + count * (minute >= at)


def both(*curves: Curve) -> Curve:
    return lambda minute: sum(curve(minute) for curve in curves)


def _resolved_within(resolutions, minutes: float) -> Curve:
    return lambda now: sum(n for n, lost, made in resolutions if made <= now <= lost + minutes)


class Target:
    """A replica with one agent. It is in service discovery while `listed`, and fails while `down`.

    `resolved` has, for each resolution: how many findings, when they were raised, and its time.
    `released` is when version 2 began beside version 1.
    Its series are those that the real exposition writes, so a renamed metric fails the cases.
    """

    def __init__(
        self,
        instance="a",
        *,
        since=-30 * DAY,
        listed=range(10**6),
        down=(),
        mode="forward",
        who=("shop", "planner"),
        sample=(),
        fault=None,
        resolved=(),
        released=None,
        **curves: Curve,
    ) -> None:
        self._labels = {"job": "spanguard", "instance": instance}
        self._since, self._listed, self._down = since, listed, down
        if "new_damaged" in curves:
            curves.setdefault("new_open", curves["new_damaged"])
        self._curves = [(*NAMES[name], curve) for name, curve in curves.items()]
        self._released = released
        for window, seconds in WINDOWS.items():
            curve = _resolved_within(resolved, seconds / 60)
            self._curves.append(("recent_calls_resolved", {"window": window}, curve))
        for kind, window in TICKETED.items():
            curve = _resolved_within(resolved, WINDOWS[window] / 60)
            self._curves.append(("recent_findings_resolved", {"kind": kind}, curve))
        gauges = {
            "rules_loaded": 1,
            "disk_free_bytes": GIB,
            "disk_used_bytes": GIB / 4,
            "backlog_bytes": 0,
        }
        gauges |= {"oldest_held_span_age_seconds": 0, "fleet_oldest_wait_seconds": 0}
        recent = {call_id: (call_id, 0) for call_id in sample}
        counts = AgentCounts(*who, since=since * 60, sample=Sample(recent, list(sample)))
        counts.sample.faults = {"": (fault, 0)} if fault else {}
        if released is not None:
            counts.versions = {"1": VersionCounts(since * 60), "2": VersionCounts(released * 60)}
        self._text = expose(Scrape(mode, Counter(), gauges, [counts], 0, {}, {}), "")[0].decode()

    def series(self, minutes: range) -> Iterator[tuple[str, dict, list[float | None]]]:
        up = [float(m not in self._down) if m in self._listed else None for m in minutes]
        yield "up", self._labels, up
        unused = list(self._curves)
        for family in text_string_to_metric_families(self._text):
            for name, labels, value, *_ in family.samples:
                curve = steady(0, base=value)
                for given in unused:
                    if name == f"spanguard_{given[0]}" and given[1].items() <= labels.items():
                        curve = given[2]
                        unused.remove(given)
                        break
                begins = self._since if "agent" in labels else 0
                begins = self._released if labels.get("service_version") == "2" else begins
                values = [
                    curve(m) if is_up and m >= begins else None
                    for m, is_up in zip(minutes, up, strict=True)
                ]
                yield name, labels | self._labels, values
        if unused:
            raise KeyError(f"the hop exposes no {unused[0][:2]}")


@dataclass
class Case:
    says: str
    fires: bool
    at: int
    targets: tuple[Target, ...]
    step: int = 1


def fires(says: str, at: int, *targets: Target, step: int = 1) -> Case:
    return Case(says, True, at, targets, step)


def quiet(says: str, at: int, *targets: Target, step: int = 1) -> Case:
    return Case(says, False, at, targets, step)


def weekdays(minute: int) -> int:
    """A run a minute for five days, none for two, and so on."""
    weeks, rest = divmod(minute, 7 * DAY)
    return weeks * 5 * DAY + min(rest, 5 * DAY)


def collapse(rate: float, at: int, **more: Curve) -> Target:
    return Target(covered=steady(rate, end=at), uncovered=steady(rate, at), **more)


BUSY = steady(100)
VERSIONS = "old_whole", "old_damaged", "new_whole", "new_damaged"
CASES = {
    "SpanguardToolSpanLoss": [
        fires("a fast burn", 75, Target(calls=BUSY, missing=steady(20, 65))),
        fires("1% for hours", 6 * HOUR, Target(calls=BUSY, missing=steady(1)), step=2),
        fires("a new agent's first value", 14, Target(since=10, missing=burst(5, 10))),
        fires(
            "calls spread over replicas",
            14,
            Target(missing=burst(3, 10)),
            Target("b", since=-DAY, missing=burst(2, 10)),
        ),
        fires("a replica that has gone", 20, Target(listed=range(12), missing=burst(9, 10))),
        fires(
            "new losses after a backfill of old ones",
            20,
            Target(calls=BUSY, missing=steady(20, 5, base=900), resolved=[(900, -8 * HOUR, 4)]),
        ),
        fires(
            "a backfill of old calls cancels none of today's",
            16,
            Target(calls=steady(4), missing=burst(20, 10, 30), resolved=[(30, -8 * HOUR, 12)]),
        ),
        fires(
            "staging alone, beside a whole production",
            20,
            Target(who=("shop", "planner", "staging"), calls=steady(2), missing=steady(1)),
            Target("b", who=("shop", "planner", "production"), calls=steady(10**5)),
        ),
        quiet("a mute", 20, Target(calls=steady(2), accepted=BUSY)),
        quiet(
            "a mute closes what was open", 20, Target(missing=burst(9, 5), resolved=[(9, 5, 15)])
        ),
        fires(
            "exempt calls do not dilute it",
            20,
            Target(calls=steady(2), exempt=steady(1000), missing=steady(1)),
        ),
        fires(
            "a replica that lost its data folder",
            14,
            Target(listed=range(8), missing=steady(0, base=70)),
            Target("b", since=10, listed=range(10, 99), missing=burst(6, 10)),
        ),
        quiet("within the objective", 70, Target(calls=steady(1000), missing=steady(0.5))),
        quiet("four calls of a quiet service", 13, Target(missing=burst(4, 10))),
        quiet("a burn that has ended", 50, Target(calls=BUSY, missing=steady(50, end=15))),
        quiet("a lowered severity", 20, Target(calls=BUSY, lost_outcomes=steady(20))),
        quiet(
            "late spans",
            20,
            Target(calls=BUSY, missing=steady(20), resolved=[(20, m, m) for m in range(1, 21)]),
        ),
        quiet(
            "a backfill through another replica",
            14,
            Target(missing=burst(50, 10)),
            Target("b", since=13, resolved=[(50, 10, 13)]),
        ),
        quiet(
            "old counters at a new address",
            14,
            Target(listed=range(8), missing=steady(0, base=500)),
            Target("b", listed=range(10, 99), missing=steady(0, base=500)),
        ),
        quiet(
            "a new agent's three calls, before and after a restart",
            14,
            Target(since=5, listed=range(8), missing=burst(3, 5)),
            Target("b", since=5, listed=range(10, 99), missing=burst(3, 5)),
        ),
        quiet("history from before Prometheus", 4, Target(missing=steady(0, base=500))),
    ],
    "SpanguardToolCoverageCollapse": [
        fires("tool spans stop", 90, collapse(10, HOUR, blind_runs=BUSY)),
        fires("a quiet agent", 20 * HOUR, collapse(0.2, 15 * HOUR, blind_runs=steady(1)), step=10),
        quiet("a mute", 90, collapse(10, HOUR, blind_runs=BUSY, muted=burst(300, 89))),
        quiet("never covered", 90, Target(uncovered=BUSY, blind_runs=BUSY)),
        quiet("too few turns", 90, collapse(0.5, 70, blind_runs=BUSY)),
        quiet("cache hits, with content on", 90, collapse(10, HOUR, runs=BUSY)),
        quiet("spans that came late", 90, collapse(10, HOUR, blind_runs=BUSY, late=steady(10, 61))),
        quiet(
            "coverage has recovered",
            20 * HOUR,
            Target(
                covered=both(steady(10, end=14 * HOUR), steady(10, 19 * HOUR)),
                uncovered=steady(10, 14 * HOUR, 19 * HOUR),
                blind_runs=BUSY,
            ),
            step=10,
        ),
    ],
    "SpanguardToolSpanLossSlowBurn": [
        fires("0.3% for hours", 4 * HOUR, Target(calls=BUSY, missing=steady(0.3)), step=10),
        quiet("0.05%", 8 * HOUR, Target(calls=BUSY, missing=steady(0.05)), step=10),
        quiet("it ended", 9 * HOUR, Target(calls=BUSY, missing=steady(5, end=HOUR)), step=10),
    ],
    "SpanguardRunsTruncated": [
        fires("5% of runs", 30, Target(runs=BUSY, truncated=steady(5))),
        quiet("0.5% of runs", 30, Target(runs=BUSY, truncated=steady(0.5))),
        quiet("a mute", 30, Target(truncated=burst(9, 2), resolved=[(9, 2, 25)])),
        fires(
            "older ones were muted", 30, Target(truncated=burst(9, 2, 50), resolved=[(50, -DAY, 3)])
        ),
        quiet("four in all", 30, Target(runs=steady(1), truncated=burst(4, 2))),
    ],
    "SpanguardToolSpansOrphaned": [
        fires("5% of calls", 30, Target(calls=BUSY, orphaned=steady(5))),
        fires("no known agent", 30, Target(who=("shop", ""), orphaned=steady(1))),
        quiet(
            "their runs turned up",
            30,
            Target(calls=BUSY, orphaned=BUSY, resolved=[(BUSY(1), m, m) for m in range(1, 31)]),
        ),
    ],
    "SpanguardRunSpansMissing": [
        fires("one killed run", 20, Target(who=("shop", ""), no_parent=burst(1, 5))),
        quiet("a slow run", 20, Target(no_parent=burst(1, 5), resolved=[(1, 5, 7)])),
    ],
    "SpanguardToolsNotTraced": [
        fires("no tool span ever", 30, Target(uncovered=steady(1))),
        quiet("tool spans long ago", 30, Target(uncovered=steady(1), tool_spans=steady(0, base=9))),
        quiet("a mute", 30, Target(uncovered=burst(9, 2), muted=burst(9, 25))),
        quiet("no tools", 30, Target(runs=BUSY)),
    ],
    "SpanguardNewVersionLosesSpans": [
        fires(
            "a canary loses all",
            40,
            Target(released=20, old_whole=BUSY, new_damaged=steady(0.5, 20)),
        ),
        quiet("it is as bad as before", 40, Target(released=20, **dict.fromkeys(VERSIONS, BUSY))),
        quiet(
            "the old one is the bad one", 40, Target(released=20, old_damaged=BUSY, new_whole=BUSY)
        ),
        quiet(
            "a mute, or late spans",
            40,
            Target(released=20, old_whole=BUSY, new_damaged=burst(9, 20), new_open=steady(0)),
        ),
        quiet("four runs", 40, Target(released=20, old_whole=BUSY, new_damaged=burst(4, 20))),
        quiet("no older version runs", 40, Target(released=20, new_damaged=BUSY)),
    ],
    "SpanguardRulesRejected": [
        fires("a broken file", 20, Target(rules=steady(0))),
        quiet("mended at once", 20, Target(rules=burst(1, 5))),
    ],
    "SpanguardTracesSplit": [
        fires("two replicas give one ticket", 20, Target(split=BUSY), Target("b", split=BUSY)),
        quiet("long ago", 20, Target(split=steady(0, base=90))),
    ],
    "SpanguardRunsVanished": [
        fires("runs stop", 3 * HOUR, Target(runs=steady(2, end=HOUR)), step=5),
        fires(
            "their series go too",
            3 * HOUR,
            Target(runs=BUSY, listed=range(HOUR)),
            Target("b", who=("other", "other"), runs=BUSY),
            step=5,
        ),
        quiet(
            "an upgrade gives it an environment",
            3 * HOUR,
            Target(runs=BUSY, listed=range(HOUR)),
            Target("b", who=("shop", "planner", "production"), runs=BUSY),
            step=5,
        ),
        quiet("a weekend", 12 * DAY + 6 * HOUR, Target(runs=weekdays), step=30),
        quiet("a rare agent", 3 * HOUR, Target(runs=burst(9, 10)), step=5),
        quiet("the hop is down", 3 * HOUR, Target(runs=BUSY, down=range(HOUR, DAY)), step=5),
        quiet(
            "runs move to another replica",
            3 * HOUR,
            Target(runs=steady(2, end=HOUR)),
            Target("b", since=HOUR, runs=steady(2, HOUR)),
            step=5,
        ),
    ],
    "SpanguardRunsInconclusive": [
        fires("a lasting gap", 45, Target(runs=BUSY, held_back_runs=steady(20))),
        quiet("one restart", 39, Target(runs=steady(1), held_back_runs=burst(200, 10))),
        quiet("content off", 45, Target(blind_runs=BUSY)),
    ],
    "SpanguardDown": [
        fires("the only replica", 10, Target(down=range(5, 99))),
        fires("one of two", 10, Target(), Target("b", down=range(5, 99))),
        fires("no target is left", 10, Target(listed=range(5))),
        quiet("a restart", 6, Target(down=(5, 6))),
        quiet("a replica is scaled away", 10, Target(), Target("b", listed=range(5))),
    ],
    "SpanguardDroppingSpans": [
        fires("the downstream rejects", 6, Target(rejected=burst(1, 5))),
        fires(
            "a damaged spool after a long stop", 41, Target(down=range(5, 40), damaged=burst(1, 40))
        ),
        quiet("observe mode", 20, Target(mode="observe", observed=BUSY)),
        quiet("old drops and a restart", 20, Target(down=(15, 16), rejected=steady(0, base=9))),
    ],
    "SpanguardDeliveryStalled": [
        fires("the downstream stays away", 25, Target(age=steady(60))),
        quiet("spans wait for their trace", 25, Target(age=steady(0, base=60))),
    ],
    "SpanguardFleetWaiting": [
        fires("a replica never answers", 10, Target(waited=steady(60))),
        quiet("a restart", 10, Target(waited=steady(0, base=45))),
    ],
    "SpanguardDiskFilling": [
        fires(
            "a backlog grows",
            10,
            Target(free=steady(-GIB / 25, base=GIB), backlog=steady(GIB / 25)),
        ),
        fires("nearly full", 5, Target(free=steady(0, base=GIB / 100))),
        fires("one tenant is refused", 5, Target(refused=BUSY)),
        quiet(
            "a backlog with hours of room",
            10,
            Target(free=steady(-GIB / 500, base=GIB), backlog=steady(GIB / 500)),
        ),
        quiet("the window fills after a start", 5, Target(free=steady(-GIB / 25, base=GIB))),
        quiet("observe mode", 5, Target(mode="observe", free=steady(0))),
    ],
}
