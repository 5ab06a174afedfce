"""Logfire's instrumentations of OpenAI's Agents SDK and of model clients.

Its spans have no kind, and are told apart by their message templates.
"""

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.exchanges import read_request
from spanguard.dialects.parsing.messages import read_output
from spanguard.dialects.parsing.values import Attributes, document, text, value
from spanguard.model.spans import (
    AGENT,
    FAILED,
    MODEL,
    OTHER,
    REMOTE_PARENT,
    ROLE_DECIDED,
    STEP,
    TOOL,
    SpanSummary,
)
from spanguard_proto.view_pb2 import Span

_TEMPLATE = "logfire.msg_template"
_ROLES = {
    "Agent run: ": AGENT,
    "OpenAI Agents trace: ": STEP,
    **dict.fromkeys(("Function: {", "Handoff: {"), TOOL),
    **dict.fromkeys(("Responses API with {", "Chat completion with {"), MODEL),
    **dict.fromkeys(("Chat Completion with {", "Message with {"), MODEL),
}
_TEMPLATES = tuple(_ROLES)
_CLIENTS = ("logfire.openai", "logfire.anthropic")
_ANSWERED = ("gen_ai.response.id", "gen_ai.output.messages", "response_data")


def _first(attributes: Attributes, *keys: str) -> bytes | None:
    return next((document(attributes, key) for key in keys if key in attributes), None)


def _response(attributes: Attributes) -> bytes | None:
    return _first(attributes, "gen_ai.output.messages", "response", "response_data", "output")


def _only_opens_a_stream(attributes: Attributes, summary: SpanSummary) -> bool:
    scope = summary.origin.scope
    return (
        (scope in _CLIENTS if scope else "async" in attributes)
        and text(attributes, "gen_ai.operation.name") == "chat"
        and not (summary.traits & FAILED or any(key in attributes for key in _ANSWERED))
    )


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    template = text(attributes, _TEMPLATE)
    if template.startswith("streaming response from "):
        # A record without width holds a stream's answer, and says how long it was read for.
        if isinstance(seconds := value(attributes, "duration"), float) and 0 < seconds < 86400:
            summary.start = max(0, summary.end - int(seconds * 1e9))
        # Its context is restored from a carrier, although its parent is in the same process.
        summary.traits &= ~REMOTE_PARENT
        return
    if _only_opens_a_stream(attributes, summary):
        summary.role = OTHER
    elif template.startswith(_TEMPLATES):
        summary.role = next(_ROLES[start] for start in _TEMPLATES if template.startswith(start))
    elif "sdk_span_type" in attributes:
        summary.role = STEP
    else:
        if template.startswith("Calling "):
            # `logfire.instrument` names a span so, unless it is given a template.
            summary.name = text(attributes, "code.function").rpartition(".")[2] or summary.name
        return
    summary.traits |= ROLE_DECIDED
    if summary.role == MODEL:
        summary.output = read_output(_response(attributes))
    elif summary.role != OTHER:
        summary.label = text(attributes, "name")


def _read_messages(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if summary.role == MODEL and text(attributes, _TEMPLATE).startswith(_TEMPLATES):
        request = _first(attributes, "gen_ai.input.messages", "raw_input", "input", "request_data")
        read_request(summary, request, _response(attributes), document(attributes, "tools"))


DIALECT = Dialect(markers=(_TEMPLATE,), read=_read, read_messages=_read_messages)
