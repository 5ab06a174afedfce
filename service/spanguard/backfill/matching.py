"""Decides which lost call each row of a log is.

Findings that are resolved take part like open ones. Otherwise a row could be given to a second
finding once it has closed the first.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Final, NamedTuple
from unicodedata import normalize

from spanguard.backfill.rows import Outcome, Reason, Row
from spanguard.dialects.parsing.calls import is_unique
from spanguard.model.outline import SpanOutline
from spanguard.store.records import StoredFinding, storable

if TYPE_CHECKING:
    from spanguard.store.findings import Store

MAX_CANDIDATES: Final = 5000
_SECOND: Final = 10**9
# The seconds by which two time zones can differ.
_ZONE_OFFSETS: Final = range(-26 * 3600, 26 * 3600 + 1, 900)
# A streamed call can start before its gap. A wrong zone is further off than this.
_NEAR_GAP: Final = 600 * _SECOND


class Match(NamedTuple):
    outcome: Outcome
    finding: StoredFinding | None = None
    # Whether the row's times are outside the pause in which its run waited for the call.
    outside_gap: bool = False
    reason: Reason | None = None
    # The seconds by which the row's times are ahead, if a wrong time zone would explain them.
    offset_seconds: int | None = None


def _slack(row: Row, skew: int) -> int:
    """How far a row's times may be off: by another clock, and by being cut to whole seconds."""
    return skew + (0 if row.start_unix_nano % _SECOND or row.end_unix_nano % _SECOND else _SECOND)


def _within(row: Row, window: tuple[int, int], slack: int, offset: int = 0) -> bool:
    opens, closes = (at + offset * _SECOND for at in window)
    return opens - slack <= row.start_unix_nano and row.end_unix_nano <= closes + slack


def _same_tool(row: Row, finding: StoredFinding) -> bool:
    names = filter(None, (row.tool, finding.tool))
    return len({normalize("NFKC", name).casefold() for name in names}) < 2


def _choose(row: Row, candidates: list[StoredFinding], skew: int) -> Match:
    slack, unique = _slack(row, skew), is_unique(row.call_id)
    if len(candidates) > 1 or not unique:
        fitting = [c for c in candidates if _same_tool(row, c) and _within(row, c.gap, slack)]
        if slack == skew:
            fitting = [c for c in fitting if _within(row, c.gap, 0)] or fitting
        if len(fitting) > 1 or (unique and not fitting):
            done = all(c.resolved_by for c in fitting or candidates)
            return Match("already_done" if done else "ambiguous")
        candidates = fitting
    if not candidates:
        return Match("unmatched")
    (finding,) = candidates
    if finding.resolved_by:
        return Match("already_done", finding)
    outside = not _within(row, finding.gap, slack)
    if not _same_tool(row, finding):
        return Match("held_back", finding, outside, "other_tool")
    return Match("matched", finding, outside)


def _check_times(
    row: Row, finding: StoredFinding, outlines: list[SpanOutline], slack: int
) -> Match:
    """A row that misses its gap must still lie near it, and within its run."""
    opens, closes = window = finding.gap
    for outline in outlines:
        if outline.id.hex() == (finding.run_span_id or finding.span_id):
            start, end = max(outline.start, opens - _NEAR_GAP), min(outline.end, closes + _NEAR_GAP)
            window = min(start, opens), max(end, closes)
    if _within(row, window, slack):
        return Match("matched", finding, True)
    offsets = [offset for offset in _ZONE_OFFSETS if _within(row, window, slack, offset)]
    likely = [offset for offset in offsets if offset % 3600 == 0] or offsets
    return Match("held_back", finding, True, "outside_run", likely[0] if len(likely) == 1 else None)


def _search(rows: list[Row], store: "Store", skew: int, *, by_time: bool) -> dict[Row, Match]:
    """`rows` are in the order of their start, so that half of them has fewer candidates."""
    if not rows:
        return {}
    first, last = rows[0].start_unix_nano - skew, max(row.end_unix_nano for row in rows) + skew
    during = ((first - _SECOND) // 1000, (last + _SECOND) // 1000) if by_time else None
    found = store.lost_calls({row.call_id for row in rows}, during, MAX_CANDIDATES + 1)
    if len(found) > MAX_CANDIDATES:
        if len(rows) == 1:
            return {rows[0]: Match("ambiguous")}
        early, late = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        matches = _search(early, store, skew, by_time=by_time)
        return matches | _search(late, store, skew, by_time=by_time)
    by_id: dict[str | None, list[StoredFinding]] = {}
    for finding in found:
        by_id.setdefault(finding.call_id, []).append(finding)
    return {row: _choose(row, by_id.get(storable(row.call_id), []), skew) for row in rows}


def match(rows: Sequence[Row], store: "Store", skew: int) -> list[Match]:
    """Return one match for each row, of which at most one is `matched` to any finding."""
    ordered = sorted(dict.fromkeys(rows), key=lambda row: row.start_unix_nano)
    matches = _search([r for r in ordered if is_unique(r.call_id)], store, skew, by_time=False)
    matches |= _search([r for r in ordered if r not in matches], store, skew, by_time=True)
    outside = {
        r: m.finding for r, m in matches.items() if m.finding and m.outside_gap and not m.reason
    }
    outlines = store.outlines(outside.values())
    for row, lost in outside.items():
        matches[row] = _check_times(row, lost, outlines[lost.number][0], _slack(row, skew))
    claims: dict[str, list[Row]] = {}
    for row, (outcome, finding, *_) in matches.items():
        if outcome == "matched" and finding is not None:
            claims.setdefault(finding.id, []).append(row)
    for *others, last in claims.values():
        # Rows with one unique id are attempts at a call, and the last gave its result. With any
        # other id they may be the calls of different runs.
        if is_unique(last.call_id):
            matches |= {row: Match("already_done", matches[row].finding) for row in others}
        elif others:
            matches |= dict.fromkeys([*others, last], Match("ambiguous"))
    results = []
    for row in rows:
        results.append(found := matches[row])
        if found.outcome == "matched":
            matches[row] = Match("already_done", found.finding)
    return results
