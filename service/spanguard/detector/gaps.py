"""The one record of "we may have missed spans": for whom, of what, when and why.

Inside a gap an absence proves nothing, so its run is inconclusive.
"""

from typing import Final

from msgspec import Struct

from spanguard.detector.state import TraceState
from spanguard.dialects.parsing.calls import same_name
from spanguard.model.spans import MODEL

GAP_CAUSES: Final = {
    "first_start": "the run was under way when this hop first started",
    "new_service": "the run was under way when its service began to send to this hop",
    "restart": "the hop was down, and senders may have dropped spans",
    "stall": "the hop stood still, and senders may have dropped spans",
    "refused": "the hop refused requests",
    "state_lost": "what the hop remembered was lost, in an upgrade, a failure or a damaged spool",
    "forgotten": "the hop forgot the trace's earlier spans; see --remember and --memory-limit",
    "index_full": "the hop forgot spans in other traces that may cover a call; see --memory-limit",
    "too_large": "one run has more spans or log records than are kept",
    "unreadable": "a span has no id, or reading it failed",
    "fleet": "other replicas could not be asked",
    "split": "another replica has part of the trace",
}
EVERYTHING: Final = 2**64 - 1
_MAX_PER_TENANT: Final = 64
# Past this many, the gaps of further tenants apply to all.
_MAX_TENANTS: Final = 8192
_JOIN_WITHIN: Final = 5 * 10**9
# The Collector's longest pause between retries is 45 s: the default grace and this share of it.
_RETRY_GRACE: Final = 0.5


class Gap(Struct, array_like=True):
    cause: str
    # In span timestamps. Without them, the gap is whatever was due to arrive about now.
    start: int | None = None
    end: int = 0
    # None stands for every tenant.
    tenant: str | None = None
    # What was missed: "traces" or "logs"; or else "first_spans/SERVICE", the "state" of some
    # traces, or the index's "tool_spans" or "claims".
    signal: str = "traces"
    # If set, it is confined to these.
    service: str = ""
    tool: str = ""
    noted: float = 0.0

    def absorb(self, other: "Gap") -> None:
        self.start, self.end = min(self.start or 0, other.start or 0), max(self.end, other.end)
        self.service = self.service if self.service == other.service else ""
        self.tool = self.tool if self.tool == other.tool else ""
        self.noted = max(self.noted, other.noted)


class IngestGaps:
    def __init__(self, grace: float, remember: float) -> None:
        self.changed = False
        # After a restart, waits begin again at this time: senders are slow to notice the hop.
        self.resumed_at = 0.0
        self._grace = grace
        self._lifetime = max(remember, 2 * grace)
        self._expired_at = 0.0
        # Both by tenant and signal. A gap in arrival time lasts until its `noted`.
        self._by_span_time: dict[tuple[str | None, str], list[Gap]] = {}
        self._by_arrival: dict[tuple[str | None, str], Gap] = {}

    def all(self) -> list[Gap]:
        timed = (gap for gaps in self._by_span_time.values() for gap in gaps)
        return [*timed, *self._by_arrival.values()]

    def restore(self, gaps: list[Gap], now: float) -> None:
        self.resumed_at = now + self._grace * _RETRY_GRACE
        for gap in gaps:
            self._insert(gap)

    def add(self, gap: Gap, now: float) -> None:
        # A refused sender pauses before its retry, and may drop other spans meanwhile.
        gap.noted = now + (self._grace * _RETRY_GRACE if gap.start is None else 0)
        self._insert(gap)
        self.changed = True

    def _insert(self, gap: Gap) -> None:
        table = self._by_arrival if gap.start is None else self._by_span_time
        if len(table) >= _MAX_TENANTS and (gap.tenant, gap.signal) not in table:
            gap.tenant = None
        if gap.start is None:
            self._by_arrival[gap.tenant, gap.signal] = gap
            return
        gaps = self._by_span_time.setdefault((gap.tenant, gap.signal), [])
        for old in gaps:
            near = (
                gap.start <= old.end + _JOIN_WITHIN and gap.end >= (old.start or 0) - _JOIN_WITHIN
            )
            if near and (old.cause, old.service, old.tool) == (gap.cause, gap.service, gap.tool):
                old.absorb(gap)
                return
        gaps.append(gap)
        if len(gaps) > _MAX_PER_TENANT:
            gaps.sort(key=lambda gap: gap.start or 0)
            n = min(range(1, len(gaps)), key=lambda n: (gaps[n].start or 0) - gaps[n - 1].end)
            gaps[n - 1].absorb(gaps.pop(n))

    def add_to_trace(self, state: TraceState, cause: str, until: int = EVERYTHING) -> None:
        if until > state.gap_until:
            state.gap_until, state.gap_cause = until, cause

    def recent(self, now: float) -> list[Gap]:
        """Return the gaps in arrival time that still touch what is being waited on."""
        return [gap for gap in self._by_arrival.values() if gap.noted >= now - self._grace]

    def apply(self, tenant: str, state: TraceState) -> None:
        """Before a judgement, turn what may have befallen a trace into a gap of its own."""
        for who in (None, tenant) if self._by_arrival else ():
            for signal in ("traces", "logs"):
                gap = self._by_arrival.get((who, signal))
                if gap and gap.noted >= state.judged - self._grace:
                    if signal == "traces" or _may_use_logs(state):
                        self.add_to_trace(state, gap.cause, state.latest_end())
        for who in (None, tenant) if state.seen_before or state.archived else ():
            for gap in self._by_span_time.get((who, "state"), ()):
                self.add_to_trace(state, gap.cause, gap.end)

    def find(self, tenant: str, signal: str, service: str, start: int, end: int, tool: str) -> str:
        """Return the cause of a gap that reaches into a stretch of time, if there is one."""
        for who in (None, tenant):
            for gap in self._by_span_time.get((who, signal), ()):
                if start <= gap.end and end >= (gap.start or 0) and gap.service in ("", service):
                    if not tool or same_name(tool, gap.tool):
                        return gap.cause
        return ""

    def expire(self, now: float) -> None:
        if now >= self._expired_at + self._lifetime / 64:
            self._expired_at, gaps = now, self.all()
            self._by_span_time, self._by_arrival = {}, {}
            for gap in gaps:
                if gap.noted >= now - self._lifetime:
                    self._insert(gap)


def _may_use_logs(state: TraceState) -> bool:
    return any(span.role == MODEL and span.output is None for span in state.spans.values())
