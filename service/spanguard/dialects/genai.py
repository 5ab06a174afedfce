"""OpenTelemetry's GenAI conventions, current and older, on attributes and span events."""

from functools import lru_cache

from opentelemetry.proto.trace.v1 import trace_pb2

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.events import CHOICE, INPUT, OUTPUT, add_input, add_output
from spanguard.dialects.parsing.messages import finish_trait, parse, read_input, read_output
from spanguard.dialects.parsing.offered import vet_calls
from spanguard.dialects.parsing.values import Attributes, count, document, text, value
from spanguard.model.spans import (
    AGENT,
    BACKFILLED,
    MODEL,
    OTHER,
    PROMPT_ONLY,
    REMOTE_AGENT,
    ROLE_DECIDED,
    SELF_TRUNCATED,
    STEP,
    TOOL,
    UNLABELLED,
    Call,
    LogEvidence,
    SpanSummary,
)
from spanguard_proto.view_pb2 import Span

_OPERATION = "gen_ai.operation.name"
_TOOL_NAME = "gen_ai.tool.name"
_CALL_ID = "gen_ai.tool.call.id"
_CONVERSATION = "gen_ai.conversation.id"
_FINISH = "gen_ai.response.finish_reasons"
_MODEL_OPERATIONS = ("chat", "generate_content", "text_completion", "completion", "responses")
_NO_PART_IN_A_RUN = ("create_agent", "embed", "retriev", "rerank", "fetch_response", "memory")
_SIGNS_OF_A_MODEL = (
    _FINISH,
    OUTPUT,
    "gen_ai.usage.output_tokens",
    "gen_ai.usage.completion_tokens",
)
_TOKENS = (
    ("gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens"),
    ("gen_ai.aggregated_usage.input_tokens", "gen_ai.aggregated_usage.output_tokens"),
    ("gen_ai.usage.prompt_tokens", "gen_ai.usage.completion_tokens"),
)
_CALL_EVENTS = ("execute_tool", "tool_call", "tool.call", "gen_ai.tool.call", "gen_ai.execute_tool")


@lru_cache(maxsize=256)
def _role_of(encoded: bytes) -> int:
    operation = text({_OPERATION: encoded}, _OPERATION).lower()
    if operation == "execute_tool":
        return TOOL
    if operation == "invoke_agent":
        return AGENT
    if operation.startswith(_MODEL_OPERATIONS):
        return MODEL
    return OTHER if any(word in operation for word in _NO_PART_IN_A_RUN) else STEP


@lru_cache(maxsize=256)
def _finish_of(encoded: bytes) -> int:
    return finish_trait(value({_FINISH: encoded}, _FINISH))


def _guess_role(attributes: Attributes, summary: SpanSummary) -> int:
    if _TOOL_NAME in attributes or _CALL_ID in attributes:
        summary.traits |= UNLABELLED
        return TOOL
    return MODEL if any(key in attributes for key in _SIGNS_OF_A_MODEL) else OTHER


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if summary.traits & ROLE_DECIDED:
        role = summary.role
    elif _OPERATION in attributes:
        role = summary.role = _role_of(name) if len(name := attributes[_OPERATION]) < 256 else STEP
    else:
        role = summary.role = _guess_role(attributes, summary)
    if _CONVERSATION in attributes:
        summary.conversation = text(attributes, _CONVERSATION)
    if role == TOOL:
        summary.label = summary.label or text(attributes, _TOOL_NAME)
        summary.call_id = summary.call_id or text(attributes, _CALL_ID)
        if "spanguard.backfilled" in attributes and value(attributes, "spanguard.backfilled"):
            summary.traits |= BACKFILLED
        return
    if role == MODEL or role == AGENT:
        if summary.tokens_in < 0:
            for input_key, output_key in _TOKENS:
                if input_key in attributes:
                    summary.tokens_in = count(attributes, input_key)
                    summary.tokens_out = count(attributes, output_key)
                    break
        if _FINISH in attributes and len(reasons := attributes[_FINISH]) < 256:
            summary.traits |= _finish_of(reasons)
        elif role == MODEL:
            summary.traits |= finish_trait(value(attributes, "gen_ai.response.finish_reason"))
    if role == MODEL:
        summary.response_id = text(attributes, "gen_ai.response.id")
        summary.output = summary.output or read_output(document(attributes, OUTPUT))
    elif role == AGENT:
        _read_agent(span, attributes, summary)
    elif role == STEP:
        summary.label = summary.label or text(attributes, "gen_ai.workflow.name")
    if span.events:
        _read_events(span, summary)
    if summary.output is None and INPUT in attributes and OUTPUT not in attributes:
        summary.traits |= PROMPT_ONLY


def _read_agent(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    summary.label = summary.label or text(attributes, "gen_ai.agent.name")
    if "server.address" in attributes and span.kind == trace_pb2.Span.SPAN_KIND_CLIENT:
        summary.traits |= REMOTE_AGENT
    # An earlier hop's mark is no admission by the application.
    if (
        "gen_ai.agent.truncated" in attributes
        and value(attributes, "gen_ai.agent.truncated") is True
        and "agent_truncated" not in str(value(attributes, "spanguard.findings"))
    ):
        summary.traits |= SELF_TRUNCATED


def _read_events(span: Span, summary: SpanSummary) -> None:
    evidence = LogEvidence(summary.id)
    calls = []
    for event in span.events:
        name, attributes = event.name, event.attributes
        if name == CHOICE or OUTPUT in attributes:
            if summary.role == MODEL:
                add_output(evidence, name, attributes, None)
            else:
                evidence.traits |= finish_trait(value(attributes, "finish_reason"))
        elif name.startswith(_CALL_EVENTS) or (
            (_TOOL_NAME in attributes or _CALL_ID in attributes) and not name.endswith(".message")
        ):
            calls.append(Call(text(attributes, _CALL_ID), text(attributes, _TOOL_NAME)))
    summary.output = summary.output or evidence.output
    summary.traits |= evidence.traits
    summary.event_calls = tuple(calls)


def _read_messages(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    summary.input = summary.input or read_input(document(attributes, INPUT))
    if summary.role == AGENT:
        summary.output = summary.output or read_output(document(attributes, OUTPUT))
    if summary.output is not None and summary.output.calls:
        definitions = document(attributes, "gen_ai.tool.definitions")
        vet_calls(
            summary.output, definitions, lambda: parse(document(attributes, OUTPUT) or b"[]")[0]
        )
    if summary.input is None and span.events:
        evidence = LogEvidence(summary.id)
        for event in span.events:
            if event.name == "gen_ai.assistant.message" and evidence.input is not None:
                for result in evidence.input.results:
                    result.recent = False
                del evidence.input.results[:-16]
            elif event.name.startswith("gen_ai."):
                add_input(evidence, event.name, event.attributes, None)
        summary.input = evidence.input


DIALECT = Dialect(
    markers=(_OPERATION, _TOOL_NAME, _CALL_ID, "gen_ai.system", "gen_ai.request.model", OUTPUT),
    read=_read,
    read_messages=_read_messages,
    order=100,
)
