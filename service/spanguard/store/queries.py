"""Lists and sums up findings. No query reads more than a few buckets of them row by row."""

from collections.abc import Collection, Sequence
from typing import Any, Final

import sqlalchemy as sa

from spanguard.checks.catalogue import LOST
from spanguard.store import blocks
from spanguard.store.database import Session
from spanguard.store.records import LABELS, Detail, Filters, Group, Page, Position, Stored, Summary
from spanguard.store.schema import (
    BUCKET_BITS,
    EVERYTHING,
    digest,
    findings,
    gaps,
    groups,
    key_of,
    rollups,
)
from spanguard.window.decisions import RESOLUTIONS

MAX_RELATED: Final = 200
_F: Final = findings.c
_LISTED: Final = sa.select(_F.seen, _F.number, _F.changed, _F.resolved, _F.resolution)
_STATUSES: Final = {None: (0, 1), "open": (0,), "resolved": (1,)}

Condition = sa.ColumnElement[bool]


def _labelled(table: sa.Table, filters: Filters) -> list[Condition]:
    return [
        table.c[name].in_([value.encode() for value in values])
        for name, values in filters.labels.items()
        if name in table.c
    ]


def _in_groups(column: Any, filters: Filters) -> list[Condition]:
    if not filters.labels:
        return []
    return [column.in_(sa.select(groups.c.grp).where(*_labelled(groups, filters)))]


def _matching(
    filters: Filters, buckets: Sequence[int], status: str | None, grouped: list[Condition]
) -> list[Condition]:
    """Conditions in a form that leaves one index to choose, with or without statistics."""
    where: list[Condition] = [_F.seen >= filters.since, _F.seen < filters.until]
    if filters.trace_id or filters.call_id:
        ids = ((_F.trace, filters.trace_id), (_F.call, filters.call_id))
        where += [column == digest(value) for column, value in ids if value]
        where += [_F.bucket.in_(buckets), (_F.resolved + 0).in_(_STATUSES[status])]
        return where + _in_groups(_F.grp + 0, filters)
    if filters.labels or status:
        where += [_F.bucket.in_(buckets), _F.resolved.in_(_STATUSES[status])]
        return where + grouped
    ranges = (_F.number.between(b << BUCKET_BITS, (b + 1 << BUCKET_BITS) - 1) for b in buckets)
    return [*where, sa.or_(sa.false(), *ranges)]


def _anywhere(session: Session) -> Condition:
    """Naming every bucket lets the database use an index."""
    first, last = session.head["first"] >> BUCKET_BITS, session.head["next"] >> BUCKET_BITS
    return _F.bucket.in_(range(first, last + 1))


def _buckets(session: Session, since: int, until: int) -> Sequence[Any]:
    """Return the rollups of the buckets that reach into a time, the latest first."""
    columns = rollups.c
    query = rollups.select().where(
        columns.grp == EVERYTHING, columns.last >= since, columns.first < until
    )
    return session.execute(query.order_by(columns.last.desc())).all()


def _stored(session: Session, rows: Sequence[Any]) -> list[Stored]:
    contents = blocks.read_findings(session, (row[1] for row in rows))
    return [
        Stored(
            contents[number],
            Position(seen, number),
            changed if resolved else None,
            RESOLUTIONS[resolution] if resolved else None,
        )
        for seen, number, changed, resolved, resolution in rows
    ]


def _is_sampled(session: Session, filters: Filters) -> bool:
    """Whether findings that match may have been left out, or removed before their time."""
    if session.head["evicted_until"] > filters.since:
        return True
    query = gaps.select().where(gaps.c.seen >= filters.since, *_labelled(gaps, filters))
    return session.execute(query.limit(1)).first() is not None


