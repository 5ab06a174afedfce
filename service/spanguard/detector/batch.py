"""Judges traces that are all at hand and complete, so that nothing is waited for."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

from spanguard.checks.context import Report
from spanguard.checks.index_keys import shown_by
from spanguard.checks.judge import judge
from spanguard.detector.attribution import Attribution
from spanguard.detector.events import Decisions
from spanguard.detector.lookups import Sources, TraceLookups
from spanguard.detector.partial_traces import PartialTraces
from spanguard.detector.state import TraceState
from spanguard.model.policy import ACCEPTED, Policy
from spanguard.model.spans import LogEvidence, SpanSummary


class CompleteTraces(Protocol):
    def __iter__(self) -> Iterator[bytes]:
        """Yield the id of each trace that has a GenAI span."""

    def __contains__(self, trace_id: bytes) -> bool:
        """Whether a trace of any sort is in the input."""

    def samples(self) -> Iterable[SpanSummary]:
        """Return, for each service, a root and another span of each role."""

    def last_ends(self) -> Mapping[bytes, int]:
        """Return when each process's last span ended."""

    def read(self, trace_id: bytes) -> tuple[dict[bytes, SpanSummary], list[LogEvidence]]: ...


def judge_all(
    traces: CompleteTraces, policy: Policy, sources: Sources, explain: bool
) -> Iterator[tuple[bytes, Decisions]]:
    index, sources = sources.known, sources._replace(has_arrived=traces.__contains__)
    index.learn("", shown_by(traces.samples()), ())
    attribution = Attribution(PartialTraces())
    attribution.last_heard.update(traces.last_ends())

    def judged(trace_id: bytes) -> tuple[Report, Decisions, TraceLookups]:
        spans, logs = traces.read(trace_id)
        lookups = TraceLookups(sources, trace_id, "", TraceState(0, 0, 0, spans=spans))
        report = judge(spans, logs, policy, lookups, final=True, explain=explain)
        raised = [finding for finding in report.findings if finding.severity != ACCEPTED]
        return report, Decisions(report.verdicts, raised, spans=spans), lookups

    def learn(report: Report, decisions: Decisions, lookups: TraceLookups) -> None:
        attribution.learn("", report, decisions)
        attribution.partial_traces.note(TraceState(0, 0, 0), report, lookups, _time_of(decisions))

    # The ids, end to end, of the traces that depend on others, and on the baselines alone.
    dependent, toolless = bytearray(), bytearray()
    for trace_id in traces:
        report, decisions, lookups = judged(trace_id)
        index.add("", report.entries)
        index.learn("", report.shown, report.verdicts)
        if lookups.keys or report.causes:
            dependent += trace_id
            continue
        learn(report, decisions, lookups)
        if any(verdict.toolless for verdict in report.verdicts):
            toolless += trace_id
        else:
            yield trace_id, decisions
    # Runs make their claims first, so that tool spans know whether to report themselves.
    for trace_id in _each(dependent):
        report, decisions, lookups = judged(trace_id)
        index.add("", report.entries)
        learn(report, decisions, lookups)
    for trace_id in _each(dependent + toolless):
        report, decisions, _ = judged(trace_id)
        if report.causes:
            attribution.attribute("", report, decisions, _time_of(decisions))
        yield trace_id, decisions


def _each(ids: bytearray) -> Iterator[bytes]:
    return (bytes(ids[start : start + 16]) for start in range(0, len(ids), 16))


def _time_of(decisions: Decisions) -> float:
    return next(iter(decisions.spans.values())).end / 1e9
