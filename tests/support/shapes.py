"""Builds traces for tests: `agent(0, 900, chat(5, 250, calls=["c1"]), tool(255, 500, "c1"))`.

Times are in milliseconds. A call is `"id"` or `"id:name"`; short ids become provider-like ones.
"""

import hashlib
import itertools
import json
from dataclasses import dataclass, field

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

EPOCH = 1_790_000_000 * 10**9
_numbers = itertools.count(1)


def call_id(short: str) -> str:
    is_short = len(short) == 2 and short[1].isdigit()
    return "call_" + hashlib.sha1(short.encode()).hexdigest()[:24] if is_short else short


def new_id(size: int) -> bytes:
    return hashlib.sha1(b"%d" % next(_numbers)).digest()[:size]


def any_value(value) -> AnyValue:
    if isinstance(value, list):
        return AnyValue(array_value={"values": map(any_value, value)})
    if isinstance(value, dict):
        return AnyValue(kvlist_value={"values": key_values(value)})
    kinds = {str: "string", bool: "bool", int: "int", float: "double", bytes: "bytes"}
    return AnyValue() if value is None else AnyValue(**{f"{kinds[type(value)]}_value": value})


def key_values(values: dict) -> list[KeyValue]:
    return [KeyValue(key=key, value=any_value(value)) for key, value in values.items()]


@dataclass
class Shape:
    name: str
    start: float
    end: float
    attributes: dict
    children: tuple = ()
    # Any other field of the OTLP span.
    fields: dict = field(default_factory=dict)
    scope: str = "framework"
    instance: str | None = "one"
    service: str = "shop"
    # It is a parent, and is never sent.
    absent: bool = False
    id: bytes = field(default_factory=lambda: new_id(8))


def span(name, start, end, *children, attributes=None, **options) -> Shape:
    own = {key: options.pop(key) for key in ("scope", "instance", "service") if key in options}
    return Shape(name, start, end, dict(attributes or {}), children, options, **own)


def missing(*children) -> Shape:
    return Shape("missing", 0, 0, {}, children, absent=True)


def _usage(tokens) -> dict:
    keys = ("gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens")
    return dict(zip(keys, tokens, strict=True)) if tokens else {}


def _call_part(call: str) -> dict:
    short, _, name = call.rpartition(":") if ":" in call else (call, "", "search")
    return {
        "type": "tool_call",
        "id": call_id(short) or None,
        "name": name,
        "arguments": {"q": "x"},
    }


def _result_parts(results) -> list[dict]:
    results = results if isinstance(results, dict) else dict.fromkeys(results, "Sunny")
    return [
        {"type": "tool_call_response", "id": call_id(short) or None, "response": text}
        for short, text in results.items()
    ]


def _output(calls, answers) -> str:
    parts = [*map(_call_part, calls), *_result_parts(answers)] or [
        {"type": "text", "content": "Hi"}
    ]
    return json.dumps([{"role": "assistant", "parts": parts}])


def agent(start, end, *children, calls=None, answers=(), tokens=None, name="planner", **options):
    """With `calls`, the agent span records its output."""
    attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
    if calls is not None:
        attributes["gen_ai.output.messages"] = _output(calls, answers)
    attributes |= _usage(tokens) | options.pop("attributes", {})
    return span(f"invoke_agent {name}", start, end, *children, attributes=attributes, **options)


def chat(start, end, *children, calls=(), gets=(), answers=(), tokens=None, **options):
    """`gets` are results in the input, `answers` in the output. `content=False` records neither."""
    attributes = {"gen_ai.operation.name": "chat"} | _usage(tokens)
    if finish := options.pop("finish", "tool_calls" if calls else "stop"):
        attributes["gen_ai.response.finish_reasons"] = [finish]
    if options.pop("content", True):
        told = [{"role": "user", "parts": [{"type": "text", "content": "A private question"}]}]
        if gets:
            told.append({"role": "assistant", "parts": list(map(_call_part, gets))})
            told.append({"role": "tool", "parts": _result_parts(gets)})
        attributes["gen_ai.input.messages"] = json.dumps(told)
        attributes["gen_ai.output.messages"] = _output(calls, answers)
    attributes |= options.pop("attributes", {})
    attributes = {key: value for key, value in attributes.items() if value is not None}
    return span("chat model", start, end, *children, attributes=attributes, **options)


def tool(start, end, call="", *children, name="search", **options):
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
    if call:
        attributes["gen_ai.tool.call.id"] = call_id(call)
    attributes |= options.pop("attributes", {})
    attributes = {key: value for key, value in attributes.items() if value is not None}
    return span(f"execute_tool {name}", start, end, *children, attributes=attributes, **options)


def step(start, end, *children, name="step", **options):
    attributes = {"gen_ai.operation.name": "agent_step"}
    return span(name, start, end, *children, attributes=attributes, **options)


def one_call(*, spanned=True, call="c1", **options) -> Shape:
    """A run that calls one tool."""
    tools = [tool(305, 500, call)] if spanned else []
    return agent(0, 900, chat(5, 300, calls=[call]), *tools, chat(505, 895, gets=[call]), **options)


@dataclass
class Sent:
    shape: Shape
    span: Span


def trace(*tops: Shape, trace_id: bytes | None = None) -> list[Sent]:
    """Return one trace's spans in the order in which they end."""
    trace_id = trace_id or new_id(16)
    found, stack = [], [(top, b"") for top in tops]
    while stack:
        shape, parent = stack.pop()
        stack += [(child, shape.id) for child in shape.children]
        fields = {
            "trace_id": trace_id,
            "span_id": shape.id,
            "parent_span_id": parent,
            "name": shape.name,
            "flags": 0x100,
            "start_time_unix_nano": EPOCH + round(shape.start * 10**6),
            "end_time_unix_nano": EPOCH + round(shape.end * 10**6),
            "attributes": key_values(shape.attributes),
        }
        if not shape.absent:
            found.append(Sent(shape, Span(**fields | shape.fields)))
    return sorted(found, key=lambda sent: sent.span.end_time_unix_nano)


def request(spans: list[Sent], version="1.2", environment="", **more) -> bytes:
    """`more` are resource attributes."""
    more |= {"deployment.environment.name": environment} if environment else {}
    message = ExportTraceServiceRequest()
    scopes = {}
    for sent in spans:
        shape = sent.shape
        key = shape.service, shape.instance, shape.scope
        if key not in scopes:
            resource = {"service.name": shape.service, "service.version": version, **more}
            resource |= {"service.instance.id": shape.instance} if shape.instance else {}
            added = message.resource_spans.add(resource={"attributes": key_values(resource)})
            scopes[key] = added.scope_spans.add(scope={"name": shape.scope})
        scopes[key].spans.append(sent.span)
    return message.SerializeToString()
