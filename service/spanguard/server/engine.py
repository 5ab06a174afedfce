"""Runs the pipeline on the event loop: its clock, its commits and its timers.

Commits are made on the loop itself. Nothing can be acknowledged while the disk syncs anyway, and
the requests that arrive meanwhile share the next commit.
"""

import asyncio
import logging
import math
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Final

from spanguard.detector import Gap
from spanguard.export.dispatcher import Dispatcher
from spanguard.export.outcome import Sender
from spanguard.otlp.errors import Unavailable
from spanguard.otlp.requests import Request
from spanguard.otlp.signals import Signal
from spanguard.receive.admission import AdmissionQueue
from spanguard.server.limiter import ResourceLimiter
from spanguard.server.pipeline import Pipeline
from spanguard.spool.database import is_damage

_CHECKPOINT_EVERY: Final = 0.25
# While nothing happens, only the time is recorded, to tell later how long the hop was down.
_HEARTBEAT: Final = 2.0
_IDLE_TICK: Final = 0.5
# A longer silence of the loop is a stall or a suspended machine, in which nothing was accepted.
_MAX_STEP: Final = 1.0
# A mirror gives a call 2 s and never retries it, and any sender's queue may overflow meanwhile.
_STALL_IS_GAP: Final = 1.5
# A spool counts as writable again once no write has failed for this long.
_RECOVERY: Final = 2.0
# A stop starts no batch this close to its deadline, since one that is cut off is sent twice.
_LAST_BATCH: Final = 3.0
# Small requests from many senders wait this long for each other, to share a sync.
_LINGER: Final = 0.008
_LINGER_BELOW: Final = 128 * 1024
_log = logging.getLogger(__name__)


