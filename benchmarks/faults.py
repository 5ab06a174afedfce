"""Derives test cases from a capture: healthy variations of it, and copies with one fault each."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from tests.support.captures import Capture

MS = 10**6
_CONTENT_ENDINGS = ("message", "messages", "prompt", "arguments", "result", "toolCalls", "content")
_CONTENT_KEY = re.compile(
    r"\w+\.value$|.*messages?\.|ai\.prompt|gcp\.vertex\.agent\.(llm|tool)_"
    r"|(traceloop\.entity|gen_ai\.task)\.(input|output)"
    r"|(langfuse\.\w+\.|genkit:|gen_ai\.workflow\.)(in|out)put|mlflow\.(span(In|Out)puts|chunk)"
    r"|(gen_ai\.completion|response|events|input|output|raw_input|request_data|metadata)$"
)


@dataclass
class Case:
    capture: Capture = field(repr=False)
    name: str
    # "healthy", "real-fault", or the fault that was planted.
    group: str
    requests: list[dict] = field(repr=False)
    # Whether it is healthy, and each call that ran has a span and is named elsewhere too.
    on_record: bool = False


class Copy:
    """A capture's requests, free to change."""

    def __init__(self, capture: Capture) -> None:
        self.requests = json.loads(json.dumps(capture.requests))

    def scopes(self) -> list[dict]:
        resources = [r for request in self.requests for r in request.get("resourceSpans", ())]
        return [scope for resource in resources for scope in resource.get("scopeSpans", ())]

    def spans(self) -> list[dict]:
        return [span for scope in self.scopes() for span in scope.get("spans", ())]

    def span(self, span_id: str) -> dict:
        return next(span for span in self.spans() if span["spanId"] == span_id)

    def times(self, trace_id: str, key: str) -> list[int]:
        return [int(span[key]) for span in self.spans() if span["traceId"] == trace_id]

    def names(self, call: dict) -> bool:
        return bool(call["id"]) and call["id"] in json.dumps(self.requests)

    def silence(self) -> "Copy":
        """Remove message content, as if its capture were off."""
        self.requests = [request for request in self.requests if "resourceLogs" not in request]
        for holder in [h for span in self.spans() for h in (span, *span.get("events", ()))]:
            holder["attributes"] = [
                a
                for a in holder.get("attributes", ())
                if not a["key"].endswith(_CONTENT_ENDINGS) and not _CONTENT_KEY.match(a["key"])
            ]
        return self

    def stall(self) -> "Copy":
        """Lengthen each pause of 1 to 20 ms by 150 ms, as on a busy host."""
        holders = [h for span in self.spans() for h in (span, *span.get("events", ()))]
        places = [(int(h[k]), k, h) for h in holders for k in h if k.endswith("UnixNano")]
        places.sort(key=lambda place: place[0])
        added, previous = 0, places[0][0]
        for time, key, holder in places:
            added += 150 * MS * (MS < time - previous < 20 * MS)
            holder[key], previous = str(time + added), time
        return self

    def lost(self, *span_ids: str) -> "Copy":
        for scope in self.scopes():
            scope["spans"] = [span for span in scope["spans"] if span["spanId"] not in span_ids]
        return self

    def detached(self, span_id: str) -> "Copy":
        family, spans = {span_id}, self.spans()
        while more := {s["spanId"] for s in spans if s.get("parentSpanId") in family} - family:
            family |= more
        for member in family:
            self.span(member)["traceId"] = span_id + span_id[::-1]
        self.span(span_id).pop("parentSpanId", None)
        return self

    def late(self, span_id: str) -> "Copy":
        span, key = self.span(span_id), "endTimeUnixNano"
        span[key] = str(max(self.times(span["traceId"], key)) + 300 * MS)
        return self

    def early(self, span_id: str) -> "Copy":
        span, key = self.span(span_id), "startTimeUnixNano"
        span[key] = str(min(self.times(span["traceId"], key)) - 300 * MS)
        return self


def _wider_losses(capture: Capture, call: dict) -> Iterator[tuple[str, Copy]]:
    """A killed process, a full queue, and the loss of the model span that asked."""
    tool = (whole := Copy(capture)).span(call["span_id"])
    spans = [span for span in whole.spans() if span["traceId"] == tool["traceId"]]
    spans.sort(key=lambda span: int(span["endTimeUnixNano"]))
    position, ids = spans.index(tool), [span["spanId"] for span in spans]
    if not (later := ids[position + 1 :]):
        return
    yield "cut-off", Copy(capture).lost(*later)
    for before, after in ((0, 1), (1, 0), (1, 2)):
        if before <= position and after < len(later):
            broken = Copy(capture).lost(*ids[position - before : position + after + 1])
            if broken.names(call):
                yield "burst", broken
    began = int(tool["startTimeUnixNano"])
    earlier = (span for span in spans if int(span["endTimeUnixNano"]) <= began)
    asker = next((s["spanId"] for s in earlier if call["id"] and call["id"] in json.dumps(s)), None)
    if asker and all(span.get("parentSpanId") != asker for span in spans):
        yield "no-model", Copy(capture).lost(asker)


def cases_of(capture: Capture) -> Iterator[Case]:
    """A capture whose label is ambiguous is a case of no group."""

    def case(variation: str, group: str, copy: Copy) -> Case:
        return Case(capture, f"{capture}{variation}", group, copy.requests)

    expect = capture.truth["expect"]
    if expect != "clean":
        yield case("", "real-fault" if expect == "violation" else "", Copy(capture))
        return
    calls = capture.truth["calls"]
    executed = [call for call in calls if call["ran"] and call["span_id"]]
    whole = case("", "healthy", Copy(capture))
    named = (Copy(capture).lost(call["span_id"]).names(call) for call in executed)
    whole.on_record = bool(executed) and all(call["span_id"] for call in calls) and all(named)
    yield whole
    yield case(" stalled", "healthy", Copy(capture).stall())
    yield case(" without content", "healthy", Copy(capture).silence())
    for call in executed:
        for fault in ("lost", "detached", "late", "early"):
            broken = getattr(Copy(capture), fault)(call["span_id"])
            # A loss counts only if something that is left still names the call.
            if fault != "lost" or broken.names(call):
                yield case(f" {fault} {call['tool']}", fault, broken)
    if executed:
        for fault, broken in _wider_losses(capture, executed[-1]):
            yield case(f" {fault} {executed[-1]['tool']}", fault, broken)
        yield case(
            " blind", "blind", Copy(capture).silence().lost(*(c["span_id"] for c in executed))
        )
