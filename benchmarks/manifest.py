"""What `ManifestProcessor` adds to the CPU time of a span: `python -m benchmarks.manifest`."""

import statistics
import time

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from spanguard.sdk import ManifestProcessor

SPANS, ROUNDS = 2000, 31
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


class Exporter(SpanExporter):
    """Does what an OTLP exporter does, short of the network."""

    def __init__(self, encode):
        self._encode = encode

    def export(self, spans):
        if self._encode:
            encode_spans(spans).SerializeToString()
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


def web_requests(tracer):
    for _ in range(SPANS // 5):
        with tracer.start_as_current_span("GET /orders", attributes=WEB):
            for _ in range(4):
                with tracer.start_as_current_span("GET", attributes=WEB):
                    pass
    return SPANS


def provider_with(encode, *processors):
    provider = TracerProvider()
    for processor in (*processors, BatchSpanProcessor(Exporter(encode), max_queue_size=SPANS)):
        provider.add_span_processor(processor)
    return provider


def microseconds(provider, play):
    start = time.process_time()
    spans = play(provider.get_tracer("benchmark"))
    provider.force_flush()
    return (time.process_time() - start) / spans * 1e6


def main():
    loads = {"Runs of 3 turns": agent_runs(3), "Runs of 100 turns": agent_runs(100)}
    loads["Web requests"] = web_requests
    print(
        "| Spans | Exporter | µs per span | Added µs | Added |\n| --- | --- | ---: | ---: | ---: |"
    )
    for encode in (True, False):
        for name, play in loads.items():
            both = provider_with(encode), provider_with(encode, ManifestProcessor())
            pairs = [[microseconds(provider, play) for provider in both] for _ in range(ROUNDS)]
            base = statistics.median(plain for plain, _ in pairs)
            added = statistics.median(listed / plain - 1 for plain, listed in pairs)
            exporter = "OTLP encoding" if encode else "discards"
            print(f"| {name} | {exporter} | {base:.0f} | {base * added:.1f} | {added:.1%} |")


if __name__ == "__main__":
    main()
