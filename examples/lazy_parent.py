"""The agent span is made only when there is a first result to record, so its tool predates it."""

import sys
import time
from pathlib import Path

if not __package__:  # Run as a file.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from examples.common import AGENT, answer_model, ask_model, get_order, main, tool_span, tracer
from spanguard.sdk import agent_run


def broken() -> None:
    call = ask_model()
    started = time.time_ns()
    result = get_order()
    with tracer.start_as_current_span("invoke_agent helpdesk", attributes=AGENT):
        with tool_span(call, start_time=started):
            pass
        answer_model(call, result)


def fixed() -> None:
    with agent_run("helpdesk") as run:
        call = ask_model()
        with run.tool(call):
            result = get_order()
        answer_model(call, result)


if __name__ == "__main__":
    main(__doc__, broken, fixed)
