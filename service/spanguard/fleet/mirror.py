"""Keeps this replica's posts going out, and the posts that it watches coming in."""

from itertools import islice
from typing import Final

from spanguard.checks.joins import Entry, Post, is_shared
from spanguard.checks.knowledge import scoped
from spanguard.checks.report import Report
from spanguard.fleet.rounds import Reply, digest
from spanguard.window.examiner import Examiner
from spanguard.window.held import tenant_name_of

# What one round carries at most.
_MAX_POSTS: Final = 5000
_MAX_WANTED: Final = 5000
# Memory per entry from another replica, in bytes.
_WEIGHT: Final = 500


class Mirror:
    """Both queues hold only keys that the ties hold, so the ties' limit is theirs too."""

    def __init__(self, examiner: Examiner, memory: int) -> None:
        # The scoped keys that some trace watches, by digest. Rounds test it from their thread.
        self.watched: dict[int, bytes] = {}
        self.unread: dict[int, None] = {}
        # Traces whose posts have changed, and whether the database may hold earlier ones.
        self.unshared: dict[bytes, bool] = {}
        self._examiner = examiner
        self._foreign: dict[int, set[Entry]] = {}
        self._unfit: set[bytes] = set()
        self._room = memory // _WEIGHT
        self.begin_again()
        self._forgotten = set(self.watched.values())

    @property
    def backlog(self) -> int:
        return len(self.unshared) + len(self.unread)

    def begin_again(self) -> None:
        for key, tie in self._examiner.ties.items():
            if tie.posts:
                self.unshared[key] = True
            self._watch(key, tie.watches)
        self.unread = dict.fromkeys(self.watched)

    def note(self, key: bytes, report: Report) -> bool:
        """Take in a judgement before it is tied. Return whether all that it looked for was read."""
        old = self._examiner.ties.get(key)
        before = old.posts if old else []
        if report.posts != before:
            shared = self.unshared.setdefault(key, bool(before))
            if not shared and not report.posts:
                del self.unshared[key]
        return self._watch(key, report.watches)

    def _watch(self, key: bytes, watches: list[bytes]) -> bool:
        tenant, read = tenant_name_of(key), True
        for watch in filter(is_shared, watches):
            number = digest(full := scoped(tenant, watch))
            if number not in self.watched:
                self.watched[number], self.unread[number] = full, None
            read = read and number not in self.unread
        return read

    def take_posts(self) -> dict[bytes, list[Post]]:
        taken, count = {}, 0
        for key in self.unshared:
            tie = self._examiner.ties.get(key)
            taken[key] = tie.posts if tie else []
            if (count := count + 1 + len(taken[key])) >= _MAX_POSTS:
                break
        for key in taken:
            del self.unshared[key]
        return taken

    def wanted(self) -> list[int]:
        return list(islice(self.unread, _MAX_WANTED))

    def receive(self, reply: Reply) -> None:
        self.unread.update(dict.fromkeys(n for n in reply.unread if n in self.watched))
        for number, entries in reply.posts.items():
            if number in self.watched:
                self.unread.pop(number, None)
                self._unfit.discard(self.watched[number])
                self._forgotten.discard(self.watched[number])
                if not self._replace(number, set(entries), quietly=False):
                    self._unfit.add(self.watched[number])

    def lacks_room_for(self, key: bytes) -> bool:
        """Whether something that a trace looked for was posted, and did not fit into memory."""
        return self._watches_any(key, self._unfit)

    def has_forgotten(self, key: bytes) -> bool:
        """Whether something that a trace looked for before a restart is yet to be read again."""
        return self._watches_any(key, self._forgotten)

    def _watches_any(self, key: bytes, among: set[bytes]) -> bool:
        if not among or (tie := self._examiner.ties.get(key)) is None:
            return False
        return any(scoped(tenant_name_of(key), watch) in among for watch in tie.watches)

    def _replace(self, number: int, entries: set[Entry], *, quietly: bool) -> bool:
        old = self._foreign.get(number, set())
        if entries == old:
            return True
        if len(entries) - len(old) > self._room:
            return False
        self._room -= len(entries) - len(old)
        tenant, _, key = self.watched[number].partition(b"\0")
        knowledge = self._examiner.knowledge
        knowledge.post(tenant.decode(), [(key, entry) for entry in entries - old])
        knowledge.withdraw(tenant.decode(), [(key, e) for e in old - entries], quietly=quietly)
        self._foreign[number] = entries
        if not entries:
            del self._foreign[number]
        return True

    def sweep(self) -> None:
        """Let go of what no trace is tied to any more."""
        ties = self._examiner.ties
        for number in [n for n, key in self.watched.items() if not ties.is_watched(key)]:
            self._replace(number, set(), quietly=True)
            self._forgotten.discard(self.watched[number])
            self._unfit.discard(self.watched.pop(number))
            self.unread.pop(number, None)
        for key in [k for k, shared in self.unshared.items() if not shared and not ties.get(k)]:
            del self.unshared[key]
