"""One agent's counters. They are stored, so they survive restarts."""

from typing import Final

from msgspec import Struct, field

from spanguard.metrics.missing import Sample, can_page
from spanguard.model.findings import Finding, Verdict, is_missing_call
from spanguard.model.kinds import ORPHANED, OUTCOMES, PARENT_MISSING, TRUNCATED, UNCONFIRMED
from spanguard.model.owners import Who

MAX_VERSIONS: Final = 8
# The alerts' windows, in seconds.
WINDOWS: Final = {"5m": 300, "30m": 1800, "1h": 3600, "6h": 6 * 3600, "3d": 3 * 86400}
# The other kinds that raise an alert, each with its window.
TICKETED: Final = {TRUNCATED.name: "6h", ORPHANED.name: "6h", PARENT_MISSING.name: "1h"}
# A resolution is taken off the hour of its finding for this long.
_CREDITED_FOR: Final = 40 * 86400
# Coverage and canaries alert, so a span that the hop may itself have missed must not count.
_NOT_THE_AGENTS: Final = ("hop_trouble", "split", "check_failed")
_LACKS_SPANS: Final = ("no_model_spans", "empty_run", "run_span_missing")


class VersionCounts(Struct):
    since: float
    runs: int = 0
    # Runs that have an error, or lack spans.
    damaged: int = 0
    matched: int = 0
    missing: int = 0
    # What still damages its runs. No more runs than this are damaged now.
    open_faults: int = 0


