"""Lists and sums up findings."""

from collections.abc import Collection, Sequence
from typing import Any, Final

import msgspec
import sqlalchemy as sa

from spanguard.model.kinds import LOST
from spanguard.model.outline import SpanOutline
from spanguard.model.owners import NONE, Who, owner_text
from spanguard.store import schema
from spanguard.store.journal import decode_outline
from spanguard.store.records import (
    LABELS,
    Filters,
    FindingGroup,
    FindingPage,
    Position,
    StoredFinding,
    Summary,
    owners_wanted,
    storable,
)
from spanguard.store.schema import findings, groups, unstored
from spanguard.store.session import Condition, Session

_F: Final = findings.c
_STATUSES: Final = "open", "resolved"
_NEWEST_FIRST: Final = _F.first_seen.desc(), _F.number.desc()
STORED: Final = sa.select(*_F[StoredFinding.__struct_fields__])


def _has(column: sa.ColumnElement[Any], name: str, values: Sequence[str]) -> Condition:
    if name != "owner":
        return sa.func.coalesce(column, "").in_("" if v == NONE else storable(v) for v in values)
    # LIKE ignores case in SQLite alone.
    each = [
        sa.or_(*(sa.func.replace(column, owner_text({key: v})[1:-1], "") != column for v in some))
        for key, some in owners_wanted(values).items()
    ]
    unowned = column.in_(("", "{}")) if NONE in values else sa.false()
    return unowned | sa.and_(*each) if each else unowned


def _labelled(table: sa.Table, filters: Filters) -> list[Condition]:
    return [_has(table.c[name], name, values) for name, values in filters.labels.items()]


def _by_id(filters: Filters) -> list[Condition]:
    ids = (_F.trace_id, filters.trace_id), (_F.call_id, filters.call_id)
    where = [column == storable(value) for column, value in ids if value]
    if wanted := storable(filters.any_id or ""):
        traces = (column == wanted.lower() for column in (_F.trace_id, _F.other_trace_id))
        where.append(sa.or_(_F.call_id == wanted, *traces))
    return where


def _matching(filters: Filters) -> list[Condition]:
    by_id = _by_id(filters)
    # The `+ 0` keeps SQLite from preferring the index by time to those by id.
    first_seen = _F.first_seen + 0 if by_id else _F.first_seen
    where = [first_seen >= filters.since, first_seen < filters.until]
    if filters.status:
        where.append(_F.status == filters.status)
    if by_id:
        return where + by_id + _labelled(findings, filters)
    if filters.labels:
        # Naming each status lets the index by group be searched by time too.
        where.append(_F.status.in_(_STATUSES))
        where.append(_F.group_id.in_(sa.select(groups.c.id).where(*_labelled(groups, filters))))
    return where


def is_sampled(session: Session, filters: Filters) -> bool:
    """Whether findings that match may have been left out, or removed before their time."""
    labels = filters.labels.items()
    where = [_has(unstored.c[k], k, (*values, NONE)) for k, values in labels if k in unstored.c]
    query = sa.exists().where(unstored.c.last_seen >= filters.since, *where)
    return bool(session.execute(query.select()).scalar())


def read(session: Session, query: sa.Executable) -> list[StoredFinding]:
    found = [StoredFinding(**row) for row in session.execute(query).mappings()]
    for finding in found:
        finding.evidence = msgspec.json.decode(str(finding.evidence))
        finding.owner = msgspec.json.decode(str(finding.owner))
    return found


def count(session: Session, filters: Filters) -> int:
    return session.execute(sa.select(sa.func.count()).where(*_matching(filters))).scalar_one()


def page(session: Session, filters: Filters, limit: int, before: Position | None) -> FindingPage:
    numbers = sa.select(_F.number).where(*_matching(filters))
    if before:
        numbers = numbers.where(sa.tuple_(_F.first_seen, _F.number) < before)
    numbers = numbers.order_by(*_NEWEST_FIRST).limit(limit + 1)
    found = read(session, STORED.where(_F.number.in_(numbers)).order_by(*_NEWEST_FIRST))
    cursor = (found[limit - 1].first_seen, found[limit - 1].number) if len(found) > limit else None
    return FindingPage(found[:limit], cursor, is_sampled(session, filters))


