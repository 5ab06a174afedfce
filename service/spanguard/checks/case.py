"""One trace under judgement: what the checks can ask, and where they put what they find."""

from collections.abc import Callable, Collection
from hashlib import blake2b
from typing import Any

from spanguard.checks import joins
from spanguard.checks.catalogue import Kind
from spanguard.checks.joins import Entry
from spanguard.checks.knowledge import Knowledge, scoped
from spanguard.checks.policy import Policy
from spanguard.checks.report import Finding, Report
from spanguard.checks.runs import Run, Tree
from spanguard.facts.model import DROPPED, OTHER, Fact

# Whether spans from between two timestamps may have gone missing through the judge's own fault.
Blind = Callable[[int, int], bool]


def ms(nanoseconds: int) -> float:
    return round(nanoseconds / 1e6, 1)


class Case:
    __slots__ = (
        "apart",
        "blind",
        "knowledge",
        "linked",
        "policy",
        "report",
        "sampled",
        "stripped",
        "tenant",
        "trace_id",
        "tree",
    )

    def __init__(
        self,
        trace_id: bytes,
        tenant: str,
        tree: Tree,
        policy: Policy,
        knowledge: Knowledge,
        blind: Blind | None,
        apart: str = "",
    ) -> None:
        self.trace_id = trace_id
        self.tenant = tenant
        self.tree = tree
        self.policy = policy
        self.knowledge = knowledge
        self.blind = blind
        # Why another replica may have some of the trace's spans, if one may.
        self.apart = apart
        self.report = Report()
        # Whether any span links to another trace.
        self.linked = False
        # Different thresholds in one trace mean that a sampler may have left holes in it.
        self.sampled = False
        # A span that lost attributes may be a tool span that lost its marks.
        self.stripped = False
        threshold = ""
        for fact in tree.facts.values():
            if fact.threshold:
                self.sampled |= threshold not in ("", fact.threshold)
                threshold = fact.threshold
            if fact.traits & DROPPED and fact.role == OTHER:
                self.stripped = True

    def doubt(self, span: Fact) -> str:
        """Return why a span's absence within this one would prove nothing, if there is a reason."""
        if self.sampled:
            return "sampling"
        if self.apart:
            return self.apart
        return "hop_trouble" if self.blind and self.blind(span.start, span.end) else ""

    def look(self, key: bytes) -> Collection[Entry]:
        self.report.watches.append(key)
        return self.knowledge.look(scoped(self.tenant, key))

    def baseline(self, run: Run, *, watch: bool) -> int | None:
        key = joins.baseline_ready(run.span.origin.service, run.agent)
        baseline = self.knowledge.baselines.get(scoped(self.tenant, key))
        limit = baseline.limit() if baseline else None
        if limit is None and watch:
            self.report.watches.append(key)
        return limit

    def is_instrumented(self, service: str) -> bool:
        """Whether a service has ever shown an agent or a tool span."""
        key = joins.service_shown(service)
        if (
            service in self.report.instrumented
            or scoped(self.tenant, key) in self.knowledge.services
        ):
            return True
        self.report.watches.append(key)
        return False

    def find(
        self,
        kind: Kind,
        span: Fact,
        run: Run | None,
        message: str,
        evidence: dict[str, Any],
        *,
        tool: str = "",
        call_id: str = "",
        which: bytes = b"",
        agent: str = "",
        other_trace: bytes = b"",
        severity: str = "",
    ) -> None:
        """Record a finding. `which` tells it from others of its kind on the same span."""
        origin = (run.span if run else span).origin
        severity = severity or self.policy.severity(origin.service, kind.name, kind.severity)
        if severity == "off":
            return
        identity = scoped(self.tenant, self.trace_id + span.id + kind.name.encode() + which)
        self.report.findings.append(
            Finding(
                blake2b(identity, digest_size=12).hexdigest(),
                kind.name,
                severity,
                self.trace_id.hex(),
                span.id.hex(),
                run.span.id.hex() if run else None,
                origin.service,
                (run.agent if run else agent) or None,
                tool or None,
                call_id or None,
                message,
                evidence,
                other_trace.hex() or None,
                self.tenant or None,
                origin.namespace or None,
                origin.environment or None,
                origin.version or None,
                origin.instance or None,
                span.origin.scope or None,
                span.origin.scope_version or None,
            )
        )
