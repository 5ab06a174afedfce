"""The report as one file that loads nothing, with the page's own styles and waterfalls."""

import base64
import hashlib
import re
from collections.abc import Iterator
from html import escape
from importlib.resources import files
from typing import Final

import msgspec

from spanguard import __version__
from spanguard.model.causes import advice
from spanguard.model.outline import outlines
from spanguard.report import as_text
from spanguard.report.as_json import finding_fields
from spanguard.report.report import HEADINGS, Report, cells, title
from spanguard.report.totals import Group

_STYLES: Final = ("base.css", "views.css", "waterfall.css")
_MODULES: Final = ("dom.js", "format.js", "words.js", "waterfall.js", "report.js")


def _joined(names: tuple[str, ...]) -> str:
    return "\n".join((files("spanguard") / "page" / name).read_text("utf-8") for name in names)


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _prose(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))


def _table(report: Report) -> Iterator[str]:
    yield '<section class="card flush"><table class="report"><thead><tr>'
    yield from (f"<th>{heading}</th>" for heading in HEADINGS)
    yield "</tr></thead><tbody>"
    for row in report.totals.rows():
        pairs = zip(HEADINGS, cells(row), strict=True)
        columns = "".join(f'<td data-label="{name}">{escape(text)}</td>' for name, text in pairs)
        yield f"<tr{' data-tool' * (row.tool is not None)}>{columns}</tr>"
    yield "</tbody></table></section>"


def _example(report: Report, group: Group, count: int) -> str:
    finding, decisions = report.totals.examples[group]
    (outline,) = outlines(decisions.spans, [finding])
    drawn = [span.as_json() for span in outline.spans], finding_fields(finding) | {"status": "open"}
    cause = advice(finding.kind, finding.cause)
    why = f"<strong>Cause: {cause.name}.</strong> {escape(finding.cause_evidence or '')} "
    team = f"<strong>For the {cause.fixed_by}'s team.</strong> "
    return (
        f'<section class="card trace"><header><h2>{escape(title(group, count))}</h2>'
        f'<span class="badge" data-tone="{group.severity}">{group.severity}</span></header>'
        f'<p class="aside">{escape(finding.message)} Trace <code>{finding.trace_id}</code></p>'
        f'<div data-waterfall="{escape(msgspec.json.encode(drawn).decode())}"></div>'
        f'<p class="aside">{why * bool(cause.name)}{team * bool(cause.fixed_by)}'
        f"{_prose(cause.fix)}</p></section>"
    )


def html(report: Report) -> Iterator[str]:
    style = _joined(_STYLES)
    # The modules become one, since a file on disk cannot import another.
    script = re.sub(r"^(?:import .*|export )", "", _joined(_MODULES), flags=re.MULTILINE)
    policy = f"default-src 'none'; style-src {_allowed(style)}; script-src {_allowed(script)}"
    tone = "error" if report.outcome.status else "info" if report.totals.examples else "ok"
    yield '<!doctype html><html lang="en"><head><meta charset="utf-8">'
    yield f'<meta http-equiv="content-security-policy" content="{policy}">'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f"<title>spanguard report</title><style>{style}</style></head>"
    yield '<body><div class="column"><main class="view"><h1>spanguard report</h1>'
    yield f'<p class="notice" data-tone="{tone}">{escape(report.outcome.summary)}</p>'
    yield from (f'<p class="aside">Note: {escape(note)}.</p>' for note in report.extent.notes)
    yield from _table(report)
    for group, count in report.totals.worst_groups():
        if group in report.totals.examples:
            yield _example(report, group, count)
    totals = escape("\n".join(as_text.totals_and_advice(report, everything=True)))
    yield f'<section class="card"><pre class="totals">{totals}</pre></section></main>'
    yield f"<footer>spanguard {__version__}. Names, ids and times only: no messages.</footer></div>"
    yield f'<script type="module">{script}</script></body></html>'
