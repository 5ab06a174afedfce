"""What is remembered of a GenAI trace, or of a run that has been archived from a long one.

A trace's key is its id followed by its tenant. The keys of its archive go on with a NUL, which no
tenant's name can hold.
"""

from operator import attrgetter

from msgspec import Struct

from spanguard.model.findings import Finding
from spanguard.model.spans import LogEvidence, SpanSummary

_end = attrgetter("end")


class TraceState(Struct, array_like=True, gc=False):
    # When it was first seen, when it was last judged, and when its latest span arrived.
    first: float
    judged: float
    last: float
    # Whether spans with this trace id may have left before, unremembered.
    seen_before: bool = False
    spans: dict[bytes, SpanSummary] = {}
    logs: dict[str, LogEvidence] = {}
    # The open findings, and since when each absence that is not yet a finding has been waited on.
    raised: dict[str, Finding] = {}
    pending_findings: dict[str, float] = {}
    # The runs that have been counted, each with its agent, verdict and reason.
    counted: dict[bytes, tuple[str, str, str]] = {}
    # Whether it has left whole. Any further span is late.
    left: bool = False
    # Its own ingest gap: runs that started up to this timestamp may lack spans.
    gap_until: int = -1
    gap_cause: str = ""
    held_back: bool = False
    # How `PartialTraces` has counted it: with its run's span, or so far without.
    surveyed: bool = False
    is_headless: bool = False
    # Whether another replica is known to have part of the trace.
    split: bool = False
    # See `archive`: how many records there are, which are to be loaded, and the stand-ins.
    archived: int = 0
    wanted: tuple[bytes, ...] = ()
    stand_ins: tuple[bytes, ...] = ()
    # In a record of the archive, the key of the one before it that has the same parent.
    previous: bytes = b""

    def earliest_end(self) -> int:
        return min(map(_end, self.spans.values()), default=0)

    def latest_end(self) -> int:
        return max(map(_end, self.spans.values()), default=0)

    def drop_older_half(self) -> int:
        """Return the end of the earliest span that is kept."""
        kept = sorted(self.spans.values(), key=_end)[len(self.spans) // 2 :]
        self.spans = {span.id: span for span in kept}
        self.counted = {run: said for run, said in self.counted.items() if run in self.spans}
        return kept[0].end


def trace_key(key: bytes) -> bytes:
    return key[:16] + key[16:].partition(b"\0")[0]


def tenant_in(key: bytes) -> str:
    return key[16:].partition(b"\0")[0].decode()
