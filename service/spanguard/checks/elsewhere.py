"""Looks in other traces for the spans that a run lacks, and offers them this trace's strays."""

from collections.abc import Iterable
from itertools import islice
from typing import Final, NamedTuple

from spanguard.checks import joins
from spanguard.checks.case import Case
from spanguard.checks.joins import Claim, Stray, is_unique
from spanguard.checks.turns import Declared
from spanguard.facts.model import Fact

# How many strays are tried under one key.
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
        self._linked: list[Stray] | None = None

    def _strays(self, keys: Iterable[bytes]) -> list[Stray]:
        found = (entry for key in keys for entry in islice(self._case.look(key), _MAX_CANDIDATES))
        return sorted(
            {entry for entry in found if isinstance(entry, Stray) and entry not in self._taken},
            key=lambda stray: (stray.start, stray.span_id),
        )

    def _linked_strays(self) -> list[Stray]:
        if self._linked is None:
            case = self._case
            links = {link for fact in case.tree.facts.values() for link in fact.links}
            keys = [joins.belonging_to(case.trace_id), *map(joins.in_trace, sorted(links))]
            self._linked = [s for s in self._strays(keys) if s.span_id not in case.tree.facts]
        return self._linked

    def find(self, declared: Declared) -> Found | None:
        found = self._find(declared)
        if found is not None and declared.call is not None:
            self._taken.add(found.stray)
        return found

    def _find(self, declared: Declared) -> Found | None:
        case, call = self._case, declared.call
        skew = case.policy.clock_skew
        linked = [stray for stray in self._linked_strays() if stray not in self._taken]
        for stray in linked:
            if call is not None and call.id and call.id == stray.call_id:
                return Found(stray, "link")
        for stray in linked:
            if _may_be(declared, stray) and stray.start >= declared.since - skew:
                return Found(stray, "link")
        if call is not None and is_unique(call.id):
            for stray in self._strays([joins.by_call(call.id)]):
                if stray.trace_id != case.trace_id and stray.end >= declared.since - skew:
                    return Found(stray, "call_id")
        origin = declared.run.span.origin
        if origin.instance:
            since = declared.since - case.policy.early_tolerance
            for stray in self._strays(joins.by_time(origin.process, since, declared.closes)):
                within = since <= stray.start <= declared.closes
                if within and stray.trace_id != case.trace_id and _may_be(declared, stray):
                    return Found(stray, "time")
        return None

    def claim(self, declared: Declared, stray: Stray, outcome: str) -> None:
        claim = Claim(self._case.trace_id, declared.run.agent, outcome)
        self._case.report.posts.append((joins.claims_on(stray.trace_id, stray.span_id), claim))


def _letters(name: str) -> str:
    """Frameworks respell a tool's name to suit the model: `Ask coworker` as `ask_coworker`."""
    return "".join(filter(str.isalnum, name)).lower()


def _may_be(declared: Declared, stray: Stray) -> bool:
    call = declared.call
    if (fit := declared.fit) is not None:
        starts = fit.earliest_start <= stray.start <= fit.latest_start
        return starts and fit.earliest_end <= stray.end <= fit.latest_end
    if call is None:
        return True
    if is_unique(call.id) and is_unique(stray.call_id):
        return call.id == stray.call_id
    return not stray.tool or _letters(call.name) == _letters(stray.tool)


def offer(case: Case, tool: Fact, links: Iterable[bytes], *, by_time: bool) -> None:
    """Post a tool span for runs in other traces to find."""
    stray = Stray(case.trace_id, tool.id, tool.call_id, tool.label, tool.start, tool.end)
    keys = [joins.in_trace(case.trace_id), *map(joins.belonging_to, links)]
    if is_unique(tool.call_id):
        keys.append(joins.by_call(tool.call_id))
    if by_time and tool.origin.instance:
        keys += joins.by_time(tool.origin.process, tool.start, tool.start)
    case.report.posts += [(key, stray) for key in keys]
