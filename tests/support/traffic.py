"""Realistic OTLP traffic: web traces and agent runs, replayed cheaply with fresh ids and times.

    replay = Replay(synthetic(agent_share=0.2))
    for body in replay.bodies(laps=10): ...

A lap is a list of requests in which every trace is complete. Traces straddle the requests of
a lap, so only whole laps are healthy.
"""

import base64
import itertools
import json
import random
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope, KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.support.sink import spans_of

MS = 1_000_000
_TRACE_INTERVAL = 40 * MS
_WEB_SERVICES = ("storefront", "checkout", "inventory")
_AGENT_SERVICES = ("support-agent", "research-agent")
_TOOLS = ("search_documents", "get_order", "get_weather", "run_query", "send_message")
_TABLES = ("orders", "customers", "products", "invoices", "shipments", "reviews")
_COMMON_WORDS = (
    "the of and to a in is that for it you with as on be this are have not or from by at but an "
    "we can will your all if they which when what there about more one has their would please"
)


@dataclass(frozen=True)
class Emitted:
    """A span with its origin. Spans of one process share one `resource` object."""

    resource: Resource
    scope: InstrumentationScope
    span: Span


def synthetic(
    spans: int = 4096,
    *,
    agent_share: float = 0.2,
    prompt_bytes: int = 1000,
    broken: bool = False,
    spans_per_request: int = 512,
    by_process: bool = False,
    contiguous: bool = False,
    seed: int = 0,
) -> list[ExportTraceServiceRequest]:
    """A lap of as many whole traces as fit in `spans`, of which `agent_share` are agent runs.

    Spans leave as they end, so traces interleave and children come before their parents.
    A request mixes processes, as a Collector's does, unless `by_process`, as an SDK's.
    If `contiguous`, each trace's spans follow one another instead, under one scope.
    If `broken`, each run lacks the span of one tool call.
    """
    author = _Author(random.Random(seed))
    emitted: list[Emitted] = []
    now = time.time_ns()
    for number in itertools.count():
        start = now + number * _TRACE_INTERVAL
        if int((number + 1) * agent_share) > int(number * agent_share):
            trace = author.agent_run(start, prompt_bytes, broken)
        else:
            trace = author.web_trace(start)
        if len(emitted) + len(trace) > spans:
            break
        emitted += trace
    if contiguous:
        emitted = [Emitted(item.resource, _scope("app"), item.span) for item in emitted]
    else:
        emitted.sort(key=lambda item: item.span.end_time_unix_nano)
    if by_process:
        emitted.sort(key=lambda item: item.resource.SerializeToString())
    return batched(emitted, spans_per_request)


def batched(emitted: Sequence[Emitted], spans_per_request: int) -> list[ExportTraceServiceRequest]:
    """Cut spans into requests, each of which names a resource and its scopes once."""
    requests = []
    for first in range(0, len(emitted), spans_per_request):
        request, resources, scopes = ExportTraceServiceRequest(), {}, {}
        for item in emitted[first : first + spans_per_request]:
            resource = item.resource.SerializeToString()
            scope = (resource, item.scope.SerializeToString())
            if resource not in resources:
                resources[resource] = request.resource_spans.add(resource=item.resource)
            if scope not in scopes:
                scopes[scope] = resources[resource].scope_spans.add(scope=item.scope)
            scopes[scope].spans.append(item.span)
        requests.append(request)
    return requests


def to_json(request: ExportTraceServiceRequest) -> bytes:
    document = json_format.MessageToDict(request, use_integers_for_enums=True)
    _respell_ids(document, lambda text: base64.b64decode(text).hex())
    return _compact(document).encode()


def from_json(text: str | bytes) -> ExportTraceServiceRequest:
    document = json.loads(text)
    _respell_ids(document, lambda text: base64.b64encode(bytes.fromhex(text)).decode())
    return json_format.ParseDict(document, ExportTraceServiceRequest(), ignore_unknown_fields=True)


def _respell_ids(document: dict[str, Any], respell: Callable[[str], str]) -> None:
    """OTLP/JSON writes ids in hex, where protobuf's JSON mapping has base64."""
    for resource in document.get("resourceSpans", ()):
        for scope in resource.get("scopeSpans", ()):
            for span in scope.get("spans", ()):
                for holder in (span, *span.get("links", ())):
                    for key in holder.keys() & {"traceId", "spanId", "parentSpanId"}:
                        holder[key] = respell(holder[key] or "")


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


