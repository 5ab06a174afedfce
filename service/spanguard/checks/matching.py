"""Pairs declared calls with spans, as a multiset: by id, then by name and order.

Ids are optional, repeat, and are sometimes invented on one side only, so each pass takes what the
stricter ones left. In doubt a span covers a call: a wrong match hides a loss, while a missed one
pages somebody.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from itertools import islice

from spanguard.checks.joins import are_different, is_unique, same_name
from spanguard.checks.runs import Run, by_start
from spanguard.checks.turns import Declared, Turn
from spanguard.facts.model import AGENT, TOOL, Fact

# How many spans are tried for a call that only a loose match could cover.
_NEARBY = 64


def _pair(
    wanted: list[Declared],
    tools: dict[bytes, Fact],
    call_key: Callable[[Declared], Hashable],
    tool_key: Callable[[Fact], Hashable],
) -> list[Declared]:
    """Match on equal keys, in order, taking from `tools`. A false key matches nothing."""
    if not wanted or not tools:
        return wanted
    queues: dict[Hashable, deque[Fact]] = {}
    for tool in tools.values():
        if key := tool_key(tool):
            queues.setdefault(key, deque()).append(tool)
    for declared in wanted:
        if queue := queues.get(call_key(declared)):
            declared.span = tools.pop(queue.popleft().id)
    return [declared for declared in wanted if declared.span is None]


def _id(declared: Declared) -> str:
    return declared.call.id if declared.call else ""


def _name(declared: Declared) -> str:
    return declared.call.name if declared.call else ""


def _pair_respelt(
    wanted: list[Declared], spans: dict[bytes, Fact], turn_of: dict[bytes, Turn] | None
) -> None:
    """Match spans with no name, or another spelling of it; within a turn, if turns are given."""
    pools: dict[Turn | None, dict[bytes, Fact]] = {}
    for span in spans.values():
        pools.setdefault(turn_of.get(span.id) if turn_of else None, {})[span.id] = span
    for declared in wanted:
        pool = pools.get(declared.turn if turn_of else None, {})
        for span in islice(pool.values(), _NEARBY):
            name = span.label or (span.name.partition(".")[0] if span.role == AGENT else "")
            if same_name(_name(declared), name) and not are_different(_id(declared), span.call_id):
                declared.span = spans.pop(pool.pop(span.id).id)
                break


def match_in_run(run: Run, turns: list[Turn], calls: list[Declared]) -> list[Fact]:
    """Cover calls with the run's own tool spans; return the spans that are left over."""
    by_id = {tool.call_id: tool for tool in run.tools}
    ids = [declared.call.id if declared.call else "" for declared in calls]
    declared_ids = set(ids)
    if len(run.tools) == len(by_id) and len(ids) == len(declared_ids) and "" not in by_id:
        if declared_ids.issuperset(by_id):
            for number, declared in enumerate(calls):
                declared.span = by_id.get(ids[number])
            return []
    tools = {tool.id: tool for tool in sorted(run.tools, key=by_start)}
    turn_of: dict[bytes, Turn] = {tool.id: turn for turn in turns for tool in turn.tools}
    shared = (declared_ids & by_id.keys()) - {""}
    wanted = calls
    if shared:
        wanted = _pair(
            wanted,
            tools,
            lambda d: (_id(d), _name(d), d.turn),
            lambda t: t.call_id and (t.call_id, t.label, turn_of.get(t.id)),
        )
        wanted = _pair(wanted, tools, _id, lambda t: t.call_id)
    # A further span with a declared id is a retry. Where both sides use the same make of id, a span
    # with another is some other call's, and can cover only a call that has none.
    ids_agree = any(map(is_unique, shared))
    makes = {call_id[:4] for call_id in declared_ids if is_unique(call_id)}
    retries = [tools.pop(t.id) for t in list(tools.values()) if t.call_id in shared]
    others = {
        tool.id: tools.pop(tool.id)
        for tool in list(tools.values())
        if is_unique(tool.call_id) and (ids_agree or tool.call_id[:4] in makes)
    }
    for pool in (tools, others):
        wanted = _pair(
            wanted, pool, lambda d: (_name(d), d.turn), lambda t: (t.label, turn_of.get(t.id))
        )
        wanted = _pair(wanted, pool, _name, lambda t: t.label)
        wanted = [declared for declared in wanted if not is_unique(_id(declared))]
    _pair_respelt([declared for declared in calls if declared.span is None], tools, turn_of)
    return [*tools.values(), *retries, *others.values()]


def match_stand_ins(run: Run, calls: list[Declared]) -> None:
    """Cover calls with what else can record one: a span event, or a sub-agent with no tool span."""
    stand_ins: dict[bytes, Fact] = {}
    for span in (run.span, *run.models):
        stand_ins |= {event.id: event for event in event_spans(span)}
    wanted = _pair(calls, stand_ins, _id, lambda t: t.call_id)
    wanted = _pair(wanted, stand_ins, _name, lambda t: t.label)
    agents = {
        r.span.id: r.span for r, in_tool in run.subruns if not in_tool and r.span.role == AGENT
    }
    _pair_respelt(wanted, agents, None)


def event_spans(span: Fact) -> list[Fact]:
    """Return a stand-in tool span for each call that a span records as an event."""
    return [
        Fact(
            b"%b%d" % (span.id, n),
            span.id,
            span.start,
            span.end,
            "",
            span.origin,
            None,
            TOOL,
            0,
            call.name,
            call.id,
        )
        for n, call in enumerate(span.event_calls)
    ]


class Spare:
    """The tool spans of a trace that their own run, if any, has no call for."""

    def __init__(self, spare: Iterable[Fact], everything: Iterable[Fact]) -> None:
        self._by_id = {fact.call_id: fact for fact in everything if fact.call_id}
        self._by_name: dict[str, list[Fact]] = {}
        self._all = sorted(spare, key=by_start)
        self._taken: set[bytes] = set()
        for fact in self._all:
            self._by_name.setdefault(fact.label, []).append(fact)

    def cover(self, declared: Declared, tolerance: int) -> None:
        call = declared.call
        if declared.fit is not None:
            return
        if call is not None and call.id in self._by_id and is_unique(call.id):
            declared.span = self._by_id[call.id]
            self._taken.add(declared.span.id)
            return
        # A streamed run can close before its last turn's calls are dispatched.
        last = declared.closes >= declared.run.span.end
        for pool in (self._all,) if call is None else map(self._pool, (call.name, "")):
            first = bisect_left(pool, declared.since - tolerance, key=lambda fact: fact.start)
            for index in range(first, min(first + _NEARBY, len(pool))):
                fact = pool[index]
                if fact.start > declared.closes + tolerance and not last:
                    break
                if call is None or (
                    fact.id not in self._taken and not are_different(call.id, fact.call_id)
                ):
                    declared.span = fact
                    if call is not None:
                        self._taken.add(pool.pop(index).id)
                    return

    def _pool(self, name: str) -> list[Fact]:
        return self._by_name.get(name, [])
