"""The hop without sockets or clocks: requests and the time go in, batches and findings come out.

Two kinds of commit keep it whole through a crash:
- `store` adds requests to the inbox, before they are acknowledged.
- `checkpoint` writes everything else at once: dossiers, findings, counters, batches that wait,
  and the deletion of the inbox rows that nothing depends on any more.

A restart feeds the remaining inbox rows through the window again. Spans that were judged before
are recognised by their dossier, so they can be sent twice but are never checked twice.
"""

import logging
import math
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from typing import Final, NamedTuple

from msgspec import structs

from spanguard.facts.logs import notes_in
from spanguard.forward.delivery import Delivery
from spanguard.forward.outbox import Outbox
from spanguard.hop import state
from spanguard.hop.budget import Budget
from spanguard.hop.inbox import Inbox
from spanguard.hop.routes import Routes
from spanguard.metrics.exposition import held
from spanguard.metrics.tally import Tally
from spanguard.otlp.envelopes import unpack
from spanguard.otlp.errors import Refusal
from spanguard.otlp.signals import LOGS, SIGNALS, TRACES, Signal
from spanguard.otlp.tenants import Tenant
from spanguard.settings.catalogue import Settings
from spanguard.spool.database import Row, Spool, is_damage
from spanguard.store.journal import Journal
from spanguard.validate.others import sound_body
from spanguard.validate.traces import Group, Traces, parse_traces
from spanguard.window.decisions import Decisions
from spanguard.window.dossier import Dossier
from spanguard.window.examiner import Examiner
from spanguard.window.footprints import Footprints, Slots
from spanguard.window.held import Receipt
from spanguard.window.shelf import KEY_WEIGHT
from spanguard.window.window import Waits, Window

# How long released spans wait for others to share their batch.
_BATCH_WAIT: Final = 0.2
# SDKs give up on a request after about this long, and send a span up to that long after its end.
_SENDER_PATIENCE: Final = 7.0
_EXPORT_DELAY: Final = 10.0
# The Collector's longest pause between retries is 45 s: the default grace and this share of it.
_RETRY_GRACE: Final = 0.5
# A larger request enters the window in slices of this many spans, with room made in between.
_SLICE: Final = 4096
_PARSED_SPAN: Final = 500
_SHED_STEP: Final = 2**20
# Until its stragglers are carried, a crash sends the whole of a request again.
_CARRY_EVERY: Final = 1.0
_SAVE_KNOWLEDGE_EVERY: Final = 10.0
_log = logging.getLogger(__name__)


class Request(NamedTuple):
    """A valid request that holds at least one item, or whose spans were all rejected."""

    signal: Signal
    tenant: Tenant
    body: bytes
    items: int
    traces: Traces | None


def validated(signal: Signal, tenant: Tenant, body: bytes) -> Request:
    if signal is TRACES:
        traces = parse_traces(body)
        return Request(signal, tenant, traces.body, traces.count, traces)
    body = sound_body(signal, body)
    return Request(signal, tenant, body, sum(len(items) for _, items in unpack(body)[0]), None)


def _slices(groups: list[Group]) -> Iterator[list[Group]]:
    found, spans = [], 0
    for group in groups:
        for start in range(0, len(group.spans), _SLICE):
            part = slice(start, start + _SLICE)
            found.append(structs.replace(group, spans=group.spans[part], places=group.places[part]))
            spans += len(found[-1].spans)
            if spans >= _SLICE:
                yield found
                found, spans = [], 0
    yield found


