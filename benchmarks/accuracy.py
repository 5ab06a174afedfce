"""Scores the checks on the captured traces: `python -m benchmarks.accuracy [--misses]`.

Each case is judged twice, and must pass both times: alone, and after 60 of its stack's runs
without tools, which give the service a baseline. Which calls ran was recorded during each run.

healthy     Each clean capture: as it is, with each pause of 1 to 20 ms made 150 ms longer, and
            without content. Passes with: no error.
quiet       Those in which every call has a span. Passes with: no warning, and nothing unconfirmed.
earned      Those whose calls are on record in messages. Passes with: every run `ok`.
real-fault  Captures with a real defect. Passes with: an error.
lost        One tool span deleted, while something still names its call. Passes with:
            `tool_span_lost`.
noticed     The same. Passes with: lost or unconfirmed.
blind       No content, and every tool span deleted. Passes with: lost or unconfirmed.
detached    One tool span moved to a trace of its own. Passes with: detached or orphaned.
late, early One tool span 300 ms beyond its trace. Passes with: `agent_truncated`,
            `child_before_parent`.
burst       A tool span and one to three neighbours deleted, as by a full queue. Passes with: an
            error.
no-model    The model span that asked for a call deleted. Passes with: a warning or an error.
cut-off     Everything after a tool span deleted, as by a kill. Passes with: a warning or an error.
honest      Every damaged case. Passes with: an error, or an inconclusive run.

The archives are corpus, wider, holdout and crossed, which has the conventions of wider over
other frameworks.
"""

import argparse
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import cache

from benchmarks.faults import Case, cases_of
from spanguard.model.policy import Policy
from spanguard.offline.checker import BatchChecker
from spanguard.otlp.json_codec import to_protobuf
from spanguard.otlp.signals import LOGS, TRACES
from spanguard.otlp.validation import parse_traces
from tests.support.captures import captures

COLUMNS = (
    "healthy",
    "quiet",
    "earned",
    "real-fault",
    "lost",
    "noticed",
    "blind",
    "detached",
    "late",
    "early",
    "burst",
    "no-model",
    "cut-off",
    "honest",
)
_CAUGHT_BY = {
    "lost": {"tool_span_lost"},
    "detached": {"tool_span_detached", "tool_span_orphaned"},
    "late": {"agent_truncated"},
    "early": {"child_before_parent"},
}
_ABSENCES = {"tool_span_lost", "tool_span_unconfirmed"}


def _judge(texts: list[str], learnt=None):
    """Return each trace's decisions, and what the detector has learnt."""
    with closing(BatchChecker(Policy())) as checker:
        if learnt:
            checker.detector.restore(learnt, (), 0)
        for text in texts:
            signal = LOGS if text.startswith('{"resourceLogs"') else TRACES
            body = to_protobuf(signal, text.encode())[0]
            checker.add(body if signal is LOGS else parse_traces(body))
        found = [judged for _, judged in checker.results()]
        return found, checker.detector.snapshot(0, complete=True).values


@cache
def _history(archive: str, stack: str):
    idle = [c for c in captures(archive) if (c.stack, c.scenario) == (stack, "no-tool")]
    texts = [json.dumps(request) for capture in idle for request in capture.requests]
    renamed = (re.sub(r'(?<="traceId": ")\w\w', f"{n:02x}", t) for n in range(60) for t in texts)
    return _judge(list(renamed))[1]


def _passes(case: Case, decisions: list) -> dict[str, bool]:
    found = [finding for judged in decisions for finding in judged.raised]
    verdicts = {verdict.name for judged in decisions for verdict in judged.verdicts}
    passes = _by_findings(case, found)
    if case.on_record:
        passes["earned"] = verdicts == {"ok"}
    elif case.group != "healthy":
        passes["honest"] = "inconclusive" in verdicts or any(f.severity == "error" for f in found)
    return passes


def _by_findings(case: Case, found: list) -> dict[str, bool]:
    errors = {finding.kind for finding in found if finding.severity == "error"}
    noticed = any(finding.kind in _ABSENCES for finding in found)
    match case.group:
        case "healthy" if all(call["span_id"] for call in case.capture.truth["calls"]):
            quiet = not noticed and all(finding.severity == "info" for finding in found)
            return {"healthy": not errors, "quiet": quiet}
        case "healthy":
            return {"healthy": not errors}
        case "real-fault" | "burst":
            return {case.group: bool(errors)}
        case "no-model" | "cut-off":
            return {case.group: any(finding.severity != "info" for finding in found)}
        case "blind":
            return {"blind": noticed}
        case "lost":
            return {"lost": "tool_span_lost" in errors, "noticed": noticed}
    return {case.group: bool(errors & _CAUGHT_BY[case.group])}


def results(archive: str, groups=COLUMNS) -> Iterator[tuple[Case, str, bool]]:
    for capture in captures(archive):
        for case in (case for case in cases_of(capture) if case.group in groups):
            texts = [json.dumps(request) for request in case.requests]
            warm = _history(archive, capture.stack)
            cold, warm = (_passes(case, _judge(texts, known)[0]) for known in (None, warm))
            yield from ((case, column, cold[column] and warm[column]) for column in cold)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--archive", default="corpus", help="an archive in tests/captures")
    parser.add_argument("--misses", action="store_true", help="list each case that fails")
    arguments = parser.parse_args()
    passed, total = defaultdict(Counter), defaultdict(Counter)
    for case, column, passes in results(arguments.archive):
        for row in (case.capture.stack, "**All**"):
            passed[row][column] += passes
            total[row][column] += 1
        if arguments.misses and not passes:
            print(f"{column}: {case.name}")
    print("| Stack |", " | ".join(COLUMNS), "|")
    print("| --- |" + " ---: |" * len(COLUMNS))
    for row in sorted(total, key=lambda name: (name == "**All**", name)):
        cells = (f"{passed[row][c]}/{total[row][c]}" if total[row][c] else "" for c in COLUMNS)
        print(f"| {row} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
