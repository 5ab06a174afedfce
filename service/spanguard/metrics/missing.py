"""The calls that the loss alerts count, and the few ids that their notifications quote."""

import re
from typing import Final

from msgspec import Struct

from spanguard.model.findings import Finding
from spanguard.model.kinds import DETACHED, LOST, MODEL_LOST, ORPHANED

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


def is_missing_call(finding: Finding) -> bool:
    """Whether a finding is an error about a call whose span is not under its run."""
    if finding.severity != "error":
        return False
    # With content off no call is declared, so a detached span is reported from its own side.
    if finding.kind == ORPHANED.name:
        return bool(finding.evidence["rule"] == "coincides_with_turn")
    return finding.kind in (LOST.name, DETACHED.name, MODEL_LOST.name)


class Sample(Struct):
    """One agent's latest missing calls that are still open, oldest first."""

    # The call id and the time it was raised, by finding id.
    recent: dict[str, tuple[str, float]] = {}
    shown: list[str] = []
    refreshed_at: float = 0.0

    def add(self, finding: Finding, wall_time: float) -> None:
        if finding.call_id:
            call_id = _NOT_PLAIN.sub("?", finding.call_id[:MAX_ID_LENGTH])
            self.recent[finding.id] = call_id, wall_time
        if len(self.recent) > _KEPT:
            del self.recent[next(key for key in self.recent if key not in self.shown)]

    def remove(self, finding: Finding) -> None:
        self.recent.pop(finding.id, None)

    def call_ids(self, wall_time: float) -> list[str]:
        """Return the ids to expose now, refreshing the choice if that is due."""
        oldest = wall_time - RECENT_SECONDS
        self.recent = {key: entry for key, entry in self.recent.items() if entry[1] > oldest}
        if self.recent and abs(wall_time - self.refreshed_at) >= REFRESH_SECONDS:
            self.shown, self.refreshed_at = list(self.recent)[-SAMPLE_SIZE:], wall_time
        return [self.recent[key][0] for key in self.shown if key in self.recent]
