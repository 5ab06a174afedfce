"""Adds up verdicts and findings, by service, agent and tool."""

from collections import Counter, defaultdict
from typing import Any, Final, NamedTuple

from msgspec import Struct, field, structs

from spanguard.detector import Decisions
from spanguard.model.causes import UNKNOWN
from spanguard.model.findings import Finding, Verdict, is_missing_call
from spanguard.model.kinds import MODEL_LOST, OUTCOMES
from spanguard.model.reasons import remedy

SEVERITIES: Final = ("error", "warning", "info")
# Each holds a trace's span summaries.
MAX_EXAMPLES: Final = 500


class Coverage:
    """Which checks could run for one service."""

    def __init__(self) -> None:
        self.runs = self.with_instance = 0
        # How many of the runs each group of checks could see.
        self.checked: Counter[str] = Counter()
        self.reasons: Counter[str] = Counter()
        self.remedies: dict[str, str] = {}

    def add(self, verdict: Verdict) -> None:
        self.runs += 1
        self.with_instance += bool(verdict.span.origin.instance)
        self.checked["structure"] += 1
        self.checked["calls"] += not verdict.reason
        self.checked["turns"] += verdict.turns > 0
        self.checked["usage"] += verdict.turns > 0 and verdict.span.tokens_in > 0
        if verdict.reason:
            self.reasons[verdict.reason] += 1
            self.remedies[verdict.reason] = remedy(verdict.reason, verdict.recorder.scope)

    def advice(self) -> list[str]:
        lines = [
            f"{reason} in {n}: {self.remedies[reason]}" for reason, n in self.reasons.most_common()
        ]
        if self.with_instance < self.runs:
            lines.append("Set service.instance.id, so that spans without call ids can be joined.")
        return lines

    def as_json(self) -> dict[str, Any]:
        return {
            "runs": self.runs,
            "checked": self.checked,
            "inconclusive": dict(self.reasons),
            "advice": self.advice(),
        }


class Row(Struct):
    """An agent or, with `tool`, those of its runs that called one tool."""

    service: str
    agent: str
    tool: str | None = None
    runs: int = 0
    # For a tool: the runs in which each call to it has its span.
    whole: int = 0
    calls_lost: int = 0
    model_spans_lost: int = 0
    unaccounted_seconds: float = 0.0
    unaccounted_tokens: int = 0
    causes: dict[str, int] = field(default_factory=Counter)
    other_findings: dict[str, int] = field(default_factory=Counter)
    inconclusive: dict[str, int] = field(default_factory=Counter)

    @property
    def cause(self) -> str:
        known = sorted(self.causes, key=lambda name: (name == UNKNOWN.name, -self.causes[name]))
        return ", ".join(known[:2])


class Group(NamedTuple):
    """The findings of one fault."""

    severity: str
    service: str
    agent: str
    kind: str
    tool: str
    cause: str


def group_of(finding: Finding) -> Group:
    named = finding.agent or "", finding.kind, finding.tool or "", finding.cause or ""
    return Group(finding.severity, finding.service, *named)


