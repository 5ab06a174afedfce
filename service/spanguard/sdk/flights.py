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

from spanguard.facts.model import Call

# Nothing announces that a callable was dropped or that a task was cancelled before its first step.
# A finaliser could, but would run inside whatever lock the garbage collector interrupts.
_LOOK_EVERY: Final = 0.02
_SWEEP_FROM: Final = 256


class Flight:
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


class Flights:
    def __init__(self, on_abandoned: Callable[[Call], object]) -> None:
        self.closed = False
        # What was in flight at the close.
        self.left: list[Flight] = []
        # Those of the run around this one, which takes over whatever outlives the close.
        self.outer: Flights | None = None
        self._on_abandoned = on_abandoned
        # Re-entrant, because collecting a suspended coroutine ends its flight.
        self._lock = threading.RLock()
        self._flying: dict[Flight, None] = {}
        self._sweep_at = _SWEEP_FROM
        self._wake: Callable[[], object] | None = None

    def add(self, flight: Flight) -> bool:
        """Return whether it came before the close."""
        in_time = self._admit(flight)
        if len(self._flying) > self._sweep_at:
            self._sweep_at = 2 * len(self._sweep()) + _SWEEP_FROM
        return in_time

    def _admit(self, flight: Flight) -> bool:
        """Locks are taken from the inner run outwards, and nothing is called back under them."""
        with self._lock:
            if not self.closed:
                self._flying[flight] = None
            elif self.outer is not None:
                self.outer._admit(flight)
            return not self.closed

    def remove(self, flight: Flight) -> bool:
        """Return whether it was in flight."""
        with self._lock:
            if flight not in self._flying:
                return self.closed and self.outer is not None and self.outer.remove(flight)
            del self._flying[flight]
            wake = None if self._flying else self._wake
        if wake is not None:
            # The loop that was waiting may have closed.
            with suppress(RuntimeError):
                wake()
        return True

    def _sweep(self) -> list[Flight]:
        """Let go of what can never start, and return the rest."""
        for flight in self._flying.copy():
            with self._lock:
                if flight not in self._flying or not flight.is_abandoned():
                    continue
                flight.owner = None
            # It stays in flight until it is accounted for, so the run cannot close in between.
            if flight.on_abandoned is not None:
                flight.on_abandoned()
            else:
                self._on_abandoned(flight.call)
            self.remove(flight)
        return list(self._flying.copy())

    def _next_wait(self, deadline: float, worth_it: Callable[[Flight], bool]) -> float:
        flights = self._sweep()
        with self._lock:
            # In one step, so that no call can start between the last one's end and the close.
            self.closed = self.closed or not self._flying
        if self.closed or (flights and not any(map(worth_it, flights))):
            return 0
        return min(_LOOK_EVERY, deadline - time.monotonic())

    def drain(self, timeout: float) -> None:
        """Wait, but not for what can only go on once this thread does."""
        deadline, here = time.monotonic() + timeout, threading.get_ident()
        blocks_loop = _running_loop() is not None

        def worth_it(flight: Flight) -> bool:
            return flight.thread != here and not (blocks_loop and flight.needs_loop)

        landed = threading.Event()
        self._wake = landed.set
        while (wait := self._next_wait(deadline, worth_it)) > 0:
            landed.wait(wait)
            landed.clear()

    async def drain_async(self, timeout: float) -> None:
        if (loop := _running_loop()) is None:
            return
        deadline, landed = time.monotonic() + timeout, asyncio.Event()
        self._wake = partial(loop.call_soon_threadsafe, landed.set)
        while (wait := self._next_wait(deadline, lambda _: True)) > 0:
            timer = loop.call_later(wait, landed.set)
            try:
                await landed.wait()
            finally:
                timer.cancel()
            landed.clear()

    def close(self) -> None:
        self._sweep()
        with self._lock:
            self.closed, self._wake = True, None
            self.left = list(self._flying.copy())
            self._flying.clear()
            for flight in self.left:
                self._admit(flight)


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
