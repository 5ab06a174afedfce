"""The report as JSON. Findings are written as they come, so the summary follows them."""

import msgspec

from spanguard.model.causes import advice
from spanguard.model.findings import Finding, Verdict
from spanguard.report.report import Report


def finding_fields(finding: Finding) -> dict[str, object]:
    cause, fields = advice(finding.kind, finding.cause), msgspec.structs.asdict(finding)
    del fields["raised_at"]
    return fields | {"fixed_by": cause.fixed_by or None, "fix": cause.fix}


def run_fields(trace_id: bytes, verdict: Verdict) -> dict[str, object]:
    assert verdict.explanation is not None
    run = {"trace_id": trace_id.hex(), "span_id": verdict.span.id.hex(), "verdict": verdict.name}
    calls = [ruling._asdict() for ruling in verdict.explanation.calls]
    return {**run, "invariants": verdict.explanation.invariants, "calls": calls}


def summary_fields(report: Report) -> dict[str, object]:
    outcome = report.outcome
    return {
        **report.extent._asdict(),
        **report.totals.as_json(),
        "scopes": [
            {"service": k[0], "scope": k[1], "spans": n, "unrecognised": report.unrecognised[k]}
            for k, n in sorted(report.scopes.items())
        ],
        "gate": {
            "status": outcome.status,
            "message": outcome.summary,
            "failures": [f._asdict() | {"message": said} for f, said in outcome.failures.items()],
        },
    }
