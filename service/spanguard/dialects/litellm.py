"""LiteLLM's `otel` callback, in the SDK and the proxy."""

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.events import INPUT, OUTPUT
from spanguard.dialects.parsing.flattened import nodes_under
from spanguard.dialects.parsing.messages import finish_trait, output_of, read_input, read_output
from spanguard.dialects.parsing.values import Attributes, document, text, value
from spanguard.model.spans import AGENT, ASKED, MODEL, OTHER, ROLE_DECIDED, STEP, TOOL, SpanSummary
from spanguard_proto.view_pb2 import Span

_MARKER = "metadata.user_api_key_hash"
_CALL_TYPE = "llm.request.type"
# Parts of the names of its functions that call a chat model, such as `acompletion`.
_CHATS = ("completion", "responses", "messages", "generate_content")
_MODEL_SPANS = ("litellm_request", "chat", "generate_content", "text_completion")
_RAW_CHAT = (".messages", ".choices", ".contents")


def _is_written_on(attributes: Attributes) -> bool:
    return _MARKER in attributes and _CALL_TYPE in attributes


def _role(attributes: Attributes, summary: SpanSummary) -> int:
    if "litellm" in summary.origin.scope or summary.name.partition(" ")[0] in _MODEL_SPANS:
        call_type = text(attributes, _CALL_TYPE)
        return MODEL if any(word in call_type for word in _CHATS) else OTHER
    # Unless told to open its own span, it writes each call over the caller's, operation and all.
    if "gen_ai.tool.name" in attributes or "tool.name" in attributes:
        summary.label = text(attributes, "tool.name")
        return TOOL
    summary.label = text(attributes, "gen_ai.agent.name")
    return AGENT if text(attributes, "gen_ai.operation.name") == "invoke_agent" else STEP


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if not _is_written_on(attributes):
        if summary.name == "raw_gen_ai_request" and any(k.endswith(_RAW_CHAT) for k in attributes):
            summary.role = MODEL
            summary.traits |= ROLE_DECIDED
        return
    summary.role = _role(attributes, summary)
    summary.traits |= ROLE_DECIDED
    output = read_output(document(attributes, OUTPUT)) if summary.role == MODEL else None
    if output is not None and not output.calls:
        # Its output messages leave the calls out. Numbered attributes have their names.
        output = output_of(nodes_under(attributes, "gen_ai.completion.", content=False))
        asked = finish_trait(value(attributes, "gen_ai.response.finish_reasons")) == ASKED
        output.cut = asked and not output.calls
    summary.output = output


def _read_messages(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if _is_written_on(attributes) and (told := read_input(document(attributes, INPUT))):
        # Calls that are declared without ids can meet their results only by name.
        names = {call.id: call.name for call in told.calls}
        for result in told.results:
            result.id, result.name = "", result.name or names.get(result.id, "")
        summary.input = told


DIALECT = Dialect(
    markers=(_MARKER,),
    read=_read,
    read_messages=_read_messages,
    order=-1,
    scope="litellm",
    first_marker_is_a_kind=False,
)
