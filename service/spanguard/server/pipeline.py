"""The hop without sockets or clocks: requests and the time go in, batches and findings come out.

Two kinds of commit keep it whole through a crash:
- `store` adds requests to the inbox, before they are acknowledged.
- `checkpoint` writes everything else at once: the detector's snapshot, findings, counters, batches
  that wait, and the deletion of the inbox rows that nothing depends on any more.

A restart feeds the remaining inbox rows to the detector again. It recognises the spans that it
judged before, so they can be sent twice but are never checked twice.
"""

import logging
import math
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from mmap import mmap
from typing import Final

from spanguard.detector import Detector, Gap, Release, Waits
from spanguard.dialects.reader import reader_for
from spanguard.export.delivery import Delivery
from spanguard.export.outbox import Outbox
from spanguard.export.queue import InboxRef
from spanguard.metrics.exposition import held
from spanguard.metrics.tally import Tally
from spanguard.otlp.errors import Refusal
from spanguard.otlp.requests import Request, validated
from spanguard.otlp.signals import LOGS, SIGNALS, TRACES
from spanguard.server import state
from spanguard.server.budget import Budget
from spanguard.server.inbox import Inbox
from spanguard.server.routes import Routes
from spanguard.settings.catalogue import Settings
from spanguard.spool.database import Row, Spool, is_damage
from spanguard.store.journal import Journal

# SDKs send a span up to this long after its end.
_EXPORT_DELAY: Final = 10.0
# A sender's next retry after a downtime comes within this multiple of it, and within these bounds.
_RETRY_FACTOR, _FIRST_RETRY, _LAST_RETRY = 1.5, 1.0, 45.0
# A larger request enters the window in slices of this many spans, with room made in between.
_SLICE: Final = 4096
_PARSED_SPAN: Final = 500
_SHED_STEP: Final = 2**20
# Until its long-held spans are moved, a crash sends the whole of a request again.
_COMPACT_EVERY: Final = 1.0
_log = logging.getLogger(__name__)


