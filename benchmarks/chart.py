"""Draws CPU per span as an SVG bar chart."""

from collections.abc import Sequence
from html import escape

from benchmarks.report import Cells
from benchmarks.rows import Row
from benchmarks.subjects import Subject

_COLOURS = ("#2563eb", "#f59e0b", "#b45309", "#9ca3af")
_LEFT, _PLOT, _BAR, _GAP, _TOP = 350, 460, 11, 12, 62


def chart(rows: Sequence[Row], subjects: Sequence[Subject], cells: Cells) -> str:
    rows = [row for row in rows if not row.holds]
    costs = {key: 1e6 / cell.spans_per_cpu_second for key, cell in cells.items()}
    scale = _PLOT / max(costs.values())
    pitch = len(subjects) * _BAR + _GAP
    parts = ['<text x="16" y="24" font-size="14" font-weight="600">CPU per span, in µs</text>']
    x = 16
    for subject, colour in zip(subjects, _COLOURS, strict=False):
        parts.append(f'<rect x="{x}" y="35" width="10" height="10" fill="{colour}"/>')
        parts.append(f'<text x="{x + 14}" y="44">{escape(subject.title)}</text>')
        x += 36 + 6 * len(subject.title)
    for number, row in enumerate(rows):
        top = _TOP + number * pitch
        middle = top + (pitch - _GAP) // 2 + 4
        parts.append(
            f'<text x="{_LEFT - 10}" y="{middle}" text-anchor="end">{escape(row.title)}</text>'
        )
        for index, subject in enumerate(subjects):
            if cost := costs.get((row.name, subject.name)):
                y, width = top + index * _BAR, round(cost * scale)
                size = f'width="{width}" height="{_BAR - 1}"'
                parts.append(f'<rect x="{_LEFT}" y="{y}" {size} fill="{_COLOURS[index]}"/>')
                parts.append(
                    f'<text x="{_LEFT + width + 4}" y="{y + 9}" font-size="9">{cost:.1f}</text>'
                )
    size = f'width="{_LEFT + _PLOT + 50}" height="{_TOP + len(rows) * pitch}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
