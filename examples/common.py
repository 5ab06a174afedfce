"""A scripted model, a tool, and the command line that the examples share."""

import argparse
import json
import os
import secrets
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from spanguard.sdk import Finding, SpanguardProcessor

AGENT = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "helpdesk"}
tracer = trace.get_tracer("examples")


def _chat(told: list[dict[str, Any]], says: dict[str, Any]) -> None:
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.input.messages": json.dumps(told),
        "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": [says]}]),
    }
    with tracer.start_as_current_span("chat scripted", attributes=attributes):
        time.sleep(0.02)


def ask_model() -> dict[str, str]:
    """The model asks for one tool."""
    call = {"type": "tool_call", "id": f"call_{secrets.token_hex(12)}", "name": "get_order"}
    _chat([{"role": "user", "content": "Where is my order?"}], call)
    return call


def answer_model(call: dict[str, str], result: str) -> None:
    response = {"type": "tool_call_response", "id": call["id"], "response": result}
    told = [{"role": "assistant", "parts": [call]}, {"role": "tool", "parts": [response]}]
    _chat(told, {"type": "text", "content": "Here is what I found."})


def get_order(seconds: float = 0.03) -> str:
    time.sleep(seconds)
    return "shipped on Monday"


def tool_span(call: dict[str, str], start_time: int | None = None) -> AbstractContextManager[Any]:
    """A tool's span as it is made without the guard."""
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": call["name"],
        "gen_ai.tool.call.id": call["id"],
    }
    name = f"execute_tool {call['name']}"
    return tracer.start_as_current_span(name, attributes=attributes, start_time=start_time)


def main(description: str | None, broken: Callable[[], None], fixed: Callable[[], None]) -> None:
    """Run one version, print its findings, and exit with 1 if any is an error."""
    parser = argparse.ArgumentParser(
        description=description, epilog="Set OTEL_EXPORTER_OTLP_ENDPOINT to export the spans too."
    )
    parser.add_argument("version", choices=("broken", "fixed"))
    version = broken if parser.parse_args().version == "broken" else fixed
    findings: list[Finding] = []
    provider = TracerProvider(resource=Resource.create({"service.name": "support"}))
    provider.add_span_processor(SpanguardProcessor(findings.append))
    if os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT"):
        # The SDK's own distribution does not bring the exporter.
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    version()
    provider.shutdown()
    lines = [f"{finding.severity} {finding.kind}: {finding.message}" for finding in findings]
    print("\n".join(lines) or "No findings.")
    sys.exit(any(finding.severity == "error" for finding in findings))
