"""The counters of all replicas by the hour."""

import msgspec
import sqlalchemy as sa

from spanguard.store.records import HOUR, Counts, Totals, storable
from spanguard.store.schema import hourly_counts, replica_totals
from spanguard.store.session import Session

# By service and agent: the sum, and the counts by the start of the hour.
Overview = dict[tuple[str, str], tuple[Counts, dict[int, Counts]]]

_H = hourly_counts.c
_decode_counts = msgspec.json.Decoder(Counts).decode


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
    query = sa.select(replica_totals.c.totals).where(replica_totals.c.replica == replica)
    if stored := session.execute(query).scalar():
        known = msgspec.msgpack.decode(stored, type=Totals)
    grown: Totals = {}
    for (service, agent), counts in totals.items():
        if more := _since(known.get((service, agent), {}), counts):
            _add(grown.setdefault((storable(service), storable(agent)), {}), more)
    return grown


def record(session: Session, replica: int, totals: Totals, known: Totals, now: int) -> None:
    grown, hour = _unrecorded(session, replica, totals, known), now - now % HOUR
    agents = session.among(_H.agent, {agent for _, agent in grown})
    for row in session.execute(hourly_counts.select().where(_H.hour == hour, agents)):
        _add(grown.get((row.service, row.agent), {}), _decode_counts(row.counts))
    rows = [(hour, *key, msgspec.json.encode(counts).decode()) for key, counts in grown.items()]
    session.insert(hourly_counts, rows, "replace")
    session.insert(replica_totals, [(replica, now, msgspec.msgpack.encode(totals))], "replace")


def read(
    session: Session, since: int, replica: int, totals: Totals, known: Totals, now: int
) -> Overview:
    """Start at the hour that `since` is in, and include what this replica has yet to record."""
    stored = session.execute(hourly_counts.select().where(_H.hour > since - HOUR))
    rows = [(hour, (service, agent), _decode_counts(text)) for hour, service, agent, text in stored]
    if (hour := now - now % HOUR) > since - HOUR:
        rows += [(hour, *row) for row in _unrecorded(session, replica, totals, known).items()]
    agents: Overview = {}
    for hour, labels, counts in rows:
        total, by_hour = agents.setdefault(labels, ({}, {}))
        _add(total, counts)
        if by_hour.setdefault(hour, counts) is not counts:
            _add(by_hour[hour], counts)
    return agents
