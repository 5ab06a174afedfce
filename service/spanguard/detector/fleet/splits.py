"""What a trace adds to its subscription in a fleet, in case another replica has a part of it."""

from itertools import islice
from typing import Final

from msgspec import structs

from spanguard.checks import index_keys
from spanguard.checks.context import Report
from spanguard.checks.index_keys import Claim, TracePart, UnmatchedToolSpan
from spanguard.detector.lookups import TraceLookups
from spanguard.detector.state import TraceState
from spanguard.dialects.parsing.calls import is_unique
from spanguard.model.spans import BACKFILLED

_MAX_CLAIMS: Final = 256


def is_backfill(state: TraceState) -> bool:
    """Any replica may backfill. That splits nothing, and the store has resolved the finding."""
    return bool(state.spans) and all(span.traits & BACKFILLED for span in state.spans.values())


def extend(state: TraceState, report: Report, lookups: TraceLookups, replica: int) -> None:
    trace_id = lookups.trace_id
    undecided = state.split or report.unfinished or not report.whole
    if undecided or report.findings or report.entries:
        lookups.keys += index_keys.parts_of(trace_id), index_keys.in_trace(trace_id)
    if state.split or (state.seen_before and not report.whole):
        # The link that makes a tool span healthy may be on a span that went elsewhere.
        report.entries = [
            (key, structs.replace(e, unsure=True) if isinstance(e, UnmatchedToolSpan) else e)
            for key, e in report.entries
        ]
    if state.split:
        # No replica can tell whether a split run's call was healthy, so its span is no orphan.
        outputs = (span.output for span in reversed(state.spans.values()) if span.output)
        ids = (call.id for output in outputs for call in output.calls if is_unique(call.id))
        for key in map(index_keys.by_call, islice(ids, _MAX_CLAIMS)):
            for span in lookups.entries(key):
                if isinstance(span, UnmatchedToolSpan) and span.trace_id != trace_id:
                    claim = Claim(trace_id, "", "matched")
                    report.entries.append(
                        (index_keys.claims_on(span.trace_id, span.span_id), claim)
                    )
    if undecided or any(isinstance(entry, UnmatchedToolSpan) for _, entry in report.entries):
        report.entries.append((index_keys.parts_of(trace_id), TracePart(replica)))
