"""Spans that no convention claims: hand-made tool spans, and those of an unknown LLM library."""

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.values import Attributes, text
from spanguard.model.spans import OTHER, ROLE_DECIDED, TOOL, UNRECOGNISED, SpanSummary
from spanguard_proto.view_pb2 import Span

_TOOL_NAME = "tool.name"
_COUNTS = ("prompt_tokens", "completion_tokens", "input_tokens", "output_tokens", "total_tokens")
_SIGNS_OF_AN_LLM = {
    *(prefix + name for prefix in ("", "usage.", "llm.", "llm.usage.", "ai.") for name in _COUNTS),
    *("llm.model", "llm.model_name", "llm.request.model", "llm.provider", "llm.vendor"),
    *("llm.prompt", "llm.prompts", "llm.completion", "llm.response", "ai.model", "ai.model.id"),
    *("gen_ai.request.model", "gen_ai.response.model", "gen_ai.prompt", "gen_ai.completion"),
    *("tokens.input", "tokens.prompt", "tool_calls"),
}


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if summary.role != OTHER or summary.traits & ROLE_DECIDED:
        return
    if _TOOL_NAME in attributes:
        summary.role, summary.label = TOOL, text(attributes, _TOOL_NAME)
        summary.call_id = text(attributes, "tool.call_id") or text(attributes, "tool.call.id")
    elif "gen_ai.operation.name" not in attributes and not _SIGNS_OF_AN_LLM.isdisjoint(attributes):
        summary.traits |= UNRECOGNISED


DIALECT = Dialect(markers=(_TOOL_NAME, *sorted(_SIGNS_OF_AN_LLM)), read=_read, order=200)
