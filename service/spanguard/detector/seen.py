"""Which traces have left without being remembered, in a fixed size.

A hit may be another trace's, so alone it is only ever a reason to hold a finding back.
"""

from collections.abc import Iterable
from mmap import mmap
from typing import Final
from zlib import crc32

_ERAS: Final = 3
_SAMPLE: Final = 4096

Slots = bytearray | mmap


class SeenTraceFilter:
    """One byte per slot, holding the era in which it was last set."""

    def __init__(self, slots: Slots, era_length: float, now: float) -> None:
        self._slots = slots
        self._size = len(slots)
        self._era_length = max(era_length, 600.0)
        self._era = self._era_at(now)
        # The least time for which a mark lasts.
        self.lasts = self._era_length * (_ERAS - 1)

    def _era_at(self, now: float) -> int:
        return int(now / self._era_length) % _ERAS + 1

    def mark(self, keys: Iterable[bytes]) -> None:
        slots, size, era = self._slots, self._size, self._era
        for checksum in map(crc32, keys):
            slots[checksum % size] = era

    def __contains__(self, key: bytes) -> bool:
        return self._slots[crc32(key) % self._size] != 0

    def surely_has(self, key: bytes) -> bool:
        """Believe a hit only while few slots are set."""
        return key in self and self._slots[:_SAMPLE].count(0) > 0.98 * min(_SAMPLE, self._size)

    def age(self, now: float) -> None:
        era = self._era_at(now)
        if era != self._era:
            self._era = era
            self._slots[:] = bytes(self._slots).replace(bytes([era]), b"\0")
