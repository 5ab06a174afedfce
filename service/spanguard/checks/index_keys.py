"""The entries of the cross-trace index, by which a call is joined to a span in another trace.

A trace enters its unmatched tool spans under every key that a run might look for. The run that
finds one enters a claim, so that the fault is reported once. Whoever looked under a key is judged
again when its entries change, which makes the result independent of the order of arrival.
"""

from collections.abc import Iterable
from typing import Final

from msgspec import Struct

from spanguard.model.spans import AGENT, MODEL, SpanSummary

# A span is filed under its start in buckets of each of these sizes, as powers of two in
# nanoseconds: from a quarter of a second to over an hour. A search uses the smallest that suits.
_BUCKET_SIZES: Final = (28, 33, 38, 42)
_MAX_BUCKETS: Final = 4

# What a service may have shown: an agent or a tool span, a model or tool span that is a root, and a
# model span. These are part of the spool's format.
INSTRUMENTED: Final = b"s"
LONE_SPANS: Final = b"o"
MODEL_SPANS: Final = b"m"


class UnmatchedToolSpan(Struct, frozen=True, array_like=True, gc=False, tag=0):
    """A tool span that no run in its own trace accounts for."""

    trace_id: bytes
    span_id: bytes
    call_id: str
    tool: str
    start: int
    end: int
    # Whether other spans of its trace, and so its links, may have gone to another replica.
    unsure: bool = False


class Claim(Struct, frozen=True, array_like=True, gc=False, tag=1):
    """Says that a run has found an unmatched tool span."""

    trace_id: bytes
    agent: str
    # "matched" if all is well, "detached" if the run reports it, "orphaned" if the span should.
    outcome: str


class TracePart(Struct, frozen=True, array_like=True, gc=False, tag=2):
    """Says that a replica has some of a trace's spans."""

    replica: int


class LinkTarget(Struct, frozen=True, array_like=True, gc=False, tag=3):
    """The trace that a tool span in a trace of its own links to."""

    trace_id: bytes
    span: UnmatchedToolSpan


class LoneModelSpan(Struct, frozen=True, array_like=True, gc=False, tag=4):
    """A model span that is the root of its trace."""

    trace_id: bytes
    span_id: bytes
    start: int
    end: int
    conversation: str


IndexEntry = UnmatchedToolSpan | Claim | TracePart | LinkTarget | LoneModelSpan
KeyedEntry = tuple[bytes, IndexEntry]
Shown = tuple[str, bytes]


def shown_by(spans: Iterable[SpanSummary]) -> set[Shown]:
    shown = set()
    for span in spans:
        if (role := span.role) >= AGENT:
            shown.add((span.origin.service, MODEL_SPANS if role == MODEL else INSTRUMENTED))
            if not span.parent and role != AGENT:
                # No service has the empty name, which stands for any.
                shown |= {(span.origin.service, LONE_SPANS), ("", LONE_SPANS)}
    return shown


def unlistable_tool(tool: str) -> bytes:
    """What a service has shown if a run with a manifest had a span of this tool beyond it."""
    return b"r%b\0" % tool.encode()


def by_call(call_id: str) -> bytes:
    return b"i" + call_id.encode()


def asking_for(call_id: str) -> bytes:
    return b"m" + call_id.encode()


def in_trace(trace_id: bytes) -> bytes:
    return b"t" + trace_id


def linking_to(trace_id: bytes) -> bytes:
    return b"l" + trace_id


def link_targets(tool: str) -> bytes:
    return b"k" + tool.encode()


def parts_of(trace_id: bytes) -> bytes:
    return b"r" + trace_id


def _bucket(process: bytes, size: int, number: int, models: bool) -> bytes:
    return b"%b%b%d.%d" % (b"n" if models else b"p", process, size, number)


def at(process: bytes, time: int, *, models: bool = False) -> list[bytes]:
    return [_bucket(process, size, time >> size, models) for size in _BUCKET_SIZES]


def during(process: bytes, start: int, end: int, *, models: bool = False) -> list[bytes]:
    for size in _BUCKET_SIZES:
        if (end >> size) - (start >> size) < _MAX_BUCKETS:
            break
    numbers = range(start >> size, (end >> size) + 1)[:_MAX_BUCKETS]
    return [_bucket(process, size, number, models) for number in numbers]


def claims_on(trace_id: bytes, span_id: bytes = b"") -> bytes:
    """Without a span id: a link into the trace, which accounts for all of its tool spans."""
    return b"c" + trace_id + span_id
