"""What a guarded tool call costs, as a ratio to a plain SDK span with the same attributes.

    python -m benchmarks.guard

The provider has no exporter, whose cost would be added to both sides and flatter the ratio.
"""

import argparse
import statistics
import time
from collections.abc import Callable

from opentelemetry.sdk.trace import TracerProvider

from spanguard.sdk import AgentRun, agent_run

CALL_ID = "call_0123456789abcdef01234567"
CALLS = 500


def tool() -> None:
    pass


def subjects(provider: TracerProvider) -> dict[str, Callable[[AgentRun], None]]:
    tracer = provider.get_tracer("plain")

    def plain(run: AgentRun) -> None:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": "search",
            "gen_ai.tool.call.id": CALL_ID,
        }
        with tracer.start_as_current_span("execute_tool search", attributes=attributes):
            tool()

    def block(run: AgentRun) -> None:
        with run.tool("search", call_id=CALL_ID):
            tool()

    def bound(run: AgentRun) -> None:
        run.bind(tool, tool="search", call_id=CALL_ID)()

    return {"plain SDK span": plain, "run.tool": block, "run.bind and its call": bound}


def cpu_per_call(subject: Callable[[AgentRun], None], provider: TracerProvider) -> float:
    with agent_run("benchmark", tracer_provider=provider) as run:
        before = time.process_time()
        for _ in range(CALLS):
            subject(run)
        return (time.process_time() - before) / CALLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=40, help=f"of {CALLS} calls per subject")
    rounds = parser.parse_args().rounds
    provider = TracerProvider()
    named = subjects(provider)
    # Subjects take turns, so that a change in the machine's load touches them all alike.
    table = [[cpu_per_call(subject, provider) for subject in named.values()] for _ in range(rounds)]
    print(f"{'':24}{'µs per call':>12}{'ratio':>8}")
    for column, name in enumerate(named):
        cost = statistics.median(row[column] for row in table)
        ratio = statistics.median(row[column] / row[0] for row in table)
        print(f"{name:24}{cost * 1e6:12.1f}{ratio:8.2f}")


if __name__ == "__main__":
    main()
