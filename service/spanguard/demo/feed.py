"""Exports the simulated agents' spans at a steady pace, and says which runs are broken."""

import logging
import random
import sys
import threading
import time
from logging.handlers import BufferingHandler
from typing import Final

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace.export import SpanExportResult

from spanguard.demo.agents import Agents
from spanguard.demo.scenarios import schedule

_PAUSE: Final = 0.25
# A stop waits this long, at most, for an export that is being retried.
_EXPORT_TIMEOUT: Final = 3


def feed(url: str, headers: dict[str, str], stop: threading.Event) -> None:
    """Send until `stop` is set. A scenario that the endpoint does not take is played again."""
    # The exporter tells why it failed only through its log, and does so at every attempt.
    logged, log = BufferingHandler(sys.maxsize), logging.getLogger("opentelemetry.exporter")
    log.addHandler(logged)
    log.setLevel(logging.WARNING)
    log.propagate = False
    exporter = OTLPSpanExporter(url, headers=headers, timeout=_EXPORT_TIMEOUT)
    rng = random.Random()
    agents, scenarios = Agents(rng), schedule(rng)
    scenario, failing = next(scenarios), False
    # A hop holds back findings about runs that began before it did.
    not_before = time.time_ns() + int(_PAUSE * 1e9)
    while not stop.wait(_PAUSE):
        played = agents.play(scenario, not_before)
        logged.flush()
        try:
            sent = exporter.export(played.spans) is SpanExportResult.SUCCESS
            why = logged.buffer[0].getMessage() if logged.buffer else ""
        except OSError as error:
            # Older exporters raise when they cannot connect.
            sent, why = False, str(error)
        if not sent:
            if not failing and not stop.is_set():
                print(f"Cannot send to {url}; will keep trying. {why}", file=sys.stderr)
            failing = True
            continue
        if scenario.fault is not None:
            service = scenario.service
            print(
                f"broken run: {scenario.fault.name:19} trace {played.trace_id}  "
                f"{service.name} {service.version}, agent {service.agent}",
                flush=True,
            )
        scenario, failing = next(scenarios), False
