"""Decides which lost call each row of a log is.

Findings that are resolved take part like open ones. Otherwise a row could be given to a second
finding once it has closed the first.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Final, NamedTuple
from unicodedata import normalize

from spanguard.backfill.rows import Outcome, Reason, Row
from spanguard.checks.joins import is_unique
from spanguard.store.journal import decode_skeleton
from spanguard.store.records import Stored, call_window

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
    stored: Stored | None = None
    # Whether the row's times are outside the pause in which its run waited for the call.
    outside: bool = False
    reason: Reason | None = None
    # The seconds by which the row's times are ahead, if a wrong time zone would explain them.
    offset: int | None = None


def _slack(row: Row, skew: int) -> int:
    """How far a row's times may be off: by another clock, and by being cut to whole seconds."""
    return skew + (0 if row.start_unix_nano % _SECOND or row.end_unix_nano % _SECOND else _SECOND)


def _within(row: Row, window: tuple[int, int], slack: int, offset: int = 0) -> bool:
    opens, closes = (at + offset * _SECOND for at in window)
    return opens - slack <= row.start_unix_nano and row.end_unix_nano <= closes + slack


def _fits(row: Row, stored: Stored, slack: int) -> bool:
    return _within(row, call_window(stored.finding), slack)


def _same_tool(row: Row, stored: Stored) -> bool:
    names = filter(None, (row.tool, stored.finding.tool))
    return len({normalize("NFKC", name).casefold() for name in names}) < 2


def _choose(row: Row, candidates: list[Stored], skew: int) -> Match:
    slack, unique = _slack(row, skew), is_unique(row.call_id)
    if len(candidates) > 1 or not unique:
        fitting = [c for c in candidates if _same_tool(row, c) and _fits(row, c, slack)]
        if slack == skew:
            fitting = [c for c in fitting if _fits(row, c, 0)] or fitting
        if len(fitting) > 1 or (unique and not fitting):
            done = all(c.resolved_by for c in fitting or candidates)
            return Match("already_done" if done else "ambiguous")
        candidates = fitting
    if not candidates:
        return Match("unmatched")
    (stored,) = candidates
    if stored.resolved_by:
        return Match("already_done", stored)
    outside = not _fits(row, stored, slack)
    if not _same_tool(row, stored):
        return Match("held_back", stored, outside, "other_tool")
    return Match("matched", stored, outside)


def _check_times(row: Row, stored: Stored, skeleton: bytes, slack: int) -> Match:
    """A row that misses its gap must still lie near it, and within its run."""
    finding = stored.finding
    opens, closes = window = call_window(finding)
    for bone in decode_skeleton(skeleton):
        if bone.id.hex() == (finding.run_span_id or finding.span_id):
            start, end = max(bone.start, opens - _NEAR_GAP), min(bone.end, closes + _NEAR_GAP)
            window = min(start, opens), max(end, closes)
    if _within(row, window, slack):
        return Match("matched", stored, True)
    offsets = [offset for offset in _ZONE_OFFSETS if _within(row, window, slack, offset)]
    likely = [offset for offset in offsets if offset % 3600 == 0] or offsets
    return Match("held_back", stored, True, "outside_run", likely[0] if len(likely) == 1 else None)


def _search(rows: list[Row], store: "Store", skew: int, *, by_time: bool) -> dict[Row, Match]:
    """`rows` are in the order of their start, so that half of them has fewer candidates."""
    if not rows:
        return {}
    first, last = rows[0].start_unix_nano - skew, max(row.end_unix_nano for row in rows) + skew
    during = (first // _SECOND - 1, last // _SECOND + 1) if by_time else None
    found = store.lost_calls({row.call_id for row in rows}, during, MAX_CANDIDATES)
    if found is None:
        if len(rows) == 1:
            return {rows[0]: Match("ambiguous")}
        early, late = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        matches = _search(early, store, skew, by_time=by_time)
        return matches | _search(late, store, skew, by_time=by_time)
    by_id: dict[str | None, list[Stored]] = {}
    for stored in found:
        by_id.setdefault(stored.finding.call_id, []).append(stored)
    return {row: _choose(row, by_id.get(row.call_id, []), skew) for row in rows}


def match(rows: Sequence[Row], store: "Store", skew: int) -> list[Match]:
    """Return one match for each row, of which at most one is `matched` to any finding."""
    ordered = sorted(dict.fromkeys(rows), key=lambda row: row.start_unix_nano)
    matches = _search([r for r in ordered if is_unique(r.call_id)], store, skew, by_time=False)
    matches |= _search([r for r in ordered if r not in matches], store, skew, by_time=True)
    outside = {r: m.stored for r, m in matches.items() if m.stored and m.outside and not m.reason}
    skeletons = store.skeletons([stored.position.number for stored in outside.values()])
    for row, lost in outside.items():
        skeleton, _ = skeletons[lost.position.number]
        matches[row] = _check_times(row, lost, skeleton, _slack(row, skew))
    claims: dict[str, list[Row]] = {}
    for row, (outcome, stored, *_) in matches.items():
        if outcome == "matched" and stored is not None:
            claims.setdefault(stored.finding.id, []).append(row)
    for *others, last in claims.values():
        # Rows with one unique id are attempts at a call, and the last gave its result. With any
        # other id they may be the calls of different runs.
        if is_unique(last.call_id):
            matches |= {row: Match("already_done", matches[row].stored) for row in others}
        elif others:
            matches |= dict.fromkeys([*others, last], Match("ambiguous"))
    results = []
    for row in rows:
        results.append(found := matches[row])
        if found.outcome == "matched":
            matches[row] = Match("already_done", found.stored)
    return results
