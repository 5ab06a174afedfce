"""Carries out a backfill in the hop: match, forward, and only then resolve.

One request is served at a time in the whole fleet, and it starts and ends with a store that has
caught up. So whoever comes second finds the finding resolved.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Final

from spanguard.backfill.matching import Match, match
from spanguard.backfill.rows import Row
from spanguard.backfill.spans import bone_for, request_for, tenant_named
from spanguard.checks.report import Finding
from spanguard.hop.engine import Engine
from spanguard.hop.pipeline import validated
from spanguard.otlp.errors import Unavailable
from spanguard.otlp.signals import TRACES
from spanguard.otlp.tenants import Tenant
from spanguard.settings.catalogue import Settings
from spanguard.store.journal import Entry, decode_skeleton, encode
from spanguard.store.keeper import PATIENCE, Keeper
from spanguard.store.records import Stored, StoreError

if TYPE_CHECKING:
    from spanguard.store.findings import Store

# Longer than all the waits of one request together.
_LEASE: Final = 6 * PATIENCE
_LEASE_WAIT: Final = 15.0


class Conflict(Exception):
    """The hop is in no position to backfill. The text says why."""


class Filler:
    def __init__(self, engine: Engine, keeper: Keeper, settings: Settings) -> None:
        self._engine = engine
        self._keeper = keeper
        self._skew = settings.clock_skew.nanoseconds
        self._headers = settings.tenant_header_names()
        self._turn = asyncio.Lock()

    async def fill(self, rows: Sequence[Row], *, dry_run: bool) -> list[Match]:
        """Raises `Conflict`, `Unavailable` or `StoreError`. Any of them may be retried."""
        if self._engine.pipeline.observing:
            raise Conflict("a hop with --mode observe forwards nothing, so it cannot backfill")
        if dry_run:
            return await self._match(rows)
        async with self._turn:
            await self._lease()
            try:
                matches = await self._match(rows)
                pairs = zip(matches, rows, strict=True)
                await self._forward(
                    [(m.stored, row) for m, row in pairs if m.stored and m.outcome == "matched"]
                )
            finally:
                # While resolutions wait in the journal, another replica would repeat the work.
                if await self._keeper.catch_up(PATIENCE):
                    with suppress(StoreError):
                        await self._keeper.ask(lambda store: store.lease_backfill(0))
            return matches

    async def _lease(self) -> None:
        deadline = time.monotonic() + _LEASE_WAIT
        while not await self._keeper.ask(lambda store: store.lease_backfill(_LEASE)):
            if time.monotonic() > deadline:
                raise Conflict("another replica is backfilling; try again in a minute")
            await asyncio.sleep(0.1)

    async def _match(self, rows: Sequence[Row]) -> list[Match]:
        if not await self._keeper.catch_up(PATIENCE):
            raise StoreError(self._keeper.trouble or "it lags behind the hop; try again shortly")
        return await self._keeper.ask(lambda store: match(rows, store, self._skew))

    async def _forward(self, calls: list[tuple[Stored, Row]]) -> None:
        engine = self._engine
        parcels = await self._keeper.ask(lambda store: self._parcels(store, calls)) if calls else []
        for tenant, body, entries in parcels:
            if not engine.accepting:
                raise Unavailable("the hop is starting or stopping", "shutdown")
            engine.room.check(TRACES, tenant, len(body), len(body))
            await engine.accept(validated(TRACES, tenant, body))
            for entry in entries:
                entry.wall_time = time.time()
                engine.pipeline.journal.append(entry)

    def _parcels(
        self, store: "Store", calls: list[tuple[Stored, Row]]
    ) -> list[tuple[Tenant, bytes, list[Entry]]]:
        """Return each tenant's spans, with the journal entries that resolve their findings."""
        skeletons = store.skeletons([stored.position.number for stored, _ in calls])
        spans: dict[Tenant, list[tuple[Finding, Row]]] = {}
        entries: dict[Tenant, list[Entry]] = {}
        for (finding, position, *_), row in calls:
            try:
                tenant = tenant_named(finding.tenant, self._headers)
            except ValueError:
                why = f"the tenant of finding {finding.id} does not fit this hop's --tenant-headers"
                raise Conflict(why) from None
            sender = (
                tenant.name,
                finding.service,
                finding.namespace or "",
                finding.environment or "",
            )
            tenant = Tenant(
                tenant.name, self._engine.pipeline.routes.headers.get(sender, tenant.headers)
            )
            skeleton, count = skeletons[position.number]
            bones = encode([*decode_skeleton(skeleton), bone_for(finding, row)])
            entry = Entry(0, [], [(finding, "backfill")], bones, count + 1)
            spans.setdefault(tenant, []).append((finding, row))
            entries.setdefault(tenant, []).append(entry)
        return [(tenant, request_for(spans[tenant]), entries[tenant]) for tenant in spans]
