"""The Vercel AI SDK's own `ai.*` attributes."""

from spanguard.facts.dialects import Dialect
from spanguard.facts.messages import finish_trait, parse, read_input, read_output
from spanguard.facts.model import (
    AGENT,
    ASKED,
    ENCLOSES_TOOLS,
    MODEL,
    OTHER,
    SETTLED_ROLE,
    TOOL,
    Fact,
    Messages,
)
from spanguard.facts.offered import vet_calls
from spanguard.facts.values import Attributes, count, document, text, value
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


def _read(span: Span, attributes: Attributes, fact: Fact) -> None:
    operation = value(attributes, _OPERATION)
    if not isinstance(operation, str):
        return
    role = fact.role = _role_of(operation)
    fact.traits |= SETTLED_ROLE
    if role == TOOL:
        fact.label = text(attributes, "ai.toolCall.name")
        fact.call_id = text(attributes, "ai.toolCall.id")
    elif role != OTHER:
        fact.tokens_in = count(attributes, "ai.usage.inputTokens")
        fact.tokens_out = count(attributes, "ai.usage.outputTokens")
        fact.traits |= finish_trait(value(attributes, "ai.response.finishReason"))
        if role == AGENT:
            fact.label = text(attributes, "ai.telemetry.functionId")
        else:
            fact.traits |= ENCLOSES_TOOLS
            fact.output = _output(attributes, fact)


def _output(attributes: Attributes, fact: Fact) -> Messages | None:
    output = read_output(document(attributes, _CALLS))
    said = "ai.response.text" in attributes or "ai.response.object" in attributes
    return output or (Messages() if said and not fact.traits & ASKED else None)


def _read_messages(span: Span, attributes: Attributes, fact: Fact) -> None:
    if _OPERATION not in attributes:
        return
    if fact.role == AGENT:
        fact.input = read_input(document(attributes, "ai.prompt"))
        fact.output = _output(attributes, fact)
        return
    fact.input = read_input(document(attributes, "ai.prompt.messages"))
    if isinstance(tools := value(attributes, "ai.prompt.tools"), list):
        definitions = f"[{','.join(map(str, tools))}]".encode()
        vet_calls(fact.output, definitions, lambda: parse(document(attributes, _CALLS) or b"[]")[0])


DIALECT = Dialect(markers=(_OPERATION,), read=_read, read_messages=_read_messages)
