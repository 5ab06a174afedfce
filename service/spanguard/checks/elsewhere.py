"""Looks in other traces for the spans that a run lacks, and offers them this trace's strays."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Final, NamedTuple

from spanguard.checks import joins
from spanguard.checks.case import Case
from spanguard.checks.joins import Claim, Stray, is_unique, same_name
from spanguard.checks.turns import Declared
from spanguard.facts.model import ASKED, BACKFILLED, Fact

# How many strays are tried by name and time, under one key.
_MAX_CANDIDATES: Final = 512


class Found(NamedTuple):
    stray: Stray
    # "link", "call_id" or "time".
    by: str


class Search:
    """Each stray serves one call of the trace."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._taken: set[Stray] = set()
        links = {link for fact in case.tree.facts.values() for link in fact.links}
        if case.apart:
            links.add(case.trace_id)
        keys = [joins.belonging_to(case.trace_id), *map(joins.in_trace, sorted(links))]
        linked = [s for s in self._strays(keys, None) if s.span_id not in case.tree.facts]
        self._linked = dict.fromkeys(sorted(linked, key=lambda s: (s.start, s.span_id)))
        self._linked_by_id = {stray.call_id: stray for stray in self._linked if stray.call_id}

    def _strays(self, keys: Iterable[bytes], most: int | None) -> Iterator[Stray]:
        for key in keys:
            for entry in islice(self._case.look(key), most):
                if isinstance(entry, Stray) and entry not in self._taken:
                    yield entry

    def find(self, declared: Declared) -> Found | None:
        found = self._by_link(declared) or self._by_id(declared) or self._by_time(declared)
        if found is not None and declared.call is not None:
            self._taken.add(found.stray)
            self._linked.pop(found.stray, None)
        return found

    def _by_link(self, declared: Declared) -> Found | None:
        stray = self._linked_by_id.get(declared.call.id) if declared.call else None
        if stray is not None and stray in self._linked:
            return Found(stray, "link")
        since = declared.since - self._case.policy.clock_skew
        for stray in islice(self._linked, _MAX_CANDIDATES):
            if stray.start >= since and _may_be(declared, stray):
                return Found(stray, "link")
        return None

    def _by_id(self, declared: Declared) -> Found | None:
        if declared.call is None or not is_unique(declared.call.id):
            return None
        since = declared.since - self._case.policy.clock_skew
        strays = self._strays([joins.by_call(declared.call.id)], _MAX_CANDIDATES)
        return self._nearest(declared, [s for s in strays if s.end >= since], "call_id")

    def _by_time(self, declared: Declared) -> Found | None:
        origin, call = declared.run.span.origin, declared.call
        # A resource that names no instance may be many processes. An equal id makes up for that,
        # unless it is only the tool's name and a counter.
        call_id = call.id if call and not is_unique(call.id) and call.name not in call.id else ""
        if not origin.instance and not call_id:
            return None
        since, until = declared.since - self._case.policy.early_tolerance, declared.closes
        fitting = [
            stray
            for stray in self._strays(joins.during(origin.process, since, until), _MAX_CANDIDATES)
            if since <= stray.start <= until
            and (origin.instance or stray.call_id == call_id)
            and _may_be(declared, stray)
            and _explains(declared, stray)
        ]
        return self._nearest(declared, fitting, "time")

    def _nearest(self, declared: Declared, strays: list[Stray], by: str) -> Found | None:
        def distance(stray: Stray) -> tuple[int, bytes]:
            apart = abs(stray.start - declared.opens) + abs(stray.end - declared.closes)
            return apart, stray.span_id

        others = [stray for stray in strays if stray.trace_id != self._case.trace_id]
        return Found(min(others, key=distance), by) if others else None

    def claim(self, declared: Declared, stray: Stray, outcome: str) -> None:
        claim = Claim(self._case.trace_id, declared.run.agent, outcome)
        self._case.report.posts.append((joins.claims_on(stray.trace_id, stray.span_id), claim))


def _may_be(declared: Declared, stray: Stray) -> bool:
    call = declared.call
    if (fit := declared.fit) is not None:
        starts = fit.earliest_start <= stray.start <= fit.latest_start
        return starts and fit.earliest_end <= stray.end <= fit.latest_end
    if call is None:
        return True
    if is_unique(call.id) and is_unique(stray.call_id):
        return call.id == stray.call_id
    return not joins.are_different(call.id, stray.call_id) and same_name(call.name, stray.tool)


def _explains(declared: Declared, stray: Stray) -> bool:
    """A turn that is only presumed to have asked for tools needs a span that accounts for it."""
    turn = declared.turn
    if declared.call is not None or declared.fit is not None or turn is None or turn.traits & ASKED:
        return True
    return (stray.end - stray.start) * 4 >= declared.closes - declared.opens


def offer(case: Case, tool: Fact, links: Iterable[bytes], *, by_time: bool) -> None:
    """Post a tool span for runs in other traces to find."""
    if tool.traits & BACKFILLED:
        return
    stray = Stray(case.trace_id, tool.id, tool.call_id, tool.label, tool.start, tool.end)
    keys = [joins.in_trace(case.trace_id), *map(joins.belonging_to, links)]
    if is_unique(tool.call_id):
        keys.append(joins.by_call(tool.call_id))
    if by_time and (tool.origin.instance or tool.call_id):
        keys += joins.at(tool.origin.process, tool.start)
    case.report.posts += [(key, stray) for key in keys]
