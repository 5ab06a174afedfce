"""Removes the oldest findings once they are too old, too many or too large."""

from collections.abc import Callable

import sqlalchemy as sa

from spanguard.store.blocks import BLOCK_BITS
from spanguard.store.database import Session, log_allowance, replace
from spanguard.store.records import HOUR, SECOND, Limits
from spanguard.store.schema import (
    BUCKET_BITS,
    blocks,
    buckets,
    credits,
    findings,
    gaps,
    groups,
    hours,
    replicas,
    rollups,
)

# Hourly counters may take about a quarter of a SQLite store.
_BYTES_PER_HOUR = 4 * 256
# The row of `replicas` that holds the time of `ExpiryClock`. No replica has this id.
_CLOCK_ROW = 0


class ExpiryClock:
    """The time by which old data is deleted, which a wrong wall clock cannot advance.

    A clock that has jumped ahead looks the same as a long downtime. So this one follows the wall
    clock at no more than twice the speed of real time, and is kept in the store over restarts.
    """

    def __init__(self, monotonic: Callable[[], float]) -> None:
        self._monotonic = monotonic
        self._time, self._read_at = 0, monotonic()

    def advance(self, session: Session, now: int) -> int:
        before, self._read_at = self._read_at, self._monotonic()
        own = self._time + round(2 * (self._read_at - before) * SECOND)
        stored = sa.select(replicas.c.seen).where(replicas.c.replica == _CLOCK_ROW)
        starts = (
            sa.select(findings.c.seen).where(findings.c.number == session.head["first"]),
            sa.select(sa.func.min(hours.c.hour)),
        )
        # The time before the oldest data can be skipped, since nothing expires in it.
        found = [session.execute(query).scalar() for query in starts]
        oldest = min(filter(None, found), default=now)
        self._time = min(now, max(own, session.execute(stored).scalar() or 0, oldest))
        session.insert(replicas, [(_CLOCK_ROW, self._time, b"")], replace)
        return self._time


def evict(session: Session, limits: Limits, now: int, most: int) -> bool:
    """Remove up to about `most` findings to make room. Return whether more have to go."""
    head = session.head
    count = head["next"] - head["first"]
    excess = count - limits.findings
    # One more transaction must fit into the file.
    room = limits.size - log_allowance(limits.size) * 3 // 2
    used = session.bytes_used()
    if used > room:
        excess = max(excess, min(count, count * (used - room) // used + (1 << BLOCK_BITS)))
    if excess <= 0:
        return False
    first = head["first"] + min(excess, most)
    latest = session.execute(
        sa.select(sa.func.max(findings.c.seen)).where(findings.c.number < first)
    )
    # One replica's fast clock must not shut the others' findings out.
    head["evicted_until"] = max(head["evicted_until"], min(latest.scalar_one(), now) + 1)
    _remove_before(session, first)
    return excess > most or used > room


def expire(session: Session, limits: Limits, clock: ExpiryClock, now: int, most: int) -> bool:
    """Remove up to `most` findings, and all else, past the retention. Return whether more are."""
    head, cutoff = session.head, clock.advance(session, now) - limits.retention
    end = min(head["next"], head["first"] + most)
    earliest = findings.select().order_by(findings.c.number).limit(1)
    kept = earliest.where(findings.c.number < end, findings.c.seen >= cutoff)
    # Findings that are dated in the future expire with the next one that is not.
    dated = session.execute(earliest.where(findings.c.seen <= now)).first()
    if dated is not None and dated.seen < cutoff:
        kept = kept.where(findings.c.number > dated.number)
    first = session.execute(kept).scalar()
    _remove_before(session, end if first is None else first)
    for table in (gaps, replicas, credits):
        session.execute(table.delete().where(table.c.seen < cutoff))
    session.execute(hours.delete().where(hours.c.hour <= cutoff - HOUR))
    if session.bytes_used() > limits.size // 4:
        newest = sa.select(hours.c.hour).order_by(hours.c.hour.desc())
        beyond = newest.offset(limits.size // _BYTES_PER_HOUR).limit(1).scalar_subquery()
        session.execute(hours.delete().where(hours.c.hour < beyond))
    return first is None and end < head["next"]


def _remove_before(session: Session, first: int) -> None:
    head = session.head
    if first == head["first"]:
        return
    bucket = first >> BUCKET_BITS
    session.execute(findings.delete().where(findings.c.number < first))
    if first == head["next"]:
        for table in (blocks, buckets, rollups, groups):
            session.execute(table.delete())
    else:
        session.execute(blocks.delete().where(blocks.c.block < first >> BLOCK_BITS))
        # The rollups of a bucket that is partly gone stay, and are not used for counts.
        if bucket > head["first"] >> BUCKET_BITS:
            for table in (buckets, rollups):
                session.execute(table.delete().where(table.c.bucket < bucket))
            session.execute(
                groups.delete().where(~sa.exists().where(rollups.c.grp == groups.c.grp))
            )
    head["first"] = first
