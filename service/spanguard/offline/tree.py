"""Draws a broken trace as a tree, with a time line beside it."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Final, NamedTuple

from spanguard.model.causes import UNKNOWN, advice
from spanguard.model.findings import Finding, Verdict
from spanguard.model.kinds import DETACHED, LOST, MODEL_LOST
from spanguard.model.spans import OTHER, SpanSummary
from spanguard.model.text import duration, printable

by_start: Final = attrgetter("start", "id")
_BAR: Final = 28
_LABEL: Final = 52
_MAX_ROWS: Final = 60
_MAX_INDENT: Final = 8
_STATES: Final = {LOST.name: "lost", MODEL_LOST.name: "lost", DETACHED.name: "detached"}
_COLOURS: Final = {"error": "31", "warning": "33", "info": "2"}


class _Row(NamedTuple):
    label: str
    start: int
    end: int
    findings: Sequence[Finding]
    missing: bool = False


def _rows(spans: dict[bytes, SpanSummary], findings: Sequence[Finding]) -> Iterator[_Row]:
    on: dict[bytes, list[Finding]] = {}
    below: dict[bytes, list[SpanSummary | Finding]] = {}
    for finding in findings:
        span_id = bytes.fromhex(finding.span_id)
        if "gap_start_unix_nano" in finding.evidence:
            below.setdefault(span_id, []).append(finding)
        else:
            on.setdefault(span_id, []).append(finding)
    shown = _relevant(spans, [*on, *below])
    tops: list[SpanSummary | Finding] = []
    for span in sorted((spans[span_id] for span_id in shown), key=by_start):
        (below.setdefault(span.parent, []) if span.parent in shown else tops).append(span)
    stack = [(item, "", "") for item in reversed(tops)]
    while stack:
        item, lead, indent = stack.pop()
        if isinstance(item, Finding):
            state = _STATES.get(item.kind, "no span")
            what = item.tool or ("model call" if item.kind == MODEL_LOST.name else "tool call")
            label = f"{lead}[{state}] {what}"
            yield _Row(label, _start(item), int(item.evidence["gap_end_unix_nano"]), [item], True)
            continue
        yield _Row(lead + item.name, item.start, item.end, on.get(item.id, ()))
        children = sorted(below.get(item.id, ()), key=_start)
        indent = indent[-3 * _MAX_INDENT :]
        for number, child in enumerate(reversed(children)):
            branch, rail = ("├─ ", "│  ") if number else ("└─ ", "   ")
            stack.append((child, indent + branch, indent + rail))


def _start(item: SpanSummary | Finding) -> int:
    return (
        item.start if isinstance(item, SpanSummary) else int(item.evidence["gap_start_unix_nano"])
    )


def _relevant(spans: dict[bytes, SpanSummary], blamed: list[bytes]) -> set[bytes]:
    """Return the spans at fault, some of the other GenAI spans, and the ancestors of both."""
    shown: set[bytes] = set()
    others = [span.id for span in sorted(spans.values(), key=by_start) if span.role != OTHER]
    for number, span_id in enumerate(blamed + others):
        if number >= len(blamed) and len(shown) >= _MAX_ROWS:
            break
        for _ in range(_MAX_ROWS):
            if span_id in shown or span_id not in spans:
                break
            shown.add(span_id)
            span_id = spans[span_id].parent
    return shown


def draw(
    spans: dict[bytes, SpanSummary], findings: Sequence[Finding], *, colour: bool = False
) -> str:
    """Draw one trace's findings."""

    def painted(text: str, severity: str) -> str:
        return f"\x1b[{_COLOURS[severity]}m{text}\x1b[0m" if colour else text

    rows = list(_rows(spans, findings))
    first = min((row.start for row in rows), default=0)
    scale = _BAR / max(1, max((row.end for row in rows), default=0) - first)
    width = min(_LABEL, max((len(printable(row.label)) for row in rows), default=0))
    who = " / ".join(filter(None, (findings[0].service, findings[0].agent)))
    lines = [f"trace {findings[0].trace_id}  {printable(who)}"]
    for row in rows:
        left = min(_BAR - 1, int((row.start - first) * scale))
        size = max(1, min(_BAR, round((row.end - first) * scale)) - left)
        bar = (" " * left + ("░" if row.missing else "█") * size).ljust(_BAR)
        label = printable(row.label)
        label = label if len(label) <= width else label[: width - 1] + "…"
        line = f"  {label:<{width}}  {bar} {duration(row.end - row.start):>8}"
        if row.findings:
            kinds = ", ".join(sorted({finding.kind for finding in row.findings}))
            line = painted(f"{line}  ← {kinds}", min(row.findings, key=_rank).severity)
        lines.append(line)
    for finding in sorted(findings, key=_rank):
        call = f" (call {finding.call_id})" if finding.call_id else ""
        heading = painted(f"{finding.severity} {finding.kind}", finding.severity)
        lines.append(f"  {heading}: {printable(finding.message + call)}")
    for cause, evidence in {advice(f.kind, f.cause): f.cause_evidence for f in findings}.items():
        if cause.name:
            if cause.name != UNKNOWN.name or cause is UNKNOWN:
                lines.append(f"  cause {cause.name}: {printable(evidence or '')}")
            lines.append(f"  fix{cause.fixed_by and f' in the {cause.fixed_by}'}: {cause.fix}")
    return "\n".join(lines)


def _rank(finding: Finding) -> int:
    return list(_COLOURS).index(finding.severity)


def explain(trace_id: bytes, verdict: Verdict) -> str:
    """Say how a run came by its verdict."""
    assert verdict.explanation is not None
    who = " / ".join(filter(None, (verdict.service, verdict.agent)))
    reason = f" ({verdict.reason})" if verdict.name == "inconclusive" else ""
    states = ", ".join(f"{name} {state}" for name, state in verdict.explanation.invariants.items())
    lines = [
        f"run {trace_id.hex()}/{verdict.span.id.hex()}  {who}: {verdict.name}{reason}",
        f"  invariants: {states}",
    ]
    for tool, call_id, outcome, rule, why in verdict.explanation.calls:
        call = " ".join(filter(None, (tool, call_id))) or "(not on record)"
        lines.append(f"  call {call}: {outcome} by rule {rule}, since {why}")
    return "\n".join(map(printable, lines))
