"""Lists and sums up findings."""

from collections.abc import Collection
from typing import Final

import msgspec
import sqlalchemy as sa

from spanguard.model.kinds import LOST
from spanguard.store import schema
from spanguard.store.journal import SpanOutline, decode_outline
from spanguard.store.records import (
    Filters,
    FindingGroup,
    FindingPage,
    Position,
    StoredFinding,
    Summary,
    storable,
)
from spanguard.store.schema import findings, groups, unstored
from spanguard.store.session import Condition, Session

_F: Final = findings.c
_STATUSES: Final = "open", "resolved"
_NEWEST_FIRST: Final = _F.first_seen.desc(), _F.number.desc()
_STORED: Final = sa.select(*_F[StoredFinding.__struct_fields__])


def _labelled(table: sa.Table, filters: Filters) -> list[Condition]:
    return [
        sa.func.coalesce(table.c[name], "").in_(map(storable, values))
        for name, values in filters.labels.items()
        if name in table.c
    ]


def _matching(filters: Filters) -> list[Condition]:
    where = [_F.first_seen >= filters.since, _F.first_seen < filters.until]
    if filters.status:
        where.append(_F.status == filters.status)
    ids = (_F.trace_id, filters.trace_id), (_F.call_id, filters.call_id)
    if by_id := [column == storable(value) for column, value in ids if value]:
        return where + by_id + _labelled(findings, filters)
    if filters.labels:
        # Naming each status lets the index by group be searched by time too.
        where.append(_F.status.in_(_STATUSES))
        where.append(_F.group_id.in_(sa.select(groups.c.id).where(*_labelled(groups, filters))))
    return where


def _is_sampled(session: Session, filters: Filters) -> bool:
    """Whether findings that match may have been left out, or removed before their time."""
    query = sa.exists().where(unstored.c.last_seen >= filters.since, *_labelled(unstored, filters))
    evicted = session.state["evicted_until"] > filters.since
    return evicted or bool(session.execute(query.select()).scalar())


def _read(session: Session, query: sa.Executable) -> list[StoredFinding]:
    found = [StoredFinding(**row) for row in session.execute(query).mappings()]
    for finding in found:
        finding.evidence = msgspec.json.decode(str(finding.evidence))
    return found


def page(session: Session, filters: Filters, limit: int, before: Position | None) -> FindingPage:
    numbers = sa.select(_F.number).where(*_matching(filters))
    if before:
        numbers = numbers.where(sa.tuple_(_F.first_seen, _F.number) < before)
    numbers = numbers.order_by(*_NEWEST_FIRST).limit(limit + 1)
    found = _read(session, _STORED.where(_F.number.in_(numbers)).order_by(*_NEWEST_FIRST))
    cursor = (found[limit - 1].first_seen, found[limit - 1].number) if len(found) > limit else None
    return FindingPage(found[:limit], cursor, _is_sampled(session, filters))


def finding(session: Session, finding_id: str, since: int) -> StoredFinding | None:
    found = _read(session, _STORED.where(_F.id == finding_id))
    return next((finding for finding in found if finding.first_seen >= since), None)


def _counted(filters: Filters) -> sa.Subquery:
    """The count and times of each group and status. A group's times cover both statuses."""
    sums = {
        "n": sa.func.count(),
        "first": sa.func.min(_F.first_seen),
        "last": sa.func.max(_F.first_seen),
    }
    if filters.trace_id or filters.call_id:
        keys = _F.group_id.label("id"), _F.status
        query = sa.select(*keys, *(value.label(name) for name, value in sums.items()))
        where = _matching(msgspec.structs.replace(filters, status=None))
        return query.where(*where).group_by(*keys).subquery()
    # Searching the index for each figure is three times as fast as GROUP BY.
    each = sa.union_all(*(sa.select(sa.literal(s).label("status")) for s in _STATUSES)).subquery()
    where = _matching(Filters(since=filters.since, until=filters.until))
    where += [_F.group_id == groups.c.id, _F.status == each.c.status]
    figures = (sa.select(value).where(*where).label(name) for name, value in sums.items())
    query = sa.select(groups.c.id, each.c.status, *figures).join_from(groups, each, sa.true())
    # With an OFFSET, a figure is worked out once however often the outer query names it.
    return query.where(*_labelled(groups, filters)).offset(0).subquery()


def summary(session: Session, filters: Filters, limit: int) -> Summary:
    f, counted = sa.func, _counted(filters)
    c, labels = counted.c, groups.c[FindingGroup._fields[:7]]
    wanted = sa.case((c.status == (filters.status or c.status), c.n), else_=0)
    opened, resolved = (
        sa.cast(f.sum(sa.case((c.status == status, wanted), else_=0)), sa.BigInteger)
        for status in _STATUSES
    )
    query = (
        sa.select(*labels, opened, resolved, f.min(c.first), f.max(c.last))
        .join_from(counted, groups, c.id == groups.c.id)
        .group_by(*labels)
        .having(f.sum(wanted) > 0)
        .order_by(opened.desc(), f.max(c.last).desc(), *labels)
    )
    found = [FindingGroup._make(row) for row in session.execute(query.limit(limit + 1)).all()]
    return Summary(found[:limit], len(found) > limit, _is_sampled(session, filters))


def lost_calls(
    session: Session, call_ids: Collection[str], during: tuple[int, int] | None, limit: int
) -> list[StoredFinding]:
    query = _STORED.where(session.among(_F.call_id, [*map(storable, call_ids)]))
    if during:
        query = query.where(_F.gap_end >= during[0], _F.gap_start <= during[1])
    return _read(session, query.where(_F.kind == LOST.name).limit(limit))


def outlines(session: Session, numbers: list[int]) -> dict[int, tuple[list[SpanOutline], int]]:
    o = schema.outlines.c
    query = sa.select(_F.number, o.spans, o.span_count).where(o.id == _F.outline_id)
    rows = session.execute(query.where(session.among(_F.number, numbers)))
    found = {number: (decode_outline(spans), count) for number, spans, count in rows}
    # A finding may have been evicted since it was read.
    return {number: found.get(number, ([], 0)) for number in numbers}
