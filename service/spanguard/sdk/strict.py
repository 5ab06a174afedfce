"""What a strict run checks as it ends, spans made by other instrumentation included."""

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from spanguard.checks.catalogue import BEFORE_PARENT, LOST, TRUNCATED
from spanguard.checks.policy import Policy
from spanguard.checks.runs import Tree
from spanguard.facts.model import Call, Fact
from spanguard.sdk.calls import SCOPE, uncovered
from spanguard.sdk.capture import Capture
from spanguard.sdk.errors import AgentSpanInvariantError, ToolSpanLossError


class Inspection:
    def __init__(self, provider: trace.TracerProvider) -> None:
        self._capture = Capture()
        self._span_id = b""
        if isinstance(provider, TracerProvider):
            self._capture.attach(provider)

    def focus(self, span: trace.Span) -> None:
        self._capture.only_trace = span.get_span_context().trace_id
        self._span_id = span.get_span_context().span_id.to_bytes(8)

    def stop(self) -> None:
        self._capture.detach()

    def conclude(self, name: str, missing: list[Call]) -> None:
        """Raise if the run is broken. `missing` are the calls that the guard made no span for."""
        if self._capture.full:
            return
        lost = []
        for judged in self._capture.judged(Policy()):
            if self._span_id not in judged.facts:
                continue
            missing = self._without_foreign_span(missing, judged.facts)
            for finding in judged.report.findings:
                if finding.run_span_id != self._span_id.hex():
                    continue
                if finding.kind in (BEFORE_PARENT.name, TRUNCATED.name) and finding.tool:
                    raise AgentSpanInvariantError(f"run {name!r}: {finding.message}")
                if finding.kind == LOST.name:
                    lost.append(Call(finding.call_id or "", finding.tool or ""))
        known = {call.id for call in missing}
        if missing := missing + [call for call in lost if call.id not in known]:
            listed = ", ".join(f"{call.name!r} ({call.id or 'no id'})" for call in missing)
            raise ToolSpanLossError(
                f"run {name!r} has no span for {listed}; use run.tool or run.bind, or run.skip "
                "for a call that did not run",
                [call.id or call.name for call in missing],
            )

    def _without_foreign_span(self, calls: list[Call], facts: dict[bytes, Fact]) -> list[Call]:
        run = next(run for run in Tree(facts, final=True).runs if run.span.id == self._span_id)
        # The guard's own spans have each covered a call already.
        run.tools = [tool for tool in run.tools + run.inner if tool.origin.scope != SCOPE]
        run.subruns = [below for below in run.subruns if below[0].span.origin.scope != SCOPE]
        run.span.event_calls = ()
        return uncovered(calls, run)
