"""Answers the checks' questions about what lies beyond one trace, and notes what they asked."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from spanguard.checks.index_keys import INSTRUMENTED, IndexEntry
from spanguard.detector.gaps import IngestGaps
from spanguard.detector.index import CrossTraceIndex, baseline_key, scoped
from spanguard.detector.state import TraceState


class Sources(NamedTuple):
    known: CrossTraceIndex
    gaps: IngestGaps
    # Takes a trace's key.
    has_arrived: Callable[[bytes], bool]
    # For how many nanoseconds of silence a trace is remembered, and known to have been seen.
    remembered: float
    recognised: float
    # In seconds, the shortest silence after which a run's own span counts as overdue.
    least_silence: float


class TraceLookups:
    """See `checks.context.Lookups`."""

    def __init__(self, sources: Sources, trace_id: bytes, tenant: str, state: TraceState) -> None:
        self.trace_id = trace_id
        self.tenant = tenant
        self.incomplete_reason = ""
        # The keys that were subscribed to, and the cause of the latest gap that was met.
        self.keys: list[bytes] = []
        self.cause = ""
        # The time of the judgement, and when a run that is still open would be overdue.
        self.now, self.overdue_at = 0.0, math.inf
        self._sources = sources
        self._state = state

    def entries(self, key: bytes, *, subscribe: bool = True) -> Iterable[IndexEntry]:
        if subscribe:
            self.keys.append(key)
        return reversed(self._sources.known.entries.get(scoped(self.tenant, key), {}))

    def baseline(self, service: str, agent: str, *, subscribe: bool) -> int | None:
        key = baseline_key(service, agent)
        baseline = self._sources.known.baselines.get(scoped(self.tenant, key))
        limit = baseline.limit() if baseline else None
        if limit is None and subscribe:
            self.keys.append(key)
        return limit

    def has_shown(self, service: str, what: bytes) -> bool:
        return self._sources.known.has_shown(self.tenant, service, what)

    def is_instrumented(self, service: str) -> bool:
        if not (shown := self.has_shown(service, INSTRUMENTED)):
            self.keys.append(INSTRUMENTED + service.encode())
        return shown

    def is_overdue(self, service: str) -> bool:
        sources = self._sources
        usual = sources.known.usual_silence(self.tenant, service)
        if (due := self._state.last + max(usual, sources.least_silence)) > self.now:
            self.overdue_at = min(self.overdue_at, due)
        return due <= self.now

    def has_arrived(self, trace_id: bytes) -> bool:
        return self._sources.has_arrived(trace_id + self.tenant.encode())

    def in_gap(self, signal: str, service: str, start: int, end: int, tool: str = "") -> bool:
        sources, state = self._sources, self._state
        cause = sources.gaps.find(self.tenant, signal, service, start, end, tool)
        if not cause and signal == "traces":
            # A run that began long before all that is known of its trace may have been forgotten.
            silence = sources.remembered if state.seen_before else sources.recognised
            if start <= state.gap_until:
                cause = state.gap_cause
            elif end - start > silence and state.earliest_end() - start > silence:
                cause = "forgotten"
        self.cause = cause or self.cause
        return bool(cause)
