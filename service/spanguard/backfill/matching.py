"""Decides which lost call each row of a log is.

Findings that are resolved take part like open ones. Otherwise a row could be given to a second
finding once it has closed the first.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Final, NamedTuple

from spanguard.backfill.rows import Outcome, Row
from spanguard.checks.joins import is_unique
from spanguard.store.records import Stored, call_window

MAX_CANDIDATES: Final = 5000
_SECOND: Final = 10**9

# `Store.lost_calls`
LookUp = Callable[[Collection[str], tuple[int, int] | None, int], list[Stored] | None]


class Match(NamedTuple):
    outcome: Outcome
    stored: Stored | None = None
    # Whether the row's times are outside the pause in which its run waited for the call.
    outside: bool = False


def _slack(row: Row, skew: int) -> int:
    """How far a row's times may be off: by another clock, and by being cut to whole seconds."""
    return skew + (0 if row.start_unix_nano % _SECOND or row.end_unix_nano % _SECOND else _SECOND)


def _fits(row: Row, stored: Stored, slack: int) -> bool:
    opens, closes = call_window(stored.finding)
    return opens - slack <= row.start_unix_nano and row.end_unix_nano <= closes + slack


def _choose(row: Row, candidates: list[Stored], skew: int) -> Match:
    slack, unique = _slack(row, skew), is_unique(row.call_id)
    if len(candidates) > 1 or not unique:
        tool = row.tool.casefold()
        named = [c for c in candidates if not tool or (c.finding.tool or tool).casefold() == tool]
        fitting = [c for c in named if _fits(row, c, slack)]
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
    return Match("matched", stored, not _fits(row, stored, slack))


def _search(rows: list[Row], look_up: LookUp, skew: int, *, by_time: bool) -> dict[Row, Match]:
    """`rows` are in the order of their start, so that half of them has fewer candidates."""
    if not rows:
        return {}
    first, last = rows[0].start_unix_nano - skew, max(row.end_unix_nano for row in rows) + skew
    during = (first // _SECOND - 1, last // _SECOND + 1) if by_time else None
    found = look_up({row.call_id for row in rows}, during, MAX_CANDIDATES)
    if found is None:
        if len(rows) == 1:
            return {rows[0]: Match("ambiguous")}
        early, late = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        matches = _search(early, look_up, skew, by_time=by_time)
        return matches | _search(late, look_up, skew, by_time=by_time)
    by_id: dict[str | None, list[Stored]] = {}
    for stored in found:
        by_id.setdefault(stored.finding.call_id, []).append(stored)
    return {row: _choose(row, by_id.get(row.call_id, []), skew) for row in rows}


def match(rows: Sequence[Row], look_up: LookUp, skew: int) -> list[Match]:
    """Return one match for each row, of which at most one is `matched` to any finding."""
    ordered = sorted(dict.fromkeys(rows), key=lambda row: row.start_unix_nano)
    matches = _search([r for r in ordered if is_unique(r.call_id)], look_up, skew, by_time=False)
    matches |= _search([r for r in ordered if r not in matches], look_up, skew, by_time=True)
    claims: dict[str, list[Row]] = {}
    for row, (outcome, stored, _) in matches.items():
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
