"""One trace under judgement: what the checks can ask, and where they put what they find."""

from collections.abc import Iterable
from functools import cached_property
from hashlib import blake2b
from typing import Any, Protocol

from msgspec import Struct

from spanguard.checks.causes import CauseEvidence
from spanguard.checks.index_keys import IndexEntry, KeyedEntry, Shown
from spanguard.checks.runs import Run, Tree
from spanguard.model.findings import Finding, Verdict
from spanguard.model.kinds import Kind
from spanguard.model.owners import Who, owner_labels, who_sent
from spanguard.model.policy import ACCEPTED, Policy
from spanguard.model.spans import (
    DROPPED,
    MODEL,
    OTHER,
    REPEATED,
    RESULT,
    ROLE_NAMES,
    TOOL,
    Call,
    SpanSummary,
)


class Lookups(Protocol):
    """What the detector knows beyond one trace, for that trace's tenant."""

    trace_id: bytes
    tenant: str
    # Why another replica may have some of the trace's spans, if one may.
    incomplete_reason: str

    def entries(self, key: bytes, *, subscribe: bool = True) -> Iterable[IndexEntry]:
        """Return the index's entries, newest first. A subscriber is judged again if they change."""

    def baseline(self, service: str, agent: str, *, subscribe: bool) -> int | None: ...

    def has_shown(self, service: str, what: bytes) -> bool: ...

    def is_instrumented(self, service: str) -> bool:
        """Whether a service has ever shown an agent or a tool span."""

    def is_overdue(self, service: str) -> bool:
        """Whether the trace has been silent far longer than the service's finished runs were."""

    def has_arrived(self, trace_id: bytes) -> bool: ...

    def in_gap(self, signal: str, service: str, start: int, end: int, tool: str = "") -> bool:
        """Whether the detector may have missed something of that time; see `detector.gaps`."""


class Report(Struct, gc=False):
    findings: list[Finding] = []
    verdicts: list[Verdict] = []
    # What other traces may need to know of this one.
    entries: list[KeyedEntry] = []
    # Tool spans here that a run in another trace reports as detached.
    detached: list[bytes] = []
    # By the finding's id.
    causes: dict[str, CauseEvidence] = {}
    shown: set[Shown] = set()
    # Spans that cover a call of another run by name and time, and those runs.
    interdependent: list[bytes] = []
    # Whether a local root or an agent span heads every span that has arrived.
    whole: bool = True
    # Whether a judgement after the trace has fallen silent could say more.
    unfinished: bool = False


def ms(nanoseconds: int) -> float:
    return round(nanoseconds / 1e6, 1)


def describe(span: SpanSummary) -> str:
    if span.role == TOOL and span.label:
        return f"The span of tool {span.label}"
    return f"The {ROLE_NAMES[span.role]} span {span.name}".rstrip()


class CheckContext:
    def __init__(self, tree: Tree, policy: Policy, lookups: Lookups) -> None:
        self.tree = tree
        self.policy = policy
        self.lookups = lookups
        self.report = Report()
        # The search in other traces, once a run has needed it.
        self.search: Any = None
        # When model spans that have not arrived logged their answers.
        self.unplaced_logs: list[int] = []
        self.logged: set[bytes] = set()
        # Whether any span links to another trace.
        self.linked = False
        # Different thresholds in one trace mean that a sampler may have left holes in it.
        self.sampled = False
        # A span that lost attributes may be a tool span that lost its marks.
        self.stripped = False
        self.repeated = False
        threshold = ""
        for span in tree.spans.values():
            if span.threshold:
                self.sampled |= threshold not in ("", span.threshold)
                threshold = span.threshold
            if span.traits & (DROPPED | REPEATED):
                self.stripped |= bool(span.traits & DROPPED) and span.role == OTHER
                self.repeated |= bool(span.traits & REPEATED)

    @cached_property
    def declared_ids(self) -> set[str]:
        """The ids of the calls that any model span of the trace asked for."""
        outputs = (s.output for s in self.tree.spans.values() if s.role == MODEL)
        return {call.id for output in outputs if output for call in output.calls}

    @cached_property
    def answered_ids(self) -> set[str]:
        """The ids of the calls whose result has a span of its own."""
        return {span.call_id for span in self.tree.spans.values() if span.traits & RESULT}

    def doubt(self, span: SpanSummary) -> str:
        """Return why a span's absence within this one would prove nothing, if there is a reason."""
        if self.sampled:
            return "sampling"
        if self.lookups.incomplete_reason:
            return self.lookups.incomplete_reason
        in_gap = self.lookups.in_gap("traces", span.origin.service, span.start, span.end)
        return "hop_trouble" if in_gap else ""

    def missed_start(self, run: Run, since: int) -> bool:
        """Whether a run lacks its beginning, and a span from then predates its service's first."""
        span = run.span
        first = min(
            (child.start for child in self.tree.children.get(span.id, ())), default=span.end
        )
        return first - span.start > self.policy.clock_skew and self.lookups.in_gap(
            f"first_spans/{span.origin.service}", "", since, since
        )

    def who(self, of: Run | SpanSummary, agent: str = "") -> Who:
        if isinstance(of, Run):
            return who_sent(of.span.origin, of.agent, self.lookups.tenant)
        return who_sent(of.origin, agent, self.lookups.tenant)

    def accepts(self, run: Run, kind: Kind, tool: str) -> bool:
        return (
            bool(self.policy.rules)
            and self.policy.severity(self.who(run), kind.name, tool) == ACCEPTED
        )

    def find(
        self,
        kind: Kind,
        span: SpanSummary,
        run: Run | None,
        message: str,
        evidence: dict[str, Any],
        *,
        call: Call | None = None,
        which: bytes = b"",
        agent: str = "",
        other_trace: bytes = b"",
        severity: str = "",
    ) -> None:
        """Record a finding. `which` tells it from others of its kind on the same span.

        `severity` lowers the kind's own, where the evidence is weak.
        """
        origin = (run.span if run else span).origin
        call = call or Call(span.call_id, span.label if span.role == TOOL else "")
        agent = run.agent if run else agent
        if self.policy.rules:
            severity = self.policy.severity(
                self.who(run or span, agent), kind.name, call.name, severity
            )
        if (severity := severity or kind.severity) == "off":
            return
        which += b"\0accepted" * (severity == ACCEPTED)
        tenant, trace_id = self.lookups.tenant, self.lookups.trace_id
        identity = b"%b\0%b" % (tenant.encode(), trace_id + span.id + kind.name.encode() + which)
        self.report.findings.append(
            Finding(
                blake2b(identity, digest_size=12).hexdigest(),
                kind.name,
                severity,
                trace_id.hex(),
                span.id.hex(),
                run.span.id.hex() if run else None,
                origin.service,
                agent or None,
                call.name or None,
                call.id or None,
                message,
                evidence,
                other_trace.hex() or None,
                tenant or None,
                origin.namespace or None,
                origin.environment or None,
                origin.version or None,
                origin.instance or None,
                span.origin.scope or None,
                span.origin.scope_version or None,
                owner=dict(owner_labels(origin.owner)),
            )
        )