# A blank is a 64-bit number, _BLANK plus an index below 2**24, that stands in a template for a
# time or for eight bytes of an id. _BLANK is a multiple of both 2**24 and 10**8, so the index
# changes only the first three bytes or the last eight digits, and the rest can be searched for.
_BLANK = 1_234_567 * 2**24 * 5**8
_BLANK_BYTES = _BLANK.to_bytes(8, "little")[3:]
_BLANKS = re.compile(
    b"(...%b|.{6}%b|%b.{8})"
    % (re.escape(_BLANK_BYTES), _BLANK_BYTES.hex().encode(), str(_BLANK)[:-8].encode()),
    re.DOTALL,
)
# The last 16 characters of a call id, as OpenAI's API and Google's ADK write one.
_CALL_ID = re.compile(rb"(call_[0-9a-f]{8}|adk-[0-9a-f-]{20})([0-9a-f-]{16})")


class Replay:
    """Serializes a lap again and again, with new trace, span and call ids and later times."""

    def __init__(self, lap: Iterable[ExportTraceServiceRequest], *, as_json: bool = False) -> None:
        self._blanks: dict[bytes | int, int] = {}
        self._templates: list[list[bytes]] = []
        self.spans_per_lap = self.protobuf_bytes_per_lap = 0
        for original in lap:
            body = _CALL_ID.sub(self._blank_call_id, original.SerializeToString())
            request = ExportTraceServiceRequest.FromString(body)
            for span in spans_of(request):
                self._blank_span(span)
                self.spans_per_lap += 1
            self.protobuf_bytes_per_lap += len(body)
            template = to_json(request) if as_json else request.SerializeToString()
            self._templates.append(_BLANKS.split(template))
        self.requests_per_lap = len(self._templates)

    def bodies(self, laps: int = 1, seed: int | None = None) -> Iterator[bytes]:
        """Request bodies, in order. No two laps overlap in time, and the last has just ended."""
        rng = random.Random(seed)
        times = [key for key in self._blanks if isinstance(key, int)]
        period = max(times) - min(times) + 1000 * MS
        shift = time.time_ns() - max(times) - laps * period
        for _ in range(laps):
            shift += period
            values = [
                key + shift if isinstance(key, int) else rng.getrandbits(64) for key in self._blanks
            ]
            for template in self._templates:
                parts = template.copy()
                parts[1::2] = [_fill(blank, values) for blank in template[1::2]]
                yield b"".join(parts)

    def _blank(self, original: bytes | int) -> int:
        return self._blanks.setdefault(original, _BLANK + len(self._blanks))

    def _blank_id(self, original: bytes) -> bytes:
        pieces = (original + bytes([piece]) for piece in range(len(original) // 8))
        return b"".join(self._blank(piece).to_bytes(8, "little") for piece in pieces)

    def _blank_call_id(self, match: re.Match[bytes]) -> bytes:
        return match[1] + self._blank(match[0]).to_bytes(8, "little").hex().encode()

    def _blank_span(self, span: Span) -> None:
        for holder in (span, *span.links):
            holder.trace_id = self._blank_id(holder.trace_id)
            holder.span_id = self._blank_id(holder.span_id)
        span.parent_span_id = self._blank_id(span.parent_span_id)
        span.start_time_unix_nano = self._blank(span.start_time_unix_nano)
        span.end_time_unix_nano = self._blank(span.end_time_unix_nano)
        for event in span.events:
            event.time_unix_nano = self._blank(event.time_unix_nano)


def _fill(blank: bytes, values: Sequence[int]) -> bytes:
    """Spell a value as its blank was spelled: raw, in hex or in decimal."""
    if len(blank) == 8:
        return values[int.from_bytes(blank[:3], "little")].to_bytes(8, "little")
    if len(blank) == 16:
        return _fill(bytes.fromhex(blank.decode()), values).hex().encode()
    return b"%d" % values[int(blank) - _BLANK]


@cache
def _prose() -> str:
    """Sentences whose words follow Zipf's law, so that they compress about as English does."""
    rng = random.Random(0)
    onsets = [*"bcdfghlmnprstvw", "", "st", "tr", "pr", "ch", "sh", "th"]
    rimes = [*"aeio", "er", "in", "on", "an", "es", "or", "ent", "al", "ing", "ed", "ion"]
    syllables = [onset + rime for onset in onsets for rime in rimes]
    words = _COMMON_WORDS.split()
    words += ["".join(rng.choices(syllables, k=rng.randint(1, 3))) for _ in range(3000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(2, len(words) + 2)))
    sentences = (rng.choices(words, cum_weights=weights, k=rng.randint(5, 24)) for _ in range(9000))
    return "".join(
        " ".join(sentence).capitalize() + rng.choice((". ", ". ", ". ", "? ", ".\n"))
        for sentence in sentences
    )


def _any_value(value: str | int | list[str]) -> AnyValue:
    if isinstance(value, list):
        return AnyValue(array_value={"values": [_any_value(item) for item in value]})
    return AnyValue(string_value=value) if isinstance(value, str) else AnyValue(int_value=value)


def _attributes(values: Mapping[str, Any]) -> list[KeyValue]:
    return [KeyValue(key=key, value=_any_value(value)) for key, value in values.items()]


def _scope(library: str) -> InstrumentationScope:
    return InstrumentationScope(name=f"opentelemetry.instrumentation.{library}", version="0.60b0")


class _Author:
    """Writes the spans of one trace at a time, the root last."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._web = [self._process(service) for service in _WEB_SERVICES * 2]
        self._agents = [self._process(service) for service in _AGENT_SERVICES * 2]

    def web_trace(self, start: int) -> list[Emitted]:
        rng, resource, root = self._rng, self._rng.choice(self._web), self._root(start)
        trace, now = [], start
        for _ in range(rng.randint(2, 5)):
            library, name, attributes = rng.choice((self._query, self._fetch))()
            span = self._child(root, name, Span.SPAN_KIND_CLIENT, now, (1, 40), attributes)
            trace.append(Emitted(resource, _scope(library), span))
            now = span.end_time_unix_nano
        table = rng.choice(_TABLES)
        attributes = {
            **self._http(),
            "http.route": f"/api/{table}/{{id}}",
            "url.scheme": "https",
            "url.path": f"/api/{table}/{rng.getrandbits(24)}",
            "client.address": self._address(),
            "user_agent.original": f"Mozilla/5.0 (X11; Linux) Firefox/{rng.randint(120, 140)}.0",
        }
        self._close(root, f"GET /api/{table}/{{id}}", Span.SPAN_KIND_SERVER, now, attributes)
        return [*trace, Emitted(resource, _scope("fastapi"), root)]

    def agent_run(self, start: int, prompt_bytes: int, broken: bool) -> list[Emitted]:
        rng, resource, root = self._rng, self._rng.choice(self._agents), self._root(start)
        history = [{"role": "user", "parts": [self._text_part(prompt_bytes)]}]
        usage = {"gen_ai.usage.input_tokens": 0, "gen_ai.usage.output_tokens": 0}
        spans, now = [], start
        rounds = rng.randint(1, 3)
        for turn in range(rounds + 1):
            call = self._call() if turn < rounds else None
            reply = {"role": "assistant", "parts": [call or self._text_part(300)]}
            attributes = self._chat(history, reply, "tool_call" if call else "stop")
            usage = {key: total + attributes[key] for key, total in usage.items()}
            spans.append(
                self._child(root, "chat gpt-4o", Span.SPAN_KIND_CLIENT, now, (200, 900), attributes)
            )
            if call:
                result = self._text(120)
                spans.append(self._tool(root, spans[-1].end_time_unix_nano, call, result))
                response = {"type": "tool_call_response", "id": call["id"], "response": result}
                history += [reply, {"role": "tool", "parts": [response]}]
            now = spans[-1].end_time_unix_nano
        if broken:
            del spans[2 * rng.randrange(rounds) + 1]
        agent = rng.choice(("planner", "assistant"))
        attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.provider.name": "openai",
            "gen_ai.agent.name": agent,
            "gen_ai.conversation.id": self._uuid(),
            **usage,
        }
        self._close(root, f"invoke_agent {agent}", Span.SPAN_KIND_INTERNAL, now, attributes)
        return [Emitted(resource, _scope("genai"), span) for span in (*spans, root)]

    def _chat(self, history: list[dict], reply: dict, finish_reason: str) -> dict[str, Any]:
        sent, answered = _compact(history), _compact([{**reply, "finish_reason": finish_reason}])
        return {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "openai",
            "gen_ai.request.model": "gpt-4o",
            "server.address": "models.example.com",
            "gen_ai.input.messages": sent,
            "gen_ai.output.messages": answered,
            "gen_ai.response.id": f"chatcmpl-{self._rng.randbytes(12).hex()}",
            "gen_ai.response.finish_reasons": [finish_reason],
            "gen_ai.usage.input_tokens": len(sent) // 4,
            "gen_ai.usage.output_tokens": len(answered) // 4,
        }

    def _call(self) -> dict[str, Any]:
        return {
            "type": "tool_call",
            "id": f"call_{self._rng.randbytes(12).hex()}",
            "name": self._rng.choice(_TOOLS),
            "arguments": {"query": self._text(40)},
        }

    def _tool(self, root: Span, after: int, call: dict[str, Any], result: str) -> Span:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call["name"],
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call["id"],
            "gen_ai.tool.call.arguments": _compact(call["arguments"]),
            "gen_ai.tool.call.result": result,
        }
        name = f"execute_tool {call['name']}"
        return self._child(root, name, Span.SPAN_KIND_INTERNAL, after, (30, 300), attributes)

    def _query(self) -> tuple[str, str, dict[str, Any]]:
        table = self._rng.choice(_TABLES)
        attributes = {
            "db.system.name": "postgresql",
            "db.namespace": "shop",
            "db.collection.name": table,
            "db.operation.name": "SELECT",
            "db.query.text": f"SELECT id, status, updated_at FROM {table} WHERE id = $1",
            "db.response.returned_rows": self._rng.randint(0, 50),
            "server.address": "db.example.com",
            "server.port": 5432,
            "network.peer.address": self._address(),
        }
        return "psycopg", f"SELECT {table}", attributes

    def _fetch(self) -> tuple[str, str, dict[str, Any]]:
        path = f"{self._rng.choice(_TABLES)}/{self._uuid()}"
        attributes = {
            **self._http(),
            "url.full": f"https://api.example.com/v2/{path}",
            "http.response.body.size": self._rng.randint(200, 20_000),
            "network.peer.address": self._address(),
            "network.peer.port": 443,
        }
        return "httpx", "GET", attributes

    def _http(self) -> dict[str, Any]:
        return {
            "http.request.method": "GET",
            "http.response.status_code": self._rng.choices((200, 304, 404), (90, 7, 3))[0],
            "network.protocol.version": "1.1",
            "server.address": "api.example.com",
            "server.port": 443,
        }

    def _process(self, service: str) -> Resource:
        attributes = {
            "service.name": service,
            "service.version": "2.4.1",
            "service.instance.id": self._uuid(),
            "deployment.environment.name": "production",
            "telemetry.sdk.name": "opentelemetry",
            "telemetry.sdk.language": "python",
            "telemetry.sdk.version": "1.39.0",
        }
        return Resource(attributes=_attributes(attributes))

    def _root(self, start: int) -> Span:
        return self._span(self._rng.randbytes(16), start)

    def _span(self, trace_id: bytes, start: int) -> Span:
        # Flags: sampled, and the parent is known not to be remote.
        span_id = self._rng.randbytes(8)
        return Span(trace_id=trace_id, span_id=span_id, start_time_unix_nano=start, flags=0x101)

    def _child(
        self, root: Span, name: str, kind: int, after: int, ms: tuple[int, int], attributes: dict
    ) -> Span:
        span = self._span(root.trace_id, after + self._nanos(1, 3))
        span.parent_span_id = root.span_id
        self._close(span, name, kind, span.start_time_unix_nano, attributes, ms)
        return span

    def _close(
        self,
        span: Span,
        name: str,
        kind: int,
        after: int,
        attributes: dict,
        ms: tuple[int, int] = (1, 3),
    ) -> None:
        span.name, span.kind, span.end_time_unix_nano = name, kind, after + self._nanos(*ms)
        span.attributes.extend(_attributes(attributes))
        span.status.SetInParent()

    def _nanos(self, least_ms: int, most_ms: int) -> int:
        return self._rng.randint(least_ms * MS, most_ms * MS)

    def _text(self, size: int) -> str:
        prose = _prose() * (size // len(_prose()) + 1)
        start = self._rng.randint(0, len(prose) - size)
        return prose[start : start + size]

    def _text_part(self, size: int) -> dict[str, str]:
        return {"type": "text", "content": self._text(size)}

    def _address(self) -> str:
        return f"192.0.2.{self._rng.randint(1, 254)}"

    def _uuid(self) -> str:
        return str(uuid.UUID(bytes=self._rng.randbytes(16), version=4))
