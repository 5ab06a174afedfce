"""What a run has to wait for before its span may end."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CoroutineType
from typing import Any, Final
from weakref import ref

from spanguard.model.spans import Call

# Nothing announces that a callable was dropped or that a task was cancelled before its first step.
# A finaliser could, but would run inside whatever lock the garbage collector interrupts.
_POLL_INTERVAL: Final = 0.02
_SWEEP_FROM: Final = 256


class InFlightCall:
    """A call that is running, or that `owner` may yet start."""

    __slots__ = ("call", "needs_loop", "on_abandoned", "owner", "thread")

    def __init__(self, call: Call, owner: object = None, *, needs_loop: bool = False) -> None:
        self.call = call
        self.owner: ref[Any] | None = None if owner is None else ref(owner)
        self.thread = threading.get_ident() if owner is None else None
        self.needs_loop = needs_loop
        self.on_abandoned: Callable[[], object] | None = None

    def is_abandoned(self) -> bool:
        if (weak := self.owner) is None:
            return False
        owner = weak()
        gone = owner is None or (isinstance(owner, CoroutineType) and owner.cr_frame is None)
        # It may have started, and even finished, on another thread meanwhile.
        return gone and self.owner is weak


class InFlightCalls:
    def __init__(self, on_abandoned: Callable[[Call], object]) -> None:
        self.closed = False
        # What was in flight at the close.
        self.left: list[InFlightCall] = []
        # The calls of the enclosing run, which inherits those that outlive this one.
        self.outer: InFlightCalls | None = None
        self._on_abandoned = on_abandoned
        # Re-entrant, because collecting a suspended coroutine ends its call.
        self._lock = threading.RLock()
        self._calls: dict[InFlightCall, None] = {}
        self._sweep_at = _SWEEP_FROM
        self._wake: Callable[[], object] | None = None

    def add(self, in_flight: InFlightCall) -> bool:
        """Return whether it came before the close."""
        in_time = self._admit(in_flight)
        if len(self._calls) > self._sweep_at:
            self._sweep_at = 2 * len(self._sweep()) + _SWEEP_FROM
        return in_time

    def _admit(self, in_flight: InFlightCall) -> bool:
        """Locks are taken from the inner run outwards, and nothing is called back under them."""
        with self._lock:
            if not self.closed:
                self._calls[in_flight] = None
            elif self.outer is not None:
                self.outer._admit(in_flight)
            return not self.closed

    def remove(self, in_flight: InFlightCall) -> bool:
        """Return whether it was in flight."""
        with self._lock:
            if in_flight not in self._calls:
                return self.closed and self.outer is not None and self.outer.remove(in_flight)
            del self._calls[in_flight]
            wake = None if self._calls else self._wake
        if wake is not None:
            # The loop that was waiting may have closed.
            with suppress(RuntimeError):
                wake()
        return True

    def _sweep(self) -> list[InFlightCall]:
        """Drop the calls that can never start, and return the rest."""
        for in_flight in self._calls.copy():
            with self._lock:
                if in_flight not in self._calls or not in_flight.is_abandoned():
                    continue
                in_flight.owner = None
            # It stays in flight until it is accounted for, so the run cannot close in between.
            if in_flight.on_abandoned is not None:
                in_flight.on_abandoned()
            else:
                self._on_abandoned(in_flight.call)
            self.remove(in_flight)
        return list(self._calls.copy())

    def _next_wait(self, deadline: float, can_finish: Callable[[InFlightCall], bool]) -> float:
        remaining = self._sweep()
        with self._lock:
            # In one step, so that no call can start between the last one's end and the close.
            self.closed = self.closed or not self._calls
        if self.closed or (remaining and not any(map(can_finish, remaining))):
            return 0
        return min(_POLL_INTERVAL, deadline - time.monotonic())

    def drain(self, timeout: float) -> None:
        """Wait for the calls, except those that need the thread or loop which this blocks."""
        deadline, here = time.monotonic() + timeout, threading.get_ident()
        blocks_loop = _running_loop() is not None

        def can_finish(in_flight: InFlightCall) -> bool:
            return in_flight.thread != here and not (blocks_loop and in_flight.needs_loop)

        ended = threading.Event()
        self._wake = ended.set
        while (wait := self._next_wait(deadline, can_finish)) > 0:
            ended.wait(wait)
            ended.clear()

    async def drain_async(self, timeout: float) -> None:
        if (loop := _running_loop()) is None:
            return
        deadline, ended = time.monotonic() + timeout, asyncio.Event()
        self._wake = partial(loop.call_soon_threadsafe, ended.set)
        while (wait := self._next_wait(deadline, lambda _: True)) > 0:
            timer = loop.call_later(wait, ended.set)
            try:
                await ended.wait()
            finally:
                timer.cancel()
            ended.clear()

    def close(self) -> None:
        self._sweep()
        with self._lock:
            self.closed, self._wake = True, None
            self.left = list(self._calls.copy())
            self._calls.clear()
            for in_flight in self.left:
                self._admit(in_flight)


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
