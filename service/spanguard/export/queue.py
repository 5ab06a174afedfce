"""One tenant's batches of one signal, and when the next may be sent."""

import random
from collections import deque
from typing import Final, NamedTuple

from msgspec import Struct

from spanguard.export.isolation import Isolation
from spanguard.otlp.envelopes import halves, pack, unpack
from spanguard.otlp.signals import METRICS, Signal
from spanguard.otlp.tenants import Tenant
from spanguard.spool.database import Row

_FIRST_BACKOFF: Final = 0.25
_MAX_BACKOFF: Final = 10.0
_MAX_WAIT: Final = 300.0


class InboxRef(Struct, eq=False, gc=False):
    """A row of the spool's inbox. It can go once each item is delivered or stored elsewhere."""

    row: int
    total: int
    owed: int
    stored_at: float


class Part(NamedTuple):
    """One request's worth of a batch."""

    body: bytes
    items: int
    # How many of the batch's items came before these.
    offset: int = 0


class Batch(Struct, eq=False):
    queue: "ExportQueue"
    # What is still to be sent, one part at a time and in this order.
    parts: deque[Part]
    made: float
    # Its share of the outbox's memory.
    size: int
    # How many of its items each inbox row keeps safe, or else its own row in the outbox.
    refs: dict[InboxRef, int] = {}
    row: Row | None = None
    # Items that have just failed alone.
    failed: list[Part] = []

    @property
    def body(self) -> bytes:
        return self.parts[0].body

    @property
    def row_id(self) -> int:
        return self.row.id if self.row else 0

    def remainder(self) -> Part:
        """Encoded requests merge by being joined."""
        parts = [*self.parts, *self.failed]
        if self.queue.ordered:
            parts.sort(key=lambda part: part.offset)
        return Part(b"".join([part.body for part in parts]), sum([part.items for part in parts]))

    def halve(self) -> None:
        """Replace the next part by its halves. Raises DecodeError."""
        first, second = halves(unpack(self.body)[0])
        _, items, offset = self.parts.popleft()
        self.parts.appendleft(Part(pack(second), items - items // 2, offset + items // 2))
        self.parts.appendleft(Part(pack(first), items // 2, offset))


class ExportQueue:
    def __init__(self, signal: Signal, tenant: Tenant) -> None:
        self.signal = signal
        self.tenant = tenant
        # Stores like Prometheus reject a sample that is older than one that they have.
        self.ordered = signal is METRICS
        # Batches in memory: those that have not been tried, and those that are partly sent.
        self.fresh: deque[Batch] = deque()
        self.started: deque[Batch] = deque()
        self.stored_rows = self.stored_items = self.stored_size = 0
        # The rows whose batch is in memory, and the last one read.
        self.loaded: set[int] = set()
        self.cursor = 0
        self.in_flight = 0
        # Backoffs, and rejections, since the last delivery.
        self.failures = self.rejections = 0
        self.retry_at = self.failing_since = 0.0
        # Whether the downstream lacks this signal, so that its rows count as set aside.
        self.unsupported = False
        self.isolation = Isolation()

    def __str__(self) -> str:
        return self.signal.name + (f" of tenant {self.tenant.name!r}" if self.tenant.name else "")

    @property
    def waiting(self) -> bool:
        return bool(self.fresh or self.stored_rows)

    def count_row(self, row: Row, sign: int) -> None:
        self.stored_rows += sign
        self.stored_items += sign * row.items
        self.stored_size += sign * len(row.body)

    def back_off(self, retry_after: float, now: float) -> bool:
        """Return whether this is a new failure, not another request of the same attempt."""
        new = now >= self.retry_at
        self.failing_since = self.failing_since if self.failures else now
        self.failures += new
        most = _MAX_WAIT if self.unsupported else _MAX_BACKOFF
        backoff = min(most, _FIRST_BACKOFF * 2 ** min(self.failures - 1, 16))
        wait = max(backoff * random.uniform(0.5, 1.5), min(retry_after, _MAX_WAIT))
        self.retry_at = max(self.retry_at, now + wait)
        return new
