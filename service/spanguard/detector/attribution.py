"""Gives each error its cause, from its own trace and from what has happened to others."""

from collections import OrderedDict, deque
from typing import Final

from spanguard.checks.causes import CAUSE_RULES, FROM_HISTORY, CauseEvidence
from spanguard.checks.context import Report
from spanguard.checks.rules import first_match
from spanguard.detector import history
from spanguard.detector.events import Decisions
from spanguard.detector.history import History, Subject, Version
from spanguard.detector.partial_traces import PartialTraces
from spanguard.model.causes import CAUSE_SINCE, NO_TOOL_SPANS, UNKNOWN
from spanguard.model.findings import Finding, Verdict
from spanguard.model.kinds import DETACHED, LOST
from spanguard.model.spans import Origin

MAX_PROCESSES: Final = 20_000
# How far apart, in nanoseconds, two things in one process may be and still count as together.
_TOGETHER: Final = 10**9
# Subjects other than tools, whose names cannot hold a line break.
_ANY_TOOL, _RUNS, _TOOLS_OF, _ASTRAY = "\n", "\nruns ", "\ntools ", "\nastray "


def _version(verdict: Verdict) -> Version:
    run, turns = verdict.span.origin, verdict.recorder
    return (
        (run.service, run.version),
        (run.scope, run.scope_version),
        (turns.scope, turns.scope_version),
    )


def _faults_like(finding: Finding) -> str:
    return f"\n{finding.kind} {finding.agent}"


def _calls_of(agent: str, tool: str) -> str:
    """One agent may trace a tool that another does not, which is no change."""
    return f"{tool}\n{agent}"


def _release(origin: Origin) -> Version:
    return ((origin.service, origin.version),)


def _subject(tenant: str, origin: Origin, what: str) -> Subject:
    return tenant, origin.service, origin.environment, what


