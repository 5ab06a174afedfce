"""Batches on their way out, in one queue per tenant and signal, and the rows that keep them safe.

A fresh batch is sent from memory while the inbox rows that it came from keep it safe. One that
has to wait, or is sent in parts, gets a row in the outbox table, which frees those rows. The row
keeps its place and shrinks as parts are delivered. The hop's checkpoint commits the changes.
"""

import logging
from collections import Counter, deque
from collections.abc import Callable
from typing import Final

from spanguard.detector import Release
from spanguard.export.dead_letters import DeadLetterQueue
from spanguard.export.queue import Batch, ExportQueue, InboxRef, Part
from spanguard.otlp.envelopes import Envelope, pack
from spanguard.otlp.signals import TRACES, Signal
from spanguard.otlp.tenants import Tenant
from spanguard.spool.database import Row, Spool

_WAIT_IN_MEMORY: Final = 2.0
_JOIN_BELOW: Final = 2**20
_log = logging.getLogger(__name__)


class Outbox:
    def __init__(
        self,
        spool: Spool,
        max_set_aside: int,
        counts: Counter[str],
        wall_clock: Callable[[], float],
    ) -> None:
        self.queues: dict[tuple[Signal, Tenant], ExportQueue] = {}
        self.dead_letters = DeadLetterQueue(spool, max_set_aside)
        self.counts = counts
        self.memory = 0
        self._spool = spool
        self._max_set_aside = max_set_aside
        self._wall_clock = wall_clock
        self._last_row = spool.last_id("outbox")
        # The rows that the next checkpoint writes, or deletes (None), and their size.
        self._unsaved: dict[int, Row | None] = {}
        self._unsaved_size = 0
        self._trimming = False
        for backlog in spool.backlogs("outbox"):
            queue = self.queue(backlog.signal, backlog.tenant)
            queue.stored_rows, queue.stored_items, queue.stored_size = backlog[2:]

    def queue(self, signal: Signal, tenant: Tenant) -> ExportQueue:
        if (signal, tenant) not in self.queues:
            self.queues[signal, tenant] = ExportQueue(signal, tenant)
        return self.queues[signal, tenant]

    # ---- In ----

    def add_spans(self, release: Release, now: float) -> None:
        tenants: dict[Tenant, tuple[dict[Envelope, list[bytes]], dict[InboxRef, int]]] = {}
        for group, spans in release.items():
            if group.tenant not in tenants:
                tenants[group.tenant] = {}, {}
            bundles, refs = tenants[group.tenant]
            refs[group.ref] = refs.get(group.ref, 0) + len(spans)
            if (bundle := bundles.setdefault(group.reader.envelope, spans)) is not spans:
                bundle += spans
        for tenant, (bundles, refs) in tenants.items():
            self.add(TRACES, tenant, pack(bundles.items()), refs, now)

    def add(
        self, signal: Signal, tenant: Tenant, body: bytes, refs: dict[InboxRef, int], now: float
    ) -> None:
        queue = self.queue(signal, tenant)
        batch = self._batch(queue, Part(body, sum(refs.values())), now)
        batch.refs = refs
        queue.fresh.append(batch)
        if queue.ordered:
            # Row ids are the order, over a crash too.
            self.save(batch)

    def add_damaged(self, row: Row, ref: InboxRef) -> None:
        self.set_aside(self.queue(row.signal, row.tenant), Part(row.body, row.items), "damaged")
        ref.owed -= row.items

    def resend(self, through: int, size: int) -> int:
        """Queue about `size` bytes of what was set aside, as newly received. Return how many."""
        items = 0
        while size > 0 and (row := self.dead_letters.take(through)):
            self.park(self._batch(self.queue(row.signal, row.tenant), Part(row.body, row.items), 0))
            self.counts[f"{row.signal.name}/received"] += row.items
            items, size = items + row.items, size - len(row.body)
        return items

    def retry_unsupported(self) -> int:
        """Try the signals that the downstream lacked at once. Return how many items that is."""
        queues = [queue for queue in self.queues.values() if queue.unsupported]
        for queue in queues:
            queue.retry_at = 0.0
        return sum(queue.stored_items for queue in queues)

    def _batch(self, queue: ExportQueue, part: Part, now: float) -> Batch:
        self.memory += len(part.body)
        return Batch(queue, deque((part,)), now, len(part.body))

    # ---- Rows ----

    def next_batch(self, queue: ExportQueue, now: float) -> Batch | None:
        if queue.started:
            return queue.started.popleft()
        batch = self._untried(queue, 0 if queue.ordered else queue.cursor, now)
        if batch is not None and queue.ordered and not queue.unsupported:
            # One request at a time keeps the order, so each has to carry all that waits.
            after = batch.row_id
            while batch.size < _JOIN_BELOW or batch.parts[-1].offset + batch.parts[-1].items == 1:
                if (later := self._untried(queue, after, now)) is None:
                    break
                after = later.row_id
                last, size = batch.parts[-1], later.size
                batch.parts.append(later.parts[0]._replace(offset=last.offset + last.items))
                self.finish(later)
                batch.size, self.memory = batch.size + size, self.memory + size
            batch.parts = deque((batch.remainder(),))
            self.save(batch)
        return batch

    def _untried(self, queue: ExportQueue, cursor: int, now: float) -> Batch | None:
        on_disk = queue.stored_rows > len(queue.loaded)
        if queue.fresh and not (queue.ordered and on_disk):
            return queue.fresh.popleft()
        # The cursor goes round, so that one batch that keeps failing holds up no other.
        for after in (cursor, 0) if on_disk else ():
            if row := self._row_after(queue, after):
                batch = self._batch(queue, Part(row.body, row.items), now)
                batch.row, queue.cursor = row, row.id
                queue.loaded.add(row.id)
                return batch
        return None

    def _row_after(self, queue: ExportQueue, after: int) -> Row | None:
        """Return a queue's next committed row that is not in memory."""
        for number in self._spool.waiting(queue.signal, queue.tenant, after):
            if number not in queue.loaded and (
                row := self._unsaved[number]
                if number in self._unsaved
                else self._spool.after("outbox", number - 1)
            ):
                return row
        return None

    def save(self, batch: Batch) -> None:
        """Make a batch's row hold just what is left of it."""
        queue, old = batch.queue, batch.row
        body, items, _ = batch.remainder()
        self._release_inbox(batch)
        if old is not None:
            if old.items == items:
                return
            queue.count_row(old, -1)
            batch.row = old._replace(items=items, body=body)
        else:
            self._last_row += 1
            wall_time = self._wall_clock()
            batch.row = Row(self._last_row, queue.signal, queue.tenant, items, wall_time, body)
            queue.loaded.add(self._last_row)
        queue.count_row(batch.row, 1)
        self._change(batch.row.id, batch.row)

    def park(self, batch: Batch) -> None:
        """Leave a batch to its row."""
        self.save(batch)
        self._unload(batch)

    def finish(self, batch: Batch) -> None:
        self._release_inbox(batch)
        self._unload(batch)
        if batch.row is not None:
            self._delete(batch.queue, batch.row)

    def _release_inbox(self, batch: Batch) -> None:
        while batch.refs:
            ref, items = batch.refs.popitem()
            ref.owed -= items

    def _unload(self, batch: Batch) -> None:
        self.memory -= batch.size
        batch.queue.loaded.discard(batch.row_id)

    def _delete(self, queue: ExportQueue, row: Row) -> None:
        queue.count_row(row, -1)
        self._change(row.id, None)

    def _change(self, number: int, row: Row | None) -> None:
        for sign, version in ((-1, self._unsaved.get(number)), (1, row)):
            self._unsaved_size += sign * len(version.body) if version else 0
        self._unsaved[number] = row

    def store_waiting(self, now: float, memory: int) -> None:
        """Move to disk the batches that have waited too long, or do not fit in memory."""
        for queue in self.queues.values():
            while queue.fresh and (
                self.memory > memory or now - queue.fresh[0].made > _WAIT_IN_MEMORY
            ):
                self.park(queue.fresh.popleft())

    # ---- What will not be delivered ----

    def count(self, queue: ExportQueue, what: str, items: int) -> None:
        name, counts = queue.signal.name, self.counts
        # After a crash the spool holds some items that were already counted as gone.
        again = min(items, counts[f"{name}/surplus"])
        counts[f"{name}/surplus"] -= again
        counts[f"{name}/{what}"] += items - again

    def set_aside(self, queue: ExportQueue, part: Part, reason: str) -> None:
        self.count(queue, f"dropped/{reason}", part.items)
        wall_time = self._wall_clock()
        self.dead_letters.add(Row(0, queue.signal, queue.tenant, part.items, wall_time, part.body))

    def trim_unsupported(self) -> None:
        """Keep the signals that the downstream lacks within their share of the disk."""
        queues = [queue for queue in self.queues.values() if queue.unsupported]
        while sum(queue.stored_size for queue in queues) > self._max_set_aside:
            largest = max(queues, key=lambda queue: queue.stored_size)
            if (row := self._row_after(largest, 0)) is None:
                return
            if not self._trimming:
                self._trimming = True
                _log.info("the oldest %s that were set aside are deleted from now on", largest)
            self.count(largest, "dropped/rejected", row.items)
            self._delete(largest, row)

    @property
    def set_aside_items(self) -> int:
        unsupported = (queue.stored_items for queue in self.queues.values() if queue.unsupported)
        return self.dead_letters.items + sum(unsupported)

    def backlog(self) -> tuple[int, float]:
        """Return the bytes that wait for the downstream, and the age of the oldest."""
        queues = [q for q in self.queues.values() if q.stored_rows and not q.unsupported]
        now = self._wall_clock()
        stored = (self._spool.oldest_waiting(q.signal, q.tenant) or now for q in queues)
        return sum(queue.stored_size for queue in queues), now - min(stored, default=now)

    # ---- The checkpoint ----

    @property
    def unsaved(self) -> bool:
        return bool(self._unsaved)

    @property
    def unsaved_size(self) -> int:
        return self._unsaved_size + self.dead_letters.unsaved_size

    def write(self) -> None:
        """Write the changes, inside a transaction. Call `written` once that is committed."""
        self._spool.delete("outbox", self._unsaved)
        self._spool.insert("outbox", filter(None, self._unsaved.values()))
        self.dead_letters.write()

    def written(self) -> None:
        self._unsaved, self._unsaved_size = {}, 0
        self.dead_letters.written()
        self.queues = {key: q for key, q in self.queues.items() if q.waiting or q.in_flight}
