"""The spool's record of acknowledged requests, and when each can go."""

from typing import Final

from spanguard.detector import Detector, SpanGroup
from spanguard.export.queue import InboxRef
from spanguard.otlp.envelopes import Bundle, pack
from spanguard.otlp.signals import TRACES
from spanguard.otlp.tenants import Tenant
from spanguard.spool.database import Row, Spool

# About how many long-held spans go in one new row.
_MOVED_PER_ROW: Final = 1000


class Inbox:
    def __init__(self, spool: Spool, last_row: int) -> None:
        self.last_row = max(last_row, spool.last_id("inbox"))
        # Each row's ref and size, and the sum of the sizes.
        self.refs: dict[InboxRef, int] = {}
        self.size = 0
        # New rows that the next checkpoint writes, as it deletes those that their spans came from.
        self._moved: list[Row] = []
        self._spool = spool

    def ref(self, row: Row, now: float) -> InboxRef:
        self.last_row = max(self.last_row, row.id)
        self._note(ref := InboxRef(row.id, row.items, row.items, now), row)
        return ref

    def _note(self, ref: InboxRef, row: Row) -> None:
        self.refs[ref] = len(row.body)
        self.size += len(row.body)

    def compact(
        self, detector: Detector, before: float, most: int, now: float, wall_time: float
    ) -> bool:
        """Copy about `most` bytes of long-held spans out of requests that are otherwise delivered.

        Return whether that was all of them.
        """
        sparse = set()
        for ref, size in self.refs.items():
            if most > 0 and ref.stored_at <= before and 0 < ref.owed <= ref.total // 2:
                sparse.add(ref)
                most -= size * ref.owed // ref.total
        filling: dict[Tenant, InboxRef] = {}
        rows: dict[InboxRef, tuple[Tenant, list[Bundle]]] = {}

        def move(group: SpanGroup, spans: list[bytes]) -> InboxRef:
            ref = filling.get(group.tenant)
            if ref is None or ref.total >= _MOVED_PER_ROW:
                self.last_row += 1
                ref = filling[group.tenant] = InboxRef(self.last_row, 0, 0, now)
            rows.setdefault(ref, (group.tenant, []))[1].append((group.reader.envelope, spans))
            ref.total = ref.owed = ref.total + len(spans)
            group.ref.owed -= len(spans)
            return ref

        if sparse:
            detector.move_held(sparse, before, move)
        for ref, (tenant, bundles) in rows.items():
            self._moved.append(Row(ref.row, TRACES, tenant, ref.total, wall_time, pack(bundles)))
            self._note(ref, self._moved[-1])
        return most > 0

    def write(self) -> None:
        """Write the changes, inside a transaction. Call `written` once that is committed."""
        done = {ref.row for ref in self.refs if not ref.owed}
        self._spool.delete("inbox", sorted(done))
        self._spool.insert("inbox", [row for row in self._moved if row.id not in done])

    def written(self) -> None:
        self.refs = {ref: size for ref, size in self.refs.items() if ref.owed}
        self.size = sum(self.refs.values())
        self._moved = []
