"""Totals for `check`, and which checks could run for each service."""

from collections import Counter, defaultdict
from typing import Any

from spanguard.detector import Decisions
from spanguard.model.findings import Verdict
from spanguard.model.kinds import OUTCOMES
from spanguard.model.reasons import remedy


class Coverage:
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


class Summary:
    def __init__(self) -> None:
        self.verdicts = Counter({"ok": 0, "violated": 0, "inconclusive": 0})
        self.calls = Counter(dict.fromkeys(OUTCOMES, 0))
        self.severities = Counter({"error": 0, "warning": 0, "info": 0})
        self.kinds: Counter[str] = Counter()
        self.causes: Counter[str] = Counter()
        self.services: defaultdict[str, Coverage] = defaultdict(Coverage)

    def add(self, decisions: Decisions) -> None:
        for finding in decisions.raised:
            self.severities[finding.severity] += 1
            self.kinds[finding.kind] += 1
            self.causes.update([finding.cause] if finding.cause else [])
        for verdict in decisions.verdicts:
            self.verdicts[verdict.name] += 1
            for outcome in OUTCOMES:
                self.calls[outcome] += getattr(verdict, outcome)
            self.services[verdict.service].add(verdict)

    def as_json(self) -> dict[str, Any]:
        return {
            "runs": self.verdicts.total(),
            "verdicts": self.verdicts,
            "tool_calls": self.calls,
            "findings": self.severities.total(),
            "severities": self.severities,
            "kinds": self.kinds,
            "causes": self.causes,
            "coverage": {name: self.services[name].as_json() for name in sorted(self.services)},
        }
