"""How each tool and agent has fared, by version. Times are spans' own, so order does not matter."""

from bisect import bisect_right, insort
from collections import OrderedDict
from typing import Final

from msgspec import Struct, structs

MAX_SUBJECTS: Final = 20_000
MAX_VERSIONS: Final = 6
_KEPT: Final = 32
# Fewer runs than these prove nothing: without any span ever, and on each side of a change.
_NEVER, _ENOUGH = 3, 5

# A tenant, a service, an environment, and a tool or whatever else is followed.
Subject = tuple[str, str, str, str]
# The name and version of the service, and of the scopes that recorded the run and its turns.
Version = tuple[tuple[str, str], ...]


class Outcomes(Struct, array_like=True, gc=False):
    """One subject's runs in one version. It is part of the spool's format."""

    first: int
    last: int
    whole: int = 0
    last_whole: int = 0
    missed: int = 0
    first_missed: int = 0
    # The latest, in order, after the first of the present streak.
    missed_at: list[int] = []

    def missed_since(self, time: int) -> int:
        return len(self.missed_at) - bisect_right(self.missed_at, time)


Versions = dict[Version, Outcomes]


class History:
    def __init__(self) -> None:
        self.subjects: OrderedDict[Subject, Versions] = OrderedDict()
        self.unsaved: set[Subject] = set()

    def of(self, subject: Subject) -> Versions:
        return self.subjects.get(subject, {})

    def note(self, subject: Subject, version: Version, time: int, *, whole: bool) -> None:
        versions = self.subjects.get(subject)
        if versions is None:
            versions = self.subjects[subject] = {}
            if len(self.subjects) > MAX_SUBJECTS:
                self.unsaved.add(self.subjects.popitem(last=False)[0])
        self.subjects.move_to_end(subject)
        self.unsaved.add(subject)
        if (outcomes := versions.get(version)) is None:
            if len(versions) >= MAX_VERSIONS:
                _drop_one(versions)
            outcomes = versions[version] = Outcomes(time, time)
        if time > outcomes.last:
            outcomes.last = time
        elif time < outcomes.first:
            outcomes.first = time
        if whole:
            outcomes.whole += 1
            if time > outcomes.last_whole:
                outcomes.last_whole = time
        else:
            outcomes.missed += 1
            outcomes.first_missed = min(outcomes.first_missed or time, time)
            insort(outcomes.missed_at, time)
            if len(outcomes.missed_at) > _KEPT:
                del outcomes.missed_at[int(outcomes.missed_at[0] > outcomes.last_whole)]


def _drop_one(versions: Versions) -> None:
    """Keep the last version that worked, however many have failed since."""
    best = max(versions, key=lambda version: versions[version].last_whole)
    del versions[min(versions.keys() - {best}, key=lambda version: versions[version].last)]


def never_whole(versions: Versions) -> str:
    missed = sum(outcomes.missed for outcomes in versions.values())
    is_so = missed >= _NEVER and not any(outcomes.whole for outcomes in versions.values())
    return f"none in {missed} runs that called it" if is_so else ""


def last_whole(versions: Versions) -> int:
    return max((outcomes.last_whole for outcomes in versions.values()), default=0)


def stopped(versions: Versions, time: int, at_once: int) -> str:
    """Describe a change from always to never, within one version, that came before a time.

    Runs that start within `at_once` of each other may all have met one full queue.
    """
    since = last_whole(versions)
    for outcomes in versions.values() if time > since else ():
        streak = outcomes.missed_since(since)
        # What chance the losses before leave for so many in a row.
        earlier = 0 if streak == _KEPT else outcomes.missed - streak
        chance = ((earlier + 1) / (earlier + outcomes.whole + 2)) ** streak
        is_sure = min(streak, outcomes.whole) >= _ENOUGH and chance < 1e-4
        if is_sure and outcomes.missed_at[-1] - outcomes.missed_at[-streak] > at_once:
            number = f"{streak} or more" if streak == _KEPT else streak
            return f"a span in {outcomes.whole} runs, then none in {number}"
    return ""


def among(runs: Versions, faults: Versions) -> Versions:
    """Return how all runs fared, given those that had one kind of fault."""
    return runs | {
        version: structs.replace(bad, first=run.first, last=run.last, whole=run.whole - bad.missed)
        for version, bad in faults.items()
        if (run := runs.get(version)) and run.whole >= bad.missed
    }


def began_with(versions: Versions, version: Version, at_once: int) -> str:
    """Describe the version that a fault came with: it fails from its start, and far more often."""
    new = versions.get(version)
    if new is None or new.missed < _NEVER or new.missed_at[-1] - new.first_missed <= at_once:
        return ""
    share = new.missed / (new.missed + new.whole)
    is_early = 4 * (new.first_missed - new.first) <= new.last - new.first
    if share < 0.2 or not is_early or (new.whole and new.missed < _ENOUGH):
        return ""
    for earlier, old in sorted(versions.items(), key=lambda item: -item[1].first):
        runs = old.whole + old.missed
        if old.first < new.first and runs * share >= _ENOUGH and old.missed * 10 <= runs * share:
            for (name, was), (same, now) in zip(earlier, version, strict=True):
                if name == same and was and now and was != now:
                    after = f"{new.missed} of {new.missed + new.whole} runs of {name} {now}"
                    return f"{after}, against {old.missed} of {runs} of {was}"
    return ""
