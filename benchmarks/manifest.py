"""What `ManifestProcessor` adds to the CPU time of a span: `python -m benchmarks.manifest`."""

import json
import statistics
import tempfile
import time
from pathlib import Path

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from benchmarks.faults import Copy
from spanguard.dialects.parsing.values import plain
from spanguard.otlp.json_codec import to_protobuf
from spanguard.otlp.signals import TRACES
from spanguard.sdk import ManifestProcessor
from tests.support.captures import captures
from tests.support.processes import Hop
from tests.support.sink import spans_of

SPANS, ROUNDS = 402, 101
MODEL = {
    "gen_ai.operation.name": "chat",
    "gen_ai.provider.name": "openai",
    "gen_ai.request.model": "gpt-4o",
    "server.address": "models.example.com",
    "server.port": 443,
}
ANSWER = {
    "gen_ai.response.model": "gpt-4o-2024-08-06",
    "gen_ai.response.finish_reasons": ("tool_calls",),
    "gen_ai.usage.input_tokens": 1200,
    "gen_ai.usage.output_tokens": 80,
}
TOOL = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "search"}
AGENT = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "planner"}
WEB = {"http.request.method": "GET", "url.path": "/orders", "http.response.status_code": 200}


class Discard(SpanExporter):
    def export(self, spans):
        return SpanExportResult.SUCCESS


def agent_runs(turns):
    def play(tracer):
        for _ in range(runs := SPANS // (2 * turns + 1)):
            with tracer.start_as_current_span("invoke_agent planner", attributes=AGENT):
                for number in range(turns):
                    with tracer.start_as_current_span("chat gpt-4o", attributes=MODEL) as span:
                        span.set_attributes(ANSWER)
                    call = TOOL | {"gen_ai.tool.call.id": f"call_{number:024x}"}
                    with tracer.start_as_current_span("execute_tool search", attributes=call):
                        pass
        return runs * (2 * turns + 1)

    return play


def captured_runs(*, content):
    """Make the healthy captures' spans again, with their own names, attributes and tree."""
    children = {}
    for capture in captures()[::12]:
        requests = capture.requests if content else Copy(capture).silence().requests
        for request in (r for r in requests if "resourceSpans" in r):
            body = to_protobuf(TRACES, json.dumps(request).encode())[0]
            for span in spans_of(ExportTraceServiceRequest.FromString(body)):
                attributes = {item.key: plain(item.value) for item in span.attributes}
                siblings = children.setdefault(span.parent_span_id, [])
                siblings.append((span.span_id, span.name, attributes))

    def play(tracer, parent=b""):
        made = 0
        for span_id, name, attributes in children.get(parent, ()):
            with tracer.start_as_current_span(name, attributes=attributes):
                made += 1 + play(tracer, span_id)
        return made

    return play


def web_requests(tracer):
    for _ in range(SPANS // 5):
        with tracer.start_as_current_span("GET /orders", attributes=WEB):
            for _ in range(4):
                with tracer.start_as_current_span("GET", attributes=WEB):
                    pass
    return SPANS


def provider_with(exporter, *processors):
    provider = TracerProvider(shutdown_on_exit=False)
    for processor in (*processors, BatchSpanProcessor(exporter)):
        provider.add_span_processor(processor)
    return provider


def microseconds(provider, play):
    start = time.process_time()
    spans = play(provider.get_tracer("benchmark"))
    provider.force_flush()
    return (time.process_time() - start) / spans * 1e6


def measure(exporter, play):
    both = provider_with(exporter), provider_with(exporter, ManifestProcessor())
    pairs = [[microseconds(provider, play) for provider in both] for _ in range(ROUNDS)]
    added = statistics.median(listed / bare - 1 for bare, listed in pairs)
    return f"{statistics.median(bare for bare, _ in pairs):.0f} | {added:.1%}"


def main():
    loads = {
        "Captured runs, content off": captured_runs(content=False),
        "Captured runs, content on": captured_runs(content=True),
        "Minimal runs of 3 turns": agent_runs(3),
        "Minimal runs of 100 turns": agent_runs(100),
        "Web requests": web_requests,
    }
    print("| Spans | µs per span with OTLP export | Added | Without export | Added |")
    print("| --- | ---: | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as folder, Hop(Path(folder), "--mode", "observe") as hop:
        url = hop.url("http/protobuf") + "/v1/traces"
        for name, play in loads.items():
            cells = measure(OTLPSpanExporter(url), play), measure(Discard(), play)
            print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
