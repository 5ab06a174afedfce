"""What goes into the store and comes out of it. Times are microseconds since the epoch."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Final, NamedTuple

from msgspec import Struct

from spanguard.model.findings import gap_in
from spanguard.model.owners import NONE, Who, owner_text

SECOND: Final = 10**6
HOUR: Final = 3600 * SECOND
END_OF_TIME: Final = 2**62
DAY: Final = 24 * HOUR
# What findings are grouped and filtered by.
LABELS: Final = (*Who._fields, "service_version", "tool", "kind", "severity", "cause")
_NET: Final = [(name, f"undone/{name}") for name in ("missing", "unproven", "error", "warning")]

# An agent's counters. `since` and `last_run` are times in seconds; the rest add up.
Counts = dict[str, float]
Totals = dict[Who, Counts]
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
    owner: dict[str, str] = {}

    @property
    def gap(self) -> tuple[int, int]:
        return gap_in(self.evidence)


class ResolvedFinding(FindingRecord):
    """A finding that the store has resolved, until a replica has counted that."""

    by: str = "backfill"
    # In seconds.
    raised_at: float = 0.0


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
    # The call's id, or either trace's.
    any_id: str | None = None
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
    environment: str
    namespace: str
    tenant: str
    owner: str
    service_version: str
    tool: str
    kind: str
    severity: str
    cause: str
    open: int
    resolved: int
    first_seen: int
    last_seen: int

    @property
    def who(self) -> Who:
        return Who._make(self[: len(Who._fields)])


class Figures(NamedTuple):
    """What agents are ranked and added up by. What has been resolved is taken off."""

    ok: int = 0
    violated: int = 0
    inconclusive: int = 0
    calls: int = 0
    missing: int = 0
    covered: int = 0
    uncovered: int = 0
    # Those of them that are in runs without an error.
    unproven: int = 0
    errors: int = 0
    warnings: int = 0
    accepted: int = 0
    unaccounted_ms: int = 0
    last_run: int = 0

    @classmethod
    def of(cls, counts: Counts) -> "Figures":
        get = counts.get
        unsure = sum([n for name, n in counts.items() if name.startswith("runs/inconclusive/")])
        missing, unproven, errors, warnings = (get(n, 0) - get(undone, 0) for n, undone in _NET)
        values = (
            *(get("runs/ok/", 0), get("runs/violated/", 0), unsure),
            *(get("matched", 0) + get("missing", 0), missing),
            *(get("covered_turns", 0), get("uncovered_turns", 0), unproven),
            *(errors, warnings, get("accepted_findings", 0)),
            *(min(get("unaccounted", 0) * 1000, 2**40), get("last_run", 0)),
        )
        return cls._make(map(int, values))


class Summary(NamedTuple):
    groups: list[FindingGroup]
    truncated: bool
    sampled: bool


_record_fields: Final = attrgetter(*FindingRecord.__struct_fields__)


def to_record(finding: object) -> FindingRecord:
    return FindingRecord(*_record_fields(finding))


def as_resolved(finding: FindingRecord, by: str, first_seen: int) -> ResolvedFinding:
    resolved = ResolvedFinding(*_record_fields(finding))
    resolved.by, resolved.raised_at = by, first_seen / SECOND
    return resolved


def labels_of(finding: FindingRecord) -> tuple[str, ...]:
    owner = owner_text(finding.owner)
    return tuple(owner if name == "owner" else getattr(finding, name) or "" for name in LABELS)


def owners_wanted(values: Sequence[str]) -> dict[str, list[str]]:
    """Read filters such as `team=pay`. An owner needs one of the values of every name."""
    wanted: dict[str, list[str]] = {}
    for name, _, value in (pair.partition("=") for pair in values if pair != NONE):
        wanted.setdefault(name, []).append(value)
    return wanted


def storable(text: str) -> str:
    """PostgreSQL's text cannot hold NUL."""
    return text.replace("\0", "\ufffd")
