"""Answers the checks' questions about what lies beyond one trace, and notes what they asked."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar, cast

from spanguard.checks.index_keys import INSTRUMENTED, IndexEntry
from spanguard.detector.gaps import IngestGaps
from spanguard.detector.index import CrossTraceIndex, baseline_key, scoped
from spanguard.detector.state import TraceState

Method = TypeVar("Method", bound=Callable[..., object])
# A lookup, its arguments and keyword arguments, and what it returned.
Answer = tuple[Callable[..., object], tuple[object, ...], dict[str, Any], object]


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


def _noted(method: Method) -> Method:
    def noting(self: "TraceLookups", *arguments: object, **options: object) -> object:
        answer = method(self, *arguments, **options)
        self.answers.append((method, arguments, options, answer))
        return answer

    return cast(Method, noting)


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
        self.answers: list[Answer] = []
        self._sources = sources
        self._state = state

    def still_gives(self, answers: list[Answer]) -> bool:
        """Ask what an earlier judgement asked. Index entries never count as the same."""
        self.answers = answers.copy()
        return all(ask(self, *given, **options) == was for ask, given, options, was in answers)

    @_noted
    def entries(self, key: bytes, *, subscribe: bool = True) -> Iterable[IndexEntry]:
        if subscribe:
            self.keys.append(key)
        found = self._sources.known.entries.get(scoped(self.tenant, key))
        return reversed(found) if found else ()

    @_noted
    def baseline(self, service: str, agent: str, *, subscribe: bool) -> int | None:
        key = baseline_key(service, agent)
        baseline = self._sources.known.baselines.get(scoped(self.tenant, key))
        limit = baseline.limit() if baseline else None
        if limit is None and subscribe:
            self.keys.append(key)
        return limit

    @_noted
    def has_shown(self, service: str, what: bytes) -> bool:
        return self._sources.known.has_shown(self.tenant, service, what)

    @_noted
    def is_instrumented(self, service: str) -> bool:
        if not (shown := self._sources.known.has_shown(self.tenant, service, INSTRUMENTED)):
            self.keys.append(INSTRUMENTED + service.encode())
        return shown

    @_noted
    def is_overdue(self, service: str) -> bool:
        sources = self._sources
        usual = sources.known.usual_silence(self.tenant, service)
        if (due := self._state.last + max(usual, sources.least_silence)) > self.now:
            self.overdue_at = min(self.overdue_at, due)
        return due <= self.now

    @_noted
    def has_arrived(self, trace_id: bytes) -> bool:
        return self._sources.has_arrived(trace_id + self.tenant.encode())

    @_noted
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
