"""Runs the fleet's rounds on a thread, one at a time, so that the event loop never waits."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Final

from spanguard.detector import SyncReply, SyncRequest
from spanguard.server.engine import Engine
from spanguard.server.store_writer import in_thread
from spanguard.settings.catalogue import Settings
from spanguard.store.location import postgres_url
from spanguard.store.records import StoreError

if TYPE_CHECKING:
    from spanguard.fleet.tables import FleetTables

ROUND_EVERY: Final = 0.5
_LEAVE_WITHIN: Final = 5.0
_log = logging.getLogger(__name__)


def retention(settings: Settings) -> float:
    """Index entries outlast `--remember` a little, since a trace is last judged at its end."""
    return settings.remember + settings.grace + settings.max_hold


class SyncLoop:
    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        replica: int,
        on_fatal: Callable[[BaseException], None],
    ) -> None:
        self._engine = engine
        self._settings = settings
        self._replica = replica
        self._on_fatal = on_fatal
        self._detector = engine.pipeline.detector
        memory = engine.pipeline.budget.remembered_memory // 4
        self._detector.join_fleet(replica, memory, engine.clock())
        self._tables: FleetTables | None = None
        self._failing = self._leaving = self._behind = False
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        # The others wait for a replica that has joined, so its id must outlive a crash.
        self._engine.checkpoint()
        self._task = asyncio.create_task(self._run())

    async def stop(self) -> None:
        """Share what the drain has left, and leave the fleet."""
        assert self._task is not None
        self._leaving = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._task, _LEAVE_WITHIN)
        if self._failing or self._task.cancelled():
            _log.warning("the fleet could not be told of this stop, and waits for this replica")
        elif self._tables is not None:
            await asyncio.wait([in_thread(self._tables.database.close)], timeout=1)

    async def _run(self) -> None:
        try:
            while await self._round():
                urgent = self._behind or self._leaving
                await asyncio.sleep(0.01 if urgent else ROUND_EVERY)
        except Exception as error:
            self._on_fatal(error)

    async def _round(self) -> bool:
        """Return whether to go on."""
        engine, leaving = self._engine, self._leaving
        sent = self._detector.sync_request(engine.clock(), stopping=not engine.accepting)
        sent.leaving = leaving and sent.complete
        try:
            reply = await in_thread(lambda: self._exchange(sent))
        except StoreError as error:
            if not self._failing:
                _log.error("absences stay unconfirmed until the fleet can be asked: %s", error)
            self._failing = True
            self._behind = self._detector.apply_remote(sent, None, engine.clock())
            return not leaving
        if self._failing:
            _log.info("the fleet can be asked again")
        self._failing = False
        if not sent.leaving:
            self._behind = self._detector.apply_remote(sent, reply, engine.clock())
            engine.poke()
        return not sent.leaving

    def _exchange(self, sent: SyncRequest) -> SyncReply:
        if self._tables is None:
            # SQLAlchemy takes longer to import than the hop takes to start.
            from spanguard.fleet.tables import FleetTables
            from spanguard.store.database import Database

            database = Database(postgres_url(self._settings.store), 0)
            self._tables = FleetTables(database, self._replica, retention(self._settings))
        return self._tables.exchange(sent)
