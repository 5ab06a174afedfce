"""The counters that are kept per service and agent. They are stored, so they survive restarts."""

import logging
from collections import Counter
from typing import Final

from msgspec import Struct, field

from spanguard.detector import GAP_CAUSES, Decisions
from spanguard.metrics.missing import Fault, Sample, is_missing_call
from spanguard.model.findings import Finding

OVERFLOW: Final = "_other"
# An agent that has been silent this long gives up its series when a new one needs room.
_SILENT_SECONDS: Final = 7 * 86400
_LOG_EVERY: Final = 300
_log = logging.getLogger(__name__)

Labels = tuple[str, str]


class AgentCounts(Struct):
    """Dictionary keys are label values, joined by a slash."""

    service: str
    agent: str
    # When these counters were all zero.
    since: float = 0.0
    runs: dict[str, int] = {}
    matched: int = 0
    lost: int = 0
    detached: int = 0
    unconfirmed: int = 0
    exempt: int = 0
    covered_turns: int = 0
    uncovered_turns: int = 0
    tool_spans: int = 0
    unaccounted: float = 0.0
    last_run: float = 0.0
    findings: dict[str, int] = {}
    resolved: dict[str, int] = {}
    missing: int = 0
    missing_resolved: int = 0
    sample: Sample = field(default_factory=Sample)
    # The latest trace id and its time, by kind of finding or by "violated".
    exemplars: dict[str, tuple[str, float]] = {}

    @property
    def active_at(self) -> float:
        return max(self.last_run, self.since)


