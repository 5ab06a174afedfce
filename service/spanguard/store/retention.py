"""Removes the oldest findings once they are too old, too many or too large."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from spanguard.store import schema
from spanguard.store.database import log_allowance
from spanguard.store.records import DAY, HOUR, Limits
from spanguard.store.schema import findings, hourly_counts
from spanguard.store.session import Condition, Session

# Hourly counts may take about a quarter of a SQLite store.
_BYTES_PER_HOUR = 4 * 384
_F = findings.c


def delete(session: Session, which: Condition) -> None:
    """Delete findings, with the groups and outlines that no other finding has."""
    for table, reference in ((schema.groups, _F.group_id), (schema.outlines, _F.outline_id)):
        theirs = table.c.id.in_(sa.select(reference).where(which))
        shared = sa.exists().where(reference == table.c.id, ~which)
        session.execute(table.delete().where(theirs, ~shared))
    session.execute(findings.delete().where(which))


def _oldest(count: int) -> sa.Subquery:
    return sa.select(_F.number, _F.first_seen).order_by(_F.number).limit(count).subquery()


def note_unstored(session: Session, rows: Sequence[Sequence[Any]]) -> None:
    """Each row has a time, a service, a kind and a severity. The latest time stands."""
    c = schema.unstored.c
    stored = schema.unstored.select().where(session.among(c.service, {row[1] for row in rows}))
    ordered = sorted([*map(tuple, session.execute(stored)), *map(tuple, rows)])
    session.insert(schema.unstored, {row[1:]: row for row in ordered}.values(), "replace")


def evict(session: Session, limits: Limits, now: int, most: int) -> bool:
    """Remove up to about `most` findings to make room. Return whether more have to go."""
    state = session.state
    count = state["next_number"] - state["first_number"]
    excess = count - limits.findings
    # One more transaction must fit into the file. Migrated findings count with their former size.
    room = limits.size - log_allowance(limits.size) * 3 // 2
    room += max(0, state["migrated_until"] - state["first_number"]) * state["migration_growth"]
    used = session.bytes_used()
    if used > room:
        excess = max(excess, min(count, count * (used - room) // used + 32))
    if excess <= 0:
        return False
    labels = _F.service, _F.kind, _F.severity
    evicted = _F.number < state["first_number"] + min(excess, most)
    query = sa.select(sa.func.max(_F.first_seen), *labels).where(evicted).group_by(*labels)
    rows = session.execute(query).all()
    note_unstored(session, rows)
    latest = max((row[0] for row in rows), default=0)
    # One replica's fast clock must not shut the others' findings out.
    state["evicted_until"] = max(state["evicted_until"], min(latest, now) + 1)
    state["first_number"] += min(excess, most)
    delete(session, _F.number < state["first_number"])
    return excess > most or used > room


def advance_expiry_clock(session: Session, at_least: int, now: int) -> int:
    """Move the time by which old data is deleted, which is kept over restarts, and return it."""
    # The time before the oldest data can be skipped, since nothing expires in it.
    starts = sa.select(_oldest(1).c.first_seen), sa.select(sa.func.min(hourly_counts.c.start))
    oldest = min(filter(None, map(session.connection.scalar, starts)), default=now)
    session.state["expiry_clock"] = min(now, max(at_least, session.state["expiry_clock"], oldest))
    return session.state["expiry_clock"]


def expire(session: Session, limits: Limits, now: int, most: int) -> bool:
    """Remove up to `most` findings, and all else, past the retention. Return whether more are."""
    state, cutoff = session.state, session.state["expiry_clock"] - limits.retention
    oldest, end = _oldest(most).c, min(state["next_number"], state["first_number"] + most)
    kept = sa.select(sa.func.min(oldest.number)).where(oldest.first_seen >= cutoff)
    # Findings that are dated in the future expire with the next one that is not. The `+ 0` keeps
    # the database from searching the whole index by time for what is nearly always the first row.
    dated = sa.select(_F.number, _F.first_seen).where(_F.first_seen + 0 <= now).order_by(_F.number)
    if (row := session.execute(dated.limit(1)).first()) and row.first_seen < cutoff:
        kept = kept.where(oldest.number > row.number)
    first = session.execute(kept).scalar()
    state["first_number"] = end if first is None else first
    delete(session, _F.number < state["first_number"])
    times = schema.replica_totals.c.written_at, schema.backfills.c.written_at
    for time in (*times, schema.unstored.c.last_seen):
        session.execute(time.table.delete().where(time < cutoff))
    hour = hourly_counts.c.start
    session.execute(hourly_counts.delete().where(hour <= cutoff - HOUR))
    days, agents = schema.daily_counts, schema.agents
    if session.execute(days.delete().where(days.c.start <= cutoff - DAY)).rowcount:
        session.execute(agents.delete().where(agents.c.id.not_in(sa.select(days.c.agent_id))))
    if session.bytes_used() > limits.size // 4:
        beyond = sa.select(hour).order_by(hour.desc()).offset(limits.size // _BYTES_PER_HOUR)
        session.execute(hourly_counts.delete().where(hour < beyond.limit(1).scalar_subquery()))
    return first is None and end < state["next_number"]
