"""Exports the simulated agents' spans at a steady pace, and says which runs are broken."""

import logging
import random
import sys
import threading
from typing import Final

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace.export import SpanExportResult

from spanguard.demo.agents import Agents
from spanguard.demo.scenarios import schedule

_PAUSE: Final = 0.25
# A stop waits this long, at most, for an export that is being retried.
_EXPORT_TIMEOUT: Final = 3


class _Complaint(logging.Handler):
    """The exporter tells why it failed only through its log, and does so at every attempt."""

    text = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.text = self.text or record.getMessage()


def feed(url: str, headers: dict[str, str], stop: threading.Event) -> None:
    """Send until `stop` is set. A scenario that the endpoint does not take is played again."""
    complaint, log = _Complaint(), logging.getLogger("opentelemetry.exporter")
    log.addHandler(complaint)
    log.setLevel(logging.WARNING)
    log.propagate = False
    exporter = OTLPSpanExporter(url, headers=headers, timeout=_EXPORT_TIMEOUT)
    rng = random.Random()
    agents, scenarios = Agents(rng), schedule(rng)
    scenario, failing = next(scenarios), False
    while not stop.wait(_PAUSE):
        played, complaint.text = agents.play(scenario), ""
        try:
            sent = exporter.export(played.spans) is SpanExportResult.SUCCESS
        except OSError as error:
            # Older exporters raise when they cannot connect.
            sent, complaint.text = False, str(error)
        if not sent:
            if not failing and not stop.is_set():
                print(f"Cannot send to {url}; will keep trying. {complaint.text}", file=sys.stderr)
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
