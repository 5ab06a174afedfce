"""Whether the hop can take more: its memory, its disk and its number of tenants."""

import ctypes
import gc
import math
import sys
from contextlib import suppress
from typing import Any, Final

import psutil

from spanguard.detector import Gap
from spanguard.otlp.errors import TooLarge, Unavailable
from spanguard.otlp.signals import TRACES, Signal
from spanguard.otlp.tenants import Tenant
from spanguard.server.budget import MIB, Budget
from spanguard.server.pipeline import Pipeline
from spanguard.spool.folder import Folder

# Shares of the memory limit: above the first spans leave early, above the second intake stops.
_SHED_AT: Final = 0.8
_REFUSE_AT: Final = 0.88
_GROWTH: Final = 0.02
_COLLECT_EVERY: Final = 5.0
# Each span that leaves is judged, and the loop does nothing else meanwhile.
_SHED_SPANS: Final = 4096
# A queue may use this many times what is still free. So one stuck tenant leaves a quarter of the
# disk to the others, and logs or metrics that the downstream does not take leave most of it.
_TRACES_SHARE: Final = 3.0
_OTHER_SHARE: Final = 0.5
_RECOVERY: Final = 5.0
_TENANT_IDLE: Final = 60.0
# On its way from the inbox to the outbox a span is in both, and in the write-ahead log.
_COPIES: Final = 3
_JSON_GROWTH: Final = 3
_NEVER: Final = "the request is too large for this hop's {}; send smaller batches, or raise it"

_glibc: Any = ctypes.CDLL(None) if sys.platform == "linux" else None


def tune_allocator() -> None:
    """Keep request-sized blocks on the heap. Mapping each anew costs more than parsing it."""
    if hasattr(_glibc, "mallopt"):
        trim_threshold, mmap_threshold, arenas = -1, -3, -8
        _glibc.mallopt(mmap_threshold, 4 * MIB + 4096)
        _glibc.mallopt(trim_threshold, 32 * MIB)
        _glibc.mallopt(arenas, 2)


def _return_memory(generation: int) -> None:
    gc.collect(generation)
    if hasattr(_glibc, "malloc_trim"):
        _glibc.malloc_trim(0)


