"""Feeds the store from the journal, and runs queries, without ever holding up the event loop."""

import asyncio
import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Final, TypeVar

from msgspec.structs import asdict

from spanguard.model.findings import Finding
from spanguard.model.policy import Policy
from spanguard.server.engine import Engine
from spanguard.settings.catalogue import Settings
from spanguard.store.location import Location, postgres_url
from spanguard.store.records import SECOND, Limits, ResolvedFinding, StoreError, Totals

if TYPE_CHECKING:
    from spanguard.store.findings import Store

T = TypeVar("T")

# Findings gather for this long, to share a transaction. A failed one is retried as often.
_WRITE_EVERY: Final = 1.0
_MAINTAIN_EVERY: Final = 10.0
_ROUND_SIZE: Final = 4 * 2**20
_READERS: Final = 3
# A store that takes longer than this counts as down.
TIMEOUT: Final = 8.0
_SLOW: Final = f"it has not answered for {TIMEOUT:g} s"
# Keys in the hop's counters, which are committed with the rest of its state. The replica's id
# lasts as long as the counters that the store knows under it.
_REPLICA: Final = "store/replica"
# The last batch of resolved findings that is counted. Spools of 0.1.0 have it under this key.
_COUNTED: Final = "store/credited"
_log = logging.getLogger(__name__)


def in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Unlike an executor's threads, this one cannot keep the process alive if the store hangs."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def run() -> None:
        outcome: tuple[Callable[..., None], object]
        try:
            outcome = future.set_result, work()
        except Exception as error:
            outcome = future.set_exception, error
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(*outcome)

    # Whoever asked may have stopped waiting, and an unseen error would be logged.
    future.add_done_callback(asyncio.Future.exception)
    threading.Thread(target=run, name="store", daemon=True).start()
    return future


