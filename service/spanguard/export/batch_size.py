"""How large a request the way to the downstream can carry."""

from typing import Final

# A stock Collector's limit on a gRPC message.
MAX_BATCH: Final = 4 * 2**20
_MIN_BATCH: Final = 32 * 1024
_PASSES_BEFORE_GROWTH: Final = 8


class BatchSize:
    """Halves after a failure that size may explain, and grows back while full batches pass."""

    def __init__(self) -> None:
        self.limit = self._ceiling = MAX_BATCH
        self._passes = 0

    def shrink(self, size: int, *, for_good: bool = False) -> None:
        # A request below the least size says nothing about those above it.
        if size > _MIN_BATCH:
            self.limit, self._passes = max(_MIN_BATCH, min(self.limit, size // 2)), 0
            self._ceiling = self.limit if for_good else self._ceiling

    def passed(self, size: int) -> None:
        self._passes += size * 3 > self.limit
        if self._passes == _PASSES_BEFORE_GROWTH:
            self.limit, self._passes = min(self._ceiling, self.limit * 5 // 4), 0
