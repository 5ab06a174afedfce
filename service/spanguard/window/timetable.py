"""Who is due when, in slots, so that scheduling a trace costs one append."""

import heapq
import math
from typing import Final

from spanguard.window.held import Trace

SLOTS_PER_SECOND: Final = 50


class Timetable:
    def __init__(self) -> None:
        self._slots: dict[int, list[Trace]] = {}
        self._order: list[int] = []

    def slot(self, when: float) -> tuple[float, list[Trace]]:
        """Return the first slot at or after a time: its own time, and the list to append to."""
        number = math.ceil(when * SLOTS_PER_SECOND)
        if number not in self._slots:
            self._slots[number] = []
            heapq.heappush(self._order, number)
        return number / SLOTS_PER_SECOND, self._slots[number]

    def add(self, trace: Trace, when: float) -> None:
        due, traces = self.slot(when)
        if due != trace.due:
            trace.due = due
            traces.append(trace)

    @property
    def next_due(self) -> float:
        return self._order[0] / SLOTS_PER_SECOND if self._order else math.inf

    def take(self, most: int) -> tuple[float, list[Trace]]:
        """Remove entries from the earliest slot."""
        due, traces = self.next_due, self._slots[self._order[0]]
        if len(traces) > most:
            taken = traces[:most]
            del traces[:most]
            return due, taken
        return due, self._slots.pop(heapq.heappop(self._order))
