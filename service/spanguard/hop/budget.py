"""How `--memory-limit` and `--disk-limit` are shared out."""

from dataclasses import dataclass
from typing import Final

MIB: Final = 2**20
# The interpreter, its libraries and their buffers.
_BASE_MEMORY: Final = 128 * MIB


@dataclass(frozen=True, slots=True)
class Budget:
    memory: int
    disk: int

    def _memory(self, share: float) -> int:
        return int((self.memory - _BASE_MEMORY) * share)

    @property
    def request(self) -> int:
        """The most that parsing one request may take, with nothing else in the hop."""
        return self.memory - _BASE_MEMORY

    @property
    def window(self) -> int:
        return self._memory(0.45)

    @property
    def remembered_memory(self) -> int:
        return self._memory(0.15)

    @property
    def outgoing(self) -> int:
        """Batches in memory; as much again may be in flight."""
        return min(32 * MIB, self._memory(0.05))

    @property
    def incoming(self) -> int:
        """Requests that are being read or wait for their commit."""
        return self._memory(0.1)

    @property
    def log(self) -> int:
        """The spool's write-ahead log."""
        return min(32 * MIB, self.disk // 32)

    @property
    def remembered_disk(self) -> int:
        return self.disk // 8

    @property
    def journal(self) -> int:
        return self.disk // 20

    @property
    def rejected(self) -> int:
        return self.disk // 20

    @property
    def findings(self) -> int:
        return self.disk // 4

    @property
    def disk_reserve(self) -> int:
        """The log, and room for the facts and findings that follow once intake has stopped."""
        return self.log * 5 // 4 + min(64 * MIB, self.disk // 16)
