"""Carries out a backfill in the hop: match, forward, and only then resolve.

One request is served at a time in the whole fleet, and it starts and ends with a store that has
caught up. So whoever comes second finds the finding resolved.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Final

from spanguard.backfill.matching import Match, match
from spanguard.backfill.rows import Row
from spanguard.backfill.spans import outline_for, request_for, tenant_named
from spanguard.otlp.errors import Unavailable
from spanguard.otlp.requests import validated
from spanguard.otlp.signals import TRACES
from spanguard.otlp.tenants import Tenant
from spanguard.server.engine import Engine
from spanguard.server.store_writer import TIMEOUT, StoreWriter
from spanguard.settings.catalogue import Settings
from spanguard.store.journal import JournalEntry, encode
from spanguard.store.records import StoredFinding, StoreError, to_record

# Longer than all the waits of one request together.
_LEASE: Final = 6 * TIMEOUT
_LEASE_WAIT: Final = 15.0


class Conflict(Exception):
    """The hop is in no position to backfill. The text says why."""


class Backfiller:
    def __init__(self, engine: Engine, writer: StoreWriter, settings: Settings) -> None:
        self._engine = engine
        self._writer = writer
        self._skew = settings.clock_skew.nanoseconds
        self._headers = settings.tenant_header_names()
        self._lock = asyncio.Lock()

    async def fill(self, rows: Sequence[Row], *, dry_run: bool) -> list[Match]:
        """Raises `Conflict`, `Unavailable` or `StoreError`. Any of them may be retried."""
        if self._engine.pipeline.observing:
            raise Conflict("a hop with --mode observe forwards nothing, so it cannot backfill")
        if dry_run:
            return await self._match(rows)
        async with self._lock:
            await self._lease()
            try:
                matches = await self._match(rows)
                pairs = zip(matches, rows, strict=True)
                await self._forward(
                    [(m.finding, row) for m, row in pairs if m.finding and m.outcome == "matched"]
                )
            finally:
                # While resolutions wait in the journal, another replica would repeat the work.
                if await self._writer.catch_up(TIMEOUT):
                    with suppress(StoreError):
                        await self._writer.ask(lambda store: store.lease_backfill(0))
            return matches

    async def _lease(self) -> None:
        deadline = time.monotonic() + _LEASE_WAIT
        while not await self._writer.ask(lambda store: store.lease_backfill(_LEASE)):
            if time.monotonic() > deadline:
                raise Conflict("another replica is backfilling; try again in a minute")
            await asyncio.sleep(0.1)

    async def _match(self, rows: Sequence[Row]) -> list[Match]:
        if not await self._writer.catch_up(TIMEOUT):
            raise StoreError(self._writer.failure or "it lags behind the hop; try again shortly")
        return await self._writer.ask(lambda store: match(rows, store, self._skew))

    async def _forward(self, calls: list[tuple[StoredFinding, Row]]) -> None:
        engine = self._engine
        outlines = await self._writer.ask(lambda store: store.outlines(f for f, _ in calls))
        by_tenant: dict[Tenant, list[tuple[StoredFinding, Row]]] = {}
        for call in calls:
            by_tenant.setdefault(self._tenant(call[0]), []).append(call)
        for tenant, own in by_tenant.items():
            body = await asyncio.to_thread(request_for, own)
            if not engine.accepting:
                raise Unavailable("the hop is starting or stopping", "shutdown")
            engine.limiter.check(TRACES, tenant, len(body), len(body))
            await engine.accept(validated(TRACES, tenant, body))
            for finding, row in own:
                spans, count = outlines[finding.number]
                outline = encode([*spans, outline_for(finding, row)])
                resolved = [(to_record(finding), "backfill")]
                entry = JournalEntry(time.time(), [], resolved, outline, count + 1)
                engine.pipeline.journal.append(entry)

    def _tenant(self, finding: StoredFinding) -> Tenant:
        """Return a finding's tenant, with the headers that its service last sent."""
        try:
            tenant = tenant_named(finding.tenant, self._headers)
        except ValueError:
            why = f"the tenant of finding {finding.id} does not fit this hop's --tenant-headers"
            raise Conflict(why) from None
        sender = tenant.name, finding.service, finding.namespace or "", finding.environment or ""
        return Tenant(tenant.name, self._engine.pipeline.routes.headers.get(sender, tenant.headers))
