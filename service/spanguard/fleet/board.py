"""The fleet's tables. A round blocks for one read, and one write if there is anything to say.

Times are those of the database's clock, so that the replicas agree whatever their own clocks say.
"""

import math
import time
from collections.abc import Callable, Collection, Container
from typing import Any, Final

import msgspec
import sqlalchemy as sa

from spanguard.checks.joins import Entry
from spanguard.checks.knowledge import scoped
from spanguard.fleet.rounds import LAPSE, Bulletin, Reply, Round, digest
from spanguard.store.database import Database, Session, replace
from spanguard.store.records import SECOND
from spanguard.store.schema import bulletins, members, posts
from spanguard.window.held import tenant_name_of

_HEARTBEAT: Final = 10
# The database's clock has been set if it gains or loses this many seconds between two readings.
_CLOCK_STEP: Final = 60
_LAPSE: Final = round(LAPSE * SECOND)
_MAX_BULLETINS: Final = 256
# A search tries no more strays than this under one key either.
_MAX_PER_KEY: Final = 512
_MAX_ROWS: Final = 20_000
_EXPIRE_STEP: Final = 5000

_encode = msgspec.msgpack.Encoder().encode
_decode_bulletin = msgspec.msgpack.Decoder(Bulletin).decode
_decode_entries = msgspec.msgpack.Decoder(list[Entry]).decode

_LATEST: Final = sa.select(sa.func.coalesce(sa.func.max(bulletins.c.number), 0))
_MEMBERS: Final = members.select()
_UNREAD: Final = (
    bulletins.select()
    .where(bulletins.c.number > sa.bindparam("cursor"))
    .order_by(bulletins.c.number)
    .limit(_MAX_BULLETINS)
)


def _is_live(member: Any, now: int) -> bool:
    return not member.stopped and abs(now - member.seen) < _LAPSE


