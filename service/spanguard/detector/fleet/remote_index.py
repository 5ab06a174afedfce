"""Keeps this replica's index entries going out, and those that it subscribes to coming in."""

from itertools import islice
from typing import Final

from spanguard.checks.index_keys import IndexEntry, KeyedEntry
from spanguard.detector.fleet.messages import SyncReply, digest
from spanguard.detector.index import CrossTraceIndex, scoped
from spanguard.detector.state import tenant_in
from spanguard.detector.subscriptions import Subscriptions

# Subscribed to by a trace that is to be judged again once the other replicas have answered.
ANSWERS: Final = b"a"
# Keys that begin with these stand for what each replica knows by itself.
_LOCAL: Final = b"absk"
# What one round carries at most.
_MAX_PER_ROUND: Final = 5000
# Memory per entry from another replica, in bytes.
_WEIGHT: Final = 500


class RemoteIndex:
    """Both queues hold only keys that subscriptions hold, so their limit is the same."""

    def __init__(self, index: CrossTraceIndex, subscriptions: Subscriptions, memory: int) -> None:
        # The scoped keys that some trace subscribes to, by digest. Another thread tests it.
        self.subscribed: dict[int, bytes] = {}
        self.unread: dict[int, None] = {}
        # Traces whose entries have changed, and whether the database may hold earlier ones.
        self.unshared: dict[bytes, bool] = {}
        self._index = index
        self._subscriptions = subscriptions
        self._by_trace = subscriptions.by_trace
        self._foreign: dict[int, set[IndexEntry]] = {}
        self._capacity = memory // _WEIGHT
        self.resync()
        # Keys whose entries did not fit, and keys that are yet to be read again after a restart.
        self.too_large: set[bytes] = set()
        self.stale = set(self.subscribed.values())

    def resync(self) -> None:
        for trace, subscription in self._by_trace.items():
            if subscription.entries:
                self.unshared[trace] = True
            self.subscribe(trace, subscription.keys)
        self.unread = dict.fromkeys(self.subscribed)

    def note(self, trace: bytes, entries: list[KeyedEntry], keys: list[bytes]) -> None:
        """Take in a trace's subscription before it replaces the old one."""
        before = old.entries if (old := self._by_trace.get(trace)) else []
        if entries != before and not self.unshared.setdefault(trace, bool(before)) and not entries:
            del self.unshared[trace]
        self.subscribe(trace, keys)

    def subscribe(self, trace: bytes, keys: list[bytes]) -> bool:
        """Return whether all of the keys have been read."""
        tenant, read = tenant_in(trace), True
        for key in keys:
            if key[:1] not in _LOCAL:
                number = digest(full := scoped(tenant, key))
                if number not in self.subscribed:
                    self.subscribed[number], self.unread[number] = full, None
                read = read and number not in self.unread
        return read

    def take_entries(self) -> dict[bytes, dict[int, list[IndexEntry]]]:
        taken: dict[bytes, dict[int, list[IndexEntry]]] = {}
        count = 0
        for trace in self.unshared:
            by_key = taken[trace] = {}
            for key, entry in self._by_trace[trace].entries if trace in self._by_trace else ():
                if key[:1] not in _LOCAL:
                    by_key.setdefault(digest(scoped(tenant_in(trace), key)), []).append(entry)
            if (count := count + 1 + len(by_key)) >= _MAX_PER_ROUND:
                break
        for trace in taken:
            del self.unshared[trace]
        return taken

    def wanted(self) -> list[int]:
        return list(islice(self.unread, _MAX_PER_ROUND))

    def receive(self, reply: SyncReply) -> None:
        self.unread.update(dict.fromkeys(n for n in reply.unread if n in self.subscribed))
        for number, entries in reply.entries.items():
            if number in self.subscribed:
                self._mark_read(number)
                if not self._replace(number, set(entries), quietly=False):
                    self.too_large.add(self.subscribed[number])

    def _mark_read(self, number: int) -> None:
        self.unread.pop(number, None)
        self.too_large.discard(self.subscribed[number])
        self.stale.discard(self.subscribed[number])

    def subscribes_to_any(self, trace: bytes, among: set[bytes]) -> bool:
        keys = self._by_trace[trace].keys if among and trace in self._by_trace else ()
        return any(scoped(tenant_in(trace), key) in among for key in keys)

    def _replace(self, number: int, entries: set[IndexEntry], *, quietly: bool) -> bool:
        old = self._foreign.get(number, set())
        if len(entries) - len(old) > self._capacity:
            return False
        self._capacity -= len(entries) - len(old)
        tenant, _, key = self.subscribed[number].partition(b"\0")
        self._index.add(tenant.decode(), [(key, entry) for entry in entries - old])
        self._index.remove(tenant.decode(), [(key, e) for e in old - entries], quietly=quietly)
        self._foreign[number] = entries
        if not entries:
            del self._foreign[number]
        return True

    def sweep(self) -> None:
        """Let go of what no trace subscribes to any more."""
        for number, key in list(self.subscribed.items()):
            if key not in self._subscriptions.by_key:
                self._replace(number, set(), quietly=True)
                self._mark_read(number)
                del self.subscribed[number]
        self.unshared = {t: old for t, old in self.unshared.items() if old or t in self._by_trace}
