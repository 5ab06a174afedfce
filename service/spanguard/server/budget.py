"""How `--memory-limit` and `--disk-limit` are shared out."""

from typing import Final

MIB: Final = 2**20
# The interpreter, its libraries and their buffers.
_BASE_MEMORY: Final = 128 * MIB


class Budget:
    def __init__(self, memory: int, disk: int) -> None:
        self.memory = memory
        usable = memory - _BASE_MEMORY
        # The most that parsing one request may take, with nothing else in the hop.
        self.request = usable
        self.window = int(usable * 0.45)
        self.remembered_memory = int(usable * 0.15)
        # Batches in memory; as much again may be in flight.
        self.outgoing = min(32 * MIB, int(usable * 0.05))
        # Requests that are being read or wait for their commit.
        self.incoming = int(usable * 0.1)

        self.disk = disk
        # The spool's write-ahead log.
        self.log = min(32 * MIB, disk // 32)
        self.remembered_disk = disk // 8
        self.journal = disk // 20
        self.rejected = disk // 20
        self.findings = disk // 4
        # The log, and room for the state and findings that follow once intake has stopped.
        self.disk_reserve = self.log * 5 // 4 + min(64 * MIB, disk // 16)
