"""What outlasts a trace's spans: its index entries, the keys it looked at, and its deadline."""

import heapq
import math
from collections import OrderedDict

from msgspec import Struct

from spanguard.checks.index_keys import Claim, KeyedEntry, LinkTarget, UnmatchedToolSpan
from spanguard.detector.gaps import Gap, IngestGaps
from spanguard.detector.index import CrossTraceIndex, scoped
from spanguard.detector.state import tenant_in, trace_key
from spanguard.dialects.parsing.calls import is_unique

# Memory per subscription, entry or key, in bytes.
_WEIGHT = 350


class Subscription(Struct, array_like=True, gc=False):
    entries: list[KeyedEntry]
    keys: list[bytes]
    due: float
    since: float
    # The trace's service, if it has only one, and the end of its latest span.
    service: str
    latest: int

    @property
    def weight(self) -> int:
        return _WEIGHT * (1 + len(self.entries) + len(self.keys))


class Subscriptions:
    def __init__(self, index: CrossTraceIndex, gaps: IngestGaps) -> None:
        self.size = 0
        self.by_trace: OrderedDict[bytes, Subscription] = OrderedDict()
        self.by_key: dict[bytes, set[bytes]] = {}
        self._index = index
        self._gaps = gaps
        self._deadlines: list[tuple[float, bytes]] = []

    def set(self, trace: bytes, new: Subscription | None) -> None:
        """Add before removing: an entry that stays must not wake its subscribers."""
        old = self.by_trace.get(trace)
        if new is not None:
            self._index.add(tenant := tenant_in(trace), new.entries)
        if old is not None:
            self._remove(trace, quietly=False)
        if new is None:
            return
        self.by_trace[trace] = new
        self.size += new.weight
        for key in new.keys:
            self.by_key.setdefault(scoped(tenant, key), set()).add(trace)
        if new.due != math.inf and (old is None or old.due != new.due):
            heapq.heappush(self._deadlines, (new.due, trace))
            if len(self._deadlines) > 2 * len(self.by_trace) + 1024:
                live = self.by_trace.items()
                self._deadlines = sorted((s.due, k) for k, s in live if s.due != math.inf)

    def _remove(self, trace: bytes, *, quietly: bool) -> None:
        old, tenant = self.by_trace.pop(trace), tenant_in(trace)
        self.size -= old.weight
        self._index.remove(tenant, old.entries, quietly=quietly)
        for key in old.keys:
            subscribers = self.by_key[full := scoped(tenant, key)]
            subscribers.remove(trace)
            if not subscribers:
                del self.by_key[full]

    @property
    def next_due(self) -> float:
        return self._deadlines[0][0] if self._deadlines else math.inf

    def take_due(self, now: float, most: float = math.inf) -> list[bytes]:
        traces: list[bytes] = []
        while self.next_due <= now and len(traces) < most:
            due, trace = heapq.heappop(self._deadlines)
            if (found := self.by_trace.get(trace)) is not None and found.due == due:
                found.due = math.inf
                traces.append(trace)
        return traces

    def notify(self, when: float, except_trace: bytes = b"") -> None:
        """Bring forward the traces that subscribe to a key that has changed."""
        changed = self._index.changed_keys
        for trace in {trace for key in changed for trace in self.by_key.get(key, ())}:
            if self.by_trace[trace].due > when and trace_key(trace) != except_trace:
                self.by_trace[trace].due = when
                heapq.heappush(self._deadlines, (when, trace))
        changed.clear()

    def trim(self, before: float, size: int, now: float) -> None:
        """Forget those made before a time, and then the oldest until the rest fit a size."""
        while self.by_trace:
            trace, oldest = next(iter(self.by_trace.items()))
            if oldest.since >= before:
                if self.size <= size:
                    return
                self._note_eviction(tenant_in(trace), oldest, now)
            self._remove(trace, quietly=True)

    def _note_eviction(self, tenant: str, evicted: Subscription, now: float) -> None:
        """A run that would have found a span must not call it lost, nor a claimed one an orphan."""
        entries = {entry for _, entry in evicted.entries}
        kinds = set(map(type, entries))
        for span in entries:
            if isinstance(span, UnmatchedToolSpan):
                # Without an id or a link, only a run of its own process could have found it.
                service = "" if is_unique(span.call_id) or LinkTarget in kinds else evicted.service
                gap = Gap(
                    "index_full", span.start, span.end, tenant, "tool_spans", service, span.tool
                )
                self._gaps.add(gap, now)
        if Claim in kinds:
            self._gaps.add(Gap("index_full", 0, evicted.latest, tenant, "claims"), now)
