"""The findings store. Its methods block, and may be called from several threads."""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Final

import msgspec
from msgspec import structs

from spanguard.store import blocks, changes, counters, queries, retention, schema
from spanguard.store.database import Database, log_allowance, replace
from spanguard.store.journal import Entry, decode_entries
from spanguard.store.location import Location
from spanguard.store.records import (
    HOUR,
    SECOND,
    Credit,
    Detail,
    Filters,
    Limits,
    Page,
    Position,
    Stored,
    Summary,
    Totals,
)

# What a finding may add to SQLite's log, as it is stored and as another is evicted for it.
_LOG_PER_FINDING: Final = 14 * 1024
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
        self._expiry = retention.ExpiryClock(monotonic)
        self._step = log_allowance(limits.size) // _LOG_PER_FINDING

    def _now(self) -> int:
        return round(self._clock() * SECOND)

    @property
    def _oldest(self) -> int:
        return max(0, self._now() - self._limits.retention)

    def _retained(self, filters: Filters) -> Filters:
        return structs.replace(filters, since=max(filters.since, self._oldest))

    # ---- Writing ----

    def write(self, journal_rows: Iterable[bytes], credited: int = 0) -> None:
        """Apply entries in order. `credited` is the last credit that this replica has counted."""
        for entries in self._batches(journal_rows):
            with self.database.writing() as session:
                now = self._now()
                if closed := changes.apply(session, entries, now):
                    counters.credit(session, self._replica, credited, closed, now)
                crowded = retention.evict(session, self._limits, now, self._step)
            self.database.shrink()
            if crowded:
                self._evict()

    def _batches(self, journal_rows: Iterable[bytes]) -> Iterator[list[Entry]]:
        """Cut entries into transactions that fit into SQLite's log."""
        batch: list[Entry] = []
        weight = 0
        for content in journal_rows:
            try:
                entries = decode_entries(content)
            except msgspec.DecodeError as error:
                _log.error("some findings in the spool are damaged and are not stored: %s", error)
                continue
            for entry in entries:
                batch.append(entry)
                weight += len(entry.raised) + len(entry.resolved) + (len(entry.skeleton) >> 12)
                if weight >= self._step:
                    yield batch
                    batch, weight = [], 0
        if batch:
            yield batch

    def _evict(self) -> None:
        more = True
        while more:
            with self.database.writing() as session:
                more = retention.evict(session, self._limits, self._now(), self._step)
            self.database.shrink()

    def tidy(self) -> bool:
        """Do a step of what the limits ask for. Return whether there is more to do."""
        with self.database.writing() as session:
            limits, now = self._limits, self._now()
            more = retention.expire(session, limits, self._expiry, now, self._step)
            more = more or retention.evict(session, limits, now, self._step)
        self.database.shrink()
        return more

    def note_unstored(self, when: Mapping[tuple[str, str], float]) -> None:
        """Record when a finding of each kind and severity was last left out."""
        rows = [(round(at * SECOND), *map(str.encode, what)) for what, at in when.items()]
        with self.database.writing() as session:
            session.insert(schema.gaps, rows, replace)

    def record_totals(self, totals: Totals, known: Totals) -> None:
        with self.database.writing() as session:
            counters.record(session, self._replica, totals, known, self._now())

    def credits(self, counted: int) -> list[Credit]:
        with self.database.writing() as session:
            return counters.owed(session, self._replica, counted)

    def lease_backfill(self, seconds: float) -> bool:
        """Be the one replica that backfills, for so long. Zero ends the lease."""
        with self.database.writing() as session:
            head, now = session.head, self._now()
            # A lease that reaches further was taken by a clock that was ahead.
            held = now < head["backfill_until"] < now + HOUR
            free = head["backfill_replica"] == self._replica or not held
            if free:
                head["backfill_replica"] = self._replica
                head["backfill_until"] = now + round(seconds * SECOND) if seconds else 0
            return free

    # ---- Reading ----

    def page(self, filters: Filters, limit: int, before: Position | None = None) -> Page:
        with self.database.reading() as session:
            return queries.page(session, self._retained(filters), limit, before)

    def detail(self, finding_id: str) -> Detail | None:
        with self.database.reading() as session:
            return queries.detail(session, finding_id, self._oldest)

    def summary(self, filters: Filters, limit: int) -> Summary:
        with self.database.reading() as session:
            return queries.summary(session, self._retained(filters), limit)

    def overview(self, since: int, totals: Totals, known: Totals) -> counters.Overview:
        with self.database.reading() as session:
            since = max(since, self._oldest)
            return counters.read(session, since, self._replica, totals, known, self._now())

    def lost_calls(
        self, call_ids: Collection[str], during: tuple[int, int] | None, limit: int
    ) -> list[Stored] | None:
        with self.database.reading() as session:
            return queries.lost_calls(session, call_ids, during, limit)

    def skeletons(self, numbers: list[int]) -> dict[int, blocks.Skeleton]:
        with self.database.reading() as session:
            return blocks.read_skeletons(session, numbers)

    def close(self) -> None:
        self.database.close()
