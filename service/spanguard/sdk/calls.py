"""Reads the tool calls that applications have at hand, and finds those that have no span."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Final, TypeGuard

import msgspec

from spanguard.dialects.parsing.calls import is_run_by_provider
from spanguard.model.spans import Call

SCOPE: Final = "spanguard.sdk"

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
    name = _field(_field(source, "function", "custom"), "name") or _field(source, *_NAMES)
    if name and not _is_message(source):
        call = _call(name, call_id or _field(source, *_IDS))
        if is_run_by_provider(str(_field(source, "type")), call.id):
            call.excuse = "provider"
        return [call]
    # A message, or a block of text beside the calls. A string in its content is what was said.
    if _is_message(source) or _field(source, "type"):
        inside = _field(source, "tool_calls", "content")
        if _is_list(inside):
            inside = [part for part in inside if not isinstance(part, str)]
        return [] if isinstance(inside, str) else read_calls(inside)
    if _is_list(source):
        return [call for item in source for call in _read_item(item)]
    raise TypeError(f"a {type(source).__name__} without a name is not a tool call")


def _read_item(item: object) -> list[Call]:
    if type(item) is tuple and len(item) == 2 and all(isinstance(part, str) for part in item):
        return [_call(*item)]
    return read_calls(item)


def _is_message(item: object) -> bool:
    """An agent's answer may bear the agent's name, and an empty list of calls."""
    return bool(_field(item, "role")) or (
        "tool_calls" in item if isinstance(item, Mapping) else hasattr(item, "tool_calls")
    )


def _is_list(item: object) -> TypeGuard[Iterable[object]]:
    """A named tuple or a Pydantic model can be iterated too, but yields a call's arguments."""
    is_record = isinstance(item, str | bytes | Mapping) or hasattr(item, "_fields")
    return isinstance(item, Collection | Iterator) and not is_record


def with_ids_resolved(declared: list[Call], known: list[Call]) -> list[Call]:
    """A bare string is a tool's name, unless it is the id of a call that the run knows."""
    names = {call.name for call in known}
    by_id = {call.id: call for call in known if call.id and call.id not in names}
    resolved: list[Call] = []
    for call in declared:
        meant = None if call.id else by_id.get(call.name)
        # A name and then its id, as `run.tool` takes them, are one call.
        if meant is not None and resolved[-1:] == [Call("", meant.name)]:
            resolved.pop()
        resolved.append(meant or call)
    return resolved


def attributes_of(call: Call) -> dict[str, str]:
    attributes = {"gen_ai.tool.name": call.name}
    if call.id:
        attributes["gen_ai.tool.call.id"] = call.id
    return attributes


def as_messages(calls: list[Call]) -> str:
    """Return the value of `gen_ai.output.messages` that declares these calls."""
    parts = [{"type": "tool_call", "id": call.id or None, "name": call.name} for call in calls]
    return msgspec.json.encode([{"role": "assistant", "parts": parts}]).decode()
