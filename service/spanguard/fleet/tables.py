"""The fleet's tables. A round blocks for one read, and one write if there is anything to say.

Times are those of the database's clock, so that the replicas agree whatever their own clocks say.
"""

import math
import time
from collections.abc import Callable, Collection
from typing import Any, Final

import msgspec
import sqlalchemy as sa

from spanguard.detector import IndexEntry, SyncMessage, SyncReply, SyncRequest
from spanguard.store.database import Database
from spanguard.store.records import SECOND
from spanguard.store.schema import digest, index_entries, members, sync_messages
from spanguard.store.session import Session

# A replica that is silent for this long is no longer waited for.
MEMBER_TIMEOUT: Final = 15 * 60.0
_HEARTBEAT: Final = 10
# The database's clock has been set if it gains or loses this many seconds between two readings.
_CLOCK_STEP: Final = 60
_TIMEOUT: Final = round(MEMBER_TIMEOUT * SECOND)
_MAX_MESSAGES: Final = 256
# A search tries no more spans than this under one key either.
_MAX_PER_KEY: Final = 512
_MAX_ROWS: Final = 20_000
_EXPIRE_STEP: Final = 5000

_encode = msgspec.msgpack.Encoder().encode
_decode_message = msgspec.msgpack.Decoder(SyncMessage).decode
_decode_entries = msgspec.msgpack.Decoder(list[IndexEntry]).decode

_E: Final = index_entries.c
_M: Final = sync_messages.c
_LATEST: Final = sa.select(sa.func.coalesce(sa.func.max(_M.number), 0))
_MEMBERS: Final = members.select()
_UNREAD: Final = (
    sync_messages.select()
    .where(_M.number > sa.bindparam("cursor"))
    .order_by(_M.number)
    .limit(_MAX_MESSAGES)
)


def _is_live(member: Any, now: int) -> bool:
    return not member.stopped and abs(now - member.last_seen) < _TIMEOUT