class Tally:
    def __init__(self, max_agents: int) -> None:
        self.agents: dict[Labels, AgentCounts] = {}
        self.unsaved: set[Labels] = set()
        # Counters without a service, keyed by what they count.
        self.counts: Counter[str] = Counter()
        # By tenant, service and cause.
        self.held_back: Counter[tuple[str, str, str]] = Counter()
        # By service and scope.
        self.unrecognised: Counter[Labels] = Counter()
        self._max_agents = max_agents
        self._sizes: Counter[str] | None = None
        self._swept_at = 0.0
        self._warned: set[str] = set()
        self._logged_at: dict[tuple[str, str, str], float] = {}

    def of(self, service: str, agent: str, wall_time: float) -> AgentCounts:
        labels = service, agent
        if labels not in self.agents:
            if len(self.agents) >= self._max_agents:
                labels = self._find_room(service, agent, wall_time)
            if labels not in self.agents:
                self.agents[labels] = AgentCounts(*labels, since=wall_time)
                self._sizes = None
        self.unsaved.add(labels)
        return self.agents[labels]

    def _find_room(self, service: str, agent: str, wall_time: float) -> Labels:
        """A service with few series takes one from that with most. Else its agents share one."""
        if abs(wall_time - self._swept_at) > 3600:
            self._swept_at = wall_time
            for labels, counts in list(self.agents.items()):
                if counts.active_at < wall_time - _SILENT_SECONDS and labels not in self.unsaved:
                    self._evict(labels)
            if len(self.agents) < self._max_agents:
                return service, agent
        sizes = self._sizes = self._sizes or Counter(name for name, _ in self.agents)
        largest = max(sizes, key=sizes.__getitem__)
        fair = sizes[service] + 1 < sizes[largest]
        crowded = largest if fair else service
        if crowded not in self._warned and len(self._warned) < self._max_agents:
            self._warned.add(crowded)
            _log.warning(
                "there are %d agents (--max-agents), so more of service %a are counted as %s",
                *(self._max_agents, crowded, OVERFLOW),
            )
        if not fair and (service, OVERFLOW) in self.agents:
            return service, OVERFLOW
        named = [c for c in self.agents.values() if c.service == crowded and c.agent != OVERFLOW]
        if len(named) < 2:
            return OVERFLOW, OVERFLOW
        self._evict((crowded, min(named, key=lambda counts: counts.active_at).agent))
        return service, agent if fair else OVERFLOW

    def _evict(self, labels: Labels) -> None:
        del self.agents[labels]
        self.unsaved.add(labels)
        self._sizes = None

    def _held_back(self, tenant: str, service: str, cause: str, wall_time: float) -> None:
        labels = tenant, service, cause
        if labels not in self.held_back and len(self.held_back) >= self._max_agents:
            labels = OVERFLOW, OVERFLOW, cause
        self.held_back[labels] += 1
        if abs(wall_time - self._logged_at.get(labels, 0)) > _LOG_EVERY:
            self._logged_at[labels] = wall_time
            whose = f"service {service!a}" + (f" of tenant {tenant!a}" if tenant else "")
            _log.warning(
                "findings about %s are held back (%s): %s", whose, cause, GAP_CAUSES[cause]
            )

    def add_unrecognised(self, service: str, scope: str) -> None:
        fits = (service, scope) in self.unrecognised or len(self.unrecognised) < self._max_agents
        self.unrecognised[(service, scope) if fits else (OVERFLOW, OVERFLOW)] += 1

    def add(self, decisions: Decisions, wall_time: float) -> None:
        # Prometheus sees no increase in a series that is born at 1, so make it while the hop waits.
        for finding in decisions.pending:
            if (finding.service, finding.agent or "") not in self.agents:
                self.of(finding.service, finding.agent or "", wall_time)
        for labels in decisions.held_back:
            self._held_back(*labels, wall_time)
        for verdict in decisions.verdicts:
            counts = self.of(verdict.service, verdict.agent, wall_time)
            key = "violated/" if verdict.violated else f"{verdict.name}/{verdict.reason}"
            counts.runs[key] = counts.runs.get(key, 0) + 1
            counts.matched += verdict.matched
            # Coverage pages, so a span that the hop may itself have missed must not lower it.
            if verdict.reason not in ("hop_trouble", "split"):
                counts.covered_turns += verdict.covered_turns
                counts.uncovered_turns += verdict.uncovered_turns
            counts.tool_spans += verdict.tool_spans
            counts.lost += verdict.lost
            counts.detached += verdict.detached
            counts.unconfirmed += verdict.unconfirmed
            counts.exempt += verdict.exempt
            counts.unaccounted += verdict.unaccounted / 1e9
            counts.last_run = wall_time
        for finding in decisions.raised:
            counts = self.of(finding.service, finding.agent or "", wall_time)
            key = f"{finding.kind}/{finding.severity}"
            counts.findings[key] = counts.findings.get(key, 0) + 1
            if finding.cause:
                self.counts[f"cause/{finding.cause}"] += 1
            if finding.severity == "error":
                exemplar = finding.trace_id, wall_time
                counts.exemplars[finding.kind] = counts.exemplars["violated"] = exemplar
            if is_missing_call(finding):
                counts.missing += 1
                counts.sample.add(finding, wall_time)
        for finding, by in decisions.resolved:
            # Any replica may backfill a finding, so the store says which one counts it.
            if by != "backfill":
                self.resolve(finding, by, wall_time)

    def resolve(self, finding: Finding, by: str, wall_time: float) -> None:
        counts = self.of(finding.service, finding.agent or "", wall_time)
        key = f"{finding.kind}/{by}"
        counts.resolved[key] = counts.resolved.get(key, 0) + 1
        if is_missing_call(finding):
            counts.missing_resolved += 1
            counts.sample.remove(finding)

    def samples(self, wall_time: float) -> dict[Labels, list[str]]:
        """Return a few ids of missing calls, for each agent that has recent ones."""
        found = {key: counts.sample.call_ids(wall_time) for key, counts in self.agents.items()}
        return {labels: call_ids for labels, call_ids in found.items() if call_ids}

    def faults(self, wall_time: float) -> dict[Labels, tuple[Fault, int]]:
        found = ((key, c.sample.leading_fault(wall_time)) for key, c in self.agents.items())
        return {labels: fault for labels, fault in found if fault}
