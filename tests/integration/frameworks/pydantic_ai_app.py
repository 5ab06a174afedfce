"""A Pydantic AI agent that exports over OTLP/HTTP. Usage: pydantic_ai_app.py SCENARIO"""

import asyncio
import os
import signal
import sys
import threading
import time

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import set_tracer_provider
from pydantic_ai import Agent

tool_started = threading.Event()
run_abandoned = threading.Event()


def quick_weather(city: str) -> str:
    time.sleep(0.04)
    return f"Rain in {city}"


def stuck_weather(city: str) -> str:
    tool_started.set()
    run_abandoned.wait()
    time.sleep(0.5)
    return f"Rain in {city}"


async def healthy() -> None:
    agent = Agent("openai-chat:gpt-4o", name="forecaster", tools=[quick_weather])
    await agent.run("Oslo and Lima")


async def timeout() -> None:
    """The caller gives up on the run, but a thread cannot be cancelled, so the tool goes on."""
    agent = Agent("openai-chat:gpt-4o", name="forecaster", tools=[stuck_weather])
    run = asyncio.create_task(agent.run("Oslo"))
    await asyncio.to_thread(tool_started.wait, 30)
    run.cancel()
    run_abandoned.set()
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)


async def overflow() -> None:
    """Users at different points of their runs end more spans than the exporter's queue holds."""

    async def user(number: int) -> None:
        await asyncio.sleep(number * 0.03)
        for _ in range(8):
            await healthy()

    await asyncio.gather(*map(user, range(6)))
    # The process outlives the burst.
    await asyncio.sleep(1.5)
    await healthy()


def fatal_weather(city: str) -> str:
    provider.force_flush()
    os.kill(os.getpid(), signal.SIGKILL)


async def killed() -> None:
    for _ in range(10):
        await healthy()
    await Agent("openai-chat:gpt-4o", name="forecaster", tools=[fatal_weather]).run("Oslo")


class SlowExporter(OTLPSpanExporter):
    def export(self, spans):
        time.sleep(0.2)
        return super().export(spans)


if __name__ == "__main__":
    provider = TracerProvider()
    if sys.argv[1] == "overflow":
        processor = BatchSpanProcessor(SlowExporter(), max_queue_size=8, max_export_batch_size=8)
    else:
        processor = BatchSpanProcessor(OTLPSpanExporter())
    provider.add_span_processor(processor)
    set_tracer_provider(provider)
    Agent.instrument_all()
    asyncio.run(globals()[sys.argv[1]]())
    provider.shutdown()
