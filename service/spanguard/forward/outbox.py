"""Batches on their way out, in one lane per tenant and signal.

A fresh batch is sent from memory while the inbox rows that it came from keep it safe. One that
has to wait is written to the outbox table, which frees those rows. Nothing here awaits: the
dispatcher takes batches and reports outcomes, and the hop's checkpoint commits the changes.
"""

import logging
import random
from collections import Counter, deque
from typing import Final

from google.protobuf.message import DecodeError
from msgspec import Struct

from spanguard.forward.outcome import Answer, Outcome
from spanguard.forward.set_aside import SetAside
from spanguard.otlp.envelopes import Bundle, Envelope, halves, pack, unpack
from spanguard.otlp.signals import TRACES, Signal
from spanguard.otlp.tenants import Tenant
from spanguard.spool.database import Row, Spool
from spanguard.window.held import Parcel, Receipt

# A stock Collector's limit on a gRPC message.
MAX_BATCH: Final = 4 * 2**20
BATCH_SIZE: Final = 2**20
_MIN_BATCH_SIZE: Final = 32 * 1024
_FIRST_BACKOFF: Final = 0.25
_MAX_BACKOFF: Final = 10.0
_MAX_RETRY_AFTER: Final = 300.0
_WAIT_IN_MEMORY: Final = 2.0
# How often one item may fault while others get through, before it counts as rejected.
_MAX_STRIKES: Final = 8
# Halving a batch gives nothing up, so it takes fewer faults, whatever becomes of the others.
_FAULTS_BEFORE_SPLIT: Final = 3
# A downstream that rejects this many batches in a row is itself at fault, and is tried slowly.
_MAX_REJECTIONS: Final = 128
_log = logging.getLogger(__name__)


class Lane(Struct, eq=False):
    signal: Signal
    tenant: Tenant
    queue: "deque[Batch]"
    stored_rows: int = 0
    stored_size: int = 0
    # The stored rows being sent, and the last one taken.
    sending: set[int] = set()
    cursor: int = 0
    in_flight: int = 0
    failures: int = 0
    successes: int = 0
    rejections: int = 0
    retry_at: float = 0.0
    # For a stored row: its faults so far, and `successes` at the last one.
    strikes: dict[int, tuple[int, int]] = {}


class Batch(Struct, eq=False):
    lane: Lane
    body: bytes
    items: int
    made: float
    # How many of its items each inbox row keeps safe, or else its own row in the outbox.
    receipts: dict[Receipt, int] = {}
    row: int = 0
    row_size: int = 0


class Changes(Struct):
    """What the next checkpoint has to write."""

    store: list[Batch] = []
    reject: list[Batch] = []
    # Batches that are done with: delivered, or replaced by those above.
    finished: list[Batch] = []
    size: int = 0


