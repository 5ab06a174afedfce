"""A pool's threads do not inherit the trace context, so the tool starts a trace of its own."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

if not __package__:  # Run as a file.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from examples.common import AGENT, answer_model, ask_model, get_order, main, tool_span, tracer
from spanguard.sdk import agent_run


def broken() -> None:
    def traced(call: dict[str, str]) -> str:
        with tool_span(call):
            return get_order()

    with (
        ThreadPoolExecutor() as pool,
        tracer.start_as_current_span("invoke_agent helpdesk", attributes=AGENT),
    ):
        call = ask_model()
        answer_model(call, pool.submit(traced, call).result())


def fixed() -> None:
    with ThreadPoolExecutor() as pool, agent_run("helpdesk") as run:
        call = ask_model()
        answer_model(call, pool.submit(run.bind(get_order, tool=call)).result())


if __name__ == "__main__":
    main(__doc__, broken, fixed)
