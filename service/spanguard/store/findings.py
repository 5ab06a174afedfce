"""The findings store. Its methods block, and may be called from several threads."""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Final

import msgspec
import sqlalchemy as sa

from spanguard.model.outline import SpanOutline
from spanguard.store import changes, counters, mutes, overview, queries, retention, schema
from spanguard.store.database import Database, log_allowance
from spanguard.store.journal import JournalEntry, decode_entries, encode
from spanguard.store.location import Location
from spanguard.store.records import (
    HOUR,
    SECOND,
    Filters,
    FindingPage,
    Limits,
    Position,
    ResolvedFinding,
    StoredFinding,
    Summary,
    Totals,
    storable,
)
from spanguard.store.session import Session

# What a finding may add to SQLite's log, as it is stored and as another is evicted for it.
_LOG_PER_FINDING: Final = 32 * 1024
_decode_findings = msgspec.msgpack.Decoder(list[ResolvedFinding]).decode
_log = logging.getLogger(__name__)


class Store:
    def __init__(
        self,
        location: Location,
        limits: Limits,
        replica: int,
        clock: Callable[[], float] = time.time,
        monotonic: Callable[[], float] = time.monotonic,
    ) -> None:
        self.database = Database(location, limits.size)
        self._limits = limits
        self._replica = replica
        self._clock = clock
        self._monotonic = monotonic
        # The expiry clock, and the monotonic time at which it was last moved.
        self._expiry = 0, monotonic()
        self._step = log_allowance(limits.size) // _LOG_PER_FINDING

    def _now(self) -> int:
        return round(self._clock() * SECOND)

    def _retained(self, filters: Filters) -> Filters:
        since = max(filters.since, self._now() - self._limits.retention)
        return msgspec.structs.replace(filters, since=since)

    # ---- Writing ----

    def write(self, journal_rows: Iterable[bytes], counted: int = 0) -> None:
        """Apply entries in order. `counted` is as for `uncounted_resolutions`."""
        for entries in self._batches(journal_rows):
            with self.database.writing() as session:
                now = self._now()
                self._keep_to_count(session, changes.apply(session, entries, now), counted)
                more = retention.evict(session, self._limits, now, self._step)
            self.database.shrink()
            while more:
                more = self.enforce_limits()

    def close_hidden(self, hides: mutes.Hides, counted: int) -> bool:
        """Resolve some of the open findings that a rule hides. Return whether more may be left."""
        with self.database.writing() as session:
            closed = mutes.close(session, hides, self._now(), self._step)
            self._keep_to_count(session, closed, counted)
        return len(closed) == self._step

    def _keep_to_count(
        self, session: Session, resolved: list[ResolvedFinding], counted: int
    ) -> None:
        if resolved:
            table = schema.backfills
            last = sa.select(sa.func.max(table.c.number)).where(table.c.replica == self._replica)
            number = max(counted, session.execute(last).scalar() or 0) + 1
            session.insert(table, [(self._replica, number, self._now(), encode(resolved))])

    def _batches(self, journal_rows: Iterable[bytes]) -> Iterator[list[JournalEntry]]:
        """Cut entries into transactions that fit into SQLite's log."""
        batch: list[JournalEntry] = []
        weight = 0
        for content in journal_rows:
            try:
                entries = decode_entries(content)
            except msgspec.DecodeError as error:
                _log.error("some findings in the spool are damaged and are not stored: %s", error)
                continue
            for entry in entries:
                batch.append(entry)
                weight += len(entry.raised) + len(entry.resolved) + (len(entry.outline) >> 13)
                if weight >= self._step:
                    yield batch
                    batch, weight = [], 0
        if batch:
            yield batch

    def enforce_limits(self) -> bool:
        """Do a step of expiry or eviction. Return whether there is more to do."""
        with self.database.writing() as session:
            limits, now, running = self._limits, self._now(), self._monotonic()
            # A clock that has jumped ahead looks the same as a long downtime. So deletion follows
            # the wall clock at no more than twice the speed of real time.
            due = self._expiry[0] + round(2 * (running - self._expiry[1]) * SECOND)
            self._expiry = retention.advance_expiry_clock(session, due, now), running
            more = retention.expire(session, limits, now, self._step)
            more = more or retention.evict(session, limits, now, self._step)
        self.database.shrink()
        return more

    def note_unstored(self, when: Mapping[tuple[str, str, str], float]) -> None:
        """Record when a finding of each service, kind and severity was last left out."""
        rows = [(round(at * SECOND), *map(storable, what)) for what, at in when.items()]
        with self.database.writing() as session:
            retention.note_unstored(session, rows)

    def record_totals(self, totals: Totals, known: Totals) -> None:
        with self.database.writing() as session:
            counters.record(session, self._replica, totals, known, self._now())

    def uncounted_resolutions(self, counted: int) -> list[tuple[int, list[ResolvedFinding]]]:
        """Return what this replica's backfills and rules resolved, in numbered batches.

        The batches up to `counted` are in its committed counters, and are deleted.
        """
        table = schema.backfills
        own = table.c.replica == self._replica
        with self.database.writing() as session:
            session.execute(table.delete().where(own, table.c.number <= counted))
            rows = session.execute(table.select().where(own).order_by(table.c.number))
            return [(row.number, _decode_findings(row.findings)) for row in rows]

    def lease_backfill(self, seconds: float) -> bool:
        """Be the one replica that backfills, for so long. Zero ends the lease."""
        with self.database.writing() as session:
            state, now = session.state, self._now()
            # A lease that reaches further was taken by a clock that was ahead.
            held = now < state["backfill_until"] < now + HOUR
            free = state["backfill_replica"] == self._replica or not held
            if free:
                state["backfill_replica"] = self._replica
                state["backfill_until"] = now + round(seconds * SECOND) if seconds else 0
            return free

    # ---- Reading ----

    def page(self, filters: Filters, limit: int, before: Position | None = None) -> FindingPage:
        with self.database.reading() as session:
            return queries.page(session, self._retained(filters), limit, before)

    def finding(self, finding_id: str) -> StoredFinding | None:
        with self.database.reading() as session:
            return queries.finding(session, finding_id, self._retained(Filters()).since)

    def summary(self, filters: Filters, limit: int) -> Summary:
        with self.database.reading() as session:
            return queries.summary(session, self._retained(filters), limit)

    def count(self, filters: Filters) -> int:
        with self.database.reading() as session:
            return queries.count(session, self._retained(filters))

    def overview(self, choice: overview.Choice, totals: Totals, known: Totals) -> overview.Overview:
        """It includes what this replica has yet to record of its `totals`."""
        with self.database.reading() as session:
            own = counters.unrecorded(session, self._replica, totals, known, self._now())
            return overview.read(
                session, choice._replace(filters=self._retained(choice.filters)), own
            )

    def lost_calls(
        self, call_ids: Collection[str], during: tuple[int, int] | None, limit: int
    ) -> list[StoredFinding]:
        """Return lost calls with these ids, open or not, that may have run `during` a time."""
        with self.database.reading() as session:
            return queries.lost_calls(session, call_ids, during, limit)

    def outlines(self, found: Iterable[StoredFinding]) -> dict[int, tuple[list[SpanOutline], int]]:
        """Return each finding's outline and its trace's span count, by the finding's number."""
        with self.database.reading() as session:
            return queries.outlines(session, [finding.number for finding in found])

    def close(self) -> None:
        self.database.close()
