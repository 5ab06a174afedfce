"""Everything that a format has to show."""

from collections import Counter
from collections.abc import Sequence
from typing import Final, NamedTuple

from spanguard.model.text import duration, percent, printable
from spanguard.report.gate import Outcome
from spanguard.report.totals import Group, Row, Totals

HEADINGS: Final = (
    *("Service / agent / tool", "Runs", "Whole", "Calls lost", "Models lost"),
    *("Time lost", "Tokens lost", "Cause"),
)


class Extent(NamedTuple):
    """What was judged, without the traces that were read only as evidence."""

    spans: int
    traces: int
    # What was left out, and why.
    notes: Sequence[str] = ()


class Report(NamedTuple):
    totals: Totals
    outcome: Outcome
    extent: Extent
    unplaced: int
    # By service and scope: all spans, and those that look like an LLM's and match no dialect.
    scopes: Counter[tuple[str, str]]
    unrecognised: Counter[tuple[str, str]]


def owner(service: str, agent: str) -> str:
    return printable(" / ".join(filter(None, (service, agent))))


def cells(row: Row) -> tuple[str, ...]:
    """Return a row of the table, under `HEADINGS`."""
    lost = row.calls_lost, row.model_spans_lost
    others = Counter(row.other_findings).most_common() + Counter(row.inconclusive).most_common()
    reasons = ", ".join(reason for reason, _ in others[:2])
    return (
        owner(row.service, row.agent) if row.tool is None else f"  {printable(row.tool)}",
        f"{row.runs:,}",
        percent(row.whole, row.runs) if row.runs else "",
        *(f"{count:,}" if count else "" for count in lost),
        duration(row.unaccounted_seconds * 1e9) if row.unaccounted_seconds else "",
        f"{row.unaccounted_tokens:,}" if row.unaccounted_tokens else "",
        row.cause or (reasons and f"({reasons})"),
    )


def title(group: Group, count: int) -> str:
    tool = f" of {printable(group.tool)}" if group.tool else ""
    return f"{count:,} x {group.kind}{tool} in {owner(group.service, group.agent)}"