class Engine:
    def __init__(
        self,
        pipeline: Pipeline,
        limiter: ResourceLimiter,
        senders: Mapping[Signal, Sender],
        on_fatal: Callable[[BaseException], None],
    ) -> None:
        self.pipeline = pipeline
        self.limiter = limiter
        self.admission = AdmissionQueue(pipeline.budget.incoming)
        self.accepting = False
        self.writable = True
        self._failed_at = -math.inf
        self.after_checkpoint: list[Callable[[], None]] = []
        self._loop = asyncio.get_running_loop()
        self._on_fatal = on_fatal
        self._dispatcher = Dispatcher(
            pipeline.delivery, senders, pipeline.budget.outgoing, self.clock, self.poke
        )
        self._read_at, self._wall_time = time.monotonic(), time.time()
        self._checkpoint_at = pipeline.now
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._waiting: list[tuple[Request, asyncio.Future[None]]] = []
        self._waiting_size = 0
        self._commit: asyncio.Handle | None = None
        self._crowded = False
        # Committed requests that enter the window over several turns of the loop.
        self._admitting: deque[Iterator[bool]] = deque()
        self._stopped = False

    def clock(self) -> float:
        """Advance the pipeline's time, which counts only time spent running."""
        read_at, wall_time = time.monotonic(), time.time()
        elapsed, self._read_at = read_at - self._read_at, read_at
        # Only the wall clock goes on while the machine is suspended.
        away, self._wall_time = wall_time - self._wall_time, wall_time
        self.pipeline.now += min(elapsed, _MAX_STEP)
        if max(elapsed, away) > _STALL_IS_GAP and self.accepting:
            self.pipeline.note_gap(Gap("stall"))
        return self.pipeline.now

    def start(self) -> None:
        self._read_at, self._wall_time = time.monotonic(), time.time()
        self.accepting = True
        self.poke()

    def close_intake(self) -> None:
        self.accepting = False
        self.pipeline.close_intake()

    # ---- Intake ----

    def accept(self, request: Request) -> asyncio.Future[None]:
        """The future is done once the request may be acknowledged."""
        future = self._loop.create_future()
        self._waiting.append((request, future))
        self._waiting_size += len(request.body)
        self.limiter.took(len(request.body))
        self.admission.spend(len(request.body), request.items)
        if self._waiting_size > self.pipeline.budget.outgoing // 4:
            self._store()
        elif self._commit is None:
            linger = self._crowded and self._waiting_size < _LINGER_BELOW
            self._commit = self._loop.call_later(_LINGER if linger else 0, self._store)
        return future

    def _store(self) -> None:
        if self._commit is not None:
            self._commit.cancel()
        waiting, self._waiting, self._waiting_size, self._commit = self._waiting, [], 0, None
        self._crowded = len(waiting) > 1
        requests = [request for request, _ in waiting]
        self.clock()
        try:
            refs = self.pipeline.store(requests)
        except sqlite3.Error as error:
            self._disk_failed(error)
            for _, future in waiting:
                if not future.done():
                    future.set_exception(
                        Unavailable(f"the spool cannot be written: {error}", "disk")
                    )
            return
        self.limiter.folder.acknowledged = refs[-1].row
        for _, future in waiting:
            if not future.done():
                future.set_result(None)
        self._admitting.append(self.pipeline.admitting(requests, refs))
        if len(self._admitting) == 1:
            self._admit()

    def _admit(self) -> None:
        """Go on until a large request pauses, which lets its answer and health checks through."""
        self.clock()
        try:
            while self._admitting and not next(self._admitting[0], False):
                self._admitting.popleft()
        except Exception as error:
            self._on_fatal(error)
        self.admission.occupied = bool(self._admitting)
        if self._admitting:
            self._loop.call_soon(self._admit)
        self._wake_at(
            self.pipeline.now if self.pipeline.outbox.memory else self.pipeline.detector.next_due
        )

    # ---- Timers ----

    def poke(self) -> None:
        self._wake_at(self.pipeline.now)

    def _wake_at(self, due: float) -> None:
        if due < self._timer_due and not self._stopped:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_due = due
            # The loop's timers have millisecond steps, and may fire that much early.
            delay = due - self.pipeline.now
            self._timer = self._loop.call_later(delay + 0.001 if delay > 0 else 0, self._tick)

    def _tick(self) -> None:
        self._timer, self._timer_due = None, math.inf
        pipeline = self.pipeline
        try:
            now = self.clock()
            # A span that is missed may be in the rest of a request that is half admitted.
            while not self._admitting:
                pipeline.step()
                # Intake gets a turn between steps, but expiry never falls far behind for it.
                if (
                    pipeline.detector.next_due >= now - _MAX_STEP
                    or time.monotonic() > self._read_at + 0.1
                ):
                    break
            since = now - self._checkpoint_at
            if since >= _HEARTBEAT or (since >= _CHECKPOINT_EVERY and pipeline.unsaved):
                self.checkpoint()
            retry_at = self._dispatcher.pump()
        except Exception as error:
            self._on_fatal(error)
            return
        idle = _IDLE_TICK if not pipeline.unsaved else _CHECKPOINT_EVERY
        self._wake_at(min(pipeline.detector.next_due, retry_at, now + idle))

    def checkpoint(self) -> None:
        self._checkpoint_at = self.pipeline.now
        try:
            try:
                self.pipeline.checkpoint()
            finally:
                self.limiter.measure()
        except sqlite3.Error as error:
            self._disk_failed(error)
            return
        except Exception as error:
            self._on_fatal(error)
            return
        if not self.writable and self.pipeline.now > self._failed_at + _RECOVERY:
            _log.info("the spool can be written again")
            self.writable = True
        for listener in self.after_checkpoint:
            listener()

    def _disk_failed(self, error: sqlite3.Error) -> None:
        if is_damage(error):
            self._on_fatal(error)
        elif self.writable:
            _log.error("the spool cannot be written (%s); senders are told to retry", error)
        self.writable, self._failed_at = False, self.pipeline.now

    # ---- Stopping ----

    async def drain(self, timeout: float) -> None:
        """Deliver what can be delivered in the time, and leave the rest in the spool."""
        if self._waiting:
            self._store()
        while self._admitting:
            await asyncio.sleep(0)
        self._stop_timers()
        self.clock()
        self.pipeline.drain()
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            self.checkpoint()
            in_time = time.monotonic() < deadline - min(_LAST_BATCH, timeout / 2)
            if in_time:
                self._dispatcher.pump()
            queues = self.pipeline.outbox.queues.values()
            # A downstream that has failed several times over will not be back in time.
            hopeful = any(q.waiting and q.failures < 3 and not q.unsupported for q in queues)
            if not (hopeful and in_time) and not self._dispatcher.busy:
                break
            await asyncio.sleep(0.02)
        await self.stop()
        try:
            self.pipeline.checkpoint(final=True)
        except sqlite3.Error as error:
            self._disk_failed(error)

    def _stop_timers(self) -> None:
        self._stopped = True
        if self._timer is not None:
            self._timer.cancel()

    async def stop(self) -> None:
        self._stop_timers()
        await self._dispatcher.close()
