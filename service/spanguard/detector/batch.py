"""Judges traces that are all at hand and complete, so that nothing is waited for."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from spanguard.checks.context import Report
from spanguard.checks.index_keys import shown_by
from spanguard.checks.judge import judge
from spanguard.detector.events import Decisions
from spanguard.detector.lookups import Sources, TraceLookups
from spanguard.detector.state import TraceState
from spanguard.model.policy import Policy
from spanguard.model.spans import LogEvidence, SpanSummary


class CompleteTraces(Protocol):
    def __iter__(self) -> Iterator[bytes]:
        """Yield the id of each trace that has a GenAI span."""

    def __contains__(self, trace_id: bytes) -> bool:
        """Whether a trace of any sort is in the input."""

    def samples(self) -> Iterable[SpanSummary]:
        """Return, for each service, a root and another span of each role."""

    def read(self, trace_id: bytes) -> tuple[dict[bytes, SpanSummary], list[LogEvidence]]: ...


def judge_all(
    traces: CompleteTraces, policy: Policy, sources: Sources, explain: bool
) -> Iterator[tuple[bytes, Decisions]]:
    index, sources = sources.known, sources._replace(has_arrived=traces.__contains__)

    index.learn("", shown_by(traces.samples()), ())

    def judged(trace_id: bytes) -> tuple[Report, Decisions, bool]:
        spans, logs = traces.read(trace_id)
        lookups = TraceLookups(sources, trace_id, "", TraceState(0, 0, 0, spans=spans))
        report = judge(spans, logs, policy, lookups, final=True, explain=explain)
        return report, Decisions(report.verdicts, report.findings, spans=spans), bool(lookups.keys)

    # The ids of the traces that depend on others, end to end.
    deferred = bytearray()
    for trace_id in traces:
        report, decisions, subscribed = judged(trace_id)
        index.add("", report.entries)
        index.learn("", report.shown, report.verdicts)
        if subscribed or any(verdict.toolless for verdict in report.verdicts):
            deferred += trace_id
        else:
            yield trace_id, decisions
    starts = range(0, len(deferred), 16)
    # Runs make their claims first, so that tool spans know whether to report themselves.
    for start in starts if index.entries else ():
        index.add("", judged(bytes(deferred[start : start + 16]))[0].entries)
    for start in starts:
        trace_id = bytes(deferred[start : start + 16])
        yield trace_id, judged(trace_id)[1]
