"""Which attributes a trace's open findings put on which spans."""

from collections.abc import Iterable
from typing import Any, Final

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from spanguard.model.findings import Finding
from spanguard.model.kinds import DETACHED, LOST, TRUNCATED, USAGE

FINDINGS: Final = "spanguard.findings"
LOST_CALL_IDS: Final = "spanguard.lost_call_ids"
MAX_LOST_CALL_IDS: Final = 256

Marks = dict[str, Any]


def marks_for(findings: Iterable[Finding], detached: Iterable[bytes]) -> dict[bytes, Marks]:
    by_span: dict[bytes, Marks] = {span_id: {FINDINGS: [DETACHED.name]} for span_id in detached}
    for finding in findings:
        if finding.severity == "info":
            continue
        # The run comes last, so that `marks` is the run's below.
        for span_id in (finding.span_id, finding.run_span_id or finding.span_id):
            marks = by_span.setdefault(bytes.fromhex(span_id), {FINDINGS: []})
            if finding.kind not in marks[FINDINGS]:
                marks[FINDINGS].append(finding.kind)
        evidence = finding.evidence
        if finding.kind == TRUNCATED.name:
            marks["gen_ai.agent.truncated"] = True
        elif finding.kind == USAGE.name:
            marks["spanguard.usage.input_tokens"] = evidence["input_tokens"]
            marks["spanguard.usage.output_tokens"] = evidence["output_tokens"]
        elif finding.kind == LOST.name and finding.call_id:
            if len(marks.setdefault(LOST_CALL_IDS, [])) < MAX_LOST_CALL_IDS:
                marks[LOST_CALL_IDS].append(finding.call_id)
        if "unaccounted_ms" in evidence:
            marks["spanguard.unaccounted_time_ms"] = float(evidence["unaccounted_ms"])
    return by_span


def marked(raw: bytes, marks: Marks) -> bytes:
    """Return the span with the marks. They replace those of an earlier hop, and lists merge."""
    span = Span.FromString(raw)
    values = {}
    if b"spanguard." in raw or b"gen_ai.agent.truncated" in raw:
        values = {item.key: item.value for item in span.attributes if item.key in marks}
    for key, mark in marks.items():
        value = values[key] if key in values else span.attributes.add(key=key).value
        if isinstance(mark, list):
            present = {item.string_value for item in value.array_value.values}
            for item in mark:
                if item not in present:
                    value.array_value.values.add(string_value=item)
        elif isinstance(mark, bool):
            value.bool_value = mark
        elif isinstance(mark, int):
            value.int_value = mark
        else:
            value.double_value = mark
    return span.SerializeToString()