class ResourceLimiter:
    def __init__(self, pipeline: Pipeline, folder: Folder, max_tenants: int) -> None:
        self.folder = folder
        self.disk_used = 0
        # Bytes of intake per second, smoothed over about a minute.
        self.rate = 0.0
        self._pipeline = pipeline
        self._max_tenants = max_tenants
        self._tenants: dict[Tenant, float] = {}
        self._process = psutil.Process()
        # Resident bytes now, and the fewest since spans were last shed.
        self._resident = self._settled = 0
        # What the disk can take once everything in the inbox has been moved. It can be negative.
        self._spare = 0
        # The budget, with the disk that is really there if that is less than the limit.
        self._real = pipeline.budget
        # Bytes taken since the disk and the memory were last measured.
        self._taken = self._unmeasured = 0
        self._measured_at = self._trimmed_at = self._collected_at = pipeline.now
        # The limit that the hop has run into, until it has room to spare again.
        self.exhausted = ""
        self._refused_at = -math.inf
        self.measure()

    @property
    def disk_free(self) -> int:
        return max(0, self._spare)

    def measure(self) -> None:
        pipeline = self._pipeline
        if (elapsed := pipeline.now - self._measured_at) > 0:
            self.rate += (self._taken / elapsed - self.rate) * min(1.0, elapsed / 60)
            self._taken, self._measured_at = 0, pipeline.now
        self._measure_disk()
        if self._spare < pipeline.inbox.size:
            self._shed()
        self._measure_memory()
        if self.exhausted:
            # No sender comes while the hop is not ready, so some may be giving up unseen.
            pipeline.note_gap(Gap("refused"))
            roomy = self._disk_allows_anybody(self._real.disk // 100) and self._memory_allows(0)
            if roomy and pipeline.now > self._refused_at + _RECOVERY:
                self.exhausted = ""

    def _shed(self) -> None:
        self._pipeline.shed(self._pipeline.detector.held_size * 3 // 4, _SHED_SPANS)

    def _measure_disk(self) -> None:
        pipeline, spool = self._pipeline, self._pipeline.spool
        on_disk, others = self.folder.sizes()
        # A migrated store may exceed its share until its findings expire. Spans keep their room.
        with suppress(OSError):
            others -= max(0, self.folder.findings.stat().st_size - pipeline.budget.findings)
        limit = max(0, min(pipeline.budget.disk, on_disk + others + self.folder.free()))
        real = self._real = Budget(pipeline.budget.memory, limit)
        spool.limit_log(real.log)
        inside, moving = spool.free_inside(), pipeline.inbox.size
        beyond = limit - real.disk_reserve - others - spool.size() - moving
        self.disk_used = on_disk + others - inside
        self._spare = min(beyond + inside - moving, beyond * _COPIES)
        # Free pages are reused by the spool alone, so most are given back once a backlog is gone.
        if inside > max(real.log // 4, min(256 * MIB, limit // 8, beyond)):
            spool.shrink(real.log // 4 if beyond < inside else real.log // 2)

    def _measure_memory(self, expected: int = 0) -> None:
        pipeline, budget = self._pipeline, self._pipeline.budget
        limit = budget.memory
        self._resident, self._unmeasured = self._process.memory_info().rss, 0
        self._settled = min(self._settled, self._resident)
        # Freed objects seldom give their memory back, but it is used again. So a high figure that
        # does not grow is no reason to shed, or the window would stay empty for good.
        mark = min(max(limit * _SHED_AT, self._settled + limit * _GROWTH), limit * _REFUSE_AT)
        if self._resident + expected > mark and pipeline.now > self._trimmed_at + 0.2:
            self._trimmed_at = pipeline.now
            # A full collection is slow, but without one a cycle could cause refusals for good.
            thorough = pipeline.now > self._collected_at + _COLLECT_EVERY
            self._collected_at = pipeline.now if thorough else self._collected_at
            _return_memory(2 if thorough else 1)
            wanted = self._process.memory_info().rss + expected
            if wanted > limit * _REFUSE_AT and pipeline.detector.held_size < budget.outgoing:
                pipeline.detector.trim(pipeline.now, None, budget.remembered_disk)
            if wanted > mark:
                self._shed()
            self._resident = self._settled = self._process.memory_info().rss

    def check(self, signal: Signal, tenant: Tenant, size: int, memory: int) -> None:
        """Raise unless there is room for `size` bytes on disk, and `memory` while parsing them."""
        pipeline, budget = self._pipeline, self._pipeline.budget
        if tenant not in self._tenants:
            self._make_room_for_tenant()
        self._tenants[tenant] = pipeline.now
        if memory > budget.request:
            raise TooLarge(_NEVER.format("--memory-limit"))
        # The request's own bytes are resident already.
        memory -= size
        self._unmeasured += memory
        if self._unmeasured > budget.memory // 64:
            self._measure_memory(memory)
        if not self._memory_allows(memory):
            if not self._memory_allows(0):
                self._exhaust("--memory-limit")
            raise Unavailable("the hop is at its --memory-limit; try again shortly", "memory")
        if pipeline.observing:
            return
        if size * _COPIES > budget.disk - budget.disk_reserve:
            raise TooLarge(_NEVER.format("--disk-limit"))
        if not self._disk_allows(signal, tenant, size):
            limit = "--disk-limit" if self._real.disk == budget.disk else "the volume is full"
            small = min(size, self._real.disk // 100)
            if signal is TRACES and not self._disk_allows_anybody(small):
                self._exhaust(limit)
            raise Unavailable(
                f"the hop's disk has no room for more {signal.name} ({limit})", "disk"
            )

    def _exhaust(self, limit: str) -> None:
        if not self._pipeline.observing:
            self.exhausted, self._refused_at = limit, self._pipeline.now

    def _disk_allows_anybody(self, size: int) -> bool:
        """Whether any tenant that has sent to this hop would get in."""
        return any(self._disk_allows(TRACES, tenant, size) for tenant in self._tenants)

    def _disk_allows(self, signal: Signal, tenant: Tenant, size: int) -> bool:
        queue = self._pipeline.outbox.queues.get((signal, tenant))
        share = _TRACES_SHARE if signal is TRACES else _OTHER_SHARE
        alone = signal is TRACES and len(self._tenants) == 1 and not tenant.name
        return size * _COPIES <= self._spare and (
            alone or queue is None or queue.stored_size <= self._spare * share
        )

    def _memory_allows(self, memory: int) -> bool:
        pipeline, budget = self._pipeline, self._pipeline.budget
        unsaved = pipeline.outbox.unsaved_size
        if self._resident + memory <= budget.memory * _REFUSE_AT:
            return unsaved <= budget.outgoing * 4
        if pipeline.detector.held_size + pipeline.outbox.memory + unsaved > budget.outgoing:
            return False
        # An empty hop will get no smaller by waiting, and a small request reuses freed memory.
        return memory <= budget.outgoing or self._resident + memory <= budget.memory

    @property
    def memory_free(self) -> int:
        return self._pipeline.budget.memory - self._resident

    def took(self, size: int) -> None:
        self._taken += size
        self._spare -= size * _COPIES

    def take_output(self, size: int) -> bool:
        """Claim room to write a batch as JSON in the data folder."""
        if size * _JSON_GROWTH > self._spare + self._pipeline.inbox.size:
            return False
        self._spare -= size * _JSON_GROWTH
        return True

    def _make_room_for_tenant(self) -> None:
        if len(self._tenants) < self._max_tenants:
            return
        waiting = {tenant for _, tenant in self._pipeline.outbox.queues}
        recent = self._pipeline.now - _TENANT_IDLE
        self._tenants = {t: at for t, at in self._tenants.items() if at > recent or t in waiting}
        if len(self._tenants) >= self._max_tenants:
            raise Unavailable(f"the hop has {self._max_tenants} tenants (--max-tenants)", "tenants")
