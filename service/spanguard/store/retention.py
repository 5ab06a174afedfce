"""Removes the oldest findings once they are too old, too many or too large."""

import sqlalchemy as sa

from spanguard.store.blocks import BLOCK_BITS
from spanguard.store.database import Session, log_allowance
from spanguard.store.records import HOUR, Limits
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


def expire(session: Session, limits: Limits, now: int, most: int) -> bool:
    """Remove up to `most` findings, and all else, past the retention. Return whether more are."""
    head, cutoff = session.head, now - limits.retention
    end = min(head["next"], head["first"] + most)
    kept = sa.select(findings.c.number).where(findings.c.number < end, findings.c.seen >= cutoff)
    first = session.execute(kept.order_by(findings.c.number).limit(1)).scalar()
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