class Totals:
    def __init__(self) -> None:
        self.verdicts = Counter({"ok": 0, "violated": 0, "inconclusive": 0})
        self.calls = Counter(dict.fromkeys(OUTCOMES, 0))
        self.services: defaultdict[str, Coverage] = defaultdict(Coverage)
        self.groups: Counter[Group] = Counter()
        # The groups that count towards the loss rate.
        self.missing: set[Group] = set()
        # For each group but the info ones: a finding, in the smallest trace that has one.
        self.examples: dict[Group, tuple[Finding, Decisions]] = {}
        self._rows: dict[tuple[str, str, str | None], Row] = {}

    def row(self, service: str, agent: str, tool: str | None = None) -> Row:
        if (service, agent, tool) not in self._rows:
            self._rows[service, agent, tool] = Row(service, agent, tool)
        return self._rows[service, agent, tool]

    def add(self, decisions: Decisions) -> None:
        # By run and tool: the stretches that its lost calls ran in.
        gaps: dict[str | None, dict[str, set[tuple[int, int]]]] = {}
        for finding in decisions.raised:
            self._add_finding(finding, decisions)
            if finding.tool and is_missing_call(finding):
                by_tool = gaps.setdefault(finding.run_span_id, {})
                by_tool.setdefault(finding.tool, set()).add(finding.gap)
        for verdict in decisions.verdicts:
            self._add_run(verdict, gaps.get(verdict.span.id.hex(), {}))

    def _add_finding(self, finding: Finding, decisions: Decisions) -> None:
        self.groups[group := group_of(finding)] += 1
        if finding.severity == "info":
            return
        known = self.examples.get(group)
        if (
            len(decisions.spans) < len(known[1].spans)
            if known
            else len(self.examples) < MAX_EXAMPLES
        ):
            self.examples[group] = finding, decisions
        if is_missing := is_missing_call(finding):
            self.missing.add(group)
        for tool in (None, finding.tool) if finding.tool and is_missing else (None,):
            row = self.row(group.service, group.agent, tool)
            row.model_spans_lost += is_missing and finding.kind == MODEL_LOST.name
            row.calls_lost += is_missing and finding.kind != MODEL_LOST.name
            if is_missing:
                row.causes[finding.cause or UNKNOWN.name] += 1
            else:
                row.other_findings[finding.kind] += 1

    def _add_run(self, verdict: Verdict, gaps: dict[str, set[tuple[int, int]]]) -> None:
        self.verdicts[name := verdict.name] += 1
        for outcome in OUTCOMES:
            self.calls[outcome] += getattr(verdict, outcome)
        self.services[verdict.service].add(verdict)
        row = self.row(verdict.service, verdict.agent)
        row.runs += 1
        row.whole += name == "ok"
        row.unaccounted_seconds += verdict.unaccounted / 1e9
        row.unaccounted_tokens += verdict.unaccounted_tokens
        if name == "inconclusive":
            row.inconclusive[verdict.reason] += 1
        for tool in {*verdict.spanned, *gaps}:
            row = self.row(verdict.service, verdict.agent, tool)
            row.runs += 1
            row.whole += tool not in gaps
            waited = sum(end - start for start, end in gaps.get(tool, ()))
            row.unaccounted_seconds += min(waited, verdict.unaccounted) / 1e9

    def rows(self) -> list[Row]:
        """Return the agents, worst first, each followed by its tools that lost calls."""

        def place(row: Row) -> tuple[object, ...]:
            agent = self.row(row.service, row.agent)
            worst = -agent.calls_lost - agent.model_spans_lost, agent.whole - agent.runs
            return *worst, row.service, row.agent, row is not agent, -row.calls_lost, row.tool

        return sorted((r for r in self._rows.values() if r.tool is None or r.calls_lost), key=place)

    def worst_groups(self) -> list[tuple[Group, int]]:
        return sorted(self.groups.items(), key=lambda g: (SEVERITIES.index(g[0][0]), -g[1], g[0]))

    def by(self, label: str) -> Counter[str]:
        """Count the findings by one of a group's labels."""
        counts: Counter[str] = Counter()
        for group, count in self.worst_groups():
            if value := getattr(group, label):
                counts[value] += count
        return counts

    @property
    def loss_rate(self) -> float:
        """Missing calls, out of those that should have a span."""
        lost = sum(self.groups[group] for group in self.missing)
        return lost / max(1, lost + self.calls["matched"] + self.calls["unconfirmed"])

    def as_json(self) -> dict[str, Any]:
        return {
            "runs": self.verdicts.total(),
            "verdicts": self.verdicts,
            "tool_calls": self.calls,
            "loss_rate": self.loss_rate,
            "findings": self.groups.total(),
            "severities": dict.fromkeys(SEVERITIES, 0) | self.by("severity"),
            "kinds": self.by("kind"),
            "causes": self.by("cause"),
            "coverage": {name: self.services[name].as_json() for name in sorted(self.services)},
            "rows": [structs.asdict(row) for row in self.rows()],
            "groups": [group._asdict() | {"count": n} for group, n in self.worst_groups()],
        }
