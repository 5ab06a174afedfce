"""What is known beyond one trace: posts, baselines and which services instrument their tools."""

import math
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Final

from spanguard.checks import joins
from spanguard.checks.joins import Entry, Post
from spanguard.checks.report import Verdict

MIN_SAMPLES: Final = 30
MAX_SAMPLES: Final = 200
MAX_BASELINES: Final = 2_000
MAX_SERVICES: Final = 20_000


def scoped(tenant: str, key: bytes) -> bytes:
    """Every key is per tenant. Header values cannot hold a NUL."""
    return tenant.encode() + b"\0" + key


@lru_cache(maxsize=4096)
def _service_key(tenant: str, service: str) -> bytes:
    return scoped(tenant, joins.service_shown(service))


class Baseline:
    """Durations of an agent's recent runs without tools."""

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


class Knowledge:
    """Keys are `scoped`. `news` collects those that changed, for whoever is watching them."""

    def __init__(self) -> None:
        self.baselines: OrderedDict[bytes, Baseline] = OrderedDict()
        self.services: OrderedDict[bytes, None] = OrderedDict()
        self.news: set[bytes] = set()
        self.unsaved: set[bytes] = set()
        self._posts: dict[bytes, dict[Entry, int]] = {}

    @property
    def has_posts(self) -> bool:
        return bool(self._posts)

    def look(self, key: bytes) -> Collection[Entry]:
        return self._posts.get(key, ())

    def post(self, tenant: str, posts: Iterable[Post]) -> None:
        for key, entry in posts:
            entries = self._posts.setdefault(full := scoped(tenant, key), {})
            entries[entry] = entries.get(entry, 0) + 1
            if entries[entry] == 1:
                self.news.add(full)

    def withdraw(self, tenant: str, posts: Iterable[Post], *, quietly: bool = False) -> None:
        """Take posts back: `quietly` if they are still true, and merely forgotten."""
        for key, entry in posts:
            entries = self._posts[full := scoped(tenant, key)]
            entries[entry] -= 1
            if not entries[entry]:
                del entries[entry]
                if not quietly:
                    self.news.add(full)
            if not entries:
                del self._posts[full]

    def note_services(self, tenant: str, services: Iterable[str]) -> None:
        for service in services:
            key = _service_key(tenant, service)
            if key not in self.services:
                self.services[key] = None
                self.news.add(key)
                self.unsaved.add(key)
                if len(self.services) > MAX_SERVICES:
                    self.unsaved.add(self.services.popitem(last=False)[0])

    def learn(self, tenant: str, verdict: Verdict) -> None:
        """Add a run to its agent's baseline, if it visibly used no tool."""
        duration = verdict.span.end - verdict.span.start
        if not verdict.toolless or not verdict.span.start or duration < 0:
            return
        key = scoped(tenant, joins.baseline_ready(verdict.service, verdict.agent))
        baseline = self.baselines.get(key)
        if baseline is None:
            baseline = self.baselines[key] = Baseline()
            if len(self.baselines) > MAX_BASELINES:
                self.unsaved.add(self.baselines.popitem(last=False)[0])
        self.baselines.move_to_end(key)
        baseline.add(duration)
        self.unsaved.add(key)
        if len(baseline.samples) == MIN_SAMPLES:
            self.news.add(key)
