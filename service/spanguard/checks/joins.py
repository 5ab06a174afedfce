"""What traces tell each other, so that a call can be joined to a span in another trace.

A trace posts its stray tool spans under every key that a run might look for. The run that finds
one posts a claim, so that the fault is reported once. Whoever looked under a key is judged again
when something is posted there; that makes the result independent of the order of arrival.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Final

from msgspec import Struct

# Times are filed in buckets of 2**33 ns, about 8.6 s.
_BUCKET_SHIFT: Final = 33
_MAX_BUCKETS: Final = 64

_UUID: Final = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)
_RANDOM_TAIL: Final = re.compile(
    r"(?:^|[_:.-])(?:[^\W_]{16,}|(?=\d*[a-z])(?=[a-z]*\d)[^\W_]{8,})$", re.I
)
_PROVIDER_PREFIX: Final = re.compile(r"(?:call|toolu|tooluse|fc|adk|chatcmpl-tool)[_-]\w")


class Stray(Struct, frozen=True, array_like=True, gc=False, tag=0):
    """A tool span that no run in its own trace accounts for."""

    trace_id: bytes
    span_id: bytes
    call_id: str
    tool: str
    start: int
    end: int


class Claim(Struct, frozen=True, array_like=True, gc=False, tag=1):
    """A run's word on a stray."""

    trace_id: bytes
    agent: str
    # "matched" if all is well, "detached" if the run reports it, "orphaned" if the stray should.
    outcome: str


Entry = Stray | Claim
Post = tuple[bytes, Entry]


@lru_cache(maxsize=1024)
def is_unique(call_id: str) -> bool:
    """Whether an id looks random, unlike `search:0`, `call_1` or a tool's name."""
    return bool(_RANDOM_TAIL.search(call_id) or _UUID.search(call_id))


def is_from_a_model(call_id: str) -> bool:
    """Whether a provider issued an id. Applications that call a tool themselves use UUIDs."""
    return bool(
        _PROVIDER_PREFIX.match(call_id) or (is_unique(call_id) and not _UUID.search(call_id))
    )


def by_call(call_id: str) -> bytes:
    return b"i" + call_id.encode()


def in_trace(trace_id: bytes) -> bytes:
    return b"t" + trace_id


def belonging_to(trace_id: bytes) -> bytes:
    """Strays that link to a trace, or that are part of it but reached another replica."""
    return b"l" + trace_id


def by_time(process: bytes, start: int, end: int) -> Iterator[bytes]:
    first = max(start, 0) >> _BUCKET_SHIFT
    for bucket in range(first, min(end >> _BUCKET_SHIFT, first + _MAX_BUCKETS) + 1):
        yield b"p%b%d" % (process, bucket)


def claims_on(trace_id: bytes, span_id: bytes = b"") -> bytes:
    """Without a span id: a link into the trace, which vouches for all of its tool spans."""
    return b"c" + trace_id + span_id


def service_shown(service: str) -> bytes:
    return b"s" + service.encode()


def baseline_ready(service: str, agent: str) -> bytes:
    return b"b" + f"{service}\0{agent}".encode()