class AgentCounts(Struct):
    """Dictionary keys are label values, joined by a slash."""

    service: str
    agent: str
    environment: str = ""
    namespace: str = ""
    tenant: str = ""
    owner: str = ""
    # When these counters were all zero.
    since: float = 0.0
    runs: dict[str, int] = {}
    matched: int = 0
    lost: int = 0
    detached: int = 0
    unconfirmed: int = 0
    exempt: int = 0
    accepted: int = 0
    covered_turns: int = 0
    uncovered_turns: int = 0
    tool_spans: int = 0
    unaccounted: float = 0.0
    last_run: float = 0.0
    findings: dict[str, int] = {}
    resolved: dict[str, int] = {}
    accepted_findings: int = 0
    # The calls that can page.
    missing: int = 0
    missing_resolved: int = 0
    # Resolutions by when they were raised: those calls under "", and each `TICKETED` kind.
    resolved_by_time: dict[str, dict[int, int]] = {}
    # In the order of their latest use.
    versions: dict[str, VersionCounts] = {}
    # For the page: findings by severity, missing calls, the uncovered turns that no error proves
    # lost and, by "undo/HOUR/NAME", those resolved.
    figures: dict[str, int] = {}
    sample: Sample = field(default_factory=Sample)
    # The latest trace id and its time, by kind of finding or by "violated".
    exemplars: dict[str, tuple[str, float]] = {}

    @property
    def who(self) -> Who:
        place = self.environment, self.namespace, self.tenant, self.owner
        return Who(self.service, self.agent, *place)

    @property
    def active_at(self) -> float:
        return max(self.last_run, self.since)

    def _version(self, name: str, wall_time: float) -> VersionCounts:
        known = self.versions.pop(name, None)
        counts = self.versions[name] = known or VersionCounts(wall_time)
        if len(self.versions) > MAX_VERSIONS:
            del self.versions[next(iter(self.versions))]
        return counts

    def add_run(self, verdict: Verdict, wall_time: float) -> None:
        reason = verdict.reason
        _bump(self.runs, "violated/" if verdict.violated else f"{verdict.name}/{reason}")
        self.matched += verdict.matched
        self.tool_spans += verdict.tool_spans
        self.last_run = wall_time
        version = self._version(verdict.span.origin.version, wall_time)
        version.runs += 1
        version.matched += verdict.matched
        if reason not in _NOT_THE_AGENTS:
            self.covered_turns += verdict.covered_turns
            self.uncovered_turns += verdict.uncovered_turns
            if verdict.violated:
                version.damaged += 1
            elif verdict.uncovered_turns or reason in _LACKS_SPANS:
                version.damaged += 1
                # An unconfirmed call is counted with its finding, which can be resolved.
                version.open_faults += not verdict.unconfirmed
                _bump(self.figures, "unproven", verdict.uncovered_turns)
        self.lost += verdict.lost
        self.detached += verdict.detached
        self.unconfirmed += verdict.unconfirmed
        self.exempt += verdict.exempt
        self.accepted += verdict.accepted
        self.unaccounted += verdict.unaccounted / 1e9

    def add_finding(self, finding: Finding, wall_time: float) -> None:
        _bump(self.findings, f"{finding.kind}/{finding.severity}")
        _bump(self.figures, finding.severity)
        if finding.severity == "error":
            self.exemplars[finding.kind] = self.exemplars["violated"] = finding.trace_id, wall_time
        if _damages(finding):
            version = self._version(finding.service_version or "", wall_time)
            version.open_faults += 1
            if is_missing_call(finding):
                _bump(self.figures, "missing")
                version.missing += 1
        if can_page(finding):
            self.missing += 1
            self.sample.add(finding, wall_time)

    def resolve(self, finding: Finding, by: str, wall_time: float) -> None:
        """A resolution is credited to the time of its finding."""
        _bump(self.resolved, f"{finding.kind}/{by}")
        raised_at = int(finding.raised_at or wall_time)
        version, names = finding.service_version or "", [finding.severity]
        if is_missing_call(finding):
            names += "missing", f"version/missing/{version}"
        if finding.kind == UNCONFIRMED.name:
            names.append("unproven")
        if _damages(finding) and version in self.versions:
            self.versions[version].open_faults -= 1
        for name in names:
            if (key := f"undo/{raised_at - raised_at % 3600}/{name}") not in self.figures:
                self._forget_old(wall_time)
            _bump(self.figures, key)
        if can_page(finding):
            self.missing_resolved += 1
            self.sample.remove(finding)
        self.accepted_findings += by == "rule"
        groups = [""] * can_page(finding)
        groups += [finding.kind] * (finding.kind in TICKETED and finding.severity != "info")
        for group in groups:
            # The end of its minute or, where only the longest window holds it, of its hour.
            step = 60 if raised_at > wall_time - WINDOWS["6h"] - 3600 else 3600
            at = raised_at - raised_at % step + step
            by_time = self.resolved_by_time.setdefault(group, {})
            by_time[at] = by_time.get(at, 0) + 1

    def _forget_old(self, wall_time: float) -> None:
        for key in [key for key in self.figures if key.startswith("undo/")]:
            if int(key.split("/")[1]) < wall_time - _CREDITED_FOR:
                del self.figures[key]
        for group, by_time in self.resolved_by_time.items():
            oldest = wall_time - WINDOWS[TICKETED.get(group, "3d")]
            self.resolved_by_time[group] = {at: n for at, n in by_time.items() if at > oldest}

    def resolved_within(self, window: str, wall_time: float, kind: str = "") -> int:
        """Return how many of a window's missing calls, or findings of a kind, are resolved."""
        since = wall_time - WINDOWS[window]
        return sum([n for at, n in self.resolved_by_time.get(kind, {}).items() if at > since])

    def totals(self) -> dict[str, float]:
        """Return what the store keeps by the hour."""
        counts: dict[str, float] = {f"runs/{key}": number for key, number in self.runs.items()}
        for name in (*OUTCOMES, "covered_turns", "uncovered_turns", "unaccounted", "last_run"):
            counts[name] = getattr(self, name)
        for label, version in self.versions.items():
            for name in ("runs", "damaged", "matched", "missing"):
                counts[f"version/{name}/{label}"] = getattr(version, name)
        counts |= self.figures | {"accepted_findings": self.accepted_findings, "since": self.since}
        return {name: value for name, value in counts.items() if value}


def _damages(finding: Finding) -> bool:
    return finding.severity == "error" or finding.kind == UNCONFIRMED.name


def _bump(counts: dict[str, int], key: str, by: int = 1) -> None:
    counts[key] = counts.get(key, 0) + by
