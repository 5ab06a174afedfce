"""What is remembered of a GenAI trace. The field order is a stored format."""

from operator import attrgetter

import msgspec
from msgspec import Struct

from spanguard.checks.report import Finding
from spanguard.facts.model import Fact, Note


class Dossier(Struct, array_like=True, gc=False):
    # When it was last judged, or first seen.
    examined: float
    # When its latest span arrived.
    last: float
    # Spans of runs that started up to this timestamp may be missing through the hop's own fault.
    gap_until: int = -1
    # Whether spans with this trace id may have left before, unremembered.
    seen_before: bool = False
    # Whether it has left whole. Any further span is late.
    left: bool = False
    facts: dict[bytes, Fact] = {}
    notes: dict[str, Note] = {}
    # The open findings, and since when each absence that is not yet a finding has been waited on.
    raised: dict[str, Finding] = {}
    doubts: dict[str, float] = {}
    # The runs whose verdict has been counted.
    counted: set[bytes] = set()
    # Whether another replica is known to have part of the trace.
    split: bool = False

    def earliest_end(self) -> int:
        return min(map(_end, self.facts.values()), default=0)

    def latest_end(self) -> int:
        return max(map(_end, self.facts.values()), default=0)

    def drop_older_half(self) -> None:
        ordered = sorted(self.facts.values(), key=_end)
        half = len(ordered) // 2
        self.gap_until = max(self.gap_until, ordered[half].end)
        self.facts = {fact.id: fact for fact in ordered[half:]}
        self.counted &= self.facts.keys()


_end = attrgetter("end")
encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Dossier).decode
