"""Gathers the spans that may leave into releases of about a batch's worth."""

import math
from collections.abc import Callable
from typing import Any, Final

from spanguard.detector.events import Release

# Spans wait this long for others, or until they are this large.
_WAIT: Final = 0.2
_SIZE: Final = 2**20


class Releases:
    def __init__(self, emit: Callable[[Release], object]) -> None:
        # When the one that is being filled must be closed.
        self.due = math.inf
        self._emit = emit
        self._open: Release = {}
        self._size = 0

    def add(self, held: list[Any], size: int, now: float) -> None:
        """`held` is as in `Trace`."""
        items, release = iter(held), self._open
        if not release:
            self.due = now + _WAIT
        for raw, group in zip(items, items):  # noqa: B905
            if group in release:
                release[group].append(raw)
            else:
                release[group] = [raw]
        self._size += size
        if self._size >= _SIZE:
            self.close()

    def close(self) -> None:
        if self._open:
            self._emit(self._open)
        self._open, self._size, self.due = {}, 0, math.inf
