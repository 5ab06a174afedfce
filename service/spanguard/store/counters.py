"""The counters of all replicas, by the hour and by the day."""

from collections.abc import Collection
from operator import add
from typing import Final

import msgspec
import sqlalchemy as sa

from spanguard.model.owners import Who
from spanguard.store.records import DAY, HOUR, SECOND, Counts, Figures, Totals, storable
from spanguard.store.schema import agents, daily_counts, digest, hourly_counts, replica_totals
from spanguard.store.session import Session

# By agent and the start of the hour.
ByHour = dict[tuple[Who, int], Counts]

_H: Final = hourly_counts.c
_decode_counts: Final = msgspec.json.Decoder(Counts).decode


def _id_of(who: Who) -> int:
    return digest(repr(tuple(who)).encode())


def add_counts(total: Counts, more: Counts) -> Counts:
    for name, value in more.items():
        so_far = total.get(name, 0)
        total[name] = max(so_far, value) if name == "last_run" else so_far + value
    return total


def _joined(one: Figures, other: Figures) -> Figures:
    return Figures._make((*map(add, one[:-1], other[:-1]), max(one.last_run, other.last_run)))


def unrecorded(session: Session, replica: int, totals: Totals, known: Totals, now: int) -> ByHour:
    """Return what a replica has counted since the store last heard from it, or since `known`."""
    query = sa.select(replica_totals.c.totals).where(replica_totals.c.replica == replica)
    if stored := session.execute(query).scalar():
        known = msgspec.msgpack.decode(stored, type=Totals)
    grown: ByHour = {}
    for labels, after in totals.items():
        if (before := known.get(labels, {})) == after:
            continue
        # An agent that gave up its series starts again from zero.
        before = before if before.get("since") == after.get("since") else {}
        who = Who._make(map(storable, labels))
        for name, value in after.items():
            if name != "since" and (more := value - before.get(name, 0)) > 0:
                hour = now - now % HOUR
                if name.startswith("undo/"):
                    _, second, name = name.split("/", 2)
                    hour, name = int(second) * SECOND, f"undone/{name}"
                counts = {name: value if name == "last_run" else more}
                add_counts(grown.setdefault((who, hour), {}), counts)
    return grown


def add_by_hour(session: Session, grown: ByHour) -> None:
    ids = {who: _id_of(who) for who, _ in grown}
    hours = {(hour, ids[who]): dict(counts) for (who, hour), counts in grown.items()}
    days: dict[tuple[int, int], Figures] = {}
    for (hour, agent), counts in hours.items():
        key = hour - hour % DAY, agent
        days[key] = _joined(days.get(key, Figures()), Figures.of(counts))

    def stored(table: sa.Table, keys: Collection[tuple[int, int]]) -> sa.Executable:
        starts = session.among(table.c.start, {start for start, _ in keys})
        return table.select().where(starts, session.among(table.c.agent_id, set(ids.values())))

    for row in session.execute(stored(hourly_counts, hours)):
        add_counts(hours.get((row.start, row.agent_id), {}), _decode_counts(row.counts))
    for start, agent, *figures in session.execute(stored(daily_counts, days)):
        if (start, agent) in days:
            days[start, agent] = _joined(days[start, agent], Figures._make(figures))
    rows = [(*key, *Figures.of(c), msgspec.json.encode(c).decode()) for key, c in hours.items()]
    session.insert(agents, [(agent, *who) for who, agent in ids.items()], "keep")
    session.insert(hourly_counts, rows, "replace")
    session.insert(daily_counts, [(*key, *figures) for key, figures in days.items()], "replace")


def record(session: Session, replica: int, totals: Totals, known: Totals, now: int) -> None:
    add_by_hour(session, unrecorded(session, replica, totals, known, now))
    session.insert(replica_totals, [(replica, now, msgspec.msgpack.encode(totals))], "replace")


def figures_since(session: Session, start: int, own: ByHour) -> dict[Who, Figures]:
    """Sum up each agent from the start of an hour. `own` is what is yet to be recorded."""
    midnight, columns = start + -start % DAY, ("agent_id", *Figures._fields)
    rows = sa.union_all(
        sa.select(*_H[columns]).where(_H.start >= start, _H.start < midnight),
        sa.select(*daily_counts.c[columns]).where(daily_counts.c.start >= midnight),
    ).subquery()
    sums = (sa.cast(sa.func.sum(rows.c[name]), sa.BigInteger) for name in Figures._fields[:-1])
    query = sa.select(rows.c.agent_id, *sums, sa.func.max(rows.c.last_run))
    names = {row[0]: Who._make(row[1:]) for row in session.execute(agents.select()).all()}
    summed = session.execute(query.group_by(rows.c.agent_id)).all()
    found = {names[row[0]]: Figures._make(row[1:]) for row in summed}
    for (who, hour), counts in own.items():
        if hour >= start:
            found[who] = _joined(found.get(who, Figures()), Figures.of(counts))
    return found


def hours_since(
    session: Session, start: int, own: ByHour, wanted: Collection[Who]
) -> dict[Who, dict[int, Counts]]:
    names = {_id_of(who): who for who in wanted}
    found: dict[Who, dict[int, Counts]] = {who: {} for who in wanted}
    query = sa.select(_H.agent_id, _H.start, _H.counts).where(session.among(_H.agent_id, names))
    for agent, hour, text in session.execute(query.where(_H.start >= start)).all():
        found[names[agent]][hour] = _decode_counts(text)
    for (who, hour), counts in own.items():
        if hour >= start and who in found:
            add_counts(found[who].setdefault(hour, {}), counts)
    return found


def last_run(session: Session, own: ByHour) -> int:
    """Return when the latest run of all was judged, in seconds; 0 if none is stored."""
    stored = session.execute(sa.func.max(daily_counts.c.last_run)).scalar() or 0
    return max([stored, *(int(counts.get("last_run", 0)) for counts in own.values())])
