"""Compare spans per CPU-second and peak memory of spanguard, the Collector and Rotel.

Runs are in shuffled order.
The table goes to standard output. Each subject's pid goes to standard error as it starts.
Spools and queues are written under TMPDIR, which should be on a real disk. Linux only.
Exits 1 if a cell failed or was invalid; a missed target is a result, not a failure.
"""

import argparse
import json
import random
import shlex
import sys
from collections import defaultdict
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError
from operator import attrgetter
from pathlib import Path

from benchmarks import report
from benchmarks.chart import chart
from benchmarks.load import Refused
from benchmarks.measure import Cell, measure
from benchmarks.rows import ROWS
from benchmarks.subjects import SUBJECTS
from tests.support.processes import ProcessExited
from tests.support.traffic import Replay


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.throughput", description=__doc__)
    usual = [name for name, subject in SUBJECTS.items() if subject.groups]
    for flag, choices, default in (("--rows", ROWS, list(ROWS)), ("--subjects", SUBJECTS, usual)):
        parser.add_argument(
            flag,
            nargs="+",
            choices=choices,
            default=default,
            metavar="NAME",
            help=f"any of {', '.join(choices)} (default: all but rotel)",
        )
    parser.add_argument(
        "--runs", type=int, default=3, metavar="N", help="each cell is the median of so many runs"
    )
    parser.add_argument(
        "--scale",
        type=float,
        default=1,
        metavar="N",
        help="send N times as many spans, at the same rate",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw an SVG chart here")
    parser.add_argument(
        "--wrap",
        default="",
        metavar="COMMAND",
        help="run spanguard under this command, in which {row} is the row's name; "
        "for example 'py-spy record -o {row}.svg --'",
    )
    arguments = parser.parse_args()
    if not 0 < arguments.scale < float("inf"):
        parser.error("--scale must be a number above zero")
    return arguments


def main() -> int:
    arguments = _arguments()
    wanted = set(arguments.rows)
    if "spanguard" in arguments.subjects:
        wanted |= {ROWS[name].against for name in arguments.rows}
    rows = [row for row in ROWS.values() if row.name in wanted]

    versions: dict[str, str] = {}
    failures: list[str] = []
    notes: list[str] = []
    for subject in (subject for name, subject in SUBJECTS.items() if name in arguments.subjects):
        try:
            versions[subject.name] = subject.version()
        except PackageNotFoundError as error:
            notes.append(f"{subject.title} is left out: run `pip install {error.name}`")
    subjects = [SUBJECTS[name] for name in versions]
    notes += [subject.caveat for subject in subjects if subject.caveat]

    replays = {row.name: Replay(row.lap(), as_json=row.protocol == "http/json") for row in rows}
    pairs = [
        (row, subject)
        for row in rows
        for subject in subjects
        if (subject.groups or not row.holds) and (subject.name == "spanguard" or not row.against)
    ]
    measured: defaultdict[tuple[str, str], list[Cell]] = defaultdict(list)
    for row, subject in random.sample(pairs * arguments.runs, len(pairs) * arguments.runs):
        label = f"{row.name}: {subject.name}"
        wrapper = shlex.split(arguments.wrap.replace("{row}", row.name))
        try:
            cell = measure(row, replays[row.name], subject, arguments.scale, wrapper)
        except (Refused, ProcessExited, OSError) as error:
            failures.append(f"{label} failed: {error}")
            print(failures[-1], *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
            continue
        measured[row.name, subject.name].append(cell)
        failures += [f"{label} {fault}" for fault in report.faults(row, cell)]
        notes += [f"{label} {remark}" for remark in report.remarks(cell)]
        cost = 1e6 * cell.cpu_seconds / max(cell.spans_delivered, 1)
        print(f"{label} used {cost:.1f} µs per span", file=sys.stderr)
    cells: dict[tuple[str, str], Cell] = {}
    for key, runs in measured.items():
        runs.sort(key=attrgetter("peak_rss" if ROWS[key[0]].holds else "spans_per_cpu_second"))
        cells[key] = runs[len(runs) // 2]

    print(report.table(rows, subjects, cells), end="\n\n")
    print(f"{report.hardware()}. {', '.join(f'{s.title} {versions[s.name]}' for s in subjects)}.")
    if failures or notes:
        print("", *(f"- {line}" for line in failures + notes), sep="\n")
    if arguments.chart:
        arguments.chart.write_text(chart(rows, subjects, cells))
    if arguments.json:
        document = {
            "hardware": report.hardware(),
            "versions": versions,
            "scale": arguments.scale,
            "cells": [
                {**asdict(cell), "spans_per_cpu_second": cell.spans_per_cpu_second}
                for runs in measured.values()
                for cell in runs
            ],
            "failures": failures,
            "notes": notes,
        }
        arguments.json.write_text(json.dumps(document, indent=2) + "\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
