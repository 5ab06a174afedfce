"""Whether the hop can take more: its memory, its disk and its number of tenants."""

import ctypes
import gc
import sys
from typing import Final

import psutil

from spanguard.hop.budget import MIB
from spanguard.hop.pipeline import Pipeline
from spanguard.otlp.errors import Unavailable
from spanguard.otlp.signals import TRACES, Signal
from spanguard.otlp.tenants import Tenant
from spanguard.spool.folder import Folder

# Shares of the memory limit: above the first spans leave early, above the second intake stops.
_SHED_AT: Final = 0.8
_REFUSE_AT: Final = 0.88
# A lane may use this many times what is still free. So one stuck tenant leaves a quarter of the
# disk to the others, and logs or metrics that the downstream does not take leave most of it.
_TRACES_SHARE: Final = 3.0
_OTHER_SHARE: Final = 0.5
_TENANT_IDLE: Final = 60.0
_SHRINK_STEP: Final = 16 * MIB

_glibc = ctypes.CDLL(None) if sys.platform == "linux" else None


def tune_allocator() -> None:
    """Keep request-sized blocks on the heap. Mapping each anew costs more than parsing it."""
    if hasattr(_glibc, "mallopt") and _glibc is not None:
        trim_threshold, mmap_threshold, arenas = -1, -3, -8
        _glibc.mallopt(mmap_threshold, 4 * MIB + 4096)
        _glibc.mallopt(trim_threshold, 32 * MIB)
        _glibc.mallopt(arenas, 2)


def _return_memory() -> None:
    gc.collect(1)
    if hasattr(_glibc, "malloc_trim") and _glibc is not None:
        _glibc.malloc_trim(0)


class Room:
    def __init__(self, pipeline: Pipeline, folder: Folder, max_tenants: int) -> None:
        self.disk_used = 0
        self.disk_free = 0
        # Bytes of intake per second, smoothed over about a minute.
        self.rate = 0.0
        self._pipeline = pipeline
        self._folder = folder
        self._max_tenants = max_tenants
        self._tenants: dict[Tenant, float] = {}
        self._process = psutil.Process()
        self._resident = 0
        # Bytes taken since the disk and the memory were last measured.
        self._taken = self._unmeasured = 0
        self._measured_at = self._trimmed_at = pipeline.now
        self.measure()

    def measure(self) -> None:
        pipeline, budget = self._pipeline, self._pipeline.budget
        inside, size = pipeline.spool.free_inside(), self._folder.size()
        self.disk_used = size - inside
        room = min(budget.disk - budget.disk_reserve - size, self._folder.free())
        self.disk_free = max(0, room + inside)
        # Free pages are reused by the spool alone, so most are given back once a backlog is gone.
        if inside > min(256 * MIB, budget.disk // 8) or (room < 0 < inside - MIB):
            pipeline.spool.shrink(_SHRINK_STEP)
        if (elapsed := pipeline.now - self._measured_at) > 0:
            self.rate += (self._taken / elapsed - self.rate) * min(1.0, elapsed / 60)
            self._taken, self._measured_at = 0, pipeline.now
        self._measure_memory()

    def _measure_memory(self, expected: int = 0) -> None:
        pipeline, limit = self._pipeline, self._pipeline.budget.memory
        self._resident, self._unmeasured = self._process.memory_info().rss, 0
        if self._resident + expected > limit * _SHED_AT and pipeline.now > self._trimmed_at + 0.2:
            self._trimmed_at = pipeline.now
            _return_memory()
            if self._process.memory_info().rss + expected > limit * _SHED_AT:
                pipeline.shed(pipeline.window.size * 3 // 4)
            self._resident = self._process.memory_info().rss

    def check(self, signal: Signal, tenant: Tenant, size: int, memory: int) -> None:
        """Raise unless there is room for `size` bytes on disk, and `memory` while parsing them."""
        pipeline, budget = self._pipeline, self._pipeline.budget
        if tenant not in self._tenants:
            self._make_room_for_tenant()
        self._tenants[tenant] = pipeline.now
        self._unmeasured += memory
        if self._unmeasured > budget.memory // 64:
            self._measure_memory(memory)
        # A request that could never fit is let in once the hop is empty, rather than never.
        busy = pipeline.window.size + pipeline.outbox.memory > budget.outgoing
        expected = memory if busy else 0
        if self._resident + expected > budget.memory * _REFUSE_AT or (
            pipeline.outbox.changes.size > budget.outgoing * 4
        ):
            raise Unavailable("the hop is at its --memory-limit; try again shortly", "memory")
        if pipeline.observing:
            return
        lane = pipeline.outbox.lanes.get((signal, tenant))
        share = _TRACES_SHARE if signal is TRACES else _OTHER_SHARE
        alone = signal is TRACES and len(self._tenants) == 1 and not tenant.name
        if size > self.disk_free or (
            lane and not alone and lane.stored_size > self.disk_free * share
        ):
            raise Unavailable(
                f"the hop's disk has no room for more {signal.name} (--disk-limit)", "disk"
            )

    def took(self, size: int) -> None:
        self._taken += size
        self.disk_free = max(0, self.disk_free - size)

    def _make_room_for_tenant(self) -> None:
        if len(self._tenants) < self._max_tenants:
            return
        waiting = {tenant for _, tenant in self._pipeline.outbox.lanes}
        recent = self._pipeline.now - _TENANT_IDLE
        self._tenants = {t: at for t, at in self._tenants.items() if at > recent or t in waiting}
        if len(self._tenants) >= self._max_tenants:
            raise Unavailable(f"the hop has {self._max_tenants} tenants (--max-tenants)", "tenants")