def page(session: Session, filters: Filters, limit: int, before: Position | None) -> Page:
    until = min(filters.until, before.seen + 1) if before else filters.until
    buckets = _buckets(session, filters.since, until)
    query = _LISTED.order_by(_F.seen.desc(), _F.number.desc()).limit(limit + 1)
    if before:
        query = query.where(
            _F.seen < until, sa.or_(_F.seen < before.seen, _F.number < before.number)
        )
    grouped = []
    if filters.labels and not (filters.trace_id or filters.call_id):
        # Given a subquery for each bucket, PostgreSQL may read all of the bucket for a rare group.
        found = session.execute(sa.select(groups.c.grp).where(*_labelled(groups, filters)))
        grouped.append(session.among(_F.grp, found.scalars().all()))
    rows: list[tuple[Any, ...]] = []
    # Buckets overlap in time where a replica has caught up, or a clock was set back.
    step = len(buckets) if filters.trace_id or filters.call_id else 1
    while buckets and (len(rows) <= limit or buckets[0].last >= rows[limit][0]):
        where = _matching(filters, [row.bucket for row in buckets[:step]], filters.status, grouped)
        rows += map(tuple, session.execute(query.where(*where)))
        rows, buckets = sorted(rows, reverse=True)[: limit + 1], buckets[step:]
    return Page(_stored(session, rows[:limit]), len(rows) > limit, _is_sampled(session, filters))


def detail(session: Session, finding_id: str, since: int) -> Detail | None:
    query = _LISTED.where(_anywhere(session), _F.key == key_of(finding_id), _F.seen >= since)
    found = _stored(session, session.execute(query).all())
    if not found or found[0].finding.id != finding_id:
        return None
    finding, number = found[0].finding, found[0].position.number
    tenant: dict[str, Sequence[str]] = {"tenant": [finding.tenant or ""]}
    same_trace = Filters(labels=tenant, trace_id=finding.trace_id, since=since)
    related = page(session, same_trace, MAX_RELATED + 1, None).findings
    related = [other for other in related if other.finding.id != finding_id][:MAX_RELATED]
    return Detail(found[0], *blocks.read_skeletons(session, [number])[number], related)


def summary(session: Session, filters: Filters, limit: int) -> Summary:
    rolled: list[int] = []
    counted: list[int] = []
    for row in _buckets(session, filters.since, filters.until):
        whole = row.bucket << BUCKET_BITS >= session.head["first"]
        inside = filters.since <= row.first and row.last < filters.until
        by_id = filters.trace_id or filters.call_id
        (rolled if whole and inside and not by_id else counted).append(row.bucket)
    r, f = rollups.c, sa.func
    sums = (f.sum(r.open), f.sum(r.resolved), f.min(r.first), f.max(r.last))
    names = ("open", "resolved", "first", "last")
    from_rollups: Any = sa.select(r.grp, *map(sa.label, names, sums)).group_by(r.grp)
    counts = (f.count() - f.sum(_F.resolved), f.sum(_F.resolved), f.min(_F.seen), f.max(_F.seen))
    parts = sa.union_all(
        from_rollups.where(
            r.bucket.in_(rolled) if rolled else sa.false(), *_in_groups(r.grp, filters)
        ),
        sa.select(_F.grp, *counts)
        .where(
            *_matching(filters, counted, None, _in_groups(_F.grp, filters))
            if counted
            else [sa.false()]
        )
        .group_by(_F.grp),
    ).subquery()
    labels = [groups.c[name] for name in LABELS if name != "tenant"]
    opened = f.sum(parts.c.open) * int(filters.status != "resolved")
    resolved = f.sum(parts.c.resolved) * int(filters.status != "open")
    query = (
        sa.select(opened, resolved, f.min(parts.c.first), f.max(parts.c.last), *labels)
        .join_from(parts, groups, parts.c.grp == groups.c.grp)
        .group_by(*labels)
        .having(opened + resolved > 0)
        .order_by(opened.desc(), f.max(parts.c.last).desc(), *labels)
    )
    rows = session.execute(query.limit(limit + 1)).all()
    found = [
        Group(tuple(map(bytes.decode, row[4:])), int(row[0]), int(row[1]), row[2], row[3])
        for row in rows[:limit]
    ]
    return Summary(found, len(rows) > limit, _is_sampled(session, filters))


def lost_calls(
    session: Session, call_ids: Collection[str], during: tuple[int, int] | None, limit: int
) -> list[Stored] | None:
    """Return the lost calls with these ids, open or not, or None if there are over `limit`.

    `during` keeps only those that may have run between two seconds.
    """
    query = _LISTED.where(
        _anywhere(session),
        session.among(_F.call, set(map(digest, call_ids))),
        *_in_groups(_F.grp + 0, Filters(labels={"kind": [LOST.name]})),
    )
    if during:
        query = query.where(_F.closes >= during[0], _F.opens <= during[1])
    rows = session.execute(query.limit(limit + 1)).all()
    return None if len(rows) > limit else _stored(session, rows)