def finding(session: Session, finding_id: str, since: int) -> StoredFinding | None:
    found = read(session, STORED.where(_F.id == finding_id))
    return next((finding for finding in found if finding.first_seen >= since), None)


def _counted(filters: Filters, chosen: list[Condition], earliest: int) -> sa.Subquery:
    """The count and times of each group and status. `first` looks back to `earliest`."""
    sums = {
        "n": sa.func.count(),
        "first": sa.func.min(_F.first_seen),
        "last": sa.func.max(_F.first_seen),
    }
    if _by_id(filters):
        keys = _F.group_id.label("id"), _F.status
        query = sa.select(*keys, *(value.label(name) for name, value in sums.items()))
        where = _matching(msgspec.structs.replace(filters, status=None))
        return query.where(*where).group_by(*keys).subquery()
    # Searching the index for each figure is three times as fast as GROUP BY.
    each = sa.union_all(*(sa.select(sa.literal(s).label("status")) for s in _STATUSES)).subquery()
    own = _F.group_id == groups.c.id, _F.status == each.c.status, _F.first_seen < filters.until
    starts = {"n": filters.since, "first": earliest, "last": filters.since}
    figures = (
        sa.select(value).where(*own, _F.first_seen >= starts[name]).label(name)
        for name, value in sums.items()
    )
    query = sa.select(groups.c.id, each.c.status, *figures).join_from(groups, each, sa.true())
    # With an OFFSET, a figure is worked out once however often the outer query names it.
    return query.where(*chosen).offset(0).subquery()


def _grouped(
    session: Session, filters: Filters, counted: sa.Subquery, limit: int
) -> list[FindingGroup]:
    """A group's times cover both statuses."""
    f, c, labels = sa.func, counted.c, groups.c[LABELS]
    wanted = sa.case((c.status == (filters.status or c.status), c.n), else_=0)
    opened, resolved = (
        sa.cast(f.sum(sa.case((c.status == status, wanted), else_=0)), sa.BigInteger)
        for status in _STATUSES
    )
    query = (
        sa.select(*labels, opened, resolved, f.min(c.first), f.max(c.last))
        .join_from(counted, groups, c.id == groups.c.id)
        .group_by(groups.c.id)
        .having(f.sum(wanted) > 0)
        .order_by(opened.desc(), f.max(c.last).desc(), groups.c.id)
    )
    return [FindingGroup._make(row) for row in session.execute(query.limit(limit)).all()]


def summary(session: Session, filters: Filters, limit: int) -> Summary:
    counted = _counted(filters, _labelled(groups, filters), filters.since)
    found = _grouped(session, filters, counted, limit + 1)
    return Summary(found[:limit], len(found) > limit, is_sampled(session, filters))


def groups_of(session: Session, agents: list[Who], since: int, limit: int) -> list[FindingGroup]:
    """Return groups that include these agents'. Their first times are not cut off at `since`."""
    chosen = [
        session.among(groups.c[name], {getattr(who, name) for who in agents})
        for name in Who._fields
    ]
    filters = Filters(since=since)
    return _grouped(session, filters, _counted(filters, chosen, 0), limit)


def lost_calls(
    session: Session, call_ids: Collection[str], during: tuple[int, int] | None, limit: int
) -> list[StoredFinding]:
    query = STORED.where(session.among(_F.call_id, [*map(storable, call_ids)]))
    if during:
        query = query.where(_F.gap_end >= during[0], _F.gap_start <= during[1])
    return read(session, query.where(_F.kind == LOST.name).limit(limit))


def outlines(session: Session, numbers: list[int]) -> dict[int, tuple[list[SpanOutline], int]]:
    o = schema.outlines.c
    query = sa.select(_F.number, o.spans, o.span_count).where(o.id == _F.outline_id)
    rows = session.execute(query.where(session.among(_F.number, numbers)))
    found = {number: (decode_outline(spans), count) for number, spans, count in rows}
    # A finding may have been evicted since it was read.
    return {number: found.get(number, ([], 0)) for number in numbers}
