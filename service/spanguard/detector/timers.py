"""The traces in the window, and when each is due. Slots make scheduling one cost one append."""

import heapq
import math
from typing import Any, Final

from msgspec import Struct

from spanguard.detector.state import TraceState

SLOTS_PER_SECOND: Final = 50
_PRUNE_EVERY: Final = 32
_PRUNE_ABOVE: Final = 10_000
# How far back a copy of a span is looked for.
_NEARBY: Final = 256


class Trace(Struct, eq=False, gc=False):
    key: bytes
    # Each span's bytes followed by its group. A flat list costs the least per span.
    held: list[Any]
    size: int
    # When the oldest held span arrived, and when the latest span did.
    first: float
    last: float
    # Whether a span has arrived that may complete the trace or a run.
    rooted: bool = False
    # When the trace is next looked at. A timer for any other time is stale.
    due: float = 0.0
    # Only GenAI traces have one, and then `ids` lists the held spans' ids.
    state: TraceState | None = None
    ids: list[bytes] | None = None
    # Whether it is to be judged although no span has arrived.
    woken: bool = False
    rest_until: float = 0.0

    def has_latest_twice(self) -> bool:
        """Whether the latest span's request had it before. In another request it is a retry."""
        ids = self.ids or []
        last = len(ids) - 1
        earlier = (n for n in range(max(0, last - _NEARBY), last) if ids[n] == ids[last])
        return any(self.held[2 * n + 1].ref is self.held[2 * last + 1].ref for n in earlier)


class TimerQueue:
    def __init__(self) -> None:
        self._slots: dict[int, list[Trace]] = {}
        self._order: list[int] = []
        self._takes = 0
        # The fewest entries that there have been since the stale ones were last removed.
        self._fewest = 0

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
        self._takes += 1
        if self._takes % _PRUNE_EVERY == 0:
            self._prune()
        due, traces = self.next_due, self._slots[self._order[0]]
        if len(traces) > most:
            taken = traces[:most]
            del traces[:most]
            return due, taken
        return due, self._slots.pop(heapq.heappop(self._order))

    def _prune(self) -> None:
        """Traces that leave early stay here until their slot, outside the window's budget."""
        entries = sum(map(len, self._slots.values()))
        if entries > self._fewest * 5 // 4 + _PRUNE_ABOVE:
            for number, traces in self._slots.items():
                due = number / SLOTS_PER_SECOND
                traces[:] = [trace for trace in traces if trace.due == due]
            self._fewest = entries = sum(map(len, self._slots.values()))
        self._fewest = min(self._fewest, entries)
