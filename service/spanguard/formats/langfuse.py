"""Langfuse's observations, as its API, its UI's download and its batch exports have them.

Langfuse keeps an OTLP span's attributes, resource and scope in the observation's metadata, and
moves the messages out of them, to its input and output.
"""

from typing import Any, Final

from spanguard.formats.conventions import has_convention
from spanguard.formats.phoenix import flattened
from spanguard.formats.spans import Span
from spanguard.formats.values import (
    Fields,
    attributes_of,
    first,
    nanoseconds,
    objects,
    parsed,
)

_PREFIX: Final = "langfuse.observation."
_TYPES: Final = (
    *("SPAN", "GENERATION", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EVALUATOR"),
    *("EMBEDDING", "GUARDRAIL"),
)
# Where a convention has its messages, if Langfuse does not know its model spans.
_OWN_KEYS: Final = {
    "mlflow.spanType": ("mlflow.spanInputs", "mlflow.spanOutputs"),
    "langsmith.span.kind": ("gen_ai.prompt", "gen_ai.completion"),
}


def is_observation(fields: Fields) -> bool:
    if "id" not in fields or "starttime" not in fields:
        return False
    return "parentobservationid" in fields or (
        fields.get("type") in _TYPES and "attributes" not in fields and "spanid" not in fields
    )


def _part(metadata: Fields, name: str) -> Fields:
    """Newer versions flatten the metadata."""
    flat = {key[len(name) + 1 :]: v for key, v in metadata.items() if key.startswith(f"{name}.")}
    return attributes_of(metadata.get(name)) | flat


def read_observation(fields: Fields, trace_id: Any) -> Span:
    metadata = attributes_of(fields.get("metadata"))
    attributes, scope = _part(metadata, "attributes"), _part(metadata, "scope")
    kind, trace_id = str(fields.get("type")).lower(), fields.get("traceid") or trace_id
    # Some exports encode the text of a JSON document once more.
    given, answer = (parsed(parsed(fields.get(key))) for key in ("input", "output"))
    if kind == "span" and isinstance(answer, dict) and answer.get("tool_call_id"):
        # Before there was a type for tools, LangChain's were plain spans that return its message.
        kind = "tool" if answer.get("type") == "tool" else kind
    if has_convention(attributes, "langfuse."):
        attributes |= _messages(kind, given, answer)
        for marker in _OWN_KEYS.keys() & attributes.keys():
            attributes |= zip(_OWN_KEYS[marker], (given, answer), strict=True)
    else:
        own = {f"metadata.{key}": value for key, value in metadata.items() if key != "attributes"}
        own |= {"type": kind, "input": given, "output": answer}
        own["usage_details"] = parsed(first(fields, "usagedetails", "usage"))
        attributes |= {_PREFIX + key: value for key, value in own.items()}
    parent = first(fields, "parentobservationid", "parentid")
    start = nanoseconds(fields["starttime"])
    return Span(
        trace_id=trace_id,
        id=fields["id"],
        # Newer versions give the trace itself such an id, as if it were the root.
        parent=None if parent == f"t-{trace_id}" else parent,
        name=fields.get("name"),
        start=start,
        end=nanoseconds(fields.get("endtime")) or (start if kind == "event" else 0),
        attributes=attributes,
        failed=fields.get("level") == "ERROR",
        resource=_part(metadata, "resourceAttributes"),
        scope=scope.get("name"),
        scope_version=scope.get("version"),
    )


def _messages(kind: str, given: Any, answer: Any) -> Fields:
    if kind != "generation":
        return {"output.value": answer}
    found: Fields = {}
    for side, messages in ("input", given), ("output", answer):
        if any("message" in item and len(item) == 1 for item in objects(messages)):
            found |= flattened(f"llm.{side}_messages", messages)
        if isinstance(messages, list):
            found[f"gen_ai.{side}.messages"] = [_unquoted(message) for message in messages]
        elif isinstance(messages, dict):
            found[f"gen_ai.{side}.messages"] = _unquoted(messages)
    return found


def _unquoted(message: Any) -> Any:
    """A message that was put together from attributes has its parts as JSON text."""
    if not isinstance(message, dict):
        return message
    keys = "tool_calls", "message", "content"
    parts = {key: parsed(message[key]) for key in keys if isinstance(message.get(key), str)}
    if message.get("role") == "tool" and "toolResult" not in str(parts.get("content"))[:20]:
        return message
    return message | {key: value for key, value in parts.items() if objects(value)}
