"""The calls that the loss alerts count, and the few ids that their notifications quote."""

import re
from collections import Counter
from functools import lru_cache
from typing import Final, NamedTuple
from urllib.parse import urlencode

from msgspec import Struct

from spanguard.model.causes import NO_TOOL_SPANS, SPLIT_ROUTING, UNKNOWN, advice
from spanguard.model.findings import Finding, is_missing_call
from spanguard.model.owners import NONE

SAMPLE_SIZE: Final = 5
MAX_ID_LENGTH: Final = 96
# Each change of the sample is a new series. Between refreshes it can only shrink, which bounds
# an agent to SAMPLE_SIZE series per refresh.
REFRESH_SECONDS: Final = 180
# No loss alert fires without a missing call this recent.
RECENT_SECONDS: Final = 6 * 3600
# More are kept than shown, to take the place of those that are resolved.
_KEPT: Final = 4 * SAMPLE_SIZE
# Notifications become Markdown, HTML and shell arguments in tools that we do not control.
_NOT_PLAIN: Final = re.compile(r"[^\w.:=+-]", re.ASCII)


def _plain(text: str) -> str:
    return _NOT_PLAIN.sub("?", text[:MAX_ID_LENGTH])


_query = lru_cache(maxsize=1024)(urlencode)


def _filters(finding: Finding) -> str:
    names = "service", "agent", "environment", "namespace", "tenant", "kind", "tool"
    named = [(name, getattr(finding, name) or NONE) for name in (*names, "service_version")]
    owners = [*map("=".join, finding.owner.items())] or [NONE]
    return _query((*named, *(("owner", owner) for owner in owners)))


def can_page(finding: Finding) -> bool:
    """A pipeline that splits traces, and an agent that traces no tools, get a ticket instead."""
    is_ticket = finding.cause == SPLIT_ROUTING.name or NO_TOOL_SPANS in finding.evidence
    return is_missing_call(finding) and not is_ticket


class Fault(NamedTuple):
    kind: str
    cause: str
    fixed_by: str
    tool: str
    service_version: str
    # The query that lists its findings.
    filters: str


class Sample(Struct):
    """One agent's latest missing calls that are still open, oldest first."""

    # The call id and the time it was raised, by finding id.
    recent: dict[str, tuple[str, float]] = {}
    shown: list[str] = []
    refreshed_at: float = 0.0
    # The kind, cause, tool and version of the latest, with or without a call id.
    faults: dict[str, tuple[Fault, float]] = {}

    def add(self, finding: Finding, wall_time: float) -> None:
        cause = advice(finding.kind, finding.cause)
        tool, version = (_plain(text or "") for text in (finding.tool, finding.service_version))
        fault = Fault(finding.kind, cause.name, cause.fixed_by, tool, version, _filters(finding))
        self.faults[finding.id] = fault, wall_time
        if len(self.faults) > _KEPT:
            del self.faults[next(iter(self.faults))]
        if finding.call_id:
            self.recent[finding.id] = _plain(finding.call_id), wall_time
        if len(self.recent) > _KEPT:
            del self.recent[next(key for key in self.recent if key not in self.shown)]

    def remove(self, finding: Finding) -> None:
        self.recent.pop(finding.id, None)
        self.faults.pop(finding.id, None)

    def leading_fault(self, wall_time: float) -> tuple[Fault, int] | None:
        """Return the commonest recent fault and its count. A known cause explains those before."""
        recent = [fault for fault, at in self.faults.values() if at > wall_time - RECENT_SECONDS]
        known = {f._replace(cause=UNKNOWN.name, fixed_by=""): f for f in recent if f.fixed_by}
        counts = Counter(known.get(fault, fault) for fault in reversed(recent))
        return counts.most_common(1)[0] if counts else None

    def refresh(self, wall_time: float) -> None:
        """Choose the ids to expose anew, if that is due."""
        oldest = wall_time - RECENT_SECONDS
        self.recent = {key: entry for key, entry in self.recent.items() if entry[1] > oldest}
        if self.recent and abs(wall_time - self.refreshed_at) >= REFRESH_SECONDS:
            self.shown, self.refreshed_at = list(self.recent)[-SAMPLE_SIZE:], wall_time

    def shown_ids(self) -> list[str]:
        return [self.recent[key][0] for key in self.shown if key in self.recent]
