"""Shares the event loop out among requests, and refuses those that would be answered too late.

Without it an overloaded hop works through requests whose senders have already given up, and
does all that work again when they retry. Meanwhile no timer fires and no health check is answered.
"""

import asyncio
from collections import deque
from typing import Final

from spanguard.otlp.errors import Unavailable

# The work in one turn of the loop, in bytes. The last request may go beyond it.
TURN: Final = 3 * 2**20
_ITEM_WEIGHT: Final = 500
# Since a request arrived. The Collector allows 5 s in all.
MAX_WAIT: Final = 2.5


def _busy() -> Unavailable:
    return Unavailable("the hop is overloaded; try again shortly", "overload")


class AdmissionQueue:
    def __init__(self, memory: int) -> None:
        """`memory` bounds the requests that wait."""
        # Whether an earlier request is still being handled, over several turns.
        self.occupied = False
        self._memory = memory
        self._loop = asyncio.get_running_loop()
        self._spent = 0
        # That of the latest request, as an estimate for those that are not parsed yet.
        self._work_per_byte = 1.0
        self._next_turn: asyncio.Handle | None = None
        self._queue: deque[tuple[asyncio.Future[None], int, float]] = deque()
        self._queued = 0
        # A moving average of how long calls took from their arrival to their answer.
        self._latency = 0.0

    def check_deadline(self, remaining: float) -> None:
        """Refuse a call unread if it would not be answered in the seconds that it has left.

        gRPC hands over one call in each turn of the loop, and keeps the rest in a queue of its own.
        """
        if remaining < min(MAX_WAIT, 2 * self._latency):
            # If every call were refused, nothing else would correct the estimate.
            self._latency *= 0.99
            raise _busy()

    def answered(self, seconds: float) -> None:
        self._latency += (min(seconds, MAX_WAIT) - self._latency) / 4

    async def enter(self, size: int, arrived: float) -> None:
        """Wait until a request that has been read may be handled. `arrived` is the loop's time."""
        if self._spent < TURN and not self._queue and not self.occupied:
            return
        if self._queue and self._queued + size > self._memory:
            raise _busy()
        self._queue.append((waiter := self._loop.create_future(), size, arrived))
        self._queued += size
        self._schedule()
        await waiter

    def spend(self, size: int, items: int) -> None:
        work = size + items * _ITEM_WEIGHT
        self._spent += work
        self._work_per_byte = work / max(1, size)
        self._schedule()

    def _schedule(self) -> None:
        if self._next_turn is None:
            self._next_turn = self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        self._next_turn, self._spent, admitted = None, 0, 0
        too_late = self._loop.time() - MAX_WAIT
        while self._queue and admitted * self._work_per_byte < TURN:
            waiter, size, arrived = self._queue[0]
            if self.occupied and arrived >= too_late:
                break
            self._queue.popleft()
            self._queued -= size
            if waiter.cancelled():
                continue
            if arrived < too_late:
                waiter.set_exception(_busy())
            else:
                waiter.set_result(None)
                admitted += size
        if self._queue:
            self._schedule()
