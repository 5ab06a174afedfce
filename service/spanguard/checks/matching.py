"""Pairs declared calls with spans, as a multiset: by id, then by name and order.

Ids are optional, repeat, and are sometimes invented on one side only, so each pass takes what the
stricter ones left. In doubt a span covers a call: a wrong match hides a loss, while a missed one
pages somebody.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from itertools import islice

from msgspec import structs

from spanguard.checks.runs import Run, by_start
from spanguard.checks.turns import ExpectedCall, Source, Turn
from spanguard.dialects.parsing.calls import are_different, is_unique, same_name
from spanguard.model.names import declared_name
from spanguard.model.spans import AGENT, MAX_NAME, TOOL, Call, Origin, SpanSummary

# How many spans are tried for a call that only a loose match could cover.
_NEARBY = 64
_NO_ORIGIN = Origin(b"", "")


def _pair(
    wanted: list[ExpectedCall],
    tools: dict[bytes, SpanSummary],
    call_key: Callable[[ExpectedCall], Hashable],
    tool_key: Callable[[SpanSummary], Hashable],
) -> list[ExpectedCall]:
    """Match on equal keys, in order, taking from `tools`. A false key matches nothing."""
    if not wanted or not tools:
        return wanted
    queues: dict[Hashable, deque[SpanSummary]] = {}
    for tool in tools.values():
        if key := tool_key(tool):
            queues.setdefault(key, deque()).append(tool)
    for expected in wanted:
        if queue := queues.get(call_key(expected)):
            expected.span = tools.pop(queue.popleft().id)
    return [expected for expected in wanted if expected.span is None]


def _id(expected: ExpectedCall) -> str:
    return expected.call.id if expected.call else ""


def _name(expected: ExpectedCall) -> str:
    return expected.call.name if expected.call else ""


def _pair_respelt(
    wanted: list[ExpectedCall], spans: dict[bytes, SpanSummary], turn_of: dict[bytes, Turn] | None
) -> None:
    """Match spans with no name, or another spelling of it; within a turn, if turns are given."""
    pools: dict[Turn | None, dict[bytes, SpanSummary]] = {}
    for span in spans.values():
        pools.setdefault(turn_of.get(span.id) if turn_of else None, {})[span.id] = span
    for expected in wanted:
        pool = pools.get(expected.turn if turn_of else None, {})
        for span in islice(pool.values(), _NEARBY):
            if same_name(_name(expected), span.callee) and not are_different(
                _id(expected), span.call_id
            ):
                expected.span = spans.pop(pool.pop(span.id).id)
                break


def match_in_run(run: Run, turns: list[Turn], calls: list[ExpectedCall]) -> list[SpanSummary]:
    """Cover calls with the run's own tool spans; return the spans that are left over."""
    by_id = {tool.call_id: tool for tool in run.tools}
    ids = [expected.call.id if expected.call else "" for expected in calls]
    declared_ids = set(ids)
    if len(run.tools) == len(by_id) and len(ids) == len(declared_ids) and "" not in by_id:
        if declared_ids.issuperset(by_id):
            for number, expected in enumerate(calls):
                expected.span = by_id.get(ids[number])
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
        wanted = [expected for expected in wanted if not is_unique(_id(expected))]
    _pair_respelt([expected for expected in calls if expected.span is None], tools, turn_of)
    return [*tools.values(), *retries, *others.values()]


def match_stand_ins(run: Run, calls: list[ExpectedCall]) -> None:
    """Cover calls with what else can record one: a span event, or a sub-agent with no tool span."""
    stand_ins: dict[bytes, SpanSummary] = {}
    for span in (run.span, *run.models):
        stand_ins |= {event.id: event for event in event_spans(span)}
    wanted = _pair(calls, stand_ins, _id, lambda t: t.call_id)
    wanted = _pair(wanted, stand_ins, _name, lambda t: t.label)
    _pair_respelt(wanted, {span.id: span for span in run.subagents}, None)


def uncovered_calls(
    calls: list[Call], tools: Iterable[Call], agents: Iterable[Call], events: Iterable[Call]
) -> list[Call]:
    """Return the calls that a run with these tool spans, sub-agents and events would lack."""

    def as_read(call: Call) -> Call:
        return Call(call.id[:MAX_NAME], declared_name(call.name[:MAX_NAME]))

    def spans(recorded: Iterable[Call], role: int) -> list[SpanSummary]:
        return [
            SpanSummary(b"%d" % n, b"", n, n, "", _NO_ORIGIN, None, role, 0, call.name, call.id)
            for n, call in enumerate(map(as_read, recorded))
        ]

    run = Run(spans([Call("", "")], AGENT)[0], closed=True)
    run.span.event_calls = tuple(map(as_read, events))
    run.tools = spans(tools, TOOL)
    run.subruns = [(Run(span, closed=True), False) for span in spans(agents, AGENT)]
    wanted = [
        ExpectedCall(Source.AGENT_OUTPUT, run, None, as_read(c), n) for n, c in enumerate(calls)
    ]
    match_in_run(run, [], wanted)
    match_stand_ins(run, [one for one in wanted if one.span is None])
    return [calls[one.number] for one in wanted if one.span is None]


def event_spans(span: SpanSummary) -> list[SpanSummary]:
    """Return a stand-in tool span for each call that a span records as an event."""
    base = structs.replace(span, parent=span.id, reader=None, role=TOOL, traits=0)
    return [
        structs.replace(base, id=b"%b%d" % (span.id, n), label=call.name, call_id=call.id)
        for n, call in enumerate(span.event_calls)
    ]
