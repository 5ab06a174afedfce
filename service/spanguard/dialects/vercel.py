"""The Vercel AI SDK's own `ai.*` attributes."""

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.messages import finish_trait, parse, read_input, read_output
from spanguard.dialects.parsing.offered import vet_calls
from spanguard.dialects.parsing.values import Attributes, count, document, text, value
from spanguard.model.spans import (
    AGENT,
    ASKED,
    ENCLOSES_TOOLS,
    MODEL,
    OTHER,
    ROLE_DECIDED,
    TOOL,
    Messages,
    SpanSummary,
)
from spanguard_proto.view_pb2 import Span

_OPERATION = "ai.operationId"
_CALLS = "ai.response.toolCalls"
_RUNS = ("ai.generateText", "ai.streamText", "ai.generateObject", "ai.streamObject")


def _role_of(operation: str) -> int:
    if operation == "ai.toolCall":
        return TOOL
    if operation in _RUNS:
        return AGENT
    return MODEL if operation.endswith((".doGenerate", ".doStream")) else OTHER


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    operation = value(attributes, _OPERATION)
    if not isinstance(operation, str):
        return
    role = summary.role = _role_of(operation)
    summary.traits |= ROLE_DECIDED
    if role == TOOL:
        summary.label = text(attributes, "ai.toolCall.name")
        summary.call_id = text(attributes, "ai.toolCall.id")
    elif role != OTHER:
        is_older = "ai.usage.inputTokens" not in attributes
        keys = ("promptTokens", "completionTokens") if is_older else ("inputTokens", "outputTokens")
        summary.tokens_in = count(attributes, f"ai.usage.{keys[0]}")
        summary.tokens_out = count(attributes, f"ai.usage.{keys[1]}")
        summary.traits |= finish_trait(value(attributes, "ai.response.finishReason"))
        if role == AGENT:
            summary.label = text(attributes, "ai.telemetry.functionId")
        else:
            summary.traits |= ENCLOSES_TOOLS
            summary.output = _output(attributes, summary)


def _output(attributes: Attributes, summary: SpanSummary) -> Messages | None:
    output = read_output(document(attributes, _CALLS))
    said = "ai.response.text" in attributes or "ai.response.object" in attributes
    return output or (Messages() if said and not summary.traits & ASKED else None)


def _read_messages(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if _OPERATION not in attributes:
        return
    if summary.role == AGENT:
        summary.input = read_input(document(attributes, "ai.prompt"))
        summary.output = _output(attributes, summary)
        return
    summary.input = read_input(document(attributes, "ai.prompt.messages"))
    if isinstance(tools := value(attributes, "ai.prompt.tools"), list):
        definitions = f"[{','.join(map(str, tools))}]".encode()
        vet_calls(
            summary.output, definitions, lambda: parse(document(attributes, _CALLS) or b"[]")[0]
        )


DIALECT = Dialect(markers=(_OPERATION,), read=_read, read_messages=_read_messages)
