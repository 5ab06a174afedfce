"""Users' rules: mutes, exemptions and severities."""

import math
from datetime import UTC, date, datetime, time
from fnmatch import fnmatchcase
from typing import Any, Literal

from msgspec import Struct

from spanguard.model.kinds import KINDS
from spanguard.model.owners import Who


class Rule(Struct, frozen=True, forbid_unknown_fields=True):
    """It applies where each pattern matches. With a `reason` and no other action, it is a mute."""

    service: str = "*"
    exempt_tools: tuple[str, ...] = ()
    severity: dict[str, Literal["error", "warning", "info", "off"] | bool] = {}
    agent: str = "*"
    environment: str = "*"
    namespace: str = "*"
    tenant: str = "*"
    tool: str = "*"
    kind: str = "*"
    reason: str = ""
    # A date, through whose end in UTC it applies, or a time.
    until: Any = None

    def __post_init__(self) -> None:
        if any(value is True for value in self.severity.values()):
            raise ValueError("a severity is error, warning, info or off")
        unknown = sorted(self.severity.keys() - KINDS.keys())
        if unknown := unknown or [self.kind] * (not any(fnmatchcase(k, self.kind) for k in KINDS)):
            raise ValueError(f"unknown kind {unknown[0]!r}; the kinds are {', '.join(KINDS)}")
        narrowed = self.agent, self.environment, self.namespace, self.tenant, self.tool, self.kind
        if not (self.reason or self.exempt_tools or self.severity) and set(narrowed) != {"*"}:
            raise ValueError("a mute needs a `reason`")
        if math.isnan(self.ends_at):
            raise ValueError("`until` must be a date such as 2027-03-31, or a time")

    @property
    def is_mute(self) -> bool:
        return bool(self.reason) and not (self.exempt_tools or self.severity)

    @property
    def ends_at(self) -> float:
        """In seconds since the epoch."""
        if self.until is None:
            return math.inf
        try:
            end = datetime.fromisoformat(written := str(self.until))
        except ValueError:
            return math.nan
        if len(written) <= len(str(date.max)):
            end = datetime.combine(end, time.max)
        return end.replace(tzinfo=end.tzinfo or UTC).timestamp()

    def applies(self, who: Who, kind: str, tool: str) -> bool:
        patterns = self.service, self.agent, self.environment, self.namespace, self.tenant
        return all(map(fnmatchcase, (kind, tool, *who), (self.kind, self.tool, *patterns)))