class Outbox:
    def __init__(
        self, spool: Spool, concurrency: int, max_set_aside: int, counts: Counter[str]
    ) -> None:
        self.lanes: dict[tuple[Signal, Tenant], Lane] = {}
        self.changes = Changes()
        self.set_aside = SetAside(spool, max_set_aside)
        self.memory = 0
        self.batch_size = BATCH_SIZE
        self._spool = spool
        self._concurrency = concurrency
        self._counts = counts
        self._last_row = spool.last_id("outbox")
        for backlog in spool.backlogs("outbox"):
            lane = self.lane(backlog.signal, backlog.tenant)
            lane.stored_rows, lane.stored_size = backlog.rows, backlog.size

    def lane(self, signal: Signal, tenant: Tenant) -> Lane:
        if (signal, tenant) not in self.lanes:
            self.lanes[signal, tenant] = Lane(signal, tenant, deque())
        return self.lanes[signal, tenant]

    # ---- In ----

    def add_spans(self, parcels: list[Parcel], now: float) -> None:
        """Batch the spans that these parcels have leaving."""
        tenants: dict[Tenant, tuple[dict[Envelope, list[bytes]], dict[Receipt, int]]] = {}
        for parcel in parcels:
            if parcel.tenant not in tenants:
                tenants[parcel.tenant] = {}, {}
            bundles, receipts = tenants[parcel.tenant]
            spans, parcel.leaving = parcel.leaving, []
            receipts[parcel.receipt] = receipts.get(parcel.receipt, 0) + len(spans)
            if (bundle := bundles.setdefault(parcel.source.envelope, spans)) is not spans:
                bundle += spans
        for tenant, (bundles, receipts) in tenants.items():
            self.add(TRACES, tenant, pack(bundles.items()), receipts, now)

    def add(
        self, signal: Signal, tenant: Tenant, body: bytes, receipts: dict[Receipt, int], now: float
    ) -> None:
        batch = Batch(self.lane(signal, tenant), body, sum(receipts.values()), now, receipts)
        self.memory += len(body)
        if len(body) > MAX_BATCH and batch.items > 1:
            self._split(batch, MAX_BATCH)
        else:
            batch.lane.queue.append(batch)

    def _split(self, batch: Batch, size: int) -> None:
        """Replace a batch by its halves, and those by theirs while they are over a size."""
        todo: list[list[Bundle]] = list(halves(unpack(batch.body)[0]))
        while todo:
            bundles = todo.pop(0)
            body, items = pack(bundles), sum(len(items) for _, items in bundles)
            if len(body) > size and items > 1:
                todo[:0] = halves(bundles)
            else:
                self._defer(self.changes.store, Batch(batch.lane, body, items, batch.made))
        self._finish(batch)

    def _defer(self, changes: list[Batch], batch: Batch) -> None:
        changes.append(batch)
        self.changes.size += len(batch.body)

    def _finish(self, batch: Batch) -> None:
        self.memory -= len(batch.body)
        batch.body = b""
        self.changes.finished.append(batch)
        for receipt, items in batch.receipts.items():
            receipt.owed -= items

    def store_waiting(self, now: float, memory: int) -> None:
        """Move to disk the batches that have waited too long, or do not fit in memory."""
        for lane in self.lanes.values():
            while lane.queue and (
                self.memory > memory or now - lane.queue[0].made > _WAIT_IN_MEMORY
            ):
                self._store(lane.queue.popleft(), self.changes.store)

    def _store(self, batch: Batch, changes: list[Batch]) -> None:
        self._defer(changes, Batch(batch.lane, batch.body, batch.items, batch.made))
        self._finish(batch)

    # ---- Out ----

    def take(self, lane: Lane, now: float) -> Batch | None:
        """Return a lane's next batch, if it may send now. A failing lane sends one at a time."""
        if now < lane.retry_at or lane.in_flight >= (1 if lane.failures else self._concurrency):
            return None
        batch = lane.queue.popleft() if lane.queue else self._load(lane, now)
        lane.in_flight += batch is not None
        return batch

    def _load(self, lane: Lane, now: float) -> Batch | None:
        if lane.stored_rows <= len(lane.sending):
            return None
        # The cursor goes round, so that one batch that keeps failing holds up no other.
        for after in (lane.cursor, 0):
            for number in self._spool.waiting(
                lane.signal, lane.tenant, after, len(lane.sending) + 1
            ):
                if number not in lane.sending and (row := self._spool.after("outbox", number - 1)):
                    lane.cursor = number
                    lane.sending.add(number)
                    self.memory += len(row.body)
                    return Batch(lane, row.body, row.items, now, {}, number, len(row.body))
        return None

    def settle(self, batch: Batch, outcome: Outcome, now: float) -> None:
        lane, answer = batch.lane, outcome.answer
        lane.in_flight -= 1
        self._counts[f"attempts/{answer.value}"] += 1
        if outcome.may_be_quota and (batch.items == 1 or len(batch.body) <= _MIN_BATCH_SIZE):
            answer = Answer.LATER
        if answer is Answer.LATER or (answer is Answer.FAULT and not self._struck_out(batch)):
            self._retry(batch, outcome, now)
            return
        lane.strikes.pop(batch.row, None)
        lane.rejections = 0 if answer is Answer.DELIVERED else lane.rejections + 1
        if answer is Answer.FAULT or lane.rejections > _MAX_REJECTIONS:
            self._back_off(lane, outcome, now)
        elif lane.failures:
            _log.info("the downstream takes %s again", _describe(lane))
            lane.failures = 0
        if answer is Answer.DELIVERED:
            lane.successes += 1
            refused = min(outcome.refused_items, batch.items)
            self._count(batch, "forwarded", batch.items - refused)
            self._count(batch, "dropped/partial_success", refused)
            self._finish(batch)
        elif batch.items > 1:
            size = len(batch.body)
            if answer is Answer.TOO_LARGE:
                self.batch_size = max(_MIN_BATCH_SIZE, min(self.batch_size, size // 2))
            try:
                self._split(batch, size)
            except DecodeError:
                self._give_up(batch, "damaged")
        else:
            self._give_up(batch, "rejected")
            total = self._counts[f"{lane.signal.name}/dropped/rejected"]
            if total & (total - 1) == 0:
                _log.warning(
                    "the downstream rejects one of %s (%s); it is set aside for `spanguard resend`",
                    *(_describe(lane), outcome.status),
                )

    def _count(self, batch: Batch, what: str, items: int) -> None:
        name, counts = batch.lane.signal.name, self._counts
        # After a crash the spool holds some items that were already counted as gone.
        again = min(items, counts[f"{name}/surplus"])
        counts[f"{name}/surplus"] -= again
        counts[f"{name}/{what}"] += items - again

    def _struck_out(self, batch: Batch) -> bool:
        lane = batch.lane
        strikes, successes = lane.strikes.get(batch.row, (0, lane.successes))
        divisible = batch.items > 1
        if batch.row:
            strike = divisible or lane.successes > successes
            lane.strikes[batch.row] = strikes + strike, lane.successes
        return strikes >= (_FAULTS_BEFORE_SPLIT if divisible else _MAX_STRIKES)

    def _retry(self, batch: Batch, outcome: Outcome, now: float) -> None:
        lane = batch.lane
        if batch.row:
            lane.sending.remove(batch.row)
            self.memory -= len(batch.body)
        else:
            self._store(batch, self.changes.store)
        self._back_off(lane, outcome, now)

    def _back_off(self, lane: Lane, outcome: Outcome, now: float) -> None:
        if now >= lane.retry_at:
            lane.failures += 1
            if lane.failures == 1 or lane.failures % 30 == 0:
                _log.warning(
                    "the downstream does not take %s (%s); they are kept and sent again",
                    *(_describe(lane), outcome.status),
                )
        backoff = min(_MAX_BACKOFF, _FIRST_BACKOFF * 2 ** min(lane.failures - 1, 16))
        wait = max(backoff * random.uniform(0.5, 1.5), min(outcome.retry_after, _MAX_RETRY_AFTER))
        lane.retry_at = max(lane.retry_at, now + wait)

    # ---- The checkpoint ----

    def write(self, wall_time: float) -> None:
        """Write the changes, inside a transaction. Call `written` once that is committed."""
        changes, spool = self.changes, self._spool
        spool.delete("outbox", [batch.row for batch in changes.finished if batch.row])
        spool.insert("outbox", _rows(changes.store, self._last_row, wall_time))
        self.set_aside.write(_rows(changes.reject, self.set_aside.last_row, wall_time))

    def written(self) -> None:
        changes, self.changes = self.changes, Changes()
        self._last_row += len(changes.store)
        self.set_aside.written(_rows(changes.reject, 0, 0))
        for batch in changes.store:
            batch.lane.stored_rows += 1
            batch.lane.stored_size += len(batch.body)
        for batch in changes.finished:
            if batch.row:
                batch.lane.sending.remove(batch.row)
                batch.lane.stored_rows -= 1
                batch.lane.stored_size -= batch.row_size

    def resend(self, through: int, size: int) -> int:
        """Queue about `size` bytes of what was set aside, as newly received. Return how many."""
        items, full = 0, self.changes.size + size
        while self.changes.size < full and (row := self.set_aside.take(through)):
            lane = self.lane(row.signal, row.tenant)
            self._defer(self.changes.store, Batch(lane, row.body, row.items, 0))
            self._counts[f"{row.signal.name}/received"] += row.items
            items += row.items
        return items

    def set_aside_damaged(self, row: Row, receipt: Receipt) -> None:
        lane = self.lane(row.signal, row.tenant)
        self.memory += len(row.body)
        self._give_up(Batch(lane, row.body, row.items, 0, {receipt: row.items}), "damaged")

    def _give_up(self, batch: Batch, reason: str) -> None:
        self._count(batch, f"dropped/{reason}", batch.items)
        self._store(batch, self.changes.reject)

    def forget_idle_lanes(self) -> None:
        if not self.changes.store and not self.changes.finished:
            self.lanes = {
                key: lane
                for key, lane in self.lanes.items()
                if lane.queue or lane.stored_rows or lane.in_flight
            }


def _rows(batches: list[Batch], last: int, wall_time: float) -> list[Row]:
    return [
        Row(number, batch.lane.signal, batch.lane.tenant, batch.items, wall_time, batch.body)
        for number, batch in enumerate(batches, last + 1)
    ]


def _describe(lane: Lane) -> str:
    return lane.signal.name + (f" of tenant {lane.tenant.name!r}" if lane.tenant.name else "")
