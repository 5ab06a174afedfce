"""A timeout ends the wait for a thread but not the thread, so the tool outlives its run."""

import asyncio
import sys
from collections.abc import Callable
from pathlib import Path

if not __package__:  # Run as a file.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from examples.common import AGENT, answer_model, ask_model, get_order, main, tool_span, tracer
from spanguard.sdk import agent_run

SLOW = 0.8


async def with_timeout(tool: Callable[[float], str]) -> str:
    try:
        return await asyncio.wait_for(asyncio.to_thread(tool, SLOW), timeout=0.1)
    except TimeoutError:
        return "The order service timed out."


def broken() -> None:
    async def agent() -> None:
        with tracer.start_as_current_span("invoke_agent helpdesk", attributes=AGENT):
            call = ask_model()

            def traced(seconds: float) -> str:
                with tool_span(call):
                    return get_order(seconds)

            answer_model(call, await with_timeout(traced))

    asyncio.run(agent())


def fixed() -> None:
    async def agent() -> None:
        # With drain_timeout=0 the run would end at once, marked as truncated, which passes too.
        async with agent_run("helpdesk", drain_timeout=5) as run:
            call = ask_model()
            answer_model(call, await with_timeout(run.bind(get_order, tool=call)))

    asyncio.run(agent())


if __name__ == "__main__":
    main(__doc__, broken, fixed)
