"""Measurements as Markdown."""

import os
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from benchmarks.measure import Cell
from benchmarks.rows import Row
from benchmarks.subjects import Subject

Cells = Mapping[tuple[str, str], Cell]

_NONE = "n/a"


def hardware() -> str:
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}"
    )


def table(rows: Sequence[Row], subjects: Sequence[Subject], cells: Cells) -> str:
    header = ["Workload", *(subject.title for subject in subjects), "Ratio", "Target", "Met"]
    lines = [header, ["---", *["---:"] * (len(header) - 1)]]
    for row in rows:
        found = [cells.get((row.name, subject.name)) for subject in subjects]
        title = row.title
        if row.holds and any(found):
            title += f" ({next(filter(None, found)).spans_sent:,} spans)"
        lines.append([title, *(_figures(row, cell) for cell in found), *_verdict(row, cells)])
    caption = (
        "Spans per CPU-second. The ratio is spanguard's to the Collector's, and then to that of "
        "the one with a queue."
    )
    return "\n".join([caption, "", *(f"| {' | '.join(line)} |" for line in lines)])


def faults(row: Row, cell: Cell) -> Iterator[str]:
    """The reasons why a cell did not measure what its row describes."""
    if cell.spans_delivered != cell.spans_sent:
        yield f"delivered {cell.spans_delivered:,} of {cell.spans_sent:,} spans"
    if row.holds and cell.spans_held < cell.spans_sent:
        yield f"held only {cell.spans_held:,} of {cell.spans_sent:,} spans"
    if cell.subject == "spanguard" and row.faulty != bool(cell.spans_marked):
        traffic = "faulty" if row.faulty else "healthy"
        yield f"marked {cell.spans_marked:,} spans of {traffic} traffic"


def remarks(cell: Cell) -> Iterator[str]:
    if cell.sending_seconds > 1.2 * cell.planned_seconds:
        yield f"took {cell.sending_seconds:.1f} s over a load of {cell.planned_seconds:.1f} s"
    if cell.retries:
        yield f"needed {cell.retries:,} retries"


def _figures(row: Row, cell: Cell | None) -> str:
    if cell is None:
        return _NONE
    memory = f"{cell.peak_rss / 2**20:,.0f} MiB"
    return memory if row.holds else f"{round(cell.spans_per_cpu_second, -2):,.0f}"


def _verdict(row: Row, cells: Cells) -> list[str]:
    ours = cells.get((row.name, "spanguard"))
    other = cells.get((row.against, "spanguard") if row.against else (row.name, "collector"))
    target = f"{'≤' if row.holds else '≥'} {row.target:g}x"
    queued = cells.get((row.name, "collector-queue"))
    if row.against:
        target += " own healthy rate"
    if not (ours and other and other.spans_delivered):
        return [_NONE, target, _NONE]
    if row.holds:
        ratio = ours.peak_rss / other.peak_rss
        met = ratio <= row.target
    else:
        ratio = ours.spans_per_cpu_second / other.spans_per_cpu_second
        met = ratio >= row.target
    shown = f"{ratio:.2f}x"
    if row.queue_target and queued:
        ratio = ours.spans_per_cpu_second / queued.spans_per_cpu_second
        shown, target = f"{shown}; {ratio:.2f}x", f"{target}; {row.queue_target:g}x"
        met = met and ratio >= row.queue_target
    if any(faults(row, ours)) or (not row.against and any(faults(row, other))):
        return [shown, target, "invalid"]
    return [shown, target, "yes" if met else "no"]
