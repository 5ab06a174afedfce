"""What the downstream will not take, kept on disk so that it can be sent again."""

import logging

from spanguard.spool.database import Row, Spool

_log = logging.getLogger(__name__)


class DeadLetterQueue:
    """Past its size the oldest goes: it was counted as dropped when it came here."""

    def __init__(self, spool: Spool, max_size: int) -> None:
        backlogs = spool.backlogs("rejected")
        self.items = sum(backlog.items for backlog in backlogs)
        self.last_row = spool.last_id("rejected")
        self.unsaved_size = 0
        self._size = sum(backlog.size for backlog in backlogs)
        self._spool = spool
        self._max_size = max_size
        self._added: list[Row] = []
        self._taken: list[int] = []
        self._taken_through = self._evicted = 0

    def add(self, row: Row) -> None:
        self._added.append(row._replace(id=self.last_row + len(self._added) + 1))
        self.unsaved_size += len(row.body)

    def holds(self, through: int) -> bool:
        """Whether a row up to this one has yet to be taken."""
        return self.items > 0 and self._taken_through < min(through, self.last_row)

    def take(self, through: int) -> Row | None:
        """Remove the oldest row, as of the next checkpoint."""
        row = self._spool.after("rejected", self._taken_through)
        if row is None or row.id > through:
            return None
        self._taken_through = row.id
        self._taken.append(row.id)
        self.items -= row.items
        self._size -= len(row.body)
        return row

    def write(self) -> None:
        """Write the changes, inside a transaction. Call `written` once that is committed."""
        while self._size + self.unsaved_size > self._max_size and self.take(self.last_row):
            self._evicted += 1
            if self._evicted & (self._evicted - 1) == 0:
                _log.error(
                    "what is set aside has outgrown its share of --disk-limit, so the oldest is "
                    "deleted (%d so far); fix the downstream and run `spanguard resend`",
                    self._evicted,
                )
        self._spool.delete("rejected", self._taken)
        self._spool.insert("rejected", self._added)

    def written(self) -> None:
        self.last_row += len(self._added)
        self.items += sum(row.items for row in self._added)
        self._size += self.unsaved_size
        self._added, self._taken, self.unsaved_size = [], [], 0
