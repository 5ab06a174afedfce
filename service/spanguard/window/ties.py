"""What keeps a trace in mind once its spans have left: its posts, its watches and its deadline."""

import heapq
import math
from collections import OrderedDict
from collections.abc import ItemsView

from msgspec import Struct

from spanguard.checks.joins import Part, Post, Stray
from spanguard.checks.knowledge import Knowledge, scoped
from spanguard.window.held import tenant_name_of
from spanguard.window.trouble import Trouble

# Memory per tie, post or watch, in bytes.
_WEIGHT = 350


class Tie(Struct, array_like=True, gc=False):
    posts: list[Post]
    watches: list[bytes]
    due: float
    since: float

    @property
    def weight(self) -> int:
        return _WEIGHT * (1 + len(self.posts) + len(self.watches))


class Ties:
    def __init__(self, knowledge: Knowledge, trouble: Trouble) -> None:
        self.size = 0
        self._knowledge = knowledge
        self._trouble = trouble
        self._ties: OrderedDict[bytes, Tie] = OrderedDict()
        self._watchers: dict[bytes, set[bytes]] = {}
        self._deadlines: list[tuple[float, bytes]] = []

    def get(self, key: bytes) -> Tie | None:
        return self._ties.get(key)

    def items(self) -> ItemsView[bytes, Tie]:
        return self._ties.items()

    def is_watched(self, scoped_key: bytes) -> bool:
        return scoped_key in self._watchers

    def set(self, key: bytes, tie: Tie | None) -> None:
        """Replace a trace's tie. Posts that it keeps are no news to anybody."""
        if tie is None and key not in self._ties:
            return
        if tie is not None:
            self._knowledge.post(tenant_name_of(key), tie.posts)
        old = self._ties.get(key)
        if old is not None:
            self._remove(key, quietly=False)
        if tie is None:
            return
        self._ties[key] = tie
        self.size += tie.weight
        tenant = tenant_name_of(key)
        for watch in tie.watches:
            self._watchers.setdefault(scoped(tenant, watch), set()).add(key)
        if tie.due != math.inf and (old is None or old.due != tie.due):
            heapq.heappush(self._deadlines, (tie.due, key))
            if len(self._deadlines) > 2 * len(self._ties) + 1024:
                live = self._ties.items()
                self._deadlines = sorted((t.due, k) for k, t in live if t.due != math.inf)

    def _remove(self, key: bytes, *, quietly: bool) -> Tie:
        tie, tenant = self._ties.pop(key), tenant_name_of(key)
        self.size -= tie.weight
        self._knowledge.withdraw(tenant, tie.posts, quietly=quietly)
        for watch in tie.watches:
            watchers = self._watchers[full := scoped(tenant, watch)]
            watchers.remove(key)
            if not watchers:
                del self._watchers[full]
        return tie

    @property
    def next_due(self) -> float:
        return self._deadlines[0][0] if self._deadlines else math.inf

    def take_due(self, now: float, most: int) -> list[bytes]:
        keys: list[bytes] = []
        while self.next_due <= now and len(keys) < most:
            due, key = heapq.heappop(self._deadlines)
            if (tie := self._ties.get(key)) is not None and tie.due == due:
                tie.due = math.inf
                keys.append(key)
        return keys

    def hasten(self, when: float) -> None:
        """Bring forward the traces that watch something that has changed."""
        news = self._knowledge.news
        for key in {key for changed in news for key in self._watchers.get(changed, ())}:
            if self._ties[key].due > when:
                self._ties[key].due = when
                heapq.heappush(self._deadlines, (when, key))
        news.clear()

    def trim(self, before: float, size: int, now: float) -> None:
        """Forget the ties made before a time, and then the oldest until the rest fit a size."""
        while self._ties:
            key, tie = next(iter(self._ties.items()))
            early = tie.since >= before
            if early and self.size <= size:
                return
            self._remove(key, quietly=True)
            if early and not all(isinstance(entry, Part) for _, entry in tie.posts):
                # The run that would have found this stray must not call it lost; nor must the
                # stray whose claim this was call itself an orphan.
                self._trouble.refused_at = now
                for start in {entry.start for _, entry in tie.posts if isinstance(entry, Stray)}:
                    self._trouble.add(start, start, now)
