"""Totals for `check`, and which checks could run for each service."""

from collections import Counter
from typing import Any

from spanguard.checks.catalogue import OUTCOMES, REASONS
from spanguard.checks.report import Report


class Coverage:
    def __init__(self) -> None:
        self.runs = 0
        self.with_messages = 0
        self.with_turns = 0
        self.with_tokens = 0
        self.with_instance = 0
        self.reasons: Counter[str] = Counter()

    def advice(self) -> list[str]:
        lines = [f"{reason} in {n}: {REASONS[reason]}" for reason, n in self.reasons.most_common()]
        if self.with_instance < self.runs:
            lines.append("Set service.instance.id, so that spans without call ids can be joined.")
        return lines

    def as_json(self) -> dict[str, Any]:
        return {
            "runs": self.runs,
            "checked": {
                "structure": self.runs,
                "calls": self.with_messages,
                "turns": self.with_turns,
                "usage": self.with_tokens,
            },
            "inconclusive": dict(self.reasons),
            "advice": self.advice(),
        }


class Summary:
    def __init__(self) -> None:
        self.verdicts = Counter({"ok": 0, "violated": 0, "inconclusive": 0})
        self.calls = Counter(dict.fromkeys(OUTCOMES, 0))
        self.severities = Counter({"error": 0, "warning": 0, "info": 0})
        self.kinds: Counter[str] = Counter()
        self.services: dict[str, Coverage] = {}

    def add(self, report: Report) -> None:
        for finding in report.findings:
            self.severities[finding.severity] += 1
            self.kinds[finding.kind] += 1
        for verdict in report.verdicts:
            self.verdicts[verdict.name] += 1
            for outcome in OUTCOMES:
                self.calls[outcome] += getattr(verdict, outcome)
            coverage = self.services.setdefault(verdict.service, Coverage())
            coverage.runs += 1
            coverage.with_messages += not verdict.reason
            coverage.with_turns += verdict.turns > 0
            coverage.with_tokens += verdict.turns > 0 and verdict.span.tokens_in > 0
            coverage.with_instance += bool(verdict.span.origin.instance)
            if verdict.reason:
                coverage.reasons[verdict.reason] += 1

    def as_json(self) -> dict[str, Any]:
        return {
            "runs": self.verdicts.total(),
            "verdicts": self.verdicts,
            "tool_calls": self.calls,
            "findings": self.severities.total(),
            "severities": self.severities,
            "kinds": self.kinds,
            "coverage": {name: self.services[name].as_json() for name in sorted(self.services)},
        }
