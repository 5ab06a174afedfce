"""Which attributes and events a trace's open findings put on which spans."""

from collections.abc import Iterable
from typing import Any, Final

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from spanguard.model.findings import Finding
from spanguard.model.kinds import DETACHED, LOST, TRUNCATED, USAGE
from spanguard.model.spans import SpanSummary

FINDINGS: Final = "spanguard.findings"
LOST_CALL_IDS: Final = "spanguard.lost_call_ids"
MAX_LOST_CALL_IDS: Final = 256
MAX_EVENTS: Final = 64
# Among the marks, this key has span events.
_EVENTS: Final = ""

Marks = dict[str, Any]


def marks_for(
    findings: Iterable[Finding], detached: Iterable[bytes], spans: dict[bytes, SpanSummary]
) -> dict[bytes, Marks]:
    by_span: dict[bytes, Marks] = {span_id: {FINDINGS: [DETACHED.name]} for span_id in detached}
    for finding in findings:
        if finding.severity not in ("error", "warning"):
            continue
        # The run comes last, so that `marks` is the run's below.
        for span_id in (finding.span_id, finding.run_span_id or finding.span_id):
            marks = by_span.setdefault(bytes.fromhex(span_id), {FINDINGS: []})
            if finding.kind not in marks[FINDINGS]:
                marks[FINDINGS].append(finding.kind)
        evidence = finding.evidence
        if finding.severity == "error":
            marks |= {"spanguard.verdict": "violated"} if finding.run_span_id else {}
            if len(marks.setdefault(_EVENTS, [])) < MAX_EVENTS:
                marks[_EVENTS].append(_event(finding, spans.get(bytes.fromhex(finding.span_id))))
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


def _event(finding: Finding, span: SpanSummary | None) -> Span.Event:
    """Its keys are spanguard's own: with GenAI's, it would be read as a record of the call."""
    edge = 0 if span is None else span.end if finding.kind == TRUNCATED.name else span.start
    event = Span.Event(name=f"spanguard.{finding.kind}", time_unix_nano=finding.gap[0] or edge)
    event.attributes.add(key="spanguard.finding_id").value.string_value = finding.id
    for name in ("kind", "message", "tool", "call_id", "cause", "other_trace_id"):
        if text := getattr(finding, name):
            event.attributes.add(key=f"spanguard.{name}").value.string_value = text
    return event


def marked(raw: bytes, marks: Marks) -> bytes:
    """Return the span with the marks. They replace those of an earlier hop, and lists merge."""
    span = Span.FromString(raw)
    values = {}
    if b"spanguard." in raw or b"gen_ai.agent.truncated" in raw:
        values = {item.key: item.value for item in span.attributes if item.key in marks}
    for key, mark in marks.items():
        if key == _EVENTS:
            present = {(event.name, event.time_unix_nano, _subject(event)) for event in span.events}
            span.events.extend(
                e for e in mark if (e.name, e.time_unix_nano, _subject(e)) not in present
            )
            continue
        value = values[key] if key in values else span.attributes.add(key=key).value
        if isinstance(mark, list):
            listed = {item.string_value for item in value.array_value.values}
            for item in mark:
                if item not in listed:
                    value.array_value.values.add(string_value=item)
        elif isinstance(mark, str):
            value.string_value = mark
        elif isinstance(mark, bool):
            value.bool_value = mark
        elif isinstance(mark, int):
            value.int_value = mark
        else:
            value.double_value = mark
    return span.SerializeToString()


def _subject(event: Span.Event) -> tuple[str, ...]:
    """A finding's id depends on the tenant, which a second hop may not be told."""
    named = ("spanguard.tool", "spanguard.call_id")
    return tuple(item.value.string_value for item in event.attributes if item.key in named)