class Pipeline:
    def __init__(
        self, settings: Settings, spool: Spool, slots: Slots, wall_clock: Callable[[], float]
    ) -> None:
        stored = spool.state()
        self._state = saved = state.read_hop(stored)
        self.now = saved.now
        # Since when senders have been turned away by a stop or a start; else 0.
        self._closed_since = saved.wall_time
        self._was_observing = saved.observing
        self.spool = spool
        self.observing = settings.mode == "observe"
        self.budget = budget = Budget(settings.memory_limit, settings.disk_limit)
        self.tally = Tally(settings.max_agents)
        self.counts = self.tally.counts
        self.journal = Journal(spool, budget.journal, self.counts)
        self.examiner = Examiner(
            settings.policy(),
            settings.grace,
            settings.remember,
            spool,
            Footprints(slots, settings.remember, self.now),
            saved.trouble,
            self._decided,
        )
        waits = Waits(settings.settle, settings.grace, settings.max_hold, settings.max_trace_size)
        self.window = Window(waits, self.examiner, self.flush)
        self.inbox = Inbox(spool, saved.last_inbox_row)
        self.outbox = Outbox(spool, budget.rejected, self.counts, wall_clock)
        self.delivery = Delivery(self.outbox, settings.forward_concurrency)
        self.routes = Routes()
        self._settings = settings
        self._wall_clock = wall_clock
        self._flush_at = math.inf
        # Whether the latest checkpoint that was made ahead of time failed, with none since.
        self._stuck = False
        self._carried_at = self._knowledge_saved_at = self.now
        state.restore(stored, self.tally, self.examiner.knowledge, self.routes)
        # What another version remembered of traces in flight cannot be read, so it is a gap.
        self._other_layout = bool(saved.wall_time) and saved.layout != state.LAYOUT
        if self._other_layout:
            spool.forget_pages()
        self.examiner.shelf.restore(spool.pages())
        self._reconcile()

    # ---- Starting ----

    def _reconcile(self) -> None:
        """Make received = forwarded + held + dropped agree with what the spool really holds."""
        spool, counts = self.spool, self.counts
        for backlog in spool.backlogs("inbox", after=self._state.last_inbox_row):
            counts[f"{backlog.signal.name}/received"] += backlog.items
        backlogs = spool.backlogs("inbox") + spool.backlogs("outbox")
        for name, signal in SIGNALS.items():
            surplus = sum(b.items for b in backlogs if b.signal is signal) - held(counts, name)
            if not self._state.wall_time:
                counts[f"{name}/received"] += surplus
                continue
            if surplus < 0:
                counts[f"{name}/dropped/{'observe' if self._was_observing else 'damaged'}"] -= (
                    surplus
                )
            if signal is TRACES:
                counts["spans_replayed"] += max(0, surplus - counts["traces/surplus"])
            counts[f"{name}/surplus"] = max(0, surplus)

    def note_downtime(self, *, lost_state: bool = False) -> None:
        """Senders may have given up on spans while the hop was down."""
        since, until = self._closed_since, self._wall_clock()
        diverted = self._settings.diverted_for
        patience, until = (-math.inf if diverted else _SENDER_PATIENCE), until + diverted
        if lost_state or self._other_layout:
            self.examiner.trouble.add(0, int(until * 1e9), self.now)
        elif since and (self._was_observing or until - since > patience):
            since -= _EXPORT_DELAY + (self._settings.max_hold if self._was_observing else 0)
            self.examiner.trouble.add(int(since * 1e9), int(until * 1e9), self.now)
        if since:
            self.examiner.started_at = self.now + self._settings.grace * _RETRY_GRACE

    def replay(self, *, judge: bool = True) -> None:
        """Feed the inbox through the window again, or else send it on as it is."""
        last, after = self.inbox.last_row, 0
        while (row := self.spool.after("inbox", after)) and row.id <= last:
            after = row.id
            receipt = self.inbox.receipt(row, self.now)
            try:
                if judge:
                    self.admit([validated(row.signal, row.tenant, row.body)], [receipt])
                else:
                    self.outbox.add(
                        row.signal, row.tenant, row.body, {receipt: row.items}, self.now
                    )
                    self.spill()
            except Refusal as error:
                _log.error("a request in the spool is damaged and is set aside: %s", error)
                self.outbox.add_damaged(row, receipt)
                self.refused()
        # The replay was downtime too.
        self.note_downtime()
        self._closed_since = 0.0

    def close_intake(self) -> None:
        self._closed_since = self._closed_since or self._wall_clock()

    # ---- In ----

    def store(self, requests: Sequence[Request]) -> list[Receipt]:
        """Commit requests, which may then be acknowledged. Pass each on to `admit`."""
        if self.observing:
            receipts = [Receipt(0, r.items, r.items, self.now) for r in requests]
        else:
            wall_time = self._wall_clock()
            rows = [
                Row(number, r.signal, r.tenant, r.items, wall_time, r.body)
                for number, r in enumerate(requests, self.inbox.last_row + 1)
            ]
            with self.spool.transaction():
                self.spool.insert("inbox", rows)
            receipts = [self.inbox.receipt(row, self.now) for row in rows]
        for request in requests:
            self.counts[f"{request.signal.name}/received"] += request.items
        return receipts

    def admit(self, requests: Sequence[Request], receipts: Sequence[Receipt]) -> None:
        for _ in self.admitting(requests, receipts):
            pass

    def admitting(self, requests: Sequence[Request], receipts: Sequence[Receipt]) -> Iterator[bool]:
        """Admit requests, pausing after each slice of a large one. Do not `step` in a pause."""
        for request, receipt in zip(requests, receipts, strict=True):
            if request.traces is not None and (request.tenant.headers or self.routes.headers):
                self._note_routes(request.traces.groups, request.tenant)
            if request.traces is None or request.items <= _SLICE:
                self._admit(request, receipt)
                continue
            # The parsed request stays in memory until its last slice is in.
            parsed = 2 * len(request.body) + request.items * _PARSED_SPAN
            for groups in _slices(request.traces.groups):
                self.window.admit(groups, request.tenant, receipt, self.now)
                self._fit(max(self.budget.outgoing, self.budget.window - parsed))
                yield True

    def _note_routes(self, groups: list[Group], tenant: Tenant) -> None:
        for origin in {group.source.origin for group in groups if group.source.dialects}:
            sender = tenant.name, origin.service, origin.namespace, origin.environment
            self.routes.note(sender, tenant.headers)

    def _admit(self, request: Request, receipt: Receipt) -> None:
        signal, tenant, body, items, traces = request
        if traces is not None:
            self.window.admit(traces.groups, tenant, receipt, self.now)
        elif self.observing and not receipt.row:
            self.counts[f"{signal.name}/dropped/observe"] += items
        else:
            self.outbox.add(signal, tenant, body, {receipt: items}, self.now)
        if signal is LOGS:
            try:
                self.window.note(notes_in(body), tenant, self.now)
            except Exception as error:
                self.examiner.count_failure(b"", error)
        self._fit(self.budget.window)

    def _fit(self, size: int) -> None:
        if self.window.size > size:
            self.shed(size - _SHED_STEP)
        self.spill()

    def spill(self) -> None:
        """Commit ahead of time if what waits for the next checkpoint has grown large."""
        budget = self.budget
        self.outbox.store_waiting(self.now, budget.outgoing)
        unsaved = self.examiner.shelf.unsaved_size
        if self.outbox.unsaved_size > budget.outgoing or unsaved > budget.remembered_memory // 4:
            # Nothing is lost if the disk is full, and the next regular checkpoint reports that.
            try:
                if not self._stuck:
                    self.checkpoint()
            except sqlite3.Error as error:
                if is_damage(error):
                    raise
                self._stuck = True

    def refused(self, tenant: str | None = None) -> None:
        """A request that may have held spans was turned away.

        Its sender pauses before the retry, and may drop other spans meanwhile.
        """
        self.examiner.trouble.refuse(tenant, self.now + self._settings.grace * _RETRY_GRACE)

    def shed(self, size: int, most: float = math.inf) -> None:
        """Let spans leave until the window fits a size, or about `most` of them have left."""
        self.counts["spans_left_early"] += self._shrink(size, most)

    def forget(self) -> None:
        """Give up half of what is remembered."""
        examiner = self.examiner
        memory = (len(examiner.shelf.index) * KEY_WEIGHT + examiner.ties.size) // 2
        examiner.trim(self.now, self._wall_clock(), memory, self.budget.remembered_disk)

    def _shrink(self, size: int, most: float = math.inf) -> int:
        """Go in steps, since spans that leave are copied before their originals are freed."""
        window, left = self.window, 0
        while window.traces and window.size > size and left < most:
            left += window.shrink(max(size, window.size - _SHED_STEP), self.now)
            self.spill()
        return left

    # ---- Time ----

    @property
    def next_due(self) -> float:
        if self.window.leaving and self._flush_at == math.inf:
            self._flush_at = self.now + _BATCH_WAIT
        return min(self.window.next_due, self._flush_at)

    def step(self) -> None:
        """Do some of what is due at `now`."""
        self.window.step(self.now)
        if self._flush_at <= self.now:
            self.flush()

    def _decided(self, decisions: Decisions, dossier: Dossier) -> None:
        wall_time = self._wall_clock()
        self.tally.add(decisions, wall_time)
        if decisions.raised or decisions.resolved:
            self.journal.add(decisions, dossier.facts, wall_time)

    # ---- Out ----

    def flush(self) -> None:
        """Put the spans that have left the window into batches."""
        window = self.window
        parcels, window.leaving, window.leaving_size = window.leaving, [], 0
        self._flush_at = math.inf
        if self.observing:
            # Only what an earlier run in forward mode left in the spool is still owed to anybody.
            for parcel in parcels:
                if not parcel.receipt.row:
                    self.counts["traces/dropped/observe"] += len(parcel.leaving)
                    parcel.leaving = []
            parcels = [parcel for parcel in parcels if parcel.leaving]
        self.outbox.add_spans(parcels, self.now)
        window.batch_size = self.delivery.sizes[TRACES].target
        if self.outbox.memory > self.budget.outgoing:
            self.outbox.store_waiting(self.now, self.budget.outgoing)

    def drain(self) -> None:
        """Let every span leave. What is outstanding is decided after the next start."""
        self.close_intake()
        self._shrink(-1)
        self.flush()

    def checkpoint(self, *, final: bool = False) -> None:
        now, wall_time, examiner = self.now, self._wall_clock(), self.examiner
        shelf, knowledge = examiner.shelf, examiner.knowledge
        self.window.save()
        self.outbox.store_waiting(now, -1 if final else self.budget.outgoing)
        self.outbox.trim_unsupported()
        examiner.trim(now, wall_time, self.budget.remembered_memory, self.budget.remembered_disk)
        if now >= self._carried_at + _CARRY_EVERY:
            before, most = now - self._settings.settle - _CARRY_EVERY, self.budget.outgoing
            if self.inbox.carry_stragglers(self.window, before, most, now, wall_time):
                self._carried_at = now
        self.counts["check_failures"] += examiner.failures - examiner.failures_counted
        examiner.failures_counted = examiner.failures
        # A baseline that is a few seconds old is as good, and is much larger than a counter.
        learnt = final or now >= self._knowledge_saved_at + _SAVE_KNOWLEDGE_EVERY
        saved = state.HopState(
            now,
            self._closed_since or wall_time,
            self.inbox.last_row,
            dict(self.counts),
            examiner.trouble,
            self.observing,
            state.LAYOUT,
        )
        pages = shelf.new_pages(now)
        with self.spool.transaction():
            self.spool.delete("shelf", shelf.discarded)
            self.inbox.write()
            self.outbox.write()
            self.journal.write()
            self.spool.add_pages(page for page, _ in pages)
            self.spool.set_state(
                state.changes(saved, self.tally, knowledge if learnt else None, self.routes)
            )
        self._state, self._stuck = saved, False
        shelf.saved(pages)
        self.inbox.written()
        self.outbox.written()
        self.journal.written()
        self.tally.unsaved.clear()
        self.routes.unsaved.clear()
        if learnt:
            self._knowledge_saved_at = now
            knowledge.unsaved.clear()

    @property
    def unsaved(self) -> bool:
        """Whether a checkpoint would record more than the time."""
        return bool(
            self.tally.unsaved
            or self.outbox.unsaved
            or self.examiner.shelf.unsaved_size
            or self.journal.changed
            or self.counts != self._state.counts
        )

    def committed(self) -> Tally:
        """The counters as a restart would find them. Copy them before the hop goes on."""
        if not self.unsaved:
            return self.tally
        return state.read_tally(self.spool.state())
