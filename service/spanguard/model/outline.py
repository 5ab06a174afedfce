"""What is kept of a trace, so that a finding can be drawn in it."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from msgspec import Struct

from spanguard.model.findings import Finding
from spanguard.model.spans import BACKFILLED, OTHER, ROLE_NAMES, SpanSummary

MAX_OUTLINE: Final = 200
# In a longer trace, so many findings share an outline.
_SHARED_BY: Final = 6
_MAX_ANCESTORS: Final = 8


class SpanOutline(Struct, array_like=True, gc=False):
    """One span. It is part of the store's format."""

    id: bytes
    parent: bytes
    name: str
    role: str
    start: int
    end: int
    label: str
    call_id: str
    backfilled: bool = False

    def as_json(self) -> dict[str, object]:
        return {
            "span_id": self.id.hex(),
            "parent_span_id": self.parent.hex() or None,
            "name": self.name,
            "role": self.role,
            "start_unix_nano": str(self.start),
            "end_unix_nano": str(self.end),
            "label": self.label or None,
            "call_id": self.call_id or None,
            "backfilled": self.backfilled,
        }


class Outline(NamedTuple):
    findings: Sequence[Finding]
    spans: list[SpanOutline]


def _outlined(span: SpanSummary) -> SpanOutline:
    place = span.id, span.parent, span.name, ROLE_NAMES[span.role], span.start, span.end
    return SpanOutline(*place, span.label, span.call_id, bool(span.traits & BACKFILLED))


def outlines(spans: dict[bytes, SpanSummary], findings: Sequence[Finding]) -> Iterator[Outline]:
    """Yield each finding once, with the spans nearest to it."""
    if len(spans) <= MAX_OUTLINE:
        yield Outline(findings, [*map(_outlined, spans.values())])
        return
    ordered = sorted(spans.values(), key=lambda span: span.start)
    pools = ordered, [span for span in ordered if span.role != OTHER]
    for start in range(0, len(findings), _SHARED_BY):
        some, shown = findings[start : start + _SHARED_BY], {}
        reach = (MAX_OUTLINE // len(some) - _MAX_ANCESTORS) // 4
        for finding in some:
            span_id = bytes.fromhex(finding.span_id)
            when = finding.gap[0] or (spans[span_id].start if span_id in spans else 0)
            for _ in range(_MAX_ANCESTORS):
                if span := spans.get(span_id):
                    shown[span_id], span_id = span, span.parent
            for pool in pools:
                at = bisect_left(pool, when, key=lambda span: span.start)
                shown |= {span.id: span for span in pool[max(0, at - reach) : at + reach]}
        yield Outline(some, [*map(_outlined, shown.values())])
