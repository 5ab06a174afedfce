"""Compares a model's calls with the tools that it was offered."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Final

import msgspec
from msgspec import Struct, field

from spanguard.dialects.parsing.messages import Nodes, arguments_in
from spanguard.model.names import declared_name
from spanguard.model.spans import MAX_NAME, Messages

_CACHED_SIZE: Final = 64 * 1024
_TYPES: Final[dict[str, tuple[type, ...]]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}
# With only these keywords, a value of the right type is valid.
_PLAIN_KEYWORDS: Final = frozenset(("type", "title", "description", "default", "examples"))


class _Schema(Struct, gc=False):
    required: list[str] = []
    properties: dict[str, Any] = {}


class _Definition(Struct, gc=False):
    name: str = ""
    type: str | None = None
    description: str | None = None
    function: "_Definition | None" = None
    parameters: _Schema | None = None
    input_schema: _Schema | None = None
    camel_schema: _Schema | None = field(default=None, name="inputSchema")


_decode: Final = msgspec.json.Decoder(list[_Definition]).decode


def _schemas(definitions: bytes) -> dict[str, _Definition]:
    try:
        tools = [tool.function or tool for tool in _decode(definitions)]
    except (ValueError, RecursionError):
        return {}
    return {declared_name(tool.name[:MAX_NAME]): tool for tool in tools if tool.name}


_schemas_cached: Final = lru_cache(maxsize=64)(_schemas)


def _surely_valid(arguments: bytes, schema: _Schema) -> bool:
    """Anything beyond required keys and plain types is left undecided, which counts as no."""
    try:
        given = msgspec.json.decode(arguments)
        given = msgspec.json.decode(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        return False
    if not isinstance(given, dict) or not given.keys() >= set(schema.required):
        return False
    return all(
        isinstance(rule := schema.properties.get(key), dict)
        and rule.keys() <= _PLAIN_KEYWORDS
        and type(value) in _TYPES.get(str(rule.get("type")).lower(), ())
        for key, value in given.items()
    )


def vet_calls(
    output: Messages | None, definitions: bytes | None, said: Callable[[], Nodes]
) -> None:
    """Excuse the calls to unknown tools, and note those that no validation could have refused.

    `said` reads the output again, since arguments are not kept.
    """
    if output is None or not output.calls or not definitions:
        return
    schemas = (_schemas_cached if len(definitions) < _CACHED_SIZE else _schemas)(definitions)
    if not schemas:
        return
    arguments = arguments_in(said())
    if len(arguments) != len(output.calls):
        arguments = [b""] * len(output.calls)
    for call, given in zip(output.calls, arguments, strict=True):
        if call.name and call.name not in schemas:
            call.excuse = call.excuse or "unknown_tool"
        elif (tool := schemas.get(call.name)) is not None:
            schema = tool.parameters or tool.input_schema or tool.camel_schema
            # OpenAI's and Microsoft's frameworks offer their handoffs as functions, described so.
            is_handoff = (tool.description or "").startswith("Handoff to ")
            call.offered = (schema is not None or tool.type == "function") and not is_handoff
            call.valid = schema is not None and _surely_valid(given, schema)
