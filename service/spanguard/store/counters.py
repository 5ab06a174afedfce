"""The counters of all replicas by the hour, and what the store has counted for each replica."""

import msgspec
import sqlalchemy as sa

from spanguard.checks.report import Finding
from spanguard.store.database import Session, replace
from spanguard.store.records import HOUR, Credit, Totals
from spanguard.store.schema import credits, digest, hours, replicas

Labels = tuple[str, str]
Counts = dict[str, float]
# Each agent's sum, and its counts by the start of the hour.
Overview = dict[Labels, tuple[Counts, dict[int, Counts]]]

_encode = msgspec.msgpack.Encoder().encode
_decode_hour = msgspec.msgpack.Decoder(tuple[Labels, Counts]).decode
_decode_totals = msgspec.msgpack.Decoder(Totals).decode
_decode_credit = msgspec.msgpack.Decoder(list[Finding]).decode


def _since(before: Counts, after: Counts) -> Counts:
    # An agent that gave up its series starts again from zero.
    if before.get("since") != after.get("since"):
        before = {}
    grown = {name: value - before.get(name, 0) for name, value in after.items() if name != "since"}
    grown = {name: more for name, more in grown.items() if more > 0}
    return grown | {"last_run": after.get("last_run", 0)} if grown else {}


def _add(total: Counts, more: Counts) -> None:
    for name, value in more.items():
        so_far = total.get(name, 0)
        total[name] = max(so_far, value) if name == "last_run" else so_far + value


def _unrecorded(session: Session, replica: int, totals: Totals, known: Totals) -> Totals:
    """Return what a replica has counted since the store last heard from it, or since `known`."""
    query = sa.select(replicas.c.totals).where(replicas.c.replica == replica)
    if stored := session.execute(query).scalar():
        known = _decode_totals(stored)
    grown = {labels: _since(known.get(labels, {}), counts) for labels, counts in totals.items()}
    return {labels: counts for labels, counts in grown.items() if counts}


def record(session: Session, replica: int, totals: Totals, known: Totals, now: int) -> None:
    rows = {digest(repr(r[0])): r for r in _unrecorded(session, replica, totals, known).items()}
    hour = now - now % HOUR
    query = hours.select().where(hours.c.hour == hour, session.among(hours.c.agent, rows))
    for row in session.execute(query):
        _add(rows[row.agent][1], _decode_hour(row.content)[1])
    session.insert(hours, [(hour, agent, _encode(row)) for agent, row in rows.items()], replace)
    session.insert(replicas, [(replica, now, _encode(totals))], replace)


def read(
    session: Session, since: int, replica: int, totals: Totals, known: Totals, now: int
) -> Overview:
    """Start at the hour that `since` is in, and include what this replica has yet to record."""
    query = sa.select(hours.c.hour, hours.c.content).where(hours.c.hour > since - HOUR)
    rows = [(hour, *_decode_hour(content)) for hour, content in session.execute(query)]
    if (hour := now - now % HOUR) > since - HOUR:
        rows += [(hour, *row) for row in _unrecorded(session, replica, totals, known).items()]
    agents: Overview = {}
    for hour, labels, counts in rows:
        total, by_hour = agents.setdefault(labels, ({}, {}))
        _add(total, counts)
        if by_hour.setdefault(hour, counts) is not counts:
            _add(by_hour[hour], counts)
    return agents


def owed(session: Session, replica: int, counted: int) -> list[Credit]:
    """Return the credits after the number that a replica has counted for good; drop the rest."""
    own = credits.c.replica == replica
    rows = session.execute(credits.select().where(own).order_by(credits.c.number)).all()
    if rows and rows[0].number <= counted:
        session.execute(credits.delete().where(own, credits.c.number <= counted))
    return [Credit(r.number, _decode_credit(r.findings)) for r in rows if r.number > counted]


def credit(session: Session, replica: int, counted: int, closed: list[Finding], now: int) -> None:
    number = max((earlier.number for earlier in owed(session, replica, counted)), default=counted)
    session.insert(credits, [(replica, number + 1, now, _encode(closed))])