class Board:
    def __init__(
        self,
        database: Database,
        replica: int,
        retention: float,
        clock: Callable[[Session], float] = Session.server_time,
        monotonic: Callable[[], float] = time.monotonic,
    ) -> None:
        self.database = database
        self._replica = replica
        self._retention = round(retention * SECOND)
        self._clock = clock
        self._monotonic = monotonic
        self._answered = 0
        self._tidy_at = -math.inf
        # The database's clock less the monotonic one, and when that last changed.
        self._offset = self._steady_since = math.inf

    def _now(self, session: Session) -> int:
        now, running = self._clock(session), self._monotonic()
        if abs(now - running - self._offset) > _CLOCK_STEP:
            self._tidy_at = self._steady_since = running
        self._offset = now - running
        return round(now * SECOND)

    def exchange(self, sent: Round, watched: Container[int]) -> Reply:
        """Raises `StoreError`, after which the round may be repeated."""
        reply = Reply(sent.cursor or 0, 0)
        news = sent.posts or sent.bulletin != Bulletin() or sent.answered != self._answered
        if news or sent.cursor is None or sent.leaving or self._monotonic() >= self._tidy_at:
            with self.database.writing() as session:
                self._write(session, sent, reply, self._now(session))
            self._answered = sent.answered
        if not sent.leaving:
            with self.database.reading() as session:
                self._read(session, sent, watched, reply, self._now(session))
        return reply

    # ---- Writing ----

    def _write(self, session: Session, sent: Round, reply: Reply, now: int) -> None:
        latest = reply.number = session.execute(_LATEST).scalar_one()
        mine = session.execute(_MEMBERS.where(members.c.replica == self._replica)).first()
        known = mine and _is_live(mine, now) and reply.cursor <= latest
        if mine is None or not known:
            # Nobody waits for this replica to answer what was asked without it.
            reply.cursor = answered = latest
            reply.estranged = True
        else:
            answered = max(mine.answered, min(sent.answered, latest))
            if sent.cursor is None:
                reply.cursor, reply.away = answered, (now - mine.seen) / SECOND
        session.insert(members, [(self._replica, now, answered, int(sent.leaving))], replace)
        bulletin = msgspec.structs.replace(sent.bulletin, changed=self._post(session, sent, now))
        if bulletin != Bulletin():
            reply.number += 1
            session.insert(bulletins, [(reply.number, self._replica, now, _encode(bulletin))])
        if (running := self._monotonic()) >= self._tidy_at:
            # By then, all that was written before the clock was set is old, whatever its date.
            steady = (running - self._steady_since) * SECOND >= self._retention
            more = steady and self._expire(session, now, latest)
            self._tidy_at = running if more else running + _HEARTBEAT

    def _post(self, session: Session, sent: Round, now: int) -> list[int]:
        """Return the keys that have changed."""
        if not sent.posts:
            return []
        owners, rows = [], []
        for trace, its_posts in sent.posts.items():
            owners.append(owner := digest(b"%d/%b" % (self._replica, trace)))
            by_key: dict[int, list[Entry]] = {}
            for key, entry in its_posts:
                by_key.setdefault(digest(scoped(tenant_name_of(trace), key)), []).append(entry)
            rows += [(owner, k, self._replica, now, _encode(some)) for k, some in by_key.items()]
        old = posts.delete().where(session.among(posts.c.owner, owners)).returning(posts.c.key)
        changed = {*session.execute(old).scalars(), *(row[1] for row in rows)}
        session.insert(posts, rows)
        return list(changed)

    def _expire(self, session: Session, now: int, latest: int) -> bool:
        """Return whether there is more to delete."""
        before, after = now - self._retention, now + _LAPSE
        session.execute(members.delete().where(~members.c.seen.between(before - _LAPSE, after)))
        # The latest bulletin stays, since the next is numbered from it.
        unread = bulletins.c.seen.between(now - 2 * _LAPSE, after)
        first = sa.select(bulletins.c.number).where(unread).order_by(bulletins.c.number).limit(1)
        keep_from = session.execute(first).scalar() or latest
        session.execute(bulletins.delete().where(bulletins.c.number < keep_from))
        stale = ~posts.c.seen.between(before, after)
        old = sa.select(posts.c.owner).where(stale).limit(_EXPIRE_STEP)
        return (
            session.execute(posts.delete().where(posts.c.owner.in_(old))).rowcount >= _EXPIRE_STEP
        )

    # ---- Reading ----

    def _read(
        self, session: Session, sent: Round, watched: Container[int], reply: Reply, now: int
    ) -> None:
        """One snapshot, so a replica that counts as having answered has its posts in it."""
        others = [row for row in session.execute(_MEMBERS) if row.replica != self._replica]
        live = [row for row in others if _is_live(row, now)]
        reply.answered = [row.answered for row in live]
        reply.gone = len(others) - len(live)
        reply.lapsed = frozenset(r.replica for r in others if not r.stopped and r not in live)
        wanted = set(sent.wanted)
        rows = session.execute(_UNREAD, {"cursor": reply.cursor}).all()
        reply.complete = len(rows) < _MAX_BULLETINS
        for row in rows:
            reply.cursor = row.number
            if row.replica != self._replica:
                reply.bulletins.append(bulletin := _decode_bulletin(row.content))
                wanted.update(key for key in bulletin.changed if key in watched)
        if wanted:
            self._fetch(session, wanted, reply)

    def _fetch(self, session: Session, keys: Collection[int], reply: Reply) -> None:
        rank = sa.func.row_number().over(partition_by=posts.c.key, order_by=posts.c.seen.desc())
        ranked = (
            sa.select(posts.c.key, posts.c.entries, rank.label("place"))
            .where(session.among(posts.c.key, keys), posts.c.replica != self._replica)
            .subquery()
        )
        query = sa.select(ranked).where(ranked.c.place <= _MAX_PER_KEY).order_by(ranked.c.key)
        rows = session.execute(query.limit(_MAX_ROWS)).all()
        cut_at = rows[-1].key if len(rows) == _MAX_ROWS else math.inf
        reply.posts = {key: [] for key in keys if key < cut_at}
        reply.unread = [key for key in keys if key >= cut_at]
        for key, entries, _ in rows:
            if key < cut_at:
                reply.posts[key] += _decode_entries(entries)
