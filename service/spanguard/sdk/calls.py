"""Reads the tool calls that applications have at hand, and finds those that have no span."""

from collections.abc import Iterable, Mapping
from typing import Any, Final

import msgspec

from spanguard.checks.matching import match_in_run, match_stand_ins
from spanguard.checks.runs import Run
from spanguard.checks.turns import Declared
from spanguard.facts.model import AGENT, MAX_NAME, TOOL, Call, Fact, Origin

SCOPE: Final = "spanguard.sdk"

_ORIGIN: Final = Origin(b"", "")
_NAMES: Final = ("name", "tool_name")
# Where a call has both, `id` names the item that holds it.
_IDS: Final = ("call_id", "tool_call_id", "id")


def _field(item: object, *names: str) -> Any:
    for name in names:
        found = item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)
        if found:
            return found
    return None


def _call(name: object, call_id: object) -> Call:
    return Call("" if call_id is None else str(call_id), str(name))


def read_calls(source: object, call_id: str | None = None) -> list[Call]:
    """Read a name, a provider's tool call, a message, or a list of those. Raises TypeError."""
    if isinstance(source, str):
        return [_call(source, call_id)]
    if source is None:
        return []
    if name := _field(_field(source, "function", "custom"), "name") or _field(source, *_NAMES):
        if not _field(source, "role", "tool_calls"):
            return [_call(name, call_id or _field(source, *_IDS))]
    # A message that calls nothing, or a block of text beside the calls.
    if _field(source, "role", "tool_calls", "type"):
        inside = _field(source, "tool_calls", "content")
        return [] if isinstance(inside, str) else read_calls(inside)
    if isinstance(source, Iterable) and not isinstance(source, Mapping | bytes):
        return [call for item in source for call in read_calls(item)]
    raise TypeError(f"a {type(source).__name__} without a name is not a tool call")


def attributes_of(call: Call) -> dict[str, str]:
    attributes = {"gen_ai.tool.name": call.name}
    if call.id:
        attributes["gen_ai.tool.call.id"] = call.id
    return attributes


def as_messages(calls: list[Call]) -> str:
    """Return the value of `gen_ai.output.messages` that declares these calls."""
    parts = [{"type": "tool_call", "id": call.id or None, "name": call.name} for call in calls]
    return msgspec.json.encode([{"role": "assistant", "parts": parts}]).decode()


def stand_in(tools: Iterable[Call], agents: Iterable[Call], excused: Iterable[Call]) -> Run:
    """Return the run that the checks would see, whether or not its spans are recorded."""

    def facts(calls: Iterable[Call], role: int) -> list[Fact]:
        return [
            Fact(b"%d/%d" % (role, n), b"", n, n, "", _ORIGIN, None, role, 0, call.name, call.id)
            for n, call in enumerate(map(_as_read, calls))
        ]

    events = tuple(map(_as_read, excused))
    run = Run(Fact(b"", b"", 0, 0, "", _ORIGIN, role=AGENT, event_calls=events), closed=True)
    run.tools = facts(tools, TOOL)
    run.subruns = [(Run(fact, closed=True), False) for fact in facts(agents, AGENT)]
    return run


def _as_read(call: Call) -> Call:
    return Call(call.id[:MAX_NAME], call.name[:MAX_NAME])


def uncovered(calls: list[Call], run: Run) -> list[Call]:
    """Return the calls that nothing in the run records."""
    declared = [Declared(run, None, _as_read(call), n) for n, call in enumerate(calls)]
    if run.tools:
        match_in_run(run, [], declared)
    match_stand_ins(run, [one for one in declared if one.span is None])
    return [calls[one.number] for one in declared if one.span is None]
