"""The report for a terminal: a table, an example of each fault, and the totals."""

from collections import Counter
from collections.abc import Iterator
from typing import Final

from spanguard.model.text import printable
from spanguard.offline.tree import draw
from spanguard.report.report import HEADINGS, Report, cells, owner, title

_MAX_ROWS, _MAX_EXAMPLES, _MAX_LISTED = 40, 8, 20
_MAX_NAME: Final = 44


def table(report: Report, *, everything: bool) -> Iterator[str]:
    rows = [*map(cells, report.totals.rows())]
    shown = [HEADINGS, *(rows if everything else rows[:_MAX_ROWS])]
    widths = [min(_MAX_NAME, max(map(len, column))) for column in zip(*shown, strict=True)]
    for name, *figures, cause in shown if rows else ():
        name = name if len(name) <= widths[0] else name[: widths[0] - 1] + "…"
        numbers = "  ".join(map(str.rjust, figures, widths[1:]))
        yield f"{name:<{widths[0]}}  {numbers}  {cause}".rstrip()
    if len(rows) >= len(shown):
        yield f"and {len(rows) + 1 - len(shown)} more rows; see --all"
    yield from [""] if rows else []


def examples(report: Report, *, colour: bool) -> Iterator[str]:
    totals = report.totals
    groups = [pair for pair in totals.worst_groups() if pair[0] in totals.examples]
    for group, count in groups[:_MAX_EXAMPLES]:
        finding, decisions = totals.examples[group]
        yield from (
            f"{title(group, count)}, such as:",
            draw(decisions.spans, [finding], colour=colour),
            "",
        )
    listed = groups[_MAX_EXAMPLES : _MAX_EXAMPLES + _MAX_LISTED]
    for group, count in listed:
        yield f"{title(group, count)}, such as trace {totals.examples[group][0].trace_id}"
    if any(count > 1 for _, count in groups) or listed:
        yield from ("--all draws every broken trace.", "")


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{number} {name}" for name, number in counts.items() if number) or "none"


def _scopes(heading: str, scopes: Counter[tuple[str, str]]) -> Iterator[str]:
    yield f"\n{heading}"
    for (service, scope), spans in scopes.most_common(_MAX_LISTED):
        yield f"  {printable(service)}, scope {printable(scope) or '(unnamed)'}: {spans} span(s)"
    yield "  In-house spans can be described under `dialects` in the --config file."


def totals_and_advice(report: Report, *, everything: bool) -> Iterator[str]:
    totals = report.totals
    unplaced = f" ({report.unplaced} without ids, not checked)" if report.unplaced else ""
    yield f"Spans:      {report.extent.spans} in {report.extent.traces} trace(s){unplaced}"
    yield f"Runs:       {_counts(totals.verdicts)}"
    yield f"Tool calls: {_counts(totals.calls)}"
    yield f"Findings:   {_counts(totals.by('kind'))}"
    if totals.by("severity")["info"]:
        yield "            --format json lists the info findings too"
    services = sorted(totals.services.items(), key=lambda pair: (-pair[1].reasons.total(), pair[0]))
    advised = [pair for pair in services if pair[1].advice()][:_MAX_EXAMPLES]
    for service, coverage in services if everything else advised:
        shares = ", ".join(f"{name} {n}/{coverage.runs}" for name, n in coverage.checked.items())
        yield f"\nCoverage of {printable(service)}: {shares}"
        yield from (f"  {line}" for line in coverage.advice())
    if report.extent.spans and not totals.verdicts.total():
        yield from _scopes("No agent run was found. The spans came from:", report.scopes)
    if report.unrecognised:
        yield from _scopes(
            "These spans look like an LLM's, but match no dialect:", report.unrecognised
        )


def outcome(report: Report, *, with_failures: bool) -> Iterator[str]:
    yield f"\n{report.outcome.summary}"
    for fault, said in report.outcome.failures.items() if with_failures else ():
        yield f"  {owner(fault.service, fault.agent)}: {printable(said)}"
