"""Runs a framework with a manifest and no content, and drops spans at random on their way out.

Usage: lossy_app.py FRAMEWORK RUNS. It prints the ids of the spans and traces that it damaged.
"""

import json
import random
import sys
import time

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import set_tracer_provider

from spanguard.sdk import ManifestProcessor

KINDS = {"chat": "model", "LLM": "model", "execute_tool": "tool", "TOOL": "tool"}


def get_weather(city: str) -> str:
    """Report the weather in a city."""
    time.sleep(0.002)
    return f"Rain in {city}"


def hidden():
    from openinference.instrumentation import TraceConfig

    return TraceConfig(hide_inputs=True, hide_outputs=True)


def pydantic_ai():
    from pydantic_ai import Agent, InstrumentationSettings

    Agent.instrument_all(InstrumentationSettings(include_content=False))
    return Agent("openai-chat:gpt-4o", name="forecaster", tools=[get_weather]).run_sync


def langgraph():
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from openinference.instrumentation.langchain import LangChainInstrumentor

    LangChainInstrumentor().instrument(config=hidden())
    agent = create_agent(ChatOpenAI(model="gpt-4o"), [get_weather], name="forecaster")
    return lambda question: agent.invoke({"messages": [("user", question)]})


def openai_agents():
    import agents
    from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

    # This replaces the processor that would upload traces to OpenAI.
    OpenAIAgentsInstrumentor().instrument(config=hidden(), exclusive_processor=True)
    agents.set_default_openai_api("chat_completions")
    agent = agents.Agent("forecaster", model="gpt-4o", tools=[agents.function_tool(get_weather)])
    return lambda question: agents.Runner.run_sync(agent, question)


class LossyExporter(OTLPSpanExporter):
    def __init__(self):
        super().__init__()
        self.random = random.Random(0)
        self.dropped = {}

    def export(self, spans):
        kept = []
        for span in spans:
            get = span.attributes.get
            role = KINDS.get(get("openinference.span.kind") or get("gen_ai.operation.name"))
            if role and self.random.random() < 0.15:
                context = span.context
                self.dropped[f"{context.span_id:016x}"] = role, f"{context.trace_id:032x}"
            else:
                kept.append(span)
        return super().export(kept)


if __name__ == "__main__":
    provider, exporter = TracerProvider(), LossyExporter()
    provider.add_span_processor(ManifestProcessor())
    provider.add_span_processor(BatchSpanProcessor(exporter))
    set_tracer_provider(provider)
    ask = globals()[sys.argv[1]]()
    for number in range(int(sys.argv[2])):
        ask(" and ".join(["Oslo", "Lima", "Kyiv"][: 1 + number % 3]))
    provider.shutdown()
    print(json.dumps(exporter.dropped))
