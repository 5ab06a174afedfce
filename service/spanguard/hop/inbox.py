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
        self.receipts: list[Receipt] = []
        # Rows of stragglers that the next checkpoint writes, as it deletes those that they left.
        self._carried: list[Row] = []
        self._spool = spool

    def receipt(self, row: int, items: int, now: float) -> Receipt:
        self.last_row = max(self.last_row, row)
        self.receipts.append(Receipt(row, items, items, now))
        return self.receipts[-1]

    def carry_stragglers(self, window: Window, before: float, now: float, wall_time: float) -> None:
        """Copy long-held spans out of requests that are otherwise delivered."""
        sparse = {r for r in self.receipts if r.stored_at <= before and 0 < r.owed <= r.total // 2}
        if not sparse:
            return
        filling: dict[Tenant, tuple[Receipt, dict[Envelope, list[bytes]]]] = {}
        rows = []
        copies: dict[tuple[Parcel, Receipt], Parcel] = {}
        for trace, index in window.stragglers(sparse, before):
            raw, old = trace.held[index - 1 : index + 1]
            if old.tenant not in filling or filling[old.tenant][0].total >= _CARRY:
                filling[old.tenant] = self.receipt(self.last_row + 1, 0, now), {}
                rows.append((old.tenant, *filling[old.tenant]))
            receipt, bundles = filling[old.tenant]
            bundles.setdefault(old.source.envelope, []).append(raw)
            receipt.total = receipt.owed = receipt.total + 1
            old.receipt.owed -= 1
            if (old, receipt) not in copies:
                copies[old, receipt] = Parcel(old.source, old.tenant, receipt, old.arrival)
            trace.held[index] = copies[old, receipt]
        self._carried += [
            Row(receipt.row, TRACES, tenant, receipt.total, wall_time, pack(bundles.items()))
            for tenant, receipt, bundles in rows
        ]

    @property
    def changed(self) -> bool:
        return bool(self._carried) or not all(receipt.owed for receipt in self.receipts)

    def write(self) -> None:
        """Write the changes, inside a transaction. Call `written` once that is committed."""
        done = {receipt.row for receipt in self.receipts if not receipt.owed}
        self._spool.delete("inbox", sorted(done))
        self._spool.insert("inbox", [row for row in self._carried if row.id not in done])

    def written(self) -> None:
        self.receipts = [receipt for receipt in self.receipts if receipt.owed]
        self._carried = []
