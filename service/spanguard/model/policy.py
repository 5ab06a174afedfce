"""What users can tune about the checks."""

from fnmatch import fnmatchcase
from typing import Final, Literal

from msgspec import Struct

from spanguard.model.kinds import DETACHED, KINDS, LOST, ORPHANED, UNCONFIRMED
from spanguard.model.owners import Who
from spanguard.model.rules import Rule

MS = 1_000_000
# In place of the severity of a finding that a rule hides. It is counted, and never shown.
ACCEPTED: Final = "accepted"
_EXEMPTED: Final = (LOST.name, DETACHED.name, ORPHANED.name, UNCONFIRMED.name)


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
    # Resource attributes that say who owns a service.
    owner_attributes: tuple[str, ...] = ()

    def exempts(self, who: Who, tool: str) -> bool:
        return any(
            fnmatchcase(tool, pattern) and rule.applies(who, LOST.name, tool)
            for rule in self.rules
            for pattern in rule.exempt_tools
        )

    def severity(self, who: Who, kind: str, tool: str = "", default: str = "") -> str:
        """Return the severity, `ACCEPTED` or "off". A mute wins, and else the last rule."""
        severity = default or KINDS[kind].severity
        for rule in self.rules:
            if rule.is_mute and rule.applies(who, kind, tool):
                return ACCEPTED
            if kind in rule.severity and rule.applies(who, kind, tool):
                # YAML reads a bare `off` as false. A rule raises nothing that is in doubt.
                chosen = str(rule.severity[kind] or "off")
                severity = default if default and chosen != "off" else chosen
        return ACCEPTED if severity == "off" and KINDS[kind].severity == "error" else severity

    def hides(self, who: Who, kind: str, tool: str) -> bool:
        is_exempt = kind in _EXEMPTED and self.exempts(who, tool)
        return is_exempt or self.severity(who, kind, tool) in (ACCEPTED, "off")
