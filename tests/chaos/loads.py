"""The traffic. All of it is healthy, except for spans whose parent is never sent."""

import random
import time
from collections.abc import Callable, Iterator
from functools import cache

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support import shapes
from tests.support.sink import spans_of
from tests.support.traffic import Replay, synthetic

# However a scenario goes wrong, its load ends by itself.
_MAX_SECONDS = 3600
_LAP = 2048


@cache
def _mixed(spans_per_request: int, prompt_bytes: int, agent_share: float) -> Replay:
    return Replay(
        synthetic(
            max(_LAP, spans_per_request),
            spans_per_request=spans_per_request,
            prompt_bytes=prompt_bytes,
            agent_share=agent_share,
        )
    )


def mixed(
    rng: random.Random,
    going: Callable[[], bool],
    spans_per_request: int = 256,
    prompt_bytes: int = 1000,
    agent_share: float = 0.2,
) -> Iterator[bytes]:
    """Web traces and agent runs that straddle requests, in whole laps while `going()`."""
    replay = _mixed(spans_per_request, prompt_bytes, agent_share)
    end = time.monotonic() + _MAX_SECONDS
    while going() and time.monotonic() < end:
        yield from replay.bodies(1, rng.getrandbits(64))


def lasting(seconds: float) -> Callable[[], bool]:
    end = time.monotonic() + seconds
    return lambda: time.monotonic() < end


def one_span_traces(
    rng: random.Random, count: int, *, genai: bool, parents: bool, each: int = 1000
) -> Iterator[bytes]:
    def shape() -> shapes.Shape:
        span = shapes.chat(0, 9, content=False) if genai else shapes.span("GET /", 0, 9)
        return shapes.missing(span) if parents else span

    body = shapes.request([sent for _ in range(each) for sent in shapes.trace(shape())])
    replay = Replay([ExportTraceServiceRequest.FromString(body)])
    for _ in range(count // each):
        yield from replay.bodies(1, rng.getrandbits(64))


def endless_trace(rng: random.Random, count: int, *, genai: bool) -> Iterator[bytes]:
    """One trace whose root never ends: turn after turn of an agent, or query after query."""
    trace_id, root, turns = rng.randbytes(16), rng.randbytes(8), 250
    origin = (time.time_ns() - shapes.EPOCH) // 10**6 - count * 10
    for first in range(0, count // 2, turns):
        spans = []
        for turn in range(first, first + turns):
            start, call, before = origin + turn * 20, f"call_{turn:024x}", f"call_{turn - 1:024x}"
            if genai:
                asks = shapes.chat(start, start + 4, calls=[call], gets=[before] if turn else [])
                spans += asks, shapes.tool(start + 5, start + 19, call)
            else:
                query = {"db.query.text": "SELECT status FROM orders WHERE id = $1" * 8}
                spans += (shapes.span("SELECT", start, start + 9, attributes=query) for _ in "ab")
        body = shapes.request(shapes.trace(*spans, trace_id=trace_id))
        request = ExportTraceServiceRequest.FromString(body)
        for span in spans_of(request):
            span.parent_span_id = root
        yield request.SerializeToString()
