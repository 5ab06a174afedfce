"""What is known beyond one trace: index entries, baselines and what each service has shown."""

import math
from collections import OrderedDict, deque
from collections.abc import Iterable
from functools import lru_cache
from typing import Final

from spanguard.checks.index_keys import IndexEntry, KeyedEntry, Shown
from spanguard.model.findings import Verdict

MIN_SAMPLES: Final = 30
MAX_SAMPLES: Final = 200
MAX_BASELINES: Final = 4_000
MAX_SERVICES: Final = 40_000

# That a service has shown a GenAI span. This and the keys below are part of the spool's format.
GENAI_SPANS: Final = b"g"
SILENCES: Final = b"q"


def scoped(tenant: str, key: bytes) -> bytes:
    """Every key is per tenant. Header values cannot hold a NUL."""
    return tenant.encode() + b"\0" + key


def baseline_key(service: str, agent: str) -> bytes:
    return b"b" + f"{service}\0{agent}".encode()


@lru_cache(maxsize=4096)
def _service_key(tenant: str, service: str, what: bytes) -> bytes:
    return scoped(tenant, what + service.encode())


class Baseline:
    """Recent durations: of an agent's runs without tools, or of a service's longest silences."""

    __slots__ = ("_limit", "_stale", "samples")

    def __init__(self, samples: Iterable[int] = ()) -> None:
        self.samples = deque(samples, maxlen=MAX_SAMPLES)
        self._limit: int | None = None
        self._stale = MAX_SAMPLES

    def add(self, duration: int) -> None:
        self.samples.append(duration)
        self._stale += 1

    def limit(self) -> int | None:
        """Return the median plus one standard deviation, once there are enough samples."""
        size = len(self.samples)
        # A full window barely moves with one sample, so it is not sorted again for each.
        if size >= MIN_SAMPLES and self._stale > (10 if size == MAX_SAMPLES else 0):
            ordered = sorted(self.samples)
            median = (ordered[size // 2] + ordered[(size - 1) // 2]) / 2
            deviation = math.dist(ordered, [sum(ordered) / size] * size) / math.sqrt(size - 1)
            self._limit, self._stale = round(median + deviation), 0
        return self._limit


class CrossTraceIndex:
    """Keys are `scoped`. `changed_keys` collects those whose subscribers must be judged again."""

    def __init__(self) -> None:
        self.baselines: OrderedDict[bytes, Baseline] = OrderedDict()
        self.services: OrderedDict[bytes, None] = OrderedDict()
        self.changed_keys: set[bytes] = set()
        self.unsaved: set[bytes] = set()
        # Each with how many traces or replicas have added it.
        self.entries: dict[bytes, dict[IndexEntry, int]] = {}

    def add(self, tenant: str, entries: Iterable[KeyedEntry]) -> None:
        for key, entry in entries:
            counts = self.entries.setdefault(full := scoped(tenant, key), {})
            counts[entry] = counts.get(entry, 0) + 1
            if counts[entry] == 1:
                self.changed_keys.add(full)

    def remove(self, tenant: str, entries: Iterable[KeyedEntry], *, quietly: bool = False) -> None:
        """Take entries out: `quietly` if they are still true, and merely forgotten."""
        for key, entry in entries:
            counts = self.entries[full := scoped(tenant, key)]
            counts[entry] -= 1
            if not counts[entry]:
                del counts[entry]
                if not quietly:
                    self.changed_keys.add(full)
            if not counts:
                del self.entries[full]

    def has_shown(self, tenant: str, service: str, what: bytes) -> bool:
        return _service_key(tenant, service, what) in self.services

    def note_shown(self, tenant: str, service: str, what: bytes) -> bool:
        """Return whether it is the first time."""
        key = _service_key(tenant, service, what)
        if key in self.services:
            return False
        self.services[key] = None
        self.changed_keys.add(key)
        self.unsaved.add(key)
        if len(self.services) > MAX_SERVICES:
            self.unsaved.add(self.services.popitem(last=False)[0])
        return True

    def learn(self, tenant: str, shown: Iterable[Shown], verdicts: Iterable[Verdict]) -> None:
        """A run joins its agent's baseline if it visibly used no tool, and nothing is in doubt."""
        for service, what in shown:
            self.note_shown(tenant, service, what)
        for verdict in verdicts:
            span = verdict.span
            if verdict.silence >= 0 and span.start:
                self._sample(_service_key(tenant, verdict.service, SILENCES), verdict.silence)
            if verdict.toolless and 0 < span.start <= span.end:
                key = scoped(tenant, baseline_key(verdict.service, verdict.agent))
                self._sample(key, span.end - span.start)

    def _sample(self, key: bytes, duration: int) -> None:
        baseline = self.baselines.get(key)
        if baseline is None:
            baseline = self.baselines[key] = Baseline()
            if len(self.baselines) > MAX_BASELINES:
                self.unsaved.add(self.baselines.popitem(last=False)[0])
        self.baselines.move_to_end(key)
        baseline.add(duration)
        self.unsaved.add(key)
        if len(baseline.samples) == MIN_SAMPLES:
            self.changed_keys.add(key)

    def usual_silence(self, tenant: str, service: str) -> float:
        """Return how many seconds an open run may be silent. Fewer samples need more margin."""
        seen = self.baselines.get(_service_key(tenant, service, SILENCES))
        if seen is None:
            return math.inf
        return max(seen.samples) / 1e9 * (3 + MIN_SAMPLES / len(seen.samples))
