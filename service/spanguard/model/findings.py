"""What the checks find. The field names of `Finding` are the public JSON."""

from collections.abc import Collection
from typing import Any, Final, NamedTuple

from msgspec import Struct

from spanguard.model.kinds import DETACHED, LOST, MODEL_LOST, ORPHANED
from spanguard.model.spans import Origin, SpanSummary

RESOLUTIONS: Final = ("late_span", "reclassified", "backfill", "rule")
# Any replica may resolve a finding in these ways, so the store says which one counts it.
COUNTED_BY_STORE: Final = ("backfill", "rule")


class Finding(Struct, gc=False):
    # The same for the same fault, wherever and however often it is judged.
    id: str
    kind: str
    severity: str
    trace_id: str
    # The offending span, or the run's span where the fault is an absence.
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
    # Why it happened, and how that is known. Every error has them, once it is raised.
    cause: str | None = None
    cause_evidence: str | None = None
    # The values of `--owner-attributes`, by label.
    owner: dict[str, str] = {}
    # When a hop raised it, in seconds since the epoch.
    raised_at: float = 0.0

    @property
    def gap(self) -> tuple[int, int]:
        return gap_in(self.evidence)


def is_missing_call(finding: Finding) -> bool:
    """Whether a finding is an error about a call whose span is not under its run."""
    if finding.severity != "error":
        return False
    # With content off no call is declared, so a detached span is reported from its own side.
    if finding.kind == ORPHANED.name:
        return bool(finding.evidence["rule"] == "coincides_with_turn")
    return finding.kind in (LOST.name, DETACHED.name, MODEL_LOST.name)


def gap_in(evidence: dict[str, Any]) -> tuple[int, int]:
    """Return the nanoseconds between which a lost call ran; zeros for a finding without a gap."""
    return int(evidence.get("gap_start_unix_nano", 0)), int(evidence.get("gap_end_unix_nano", 0))


class CallRuling(NamedTuple):
    tool: str
    call_id: str
    outcome: str
    rule: str
    explanation: str


class Explanation(NamedTuple):
    """How a run came by its verdict."""

    # "holds", "fails" or "unseen", by the invariant's id.
    invariants: dict[str, str]
    calls: list[CallRuling]
    tools: list[SpanSummary]
    subagents: list[SpanSummary]


class Verdict(Struct, gc=False):
    """One run's verdict and its contribution to the counters."""

    span: SpanSummary
    service: str
    agent: str
    # Why it is inconclusive; empty if it is not. An error outranks this.
    reason: str = ""
    violated: bool = False
    matched: int = 0
    lost: int = 0
    detached: int = 0
    unconfirmed: int = 0
    exempt: int = 0
    accepted: int = 0
    turns: int = 0
    covered_turns: int = 0
    uncovered_turns: int = 0
    tool_spans: int = 0
    # At least the longest time in which none of its spans ended; -1 if its own span is missing.
    silence: int = -1
    # The tools that have a span for some call.
    spanned: Collection[str] = ()
    # Its first model span, if it has one.
    model: SpanSummary | None = None
    # If it has lost spans: the nanoseconds and tokens that no span accounts for.
    unaccounted: int = 0
    unaccounted_tokens: int = 0
    # Whether the run visibly used no tool, which makes its duration a sample for the baseline.
    toolless: bool = False
    # Only if the detector was asked to explain.
    explanation: Explanation | None = None

    @property
    def recorder(self) -> Origin:
        """Who recorded its model calls, or else the run."""
        return (self.model or self.span).origin

    @property
    def name(self) -> str:
        return "violated" if self.violated else "inconclusive" if self.reason else "ok"
