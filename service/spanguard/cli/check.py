"""`spanguard check`."""

import argparse
import gc
import io
import json
import os
import shutil
import sqlite3
import sys
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO

from msgspec.json import encode

from spanguard.cli.fetch_flags import has_fetch_flags
from spanguard.cli.files import read_files
from spanguard.cli.main import CommandError
from spanguard.formats import InputError
from spanguard.model.text import printable
from spanguard.offline.checker import BatchChecker
from spanguard.offline.tree import draw, explain
from spanguard.report import as_json, as_text
from spanguard.report.gate import Baseline, Gate
from spanguard.report.report import Extent, Report
from spanguard.report.totals import Totals
from spanguard.settings.load import load


def run(arguments: argparse.Namespace) -> int:
    if bool(arguments.files) == bool(arguments.source):
        raise CommandError("give either files or --from BACKEND URL")
    if arguments.files and has_fetch_flags(arguments):
        raise CommandError("files are judged whole; --service, --since and the like need --from")
    policy = load(vars(arguments), os.environ).policy()
    baseline = _baseline(arguments.baseline) if arguments.baseline else None
    gate = Gate(arguments.fail_on, arguments.min_runs, arguments.max_loss_rate, baseline)
    gc.set_threshold(50_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = None if arguments.format == "text" else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="replace")
    try:
        # `later` has what follows the totals in the output, and so waits for them.
        with (
            SpooledTemporaryFile(2**22, "w+", encoding="utf-8") as later,
            closing(BatchChecker(policy)) as checker,
        ):
            if arguments.source:
                from spanguard.cli.fetching import fetch_traces

                extent = fetch_traces(arguments, checker)
            else:
                read_files(arguments.files, checker)
                extent = Extent(checker.spans, checker.traces)
            totals = _judge(checker, arguments, later)
            counts = checker.unplaced, checker.scopes, checker.unrecognised
            report = Report(totals, gate.judge(totals), extent, *counts)
            later.seek(0)
            _finish(report, arguments, later)
    except InputError as error:
        raise CommandError(printable(str(error))) from None
    except sqlite3.OperationalError as error:
        raise CommandError(f"cannot sort the spans in the temporary folder: {error}") from None
    return report.outcome.status


def _baseline(name: str) -> Baseline:
    try:
        # A shell on Windows saves what it redirects as UTF-16.
        content = Path(name).read_bytes()
        return Baseline.read(content.decode(json.detect_encoding(content)).encode())
    except OSError as error:
        raise CommandError(f"--baseline {printable(name)}: {error.strerror}") from None
    except ValueError as error:
        why = f"it is not what `check --format json` writes ({printable(str(error))})"
        raise CommandError(f"--baseline {printable(name)}: {why}") from None


def _has_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def _judge(checker: BatchChecker, arguments: argparse.Namespace, later: IO[str]) -> Totals:
    totals, colour, write = Totals(), _has_colour(), sys.stdout.buffer.write
    is_json, is_text, separator = arguments.format == "json", arguments.format == "text", b"\n"
    write(b'{"findings": [' * is_json)
    for trace_id, judged in checker.results(explain=arguments.explain):
        totals.add(judged)
        for finding in judged.raised if is_json else ():
            write(separator + encode(as_json.finding_fields(finding)))
            separator = b",\n"
        for verdict in judged.verdicts if arguments.explain else ():
            if is_json:
                later.write(",\n" * bool(later.tell()))
                later.write(encode(as_json.run_fields(trace_id, verdict)).decode())
            elif is_text:
                later.write(f"{explain(trace_id, verdict)}\n\n")
        if is_text and arguments.all and any(f.severity != "info" for f in judged.raised):
            later.write(f"{draw(judged.spans, judged.raised, colour=colour)}\n\n")
    return totals


def _print(lines: Iterable[str]) -> None:
    sys.stdout.writelines(f"{line}\n" for line in lines)


def _finish(report: Report, arguments: argparse.Namespace, later: IO[str]) -> None:
    if arguments.format == "text":
        _print(as_text.table(report, everything=arguments.all))
        _print(() if arguments.all else as_text.examples(report, colour=_has_colour()))
        shutil.copyfileobj(later, sys.stdout)
        _print(as_text.totals_and_advice(report, everything=arguments.all))
        is_chosen = arguments.baseline or arguments.fail_on != "error"
        _print(as_text.outcome(report, with_failures=is_chosen))
    elif arguments.format == "json":
        sys.stdout.write('],\n"runs": [' * arguments.explain)
        shutil.copyfileobj(later, sys.stdout)
        _print(["],", f'"summary": {encode(as_json.summary_fields(report)).decode()}}}'])
    elif arguments.format == "html":
        from spanguard.report.as_html import html

        _print(html(report))
    else:
        from spanguard.report.for_ci import github, junit

        _print(github(report) if arguments.format == "github" else [junit(report)])