class Attribution:
    def __init__(self, partial_traces: PartialTraces) -> None:
        self.history = History()
        self.partial_traces = partial_traces
        # By process: when its latest span ended, and when it lost several spans in a row.
        self.last_heard: OrderedDict[bytes, int] = OrderedDict()
        self._overflows: dict[bytes, deque[tuple[int, int]]] = {}

    def hear_from(self, process: bytes, time: int) -> None:
        self.last_heard[process] = max(time, self.last_heard.pop(process, 0))
        if len(self.last_heard) > MAX_PROCESSES:
            self._overflows.pop(self.last_heard.popitem(last=False)[0], None)

    def learn(self, tenant: str, report: Report, decisions: Decisions) -> None:
        """Take in the runs that have just got their verdict, and the spans that came after all."""
        note, subjects = self.history.note, self.history.subjects
        for verdict in decisions.verdicts:
            origin, version, time = verdict.span.origin, _version(verdict), verdict.span.start
            service, environment = origin.service, origin.environment
            agent, tools = verdict.agent, verdict.spanned
            for what in (_RUNS + agent, *[_calls_of(agent, tool) for tool in tools]):
                note((tenant, service, environment, what), version, time, whole=True)
            for what in (_ANY_TOOL, _TOOLS_OF + agent, *tools) if tools else ():
                if (subject := (tenant, service, environment, what)) not in subjects:
                    note(subject, (), time, whole=True)
                subjects.move_to_end(subject)
        if decisions.raised or decisions.resolved:
            self._learn_findings(tenant, report, decisions)

    def _learn_findings(self, tenant: str, report: Report, decisions: Decisions) -> None:
        runs = {verdict.span.id.hex(): verdict for verdict in report.verdicts}
        # Each run counts once for each subject.
        noted: dict[tuple[str, str], bool] = {}
        for finding in decisions.raised:
            evidence, run = report.causes.get(finding.id), finding.run_span_id
            if evidence is None or finding.severity != "error":
                continue
            span = decisions.spans.get(bytes.fromhex(finding.span_id))
            if evidence.is_elsewhere and finding.tool and span:
                subject = _subject(tenant, span.origin, _ASTRAY + finding.tool)
                self.history.note(subject, _release(span.origin), span.start, whole=True)
            if run not in runs:
                continue
            if evidence.lacks_neighbour:
                process = runs[run].span.origin.process
                if process in self.last_heard:
                    self._overflows.setdefault(process, deque(maxlen=64)).append(finding.gap)
                continue
            noted[run, _faults_like(finding)] = False
            if finding.tool and finding.kind in (LOST.name, DETACHED.name):
                noted[run, _calls_of(runs[run].agent, finding.tool)] = finding.kind == DETACHED.name
        for finding, by in decisions.resolved:
            if by == "late_span" and finding.tool and (run := finding.run_span_id) in runs:
                noted[run, _calls_of(runs[run].agent, finding.tool)] = True
        for (run, what), whole in noted.items():
            span = runs[run].span
            subject = _subject(tenant, span.origin, what)
            self.history.note(subject, _version(runs[run]), span.start, whole=whole)

    def attribute(self, tenant: str, report: Report, decisions: Decisions, when: float) -> None:
        """Fill in the cause of the findings that are raised. `when` is as for `PartialTraces`."""
        runs = {verdict.span.id.hex(): verdict for verdict in report.verdicts}
        for finding in decisions.raised:
            if (evidence := report.causes.get(finding.id)) is None:
                continue
            span = decisions.spans.get(bytes.fromhex(finding.span_id))
            origin = (span or report.verdicts[0].span).origin
            if evidence.is_absent or finding.severity != "error":
                evidence.split = self.partial_traces.spread(tenant, finding.service, when)
            if evidence.broke_off_at and (heard := self.last_heard.get(origin.process)):
                evidence.process_silent = heard <= evidence.broke_off_at + _TOGETHER
            since = 0
            if finding.severity == "error" and (verdict := runs.get(finding.run_span_id or "")):
                since = self._look_back(tenant, finding, verdict, evidence)
            rule = first_match(CAUSE_RULES, evidence)
            if rule.outcome == UNKNOWN.name and finding.severity != "error":
                continue
            account = rule.when(evidence)
            detail = f" ({account})" if isinstance(account, str) else ""
            finding.cause = rule.outcome
            finding.cause_evidence = f"{rule.explanation[0].upper()}{rule.explanation[1:]}{detail}."
            if rule.id in FROM_HISTORY:
                finding.evidence[CAUSE_SINCE] = str(since if evidence.stopped else 0)
            tools = _subject(tenant, origin, _TOOLS_OF + (finding.agent or ""))
            is_untraced = rule.id in ("no_evidence", "unlisted") and not self.history.of(tools)
            if is_untraced and finding.kind == LOST.name:
                finding.evidence[NO_TOOL_SPANS] = True
                finding.cause_evidence += " This agent has never had a tool span."

    def _look_back(
        self, tenant: str, finding: Finding, verdict: Verdict, evidence: CauseEvidence
    ) -> int:
        """Fill in history's part of the evidence. Return when the tool last had a span."""
        origin, version = verdict.span.origin, _version(verdict)
        at_once = verdict.span.end - verdict.span.start

        def of(what: str) -> history.Versions:
            return self.history.of(_subject(tenant, origin, what))

        if evidence.is_absent and origin.instance:
            start, end = finding.gap
            evidence.overflow_nearby = any(
                since - _TOGETHER <= end and start <= until + _TOGETHER
                for since, until in self._overflows.get(origin.process, ())
            )
        if finding.kind != LOST.name or not finding.tool:
            faults = of(_faults_like(finding))
            runs = history.among(of(_RUNS + verdict.agent), faults)
            evidence.new_version = history.began_with(runs, version, at_once)
            return 0
        if _release(origin) in of(_ASTRAY + finding.tool):
            # A span that starts a trace of its own is sampled apart from its run.
            evidence.goes_astray = True
            return 0
        versions = of(_calls_of(verdict.agent, finding.tool))
        evidence.stopped = history.stopped(versions, verdict.span.start, at_once)
        if evidence.stopped and not origin.version:
            evidence.stopped += "; set service.version, so that a release can be ruled out"
        evidence.new_version = history.began_with(versions, version, at_once)
        if of(_ANY_TOOL) and not of(finding.tool):
            evidence.never_spanned = history.never_whole(versions)
        return history.last_whole(versions)