class FleetTables:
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
        self._expire_at = -math.inf
        # The database's clock less the monotonic one, and when that last changed.
        self._offset = self._steady_since = math.inf

    def _now(self, session: Session) -> int:
        now, running = self._clock(session), self._monotonic()
        if abs(now - running - self._offset) > _CLOCK_STEP:
            self._expire_at = self._steady_since = running
        self._offset = now - running
        return round(now * SECOND)

    def exchange(self, sent: SyncRequest) -> SyncReply:
        """Raises `StoreError`, after which the round may be repeated."""
        reply = SyncReply(sent.cursor or 0, 0)
        changed = sent.entries or sent.message != SyncMessage() or sent.answered != self._answered
        if changed or sent.cursor is None or sent.leaving or self._monotonic() >= self._expire_at:
            with self.database.writing() as session:
                self._write(session, sent, reply, self._now(session))
            self._answered = sent.answered
        if not sent.leaving:
            with self.database.reading() as session:
                self._read(session, sent, reply, self._now(session))
        return reply

    # ---- Writing ----

    def _write(self, session: Session, sent: SyncRequest, reply: SyncReply, now: int) -> None:
        latest = reply.number = session.execute(_LATEST).scalar_one()
        mine = session.execute(_MEMBERS.where(members.c.replica == self._replica)).first()
        known = mine and _is_live(mine, now) and reply.cursor <= latest
        if mine is None or not known:
            # Nobody waits for this replica to answer what was asked without it.
            reply.cursor = answered = latest
            reply.needs_resync = True
        else:
            answered = max(mine.answered, min(sent.answered, latest))
            if sent.cursor is None:
                reply.cursor, reply.away = answered, (now - mine.last_seen) / SECOND
        session.insert(members, [(self._replica, now, answered, int(sent.leaving))], "replace")
        message = msgspec.structs.replace(sent.message, changed=self._share(session, sent, now))
        if message != SyncMessage():
            reply.number += 1
            session.insert(sync_messages, [(reply.number, self._replica, now, _encode(message))])
        if (running := self._monotonic()) >= self._expire_at:
            # By then, all that was written before the clock was set is old, whatever its date.
            steady = (running - self._steady_since) * SECOND >= self._retention
            more = steady and self._expire(session, now, latest)
            self._expire_at = running if more else running + _HEARTBEAT

    def _share(self, session: Session, sent: SyncRequest, now: int) -> list[int]:
        """Return the keys that have changed."""
        if not sent.entries:
            return []
        traces, rows = [], []
        for trace, by_key in sent.entries.items():
            traces.append(hashed := digest(b"%d/%b" % (self._replica, trace)))
            rows += [(hashed, k, self._replica, now, _encode(some)) for k, some in by_key.items()]
        old = (
            index_entries.delete()
            .where(session.among(_E.trace_hash, traces))
            .returning(_E.key_hash)
        )
        changed = {*session.execute(old).scalars(), *(row[1] for row in rows)}
        session.insert(index_entries, rows)
        return list(changed)

    def _expire(self, session: Session, now: int, latest: int) -> bool:
        """Return whether there is more to delete."""
        before, after = now - self._retention, now + _TIMEOUT
        recent = members.c.last_seen.between(before - _TIMEOUT, after)
        session.execute(members.delete().where(~recent))
        # The latest message stays, since the next is numbered from it.
        unread = _M.written_at.between(now - 2 * _TIMEOUT, after)
        first = sa.select(_M.number).where(unread).order_by(_M.number).limit(1)
        keep_from = session.execute(first).scalar() or latest
        session.execute(sync_messages.delete().where(_M.number < keep_from))
        stale = ~_E.written_at.between(before, after)
        old = sa.select(_E.trace_hash).where(stale).limit(_EXPIRE_STEP)
        deleted = session.execute(index_entries.delete().where(_E.trace_hash.in_(old)))
        return deleted.rowcount >= _EXPIRE_STEP

    # ---- Reading ----

    def _read(self, session: Session, sent: SyncRequest, reply: SyncReply, now: int) -> None:
        """One snapshot, so a replica that counts as having answered has its entries in it."""
        others = [row for row in session.execute(_MEMBERS) if row.replica != self._replica]
        live = [row for row in others if _is_live(row, now)]
        reply.answered = [row.answered for row in live]
        reply.gone = len(others) - len(live)
        reply.timed_out = frozenset(r.replica for r in others if not r.stopped and r not in live)
        wanted = set(sent.wanted)
        rows = session.execute(_UNREAD, {"cursor": reply.cursor}).all()
        reply.complete = len(rows) < _MAX_MESSAGES
        for row in rows:
            reply.cursor = row.number
            if row.replica != self._replica:
                reply.messages.append(message := _decode_message(row.content))
                wanted.update(key for key in message.changed if key in sent.subscribed)
        if wanted:
            self._fetch(session, wanted, reply)

    def _fetch(self, session: Session, keys: Collection[int], reply: SyncReply) -> None:
        rank = sa.func.row_number().over(partition_by=_E.key_hash, order_by=_E.written_at.desc())
        ranked = (
            sa.select(_E.key_hash, _E.entries, rank.label("place"))
            .where(session.among(_E.key_hash, keys), _E.replica != self._replica)
            .subquery()
        )
        query = sa.select(ranked).where(ranked.c.place <= _MAX_PER_KEY).order_by(ranked.c.key_hash)
        rows = session.execute(query.limit(_MAX_ROWS)).all()
        cut_at = rows[-1].key_hash if len(rows) == _MAX_ROWS else math.inf
        reply.entries = {key: [] for key in keys if key < cut_at}
        reply.unread = [key for key in keys if key >= cut_at]
        for key, entries, _ in rows:
            if key < cut_at:
                reply.entries[key] += _decode_entries(entries)
