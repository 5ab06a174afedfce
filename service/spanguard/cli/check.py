"""`spanguard check`."""

import argparse
import gc
import io
import os
import sqlite3
import sys
from collections import Counter
from contextlib import closing

import msgspec

from spanguard.cli.fetching import fetch_traces
from spanguard.cli.files import read_files
from spanguard.cli.main import CommandError
from spanguard.formats import InputError
from spanguard.model.causes import advice
from spanguard.model.findings import Verdict
from spanguard.offline.checker import BatchChecker
from spanguard.offline.summary import Summary
from spanguard.offline.tree import draw, explain, printable
from spanguard.settings.load import load

_MAX_SCOPES = 20


def run(arguments: argparse.Namespace) -> int:
    if bool(arguments.files) == bool(arguments.source):
        raise CommandError("give either files or --from BACKEND URL")
    policy = load(vars(arguments), os.environ).policy()
    gc.set_threshold(50_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        with closing(BatchChecker(policy)) as checker:
            if arguments.source:
                fetch_traces(arguments, checker)
            else:
                read_files(arguments.files, checker)
            show = _print_json if arguments.format == "json" else _print_text
            summary = show(checker, arguments.explain)
    except InputError as error:
        raise CommandError(printable(str(error))) from None
    except sqlite3.OperationalError as error:
        raise CommandError(f"cannot sort the spans in the temporary folder: {error}") from None
    return 1 if summary.severities["error"] else 0 if summary.verdicts.total() else 3


def _explanation(trace_id: bytes, verdict: Verdict) -> bytes:
    assert verdict.explanation is not None
    run = {"trace_id": trace_id.hex(), "span_id": verdict.span.id.hex(), "verdict": verdict.name}
    calls = [ruling._asdict() for ruling in verdict.explanation.calls]
    return msgspec.json.encode(run | {"invariants": verdict.explanation.invariants, "calls": calls})


def _print_json(checker: BatchChecker, explained: bool) -> Summary:
    """Findings are written as they come, so the summary follows them."""
    summary, write = Summary(), sys.stdout.buffer.write
    separator = b"\n"
    runs: list[bytes] = []
    write(b'{"findings": [')
    for trace_id, judged in checker.results(explain=explained):
        summary.add(judged)
        for finding in judged.raised:
            cause = advice(finding.kind, finding.cause)
            advised = {"fixed_by": cause.fixed_by or None, "fix": cause.fix}
            write(separator + msgspec.json.encode(msgspec.structs.asdict(finding) | advised))
            separator = b",\n"
        runs += [_explanation(trace_id, verdict) for verdict in judged.verdicts if explained]
    write(b'],\n"runs": [%b' % b",\n".join(runs) if explained else b"")
    totals = {"spans": checker.spans, "traces": checker.traces, **summary.as_json()}
    totals["scopes"] = [
        {"service": k[0], "scope": k[1], "spans": n, "unrecognised": checker.unrecognised[k]}
        for k, n in sorted(checker.scopes.items())
    ]
    write(b'],\n"summary": %b}\n' % msgspec.json.encode(totals))
    return summary


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{number} {name}" for name, number in counts.items() if number) or "none"


def _print_text(checker: BatchChecker, explained: bool) -> Summary:
    summary = Summary()
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for trace_id, judged in checker.results(explain=explained):
        summary.add(judged)
        for verdict in judged.verdicts if explained else ():
            print(explain(trace_id, verdict), end="\n\n")
        if any(finding.severity != "info" for finding in judged.raised):
            print(draw(judged.spans, judged.raised, colour=colour), end="\n\n")
    unplaced = f" ({checker.unplaced} without ids, not checked)" if checker.unplaced else ""
    print(f"Spans:      {checker.spans} in {checker.traces} trace(s){unplaced}")
    print(f"Runs:       {_counts(summary.verdicts)}")
    print(f"Tool calls: {_counts(summary.calls)}")
    print(f"Findings:   {_counts(summary.kinds)}")
    if summary.causes:
        print(f"Causes:     {_counts(summary.causes)}")
    if summary.severities["info"]:
        print("            --format json lists the info findings too")
    for service, coverage in sorted(summary.services.items()):
        shares = ", ".join(f"{name} {n}/{coverage.runs}" for name, n in coverage.checked.items())
        print(f"\nCoverage of {printable(service)}: {shares}")
        for line in coverage.advice():
            print(f"  {line}")
    if not summary.verdicts.total():
        _print_scopes("No agent run was found. The spans came from:", checker.scopes)
    if checker.unrecognised:
        _print_scopes("These spans look like an LLM's, but match no dialect:", checker.unrecognised)
    return summary


def _print_scopes(heading: str, scopes: Counter[tuple[str, str]]) -> None:
    print(f"\n{heading}")
    for (service, scope), spans in scopes.most_common(_MAX_SCOPES):
        print(f"  {printable(service)}, scope {printable(scope) or '(unnamed)'}: {spans} span(s)")
    print("  In-house spans can be described under `dialects` in the --config file.")
