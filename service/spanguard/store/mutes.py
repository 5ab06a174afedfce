"""Closes the open findings that a rule now hides."""

from collections.abc import Callable

import sqlalchemy as sa

from spanguard.model.owners import Who
from spanguard.store import queries
from spanguard.store.records import ResolvedFinding, as_resolved
from spanguard.store.schema import findings, groups
from spanguard.store.session import Session

# Takes an agent, a kind and a tool.
Hides = Callable[[Who, str, str], bool]


def close(session: Session, hides: Hides, now: int, most: int) -> list[ResolvedFinding]:
    c = findings.c
    labelled = session.execute(sa.select(*groups.c["id", "kind", "tool", *Who._fields])).all()
    hidden = [row.id for row in labelled if hides(Who._make(row[3:]), row.kind, row.tool)]
    query = queries.STORED.where(session.among(c.group_id, hidden), c.status == "open")
    found = queries.read(session, query.limit(most)) if hidden else []
    closed = {"status": "resolved", "resolved_by": "rule", "resolved_at": now, "changed_at": now}
    numbers = [finding.number for finding in found]
    session.execute(findings.update().where(session.among(c.number, numbers)).values(closed))
    return [as_resolved(finding, "rule", finding.first_seen) for finding in found]
