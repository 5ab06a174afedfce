"""What traces tell each other, so that a call can be joined to a span in another trace.

A trace posts its stray tool spans under every key that a run might look for. The run that finds
one posts a claim, so that the fault is reported once. Whoever looked under a key is judged again
when something is posted there; that makes the result independent of the order of arrival.
"""

import re
from functools import lru_cache
from typing import Final

from msgspec import Struct

# A stray is filed under its start in buckets of each of these sizes, as powers of two in
# nanoseconds: from a quarter of a second to over an hour. A search uses the smallest that suits.
_BUCKET_SIZES: Final = (28, 33, 38, 42)
_MAX_BUCKETS: Final = 4

_UUID: Final = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|^[0-9a-f]{32}$", re.I)
_RANDOM_TAIL: Final = re.compile(
    r"(?:^|[_:.-])(?:[^\W_]{16,}|(?=\d*[a-z])(?=[a-z]*\d)[^\W_]{8,})$", re.I
)
_NOT_A_LETTER: Final = re.compile(r"[\W_]+")
_PROVIDER_PREFIX: Final = re.compile(r"(?:call|toolu|tooluse|fc|adk|chatcmpl-tool)[_-]\w")


class Stray(Struct, frozen=True, array_like=True, gc=False, tag=0):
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
    """A run's word on a stray."""

    trace_id: bytes
    agent: str
    # "matched" if all is well, "detached" if the run reports it, "orphaned" if the stray should.
    outcome: str


class Part(Struct, frozen=True, array_like=True, gc=False, tag=2):
    """A replica's word that it has some of a trace's spans."""

    replica: int


Entry = Stray | Claim | Part
Post = tuple[bytes, Entry]

# Watched by a trace that is to be judged again once the other replicas have answered.
ANSWERS: Final = b"a"


@lru_cache(maxsize=1024)
def is_unique(call_id: str) -> bool:
    """Whether an id looks random, unlike `search:0`, `call_1` or a tool's name."""
    return bool(_RANDOM_TAIL.search(call_id) or _UUID.search(call_id))


def is_from_a_model(call_id: str) -> bool:
    """Whether a provider issued an id. Applications that call a tool themselves use UUIDs."""
    return bool(
        _PROVIDER_PREFIX.match(call_id) or (is_unique(call_id) and not _UUID.search(call_id))
    )


def are_different(one: str, other: str) -> bool:
    """Whether two ids of the same make name different calls. Invented ids are of another make."""
    if is_unique(one) and is_unique(other):
        return one != other and one[:4] == other[:4]
    return (
        one != other and bool(one) and one.rstrip("0123456789") == other.rstrip("0123456789") != ""
    )


def same_name(asked: str, recorded: str) -> bool:
    """Frameworks respell and prefix names: `Ask coworker`, `ask_coworker`, `crew-ask_coworker`."""
    if asked == recorded or not recorded:
        return True
    one, other = (_NOT_A_LETTER.sub("", name).lower() for name in (asked, recorded))
    return bool(one and other) and (one.endswith(other) or other.endswith(one))


def by_call(call_id: str) -> bytes:
    return b"i" + call_id.encode()


def in_trace(trace_id: bytes) -> bytes:
    return b"t" + trace_id


def belonging_to(trace_id: bytes) -> bytes:
    """Strays that link to a trace."""
    return b"l" + trace_id


def parts_of(trace_id: bytes) -> bytes:
    return b"r" + trace_id


def _bucket(process: bytes, size: int, number: int) -> bytes:
    return b"p%b%d.%d" % (process, size, number)


def at(process: bytes, time: int) -> list[bytes]:
    return [_bucket(process, size, time >> size) for size in _BUCKET_SIZES]


def during(process: bytes, start: int, end: int) -> list[bytes]:
    for size in _BUCKET_SIZES:
        if (end >> size) - (start >> size) < _MAX_BUCKETS:
            break
    numbers = range(start >> size, (end >> size) + 1)[:_MAX_BUCKETS]
    return [_bucket(process, size, number) for number in numbers]


def claims_on(trace_id: bytes, span_id: bytes = b"") -> bytes:
    """Without a span id: a link into the trace, which vouches for all of its tool spans."""
    return b"c" + trace_id + span_id


def is_shared(key: bytes) -> bool:
    """Whether posts are made under a key. The others stand for what each replica knows itself."""
    return key[:1] not in b"abs"


def service_shown(service: str) -> bytes:
    return b"s" + service.encode()


def baseline_ready(service: str, agent: str) -> bytes:
    return b"b" + f"{service}\0{agent}".encode()
