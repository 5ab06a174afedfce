"""Groups spans by trace, judges their runs, and says when each span may leave. It does no I/O.

These names are all that a driver may use; `core.Detector` describes the interface.
"""

from spanguard.checks.index_keys import IndexEntry
from spanguard.checks.matching import uncovered_calls
from spanguard.detector.core import Detector, MemoryPages
from spanguard.detector.events import Decisions, Release, SpanGroup
from spanguard.detector.fleet.messages import SyncMessage, SyncReply, SyncRequest
from spanguard.detector.gaps import GAP_CAUSES, Gap
from spanguard.detector.state_store import StatePage
from spanguard.detector.window import Waits

__all__ = [
    "GAP_CAUSES",
    "Decisions",
    "Detector",
    "Gap",
    "IndexEntry",
    "MemoryPages",
    "Release",
    "SpanGroup",
    "StatePage",
    "SyncMessage",
    "SyncReply",
    "SyncRequest",
    "Waits",
    "uncovered_calls",
]
