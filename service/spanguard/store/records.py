"""What goes into the store and comes out of it. Times are microseconds since the epoch."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Final, NamedTuple

from msgspec import Struct

from spanguard.model.findings import gap_in

SECOND: Final = 10**6
HOUR: Final = 3600 * SECOND
END_OF_TIME: Final = 2**62
# What findings are grouped and filtered by.
LABELS: Final = (
    *("service", "agent", "service_version", "tool", "kind", "severity", "cause"),
    *("tenant", "namespace", "environment"),
)

# Counters by service and agent. `since` and `last_run` are times; the rest add up.
Counts = dict[str, float]
Totals = dict[tuple[str, str], Counts]
# A finding's `first_seen` and `number`. Findings are listed in the falling order of this.
Position = tuple[int, int]


class StoreError(Exception):
    """The store cannot be used now. The text names the cause, and holds no secret."""


class Limits(NamedTuple):
    retention: int
    findings: int
    # The SQLite file and its log together.
    size: int


class FindingRecord(Struct, gc=False):
    """A finding in the journal and in its table. A new field needs a default and a migration."""

    id: str
    kind: str
    severity: str
    trace_id: str
    span_id: str
    run_span_id: str | None
    service: str
    agent: str | None
    tool: str | None
    call_id: str | None
    message: str
    evidence: dict[str, Any]
    other_trace_id: str | None
    tenant: str | None
    namespace: str | None
    environment: str | None
    service_version: str | None
    instance: str | None
    scope: str | None
    scope_version: str | None
    cause: str | None = None
    cause_evidence: str | None = None

    @property
    def gap(self) -> tuple[int, int]:
        return gap_in(self.evidence)


class StoredFinding(FindingRecord, kw_only=True):
    number: int
    first_seen: int
    status: str
    resolved_at: int | None
    resolved_by: str | None


class Filters(Struct, frozen=True, kw_only=True):
    # For some of `LABELS`, the values of which a finding must have one.
    labels: dict[str, Sequence[str]] = {}
    trace_id: str | None = None
    call_id: str | None = None
    status: str | None = None
    # When the finding was first seen: from `since`, and before `until`.
    since: int = 0
    until: int = END_OF_TIME


class FindingPage(NamedTuple):
    findings: list[StoredFinding]
    # Where the next page starts, if there is one.
    next_cursor: Position | None
    sampled: bool


class FindingGroup(NamedTuple):
    service: str
    agent: str
    service_version: str
    tool: str
    kind: str
    severity: str
    cause: str
    open: int
    resolved: int
    first_seen: int
    last_seen: int


class Summary(NamedTuple):
    groups: list[FindingGroup]
    truncated: bool
    sampled: bool


_record_fields: Final = attrgetter(*FindingRecord.__struct_fields__)


def to_record(finding: object) -> FindingRecord:
    return FindingRecord(*_record_fields(finding))


def storable(text: str) -> str:
    """PostgreSQL's text cannot hold NUL."""
    return text.replace("\0", "\ufffd")