class Pipeline:
    def __init__(
        self,
        settings: Settings,
        spool: Spool,
        seen: bytearray | mmap,
        wall_clock: Callable[[], float],
    ) -> None:
        stored = spool.state()
        self._state = saved = state.read_hop(stored)
        self.now = self._compacted_at = saved.now
        # Since when senders have been turned away by a stop or a start; else 0.
        self._closed_since = saved.wall_time
        self.spool = spool
        self.observing = settings.mode == "observe"
        self.budget = budget = Budget(settings.memory_limit, settings.disk_limit)
        self.routes = Routes()
        # When senders were last refused, by reason, and whether the latest rules could be read.
        self.refused_at: dict[str, float] = {}
        self.rules_loaded = True
        self.tally = state.restore(stored, Tally(settings.max_agents), self.routes)
        self.counts = self.tally.counts
        self.journal = Journal(spool, budget.journal, self.counts)
        waits = Waits(*(getattr(settings, name) for name in Waits._fields))
        self.detector = Detector(settings.policy(), waits, self.now, wall_clock, spool, seen)
        if stored:
            self.detector.restore(stored, spool.pages(), self.now)
        self.inbox = Inbox(spool, saved.last_inbox_row)
        self.outbox = Outbox(spool, budget.rejected, self.counts, wall_clock)
        self.delivery = Delivery(self.outbox, settings.forward_concurrency)
        self._settings = settings
        self._wall_clock = wall_clock
        # Whether the latest checkpoint that was made ahead of time failed, with none since.
        self._stuck = False
        self._reconcile()

    # ---- Starting ----

    def _reconcile(self) -> None:
        """Make received = forwarded + held + dropped agree with what the spool really holds."""
        spool, counts = self.spool, self.counts
        for backlog in spool.backlogs("inbox", after=self._state.last_inbox_row):
            counts[f"{backlog.signal.name}/received"] += backlog.items
        backlogs = spool.backlogs("inbox") + spool.backlogs("outbox")
        reason = "observe" if self._state.observing else "damaged"
        for name, signal in SIGNALS.items():
            surplus = sum(b.items for b in backlogs if b.signal is signal) - held(counts, name)
            if not self._state.wall_time:
                counts[f"{name}/received"] += surplus
                continue
            if surplus < 0:
                counts[f"{name}/dropped/{reason}"] -= surplus
            if signal is TRACES:
                counts["spans_replayed"] += max(0, surplus - counts["traces/surplus"])
            counts[f"{name}/surplus"] = max(0, surplus)

    def resume(self, *, judge: bool = True, lost_state: bool = False) -> None:
        """Feed the inbox to the detector again, or else send it on as it is."""
        # What an observing hop held was in no spool.
        lead = _EXPORT_DELAY + (self._settings.max_hold if self._state.observing else 0)
        self._note_downtime(lead, lost_state)
        last, after = self.inbox.last_row, 0
        while (row := self.spool.after("inbox", after)) and row.id <= last:
            after, ref = row.id, self.inbox.ref(row, self.now)
            try:
                if judge:
                    self.admit([validated(row.signal, row.tenant, row.body)], [ref])
                else:
                    self.outbox.add(row.signal, row.tenant, row.body, {ref: row.items}, self.now)
                    self.spill()
            except Refusal as error:
                _log.error("a request in the spool is damaged and is set aside: %s", error)
                self.outbox.add_damaged(row, ref)
                self.note_gap(Gap("state_lost", tenant=row.tenant.name))
        # The replay was downtime too.
        self._note_downtime(lead, lost_state)
        self._closed_since = 0.0

    def _note_downtime(self, lead: float, lost_state: bool) -> None:
        """While a sender waits to retry, however briefly, its queue may overflow."""
        until = self._wall_clock()
        since, cause = (
            self._closed_since or until,
            "restart" if self._closed_since else "first_start",
        )
        if self._closed_since:
            until += min(_LAST_RETRY, max(0, until - since) * _RETRY_FACTOR + _FIRST_RETRY)
        start, end = (0 if lost_state else since - lead), until + self._settings.diverted_for
        self.note_gap(Gap("state_lost" if lost_state else cause, int(start * 1e9), int(end * 1e9)))

    def note_gap(self, gap: Gap) -> None:
        self.detector.note_gap(gap, self.now)

    def close_intake(self) -> None:
        self._closed_since = self._closed_since or self._wall_clock()

    # ---- In ----

    def store(self, requests: Sequence[Request]) -> list[InboxRef]:
        """Commit requests, which may then be acknowledged. Pass each on to `admit`."""
        if self.observing:
            refs = [InboxRef(0, r.items, r.items, self.now) for r in requests]
        else:
            wall_time = self._wall_clock()
            rows = [
                Row(number, r.signal, r.tenant, r.items, wall_time, r.body)
                for number, r in enumerate(requests, self.inbox.last_row + 1)
            ]
            with self.spool.transaction():
                self.spool.insert("inbox", rows)
            refs = [self.inbox.ref(row, self.now) for row in rows]
        for request in requests:
            self.counts[f"{request.signal.name}/received"] += request.items
        return refs

    def admit(self, requests: Sequence[Request], refs: Sequence[InboxRef]) -> None:
        for _ in self.admitting(requests, refs):
            pass

    def admitting(self, requests: Sequence[Request], refs: Sequence[InboxRef]) -> Iterator[bool]:
        """Admit requests, pausing after each slice of a large one. Do not `step` in a pause."""
        for (signal, tenant, body, items, traces), ref in zip(requests, refs, strict=True):
            if traces is None:
                if self.observing and not ref.row:
                    self.counts[f"{signal.name}/dropped/observe"] += items
                else:
                    self.outbox.add(signal, tenant, body, {ref: items}, self.now)
                if signal is LOGS:
                    self.detector.add_logs(body, tenant, self.now)
                self._fit(self.budget.window)
                continue
            if tenant.headers or self.routes.headers:
                self.routes.note_all(map(reader_for, traces.scopes), tenant)
            # The parsed request stays in memory until its last slice is in.
            parsed = 2 * len(body) + items * _PARSED_SPAN if items > _SLICE else 0
            for scopes in traces.slices(_SLICE):
                self.detector.add_spans(scopes, tenant, ref, self.now)
                self._fit(max(self.budget.outgoing, self.budget.window - parsed))
                if parsed:
                    yield True

    def _fit(self, size: int) -> None:
        if self.detector.held_size > size:
            self.shed(size - _SHED_STEP)
        self.spill()

    def shed(self, size: int, most: float = math.inf) -> None:
        """Let spans leave until the window fits a size, or about `most` of them have left."""
        self.counts["spans_left_early"] += self._shrink(size, most)

    def _shrink(self, size: int, most: float = math.inf) -> int:
        """Go in steps, since spans that leave are copied before their originals are freed."""
        detector, left = self.detector, 0
        while detector.held_size > max(0, size) and left < most:
            left += detector.release(max(size, detector.held_size - _SHED_STEP), self.now)
            self.spill()
        return left

    # ---- Out ----

    def step(self) -> None:
        """Do some of what is due at `now`."""
        self.detector.advance(self.now)
        self.spill()

    def _take_events(self) -> None:
        events, wall_time = self.detector.take_events(), self._wall_clock()
        self.counts["check_failures"] += events.failures
        for origin in events.unrecognised:
            self.tally.add_unrecognised(origin.service, origin.scope)
        for decisions in events.decisions:
            self.tally.add(decisions, wall_time)
            if decisions.raised or decisions.resolved:
                self.journal.add(decisions, wall_time)
        while events.releases:
            self._export(events.releases.pop(0))

    def _export(self, release: Release) -> None:
        # An observing hop owes only what an earlier run in forward mode left in the spool.
        for group in [group for group in release if not group.ref.row] if self.observing else ():
            self.counts["traces/dropped/observe"] += len(release.pop(group))
        self.outbox.add_spans(release, self.now)

    def spill(self) -> None:
        """Act on the detector's events, and commit ahead of time if much waits for a checkpoint."""
        budget = self.budget
        self._take_events()
        self.outbox.store_waiting(self.now, budget.outgoing)
        unsaved = self.detector.unsaved_size
        if self.outbox.unsaved_size > budget.outgoing or unsaved > budget.remembered_memory // 4:
            # Nothing is lost if the disk is full, and the next regular checkpoint reports that.
            try:
                if not self._stuck:
                    self.checkpoint()
            except sqlite3.Error as error:
                if is_damage(error):
                    raise
                self._stuck = True

    def drain(self) -> None:
        """Let every span leave. What is outstanding is decided after the next start."""
        self.close_intake()
        self._shrink(0)
        self.detector.release(-1, self.now)
        self.spill()

    def checkpoint(self, *, final: bool = False) -> None:
        now, wall_time, detector, budget = self.now, self._wall_clock(), self.detector, self.budget
        self._take_events()
        self.outbox.store_waiting(now, -1 if final else budget.outgoing)
        self.outbox.trim_unsupported()
        detector.trim(now, budget.remembered_memory, budget.remembered_disk)
        if now >= self._compacted_at + _COMPACT_EVERY:
            before = now - self._settings.settle - _COMPACT_EVERY
            if self.inbox.compact(detector, before, budget.outgoing, now, wall_time):
                self._compacted_at = now
        snapshot = detector.snapshot(now, complete=final)
        open_until = self._closed_since or wall_time
        saved = state.HopState(
            now,
            open_until,
            self.inbox.last_row,
            dict(self.counts),
            self.observing,
            self.tally.held_back,
            self.tally.unrecognised,
        )
        with self.spool.transaction():
            self.spool.delete("trace_state", snapshot.discarded)
            self.inbox.write()
            self.outbox.write()
            self.journal.write()
            self.spool.add_pages(snapshot.pages)
            self.spool.set_state(snapshot.values | state.changes(saved, self.tally, self.routes))
        self._state, self._stuck = saved, False
        detector.saved(snapshot)
        self.inbox.written()
        self.outbox.written()
        self.journal.written()
        self.tally.unsaved.clear()
        self.routes.unsaved.clear()

    @property
    def unsaved(self) -> bool:
        """Whether a checkpoint would record more than the time."""
        changed = self.tally.unsaved or self.outbox.unsaved or self.journal.changed
        return bool(changed or self.detector.unsaved_size or self.counts != self._state.counts)

    def committed(self) -> Tally:
        """The counters as a restart would find them. Copy them before the hop goes on."""
        return state.restore(self.spool.state(), Tally(0), Routes()) if self.unsaved else self.tally
