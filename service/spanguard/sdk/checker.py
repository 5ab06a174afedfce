"""Drives the detector with nothing to forward and no disk. The caller gives the time."""

import time
from collections.abc import Collection

from spanguard.detector import Detector, Gap, MemoryPages, Waits
from spanguard.model.findings import Finding
from spanguard.model.policy import Policy
from spanguard.otlp.tenants import NO_TENANT
from spanguard.otlp.validation import Traces


class InProcessChecker:
    def __init__(
        self, policy: Policy, settle: float, grace: float, memory: int, now: float
    ) -> None:
        self._memory = memory
        self._pages = MemoryPages()
        # Nothing is marked here, so spans need be held no longer than it takes to judge them.
        waits = Waits(settle, grace, max(settle, grace), max_trace_size=memory // 8)
        self.detector = Detector(
            policy, waits, now, time.time, self._pages, bytearray(2**18), from_start=True
        )

    def add(self, request: Traces, now: float) -> None:
        self.detector.add_spans(request.scopes, NO_TENANT, object(), now)
        self.detector.release(self._memory // 2, now)

    def missed(self, start: int, end: int, now: float, trace_ids: Collection[bytes] = ()) -> None:
        """Note that spans from between two timestamps, or of these traces, went unseen."""
        self.detector.note_gap(Gap("refused", start, end), now, trace_ids)

    def step(self, now: float) -> list[Finding]:
        """Judge what is due, forget what does not fit, and return the new findings."""
        detector = self.detector
        while detector.next_due <= now:
            detector.advance(now)
        self._pages.save(snapshot := detector.snapshot(now))
        detector.saved(snapshot)
        detector.trim(now, self._memory // 4, self._memory // 4)
        return [f for decisions in detector.take_events().decisions for f in decisions.raised]
