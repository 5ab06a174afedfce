"""What a strict run checks as it ends, spans made by other instrumentation included."""

from spanguard.detector import uncovered_calls
from spanguard.model.kinds import BEFORE_PARENT, LOST, TRUNCATED
from spanguard.model.policy import Policy
from spanguard.model.spans import Call, SpanSummary
from spanguard.sdk.calls import SCOPE
from spanguard.sdk.capture import Capture
from spanguard.sdk.errors import AgentSpanInvariantError, ToolSpanLossError


def check_run(capture: Capture, span_id: bytes, name: str, missing: list[Call]) -> None:
    """Raise if the run is broken. `missing` are the calls that the guard made no span for."""
    lost = []
    for decisions in capture.judged(Policy()):
        for verdict in decisions.verdicts:
            if verdict.span.id == span_id and (run := verdict.explanation):
                missing = uncovered_calls(missing, _foreign(run.tools), _foreign(run.subagents), ())
        for finding in decisions.raised:
            if finding.run_span_id != span_id.hex():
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


def _foreign(spans: list[SpanSummary]) -> list[Call]:
    """Leave out the guard's own spans, each of which has covered a call already."""
    return [Call(span.call_id, span.callee) for span in spans if span.origin.scope != SCOPE]
