"""Limits how many gRPC messages are read at once, since a size is not known until it is read."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Final, TypeVar

from spanguard.otlp.errors import Unavailable

_MAX_READS: Final = 8
# A sender that stalls gives up its slot after this long, so that it holds up nobody else.
_STALLED_AFTER: Final = 0.5
# Well within the 5 s that the Collector allows a call.
_MAX_WAIT: Final = 2.0

Body = TypeVar("Body")


class ReadLimiter:
    def __init__(self, memory: int, readers: Callable[[], int]) -> None:
        self._memory = memory
        self._readers = readers
        # The largest recent message. It decays as smaller ones arrive.
        self._largest = memory // 2
        self._reading: dict[object, float] = {}
        self._queue: deque[asyncio.Future[None]] = deque()

    def _has_slot(self, now: float) -> bool:
        active = sum(now - since < _STALLED_AFTER for since in self._reading.values())
        return active < max(
            1, min(_MAX_READS, self._readers(), self._memory // max(1, self._largest))
        )

    async def read(self, read: Callable[[], Awaitable[Body]]) -> Body:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + _MAX_WAIT
        while self._reading and not self._has_slot(loop.time()):
            if loop.time() > deadline:
                raise Unavailable("the hop is busy; try again shortly", "overload")
            self._queue.append(waiter := loop.create_future())
            await asyncio.wait([waiter], timeout=_STALLED_AFTER)
            waiter.cancel()
        self._reading[key := object()] = loop.time()
        try:
            body = await read()
            size = len(body) if isinstance(body, bytes) else 0
            self._largest = max(size, self._largest * 7 // 8)
            return body
        finally:
            del self._reading[key]
            while self._queue:
                if not (waiter := self._queue.popleft()).done():
                    waiter.set_result(None)
                    break
