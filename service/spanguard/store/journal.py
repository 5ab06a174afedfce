"""Findings on their way to the store.

They are committed to the spool together with the counters, and written to the store from there.
So a slow or absent store delays nothing, and misses nothing until the journal is full.
"""

from collections import Counter
from typing import Final

import msgspec
from msgspec import Struct

from spanguard.detector import Decisions
from spanguard.model.outline import SpanOutline, outlines
from spanguard.spool.database import Spool
from spanguard.store.records import FindingRecord, to_record

# Info findings are stored at this rate per second, after a burst.
INFO_RATE: Final = 2
INFO_BURST: Final = 2000
_MAX_SERVICES: Final = 4096
_MAX_UNSAVED: Final = 8 * 2**20
# Reading a row takes the event loop about as long as reading this many bytes.
_LEAST_ROW: Final = 4096
# If the clock is set back by more seconds than this, the entries' times go back with it.
_MAX_LEAD: Final = 60


class JournalEntry(Struct, array_like=True, gc=False):
    """What was decided about one trace at one time.

    Entries are stored as arrays. Those of 0.1.0 end with two more numbers, which are ignored, so a
    new field must come after those two places.
    """

    wall_time: float
    raised: list[FindingRecord]
    # Each with what resolved it.
    resolved: list[tuple[FindingRecord, str]]
    # A list of `SpanOutline`, encoded, since it is stored as it is and seldom read.
    outline: bytes
    # How many spans the trace has, of which the outline may show fewer.
    span_count: int


encode = msgspec.msgpack.Encoder().encode
decode_entries = msgspec.msgpack.Decoder(list[JournalEntry]).decode
decode_outline = msgspec.msgpack.Decoder(list[SpanOutline]).decode


class Journal:
    def __init__(self, spool: Spool, max_size: int, counts: Counter[str]) -> None:
        self.size = spool.journal_size()
        self._spool = spool
        self._max_size = max_size
        self._counts = counts
        self.last_row = spool.last_id("journal")
        self._unsaved: list[msgspec.Raw] = []
        self._unsaved_size = 0
        # Rows that the store has taken, with their sizes.
        self._stored: dict[int, int] = {}
        self.taken_through = 0
        self._info_tokens = float(INFO_BURST)
        self._refilled_at = 0.0
        self._latest = 0.0
        # When a finding of a service, kind and severity was last left out, until the store knows.
        self.unstored: dict[tuple[str, str, str], float] = {}

    @property
    def unsaved(self) -> bool:
        return bool(self._unsaved)

    @property
    def changed(self) -> bool:
        return bool(self._unsaved or self._stored)

    @property
    def is_ahead(self) -> bool:
        """Whether there is anything for the store to take."""
        return self.last_row > self.taken_through or bool(self.unstored)

    def add(self, decisions: Decisions, wall_time: float) -> None:
        spans = decisions.spans
        raised = [f for f in decisions.raised if f.severity != "info" or self._sample(wall_time)]
        # Resolutions get more room, since a finding that stays open by mistake is untrue.
        size = self.size + self._unsaved_size
        if size > self._max_size * 0.9 or self._unsaved_size > _MAX_UNSAVED:
            self._counts["unstored/flood"] += len(raised)
            raised = []
        if len(raised) < len(decisions.raised):
            kept = {finding.id for finding in raised}
            left_out = (f for f in decisions.raised if f.id not in kept)
            for f in left_out:
                service = f.service if len(self.unstored) < _MAX_SERVICES else ""
                self.unstored[service, f.kind, f.severity] = wall_time
        resolved = {f.id: by for f, by in decisions.resolved if size < self._max_size}
        findings = [f for f, _ in decisions.resolved if f.id in resolved] + raised
        for some, outline in outlines(spans, findings) if findings else ():
            opened = [to_record(f) for f in some if f.id not in resolved]
            closed = [(to_record(f), resolved[f.id]) for f in some if f.id in resolved]
            self.append(JournalEntry(wall_time, opened, closed, encode(outline), len(spans)))

    def append(self, entry: JournalEntry) -> None:
        if self._latest > entry.wall_time + _MAX_LEAD:
            self._latest = 0.0
        # The store tells a replayed entry from a new one by its time, to the microsecond.
        entry.wall_time = self._latest = max(entry.wall_time, self._latest + 2e-6)
        encoded = encode(entry)
        self._unsaved.append(msgspec.Raw(encoded))
        self._unsaved_size += len(encoded)

    def _sample(self, wall_time: float) -> bool:
        refill = max(0.0, wall_time - self._refilled_at) * INFO_RATE
        self._info_tokens = min(INFO_BURST, self._info_tokens + refill)
        self._refilled_at = wall_time
        if self._info_tokens < 1:
            self._counts["unstored/sampled"] += 1
            return False
        self._info_tokens -= 1
        return True

    def write(self) -> None:
        """Write the changes, inside a transaction. Call `written` once that is committed."""
        self._spool.delete("journal", self._stored)
        if self._unsaved:
            self._spool.add_to_journal(self.last_row + 1, encode(self._unsaved))

    def written(self) -> None:
        self.last_row += bool(self._unsaved)
        self.size = max(0, self.size + self._unsaved_size - sum(self._stored.values()))
        self._unsaved, self._unsaved_size, self._stored = [], 0, {}

    def waiting(self, size: int) -> list[tuple[int, bytes]]:
        """Return the oldest rows that the store has not taken, until they reach a size."""
        rows: list[tuple[int, bytes]] = []
        after = self.taken_through
        while size > 0 and after < self.last_row and (found := self._spool.journal(after, 1)):
            rows += found
            after, size = found[0][0], size - max(len(found[0][1]), _LEAST_ROW)
        return rows

    def taken(
        self, rows: list[tuple[int, bytes]], unstored: dict[tuple[str, str, str], float]
    ) -> None:
        for number, content in rows:
            self._stored[number], self.taken_through = len(content), number
        self.unstored = dict(self.unstored.items() - unstored.items())
