"""What users can tune about the checks."""

from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct

from spanguard.model.kinds import KINDS

MS = 1_000_000


class Rule(Struct, frozen=True, forbid_unknown_fields=True):
    """Exemptions and severities for the services that match a pattern."""

    service: str = "*"
    exempt_tools: tuple[str, ...] = ()
    severity: dict[str, Literal["error", "warning", "info", "off"] | bool] = {}

    def __post_init__(self) -> None:
        if any(value is True for value in self.severity.values()):
            raise ValueError("a severity is error, warning, info or off")
        if unknown := sorted(self.severity.keys() - KINDS.keys()):
            raise ValueError(f"unknown kind {unknown[0]!r}; the kinds are {', '.join(KINDS)}")


class Description(Struct, frozen=True, forbid_unknown_fields=True):
    """In-house spans. Each field but `roles` is an attribute's key."""

    role: str
    # What the values of `role` mean.
    roles: dict[str, Literal["agent", "step", "model", "tool"]]
    agent: str = ""
    tool: str = ""
    call_id: str = ""
    input: str = ""
    output: str = ""
    finish_reason: str = ""
    input_tokens: str = ""
    output_tokens: str = ""


class Policy(Struct, frozen=True):
    """Times are in nanoseconds."""

    early_tolerance: int = 2 * MS
    late_tolerance: int = 10 * MS
    clock_skew: int = 250 * MS
    min_tool_time: int = 10 * MS
    baseline_decides: bool = False
    rules: tuple[Rule, ...] = ()
    dialects: tuple[Description, ...] = ()

    def exempts(self, service: str, tool: str) -> bool:
        return any(
            fnmatchcase(service, rule.service) and fnmatchcase(tool, pattern)
            for rule in self.rules
            for pattern in rule.exempt_tools
        )

    def severity(self, service: str, kind: str, default: str) -> str:
        """Return the severity, or "off". The last rule that speaks wins."""
        for rule in reversed(self.rules):
            if kind in rule.severity and fnmatchcase(service, rule.service):
                # YAML reads a bare `off` as false.
                return str(rule.severity[kind] or "off")
        return default
