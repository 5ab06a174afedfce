"""An application's tracer provider, with its spans at hand."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from spanguard.detector.index import MIN_SAMPLES
from spanguard.sdk import agent_run
from tests.support.processes import REPOSITORY
from tests.support.rig import findings

# A drain timeout that no passing test reaches.
FOREVER = 60


class Traced:
    def __init__(self, *processors, **options) -> None:
        self.provider = TracerProvider(shutdown_on_exit=False, **options)
        self.tracer = self.provider.get_tracer("framework")
        self._exporter = InMemorySpanExporter()
        for processor in (SimpleSpanProcessor(self._exporter), *processors):
            self.provider.add_span_processor(processor)

    def run(self, name="helper", drain_timeout=FOREVER, **options):
        return agent_run(name, drain_timeout, tracer_provider=self.provider, **options)

    def tool_span(self, name, call_id, **options):
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.id": call_id,
        }
        return self.tracer.start_span(f"execute_tool {name}", attributes=attributes, **options)

    def teach_baseline(self) -> None:
        """Add runs so short that any declared call without a span or an excuse is lost."""
        attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": "helper",
            "gen_ai.output.messages": '[{"role": "assistant", "parts": []}]',
        }
        for _ in range(MIN_SAMPLES):
            self.tracer.start_span("invoke_agent", attributes=attributes, start_time=1).end(2)

    @property
    def spans(self) -> list:
        return list(self._exporter.get_finished_spans())

    @property
    def names(self) -> list[str]:
        return [span.name for span in self.spans]

    def request(self) -> bytes:
        return encode_spans(self.spans).SerializeToString()

    def kinds(self, severity="error", **settings) -> list[str]:
        found = findings(self.request(), **settings)
        return sorted(finding.kind for finding in found if finding.severity == severity)


def run_pytest(folder: Path, source: str) -> dict[str, str]:
    """Run tests as a user would. Return each one's failure, which is empty if it passed."""
    (folder / "test_user.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "--junit-xml=report.xml"]
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY)}
    output = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    report = ElementTree.parse(folder / "report.xml")
    assert report.find(".//error") is None, output.stdout
    return {case.get("name"): case.findtext("failure", "") for case in report.iter("testcase")}