class StoreWriter:
    def __init__(self, engine: Engine, settings: Settings, file: Path) -> None:
        pipeline = engine.pipeline
        self._engine = engine
        self._journal = pipeline.journal
        self._counts = counts = pipeline.counts
        counts[_REPLICA] = self.replica = counts[_REPLICA] or secrets.randbits(62) + 1
        self._location: Location = postgres_url(settings.store) if settings.store else file
        retention = round(settings.retention * SECOND)
        self._limits = Limits(retention, settings.max_findings, pipeline.budget.findings)
        self._store: Store | None = None
        self._cause = "it is being opened or upgraded"
        self._tried = False
        self._round: asyncio.Task[None] | None = None
        self._round_ended = asyncio.Event()
        self._began_at = self._write_at = self._maintain_at = 0.0
        self._waiters = 0
        # The counters as the store last took them, or as they were at the start.
        self.recorded = self.totals()
        self._counted = counts[_COUNTED]
        # The policy whose rules have closed all that they hide.
        self._applied: Policy | None = None
        self._readers = asyncio.Semaphore(_READERS)

    @property
    def failure(self) -> str:
        """Why the store cannot be used; empty if it can."""
        slow = self._round is not None and time.monotonic() > self._began_at + TIMEOUT
        return _SLOW if slow and self._tried else self._cause

    def start(self) -> None:
        self._engine.after_checkpoint.append(self._after_checkpoint)
        self._engine.checkpoint()
        if self._round is None:
            self._begin(None)

    async def stop(self, timeout: float = 2.0) -> None:
        """Store what can be stored in the time. The rest stays in the journal."""
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(timeout):
                await self.catch_up(timeout)
                if self._round is None and self.totals() != self.recorded:
                    self._maintain_at = 0.0
                    self._engine.checkpoint()
                while self._round is not None:
                    await self._round_ended.wait()
        self._engine.after_checkpoint.remove(self._after_checkpoint)
        if self._round is not None:
            self._round.cancel()
        elif self._store is not None:
            await asyncio.wait([in_thread(self._store.close)], timeout=timeout)
        self._engine.checkpoint()

    # ---- Writing ----

    def totals(self) -> Totals:
        tally = self._engine.pipeline.tally
        return {who: agent.totals() for who, agent in (tally.evicted | tally.agents).items()}

    def _after_checkpoint(self) -> None:
        """The counters are read here, where they are committed and cannot fall back."""
        self._counted = self._counts[_COUNTED]
        if self._round is not None:
            return
        now = time.monotonic()
        if now >= self._maintain_at:
            self._begin(self.totals())
        elif (self._applied is not self._engine.pipeline.detector.policy and not self._cause) or (
            self._journal.is_ahead and (now >= self._write_at or self._waiters) and not self._cause
        ):
            self._begin(None)

    def _begin(self, totals: Totals | None) -> None:
        self._began_at = time.monotonic()
        self._round = asyncio.create_task(self._write(totals))

    async def _write(self, totals: Totals | None) -> None:
        journal, recorded, counted = self._journal, self.recorded, self._counted
        # The store must know where the counters stood before a crash can forget it.
        introduce = bool(self._cause)
        unstored, last_row = dict(journal.unstored), journal.last_row

        policy, is_whole = self._engine.pipeline.detector.policy, not journal.unsaved
        closing = bool(policy.rules) and self._applied is not policy

        def work() -> tuple[list[tuple[int, list[ResolvedFinding]]], bool]:
            nonlocal closing
            store = self._open()
            store.write((content for _, content in rows), counted)
            closing = closing and store.close_hidden(policy.hides, counted)
            if unstored:
                store.note_unstored(unstored)
            if totals is not None and (introduce or totals != recorded):
                store.record_totals(totals, recorded)
            over_limits = totals is not None and store.enforce_limits()
            return store.uncounted_resolutions(counted), over_limits

        try:
            rows = journal.waiting(_ROUND_SIZE)
            resolutions, over_limits = await in_thread(work)
        except Exception as error:
            self._failed(error)
        else:
            if self._cause and self._tried:
                _log.info("the findings store can be used again")
            self._cause = ""
            journal.taken(rows, unstored)
            for number, findings in resolutions:
                self._count_resolved(number, findings)
            now = time.monotonic()
            behind = journal.taken_through < last_row
            self._write_at = now if behind or not rows else now + _WRITE_EVERY
            if is_whole and not (behind or closing):
                self._applied = policy
            if totals is not None:
                self._maintain_at = now if over_limits else now + _MAINTAIN_EVERY
                self.recorded, tally = totals, self._engine.pipeline.tally
                gone = tally.evicted.items()
                tally.evicted = {who: c for who, c in gone if totals.get(who) != c.totals()}
        self._tried, self._round = True, None
        self._round_ended.set()
        self._round_ended = asyncio.Event()
        if journal.is_ahead and not self._cause and (self._waiters or (behind and rows)):
            self._begin(None)

    def _open(self) -> "Store":
        if self._store is None:
            # SQLAlchemy takes longer to import than the hop takes to start.
            from spanguard.store.findings import Store

            self._store = Store(self._location, self._limits, self.replica)
        return self._store

    def _failed(self, error: Exception) -> None:
        cause = str(error) if isinstance(error, StoreError) else f"{type(error).__name__}: {error}"
        if not (self._cause and self._tried):
            _log.error("findings wait in the spool, since the store cannot be used: %s", cause)
        self._cause = cause
        self._maintain_at = time.monotonic() + _WRITE_EVERY

    def _count_resolved(self, number: int, findings: list[ResolvedFinding]) -> None:
        if number > self._counts[_COUNTED]:
            self._counts[_COUNTED] = number
            for found in findings:
                fields = asdict(found)
                by = fields.pop("by")
                self._engine.pipeline.tally.resolve(Finding(**fields), by, time.time())

    # ---- For the API ----

    async def catch_up(self, timeout: float) -> bool:
        """Wait for the store to hold all that has been decided so far. Return whether it does."""
        journal = self._journal
        if journal.unsaved:
            self._engine.checkpoint()
        last = journal.last_row
        self._waiters += 1
        try:
            async with asyncio.timeout(timeout):
                while journal.taken_through < last and not (self._tried and self._cause):
                    if self._round is None:
                        self._begin(None)
                    await self._round_ended.wait()
        except TimeoutError:
            return False
        finally:
            self._waiters -= 1
        return journal.taken_through >= last and self._engine.writable

    async def ask(self, question: Callable[["Store"], T]) -> T:
        """Run a query on a thread. Raises `StoreError`."""
        try:
            async with asyncio.timeout(TIMEOUT):
                if not self._tried:
                    await self._round_ended.wait()
                if (store := self._store) is None or self.failure:
                    raise StoreError(self.failure)
                await self._readers.acquire()
                answer = in_thread(lambda: question(store))
                answer.add_done_callback(lambda _: self._readers.release())
                await asyncio.wait([answer])
                return answer.result()
        except TimeoutError:
            raise StoreError(self.failure or _SLOW) from None
