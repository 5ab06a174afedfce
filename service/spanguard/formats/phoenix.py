"""What Phoenix does to a span: it takes out the kind, and nests or flattens the attributes."""

from typing import Any, Final

from spanguard.formats.spans import Span
from spanguard.formats.values import Fields, objects

_KIND: Final = "openinference.span.kind"
_KINDS: Final = (
    *("AGENT", "CHAIN", "LLM", "TOOL", "RETRIEVER", "RERANKER", "EMBEDDING", "GUARDRAIL"),
    *("EVALUATOR", "PROMPT"),
)
_OWN: Final = ("input.value", "metadata")
_NESTED: Final = ("llm", "gen_ai", "openinference", "tool", "tool_call", "agent", "ai", "traceloop")
# Values that are JSON documents themselves, as opposed to a level of nesting.
_DOCUMENTS: Final = (
    *("json_schema", "arguments", "parameters", "invocation_parameters", "value", "content"),
    *("messages", "definitions", "result", "toolCalls", "args", "system_instructions"),
)


def flattened(key: str, value: Any) -> Fields:
    if key.rpartition(".")[2] in _DOCUMENTS or key == "ai.prompt.tools":
        return {key: value}
    if isinstance(value, dict):
        parts = list(value.items())
    elif objects(value):
        parts = list(enumerate(value))
    else:
        return {key: value}
    return {k: v for name, part in parts for k, v in flattened(f"{key}.{name}", part).items()}


def restore(span: Span, fields: Fields) -> None:
    attributes = span.attributes
    for key, value in list(attributes.items()):
        if isinstance(value, dict | list):
            is_text = key in ("input", "output") and "value" in value
            if is_text or key in _NESTED or key.startswith("llm."):
                del attributes[key]
                attributes |= flattened(key, value)
    metadata = [key for key in attributes if key.startswith("metadata.")]
    if metadata and "metadata" not in attributes:
        attributes["metadata"] = {key.partition(".")[2]: attributes.pop(key) for key in metadata}
    # Phoenix writes each convention's attributes in the other as well. The original tells more.
    is_own = "gen_ai.operation.name" not in attributes or any(key in attributes for key in _OWN)
    if is_own and fields.get("spankind") in _KINDS:
        attributes.setdefault(_KIND, fields["spankind"])
