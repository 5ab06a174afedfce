"""Counts what the detector decides, with a bound on the number of series."""

import logging
from collections import Counter
from typing import Final

from spanguard.detector import GAP_CAUSES, Decisions
from spanguard.metrics.counts import AgentCounts
from spanguard.model.findings import COUNTED_BY_STORE, Finding
from spanguard.model.owners import OVERFLOW, Who, who_has, who_sent

# An agent that has been silent this long gives up its series when a new one needs room.
_SILENT_SECONDS: Final = 7 * 86400
_LOG_EVERY: Final = 300
_log = logging.getLogger(__name__)


class Tally:
    def __init__(self, max_agents: int) -> None:
        self.agents: dict[Who, AgentCounts] = {}
        self.unsaved: set[Who] = set()
        # Agents that gave up their series, until the store has their last counts.
        self.evicted: dict[Who, AgentCounts] = {}
        # Counters without a service, keyed by what they count.
        self.counts: Counter[str] = Counter()
        # By tenant, service and cause.
        self.held_back: Counter[tuple[str, str, str]] = Counter()
        # By service and scope.
        self.unrecognised: Counter[tuple[str, str]] = Counter()
        self._max_agents = max_agents
        self._sizes: Counter[str] | None = None
        self._swept_at = 0.0
        self._warned: set[str] = set()
        self._logged_at: dict[tuple[str, str, str], float] = {}

    def of(self, who: Who, wall_time: float) -> AgentCounts:
        if who not in self.agents:
            if len(self.agents) >= self._max_agents:
                who = self._find_room(who, wall_time)
            if who not in self.agents:
                self.agents[who] = AgentCounts(*who, since=wall_time)
                self._sizes = None
        self.unsaved.add(who)
        return self.agents[who]

    def _find_room(self, who: Who, wall_time: float) -> Who:
        """A service with few series takes one from that with most. Else its agents share one."""
        if abs(wall_time - self._swept_at) > 3600:
            self._swept_at = wall_time
            for other, counts in list(self.agents.items()):
                if counts.active_at < wall_time - _SILENT_SECONDS and other not in self.unsaved:
                    self._evict(other)
            if len(self.agents) < self._max_agents:
                return who
        sizes = self._sizes = self._sizes or Counter(other.service for other in self.agents)
        largest, shared = max(sizes, key=sizes.__getitem__), Who(who.service, OVERFLOW)
        fair = sizes[who.service] + 1 < sizes[largest]
        crowded = largest if fair else who.service
        if crowded not in self._warned and len(self._warned) < self._max_agents:
            self._warned.add(crowded)
            _log.warning(
                "there are %d agents (--max-agents), so more of service %a are counted as %s",
                *(self._max_agents, crowded, OVERFLOW),
            )
        if not fair and shared in self.agents:
            return shared
        named = [c for c in self.agents.values() if c.service == crowded and c.agent != OVERFLOW]
        if len(named) < 2:
            return Who(OVERFLOW, OVERFLOW)
        self._evict(min(named, key=lambda counts: counts.active_at).who)
        return who if fair else shared

    def _evict(self, who: Who) -> None:
        evicted = self.agents.pop(who)
        if len(self.evicted) < self._max_agents:
            self.evicted[who] = evicted
        self.unsaved.add(who)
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
        for who in map(who_has, decisions.pending):
            if who not in self.agents:
                self.of(who, wall_time)
        for labels in decisions.held_back:
            self._held_back(*labels, wall_time)
        for verdict in decisions.verdicts:
            who = who_sent(verdict.span.origin, verdict.agent, decisions.tenant)
            self.of(who, wall_time).add_run(verdict, wall_time)
        for finding in decisions.raised:
            self.of(who_has(finding), wall_time).add_finding(finding, wall_time)
            if finding.cause:
                self.counts[f"cause/{finding.cause}"] += 1
        for finding in decisions.accepted:
            self.of(who_has(finding), wall_time).accepted_findings += 1
        for finding, by in decisions.resolved:
            if by not in COUNTED_BY_STORE:
                self.resolve(finding, by, wall_time)

    def resolve(self, finding: Finding, by: str, wall_time: float) -> None:
        self.of(who_has(finding), wall_time).resolve(finding, by, wall_time)
