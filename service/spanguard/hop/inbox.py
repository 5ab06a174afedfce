"""The spool's record of acknowledged requests, and when each can go."""

from typing import Final

from spanguard.otlp.envelopes import Envelope, pack
from spanguard.otlp.signals import TRACES
from spanguard.otlp.tenants import Tenant
from spanguard.spool.database import Row, Spool
from spanguard.window.held import Parcel, Receipt
from spanguard.window.window import Window

# How many spans go in one row of stragglers.
_CARRY: Final = 1000


class Inbox:
    def __init__(self, spool: Spool, last_row: int) -> None:
        self.last_row = max(last_row, spool.last_id("inbox"))
        # Each row's receipt and size, and the sum of the sizes.
        self.receipts: dict[Receipt, int] = {}
        self.size = 0
        # Rows of stragglers that the next checkpoint writes, as it deletes those that they left.
        self._carried: list[Row] = []
        self._spool = spool

    def receipt(self, row: Row, now: float) -> Receipt:
        self.last_row = max(self.last_row, row.id)
        self._note(receipt := Receipt(row.id, row.items, row.items, now), row)
        return receipt

    def _note(self, receipt: Receipt, row: Row) -> None:
        self.receipts[receipt] = len(row.body)
        self.size += len(row.body)

    def carry_stragglers(
        self, window: Window, before: float, most: int, now: float, wall_time: float
    ) -> bool:
        """Copy about `most` bytes of long-held spans out of requests that are otherwise delivered.

        Return whether that was all of them.
        """
        sparse = set()
        for receipt, size in self.receipts.items():
            if most > 0 and receipt.stored_at <= before and 0 < receipt.owed <= receipt.total // 2:
                sparse.add(receipt)
                most -= size * receipt.owed // receipt.total
        if not sparse:
            return True
        filling: dict[Tenant, tuple[Receipt, dict[Envelope, list[bytes]]]] = {}
        rows = []
        copies: dict[tuple[Parcel, Receipt], Parcel] = {}
        for trace, index in window.stragglers(sparse, before):
            raw, old = trace.held[index - 1 : index + 1]
            if old.tenant not in filling or filling[old.tenant][0].total >= _CARRY:
                self.last_row += 1
                filling[old.tenant] = Receipt(self.last_row, 0, 0, now), {}
                rows.append((old.tenant, *filling[old.tenant]))
            receipt, bundles = filling[old.tenant]
            bundles.setdefault(old.source.envelope, []).append(raw)
            receipt.total = receipt.owed = receipt.total + 1
            old.receipt.owed -= 1
            if (old, receipt) not in copies:
                copies[old, receipt] = Parcel(old.source, old.tenant, receipt, old.arrival)
            trace.held[index] = copies[old, receipt]
        for tenant, receipt, bundles in rows:
            row = Row(receipt.row, TRACES, tenant, receipt.total, wall_time, pack(bundles.items()))
            self._carried.append(row)
            self._note(receipt, row)
        return most > 0

    def write(self) -> None:
        """Write the changes, inside a transaction. Call `written` once that is committed."""
        done = {receipt.row for receipt in self.receipts if not receipt.owed}
        self._spool.delete("inbox", sorted(done))
        self._spool.insert("inbox", [row for row in self._carried if row.id not in done])

    def written(self) -> None:
        self.receipts = {receipt: size for receipt, size in self.receipts.items() if receipt.owed}
        self.size = sum(self.receipts.values())
        self._carried = []
