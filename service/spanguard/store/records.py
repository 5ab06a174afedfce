"""What goes into the store and comes out of it. Times are microseconds since the epoch."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from msgspec import Struct

from spanguard.checks.report import Finding

SECOND: Final = 10**6
HOUR: Final = 3600 * SECOND
END_OF_TIME: Final = 2**62
# What findings are grouped and filtered by.
LABELS: Final = ("service", "agent", "service_version", "tool", "kind", "severity", "tenant")


class StoreError(Exception):
    """The store cannot be used now. The text names the cause, and holds no secret."""


class Limits(NamedTuple):
    retention: int
    findings: int
    # The SQLite file and its log together.
    size: int


class Filters(Struct, frozen=True, kw_only=True):
    # For some of `LABELS`, the values of which a finding must have one.
    labels: dict[str, Sequence[str]] = {}
    trace_id: str | None = None
    call_id: str | None = None
    status: str | None = None
    # When the finding was first seen: from `since`, and before `until`.
    since: int = 0
    until: int = END_OF_TIME


class Position(NamedTuple):
    """Findings are listed in the falling order of this."""

    seen: int
    number: int


class Stored(NamedTuple):
    finding: Finding
    position: Position
    resolved_at: int | None
    resolved_by: str | None


class Page(NamedTuple):
    findings: list[Stored]
    more: bool
    sampled: bool


class Detail(NamedTuple):
    stored: Stored
    skeleton: bytes
    spans: int
    related: list[Stored]


class Group(NamedTuple):
    # The values of `LABELS`, without the tenant.
    labels: tuple[str, ...]
    open: int
    resolved: int
    first_seen: int
    last_seen: int


class Summary(NamedTuple):
    groups: list[Group]
    more: bool
    sampled: bool


class Credit(NamedTuple):
    """Findings that the store has closed by backfill, for a replica to count once."""

    number: int
    findings: list[Finding]


# A replica's counters by service and agent. `since` and `last_run` are times; the rest add up.
Totals = dict[tuple[str, str], dict[str, float]]


def call_window(finding: Finding) -> tuple[int, int]:
    """The nanoseconds between which a lost call ran."""
    evidence = finding.evidence
    return int(evidence.get("gap_start_unix_nano", 0)), int(evidence.get("gap_end_unix_nano", 0))
