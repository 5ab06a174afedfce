"""A LangGraph agent, traced by OpenInference, that exports over OTLP/gRPC.

Usage: langgraph_app.py healthy|thread-pool
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from langchain.agents import create_agent
from langchain.agents.middleware import wrap_tool_call
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from openinference.instrumentation.langchain import LangChainInstrumentor
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor


@tool
def get_weather(city: str) -> str:
    """Report the weather in a city."""
    time.sleep(0.04)
    return f"Rain in {city}"


@wrap_tool_call
def in_thread_pool(request, handler):
    """A plain executor does not carry context variables to its threads."""
    with ThreadPoolExecutor() as pool:
        return pool.submit(request.tool.invoke, request.tool_call).result()


def ask(question: str, *middleware) -> None:
    model = ChatOpenAI(model="gpt-4o")
    agent = create_agent(model, [get_weather], name="forecaster", middleware=middleware)
    agent.invoke({"messages": [("user", question)]})


SCENARIOS = {"healthy": ["Oslo and Lima"], "thread-pool": ["Oslo", in_thread_pool]}

if __name__ == "__main__":
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    LangChainInstrumentor().instrument(tracer_provider=provider)
    ask(*SCENARIOS[sys.argv[1]])
    provider.shutdown()
