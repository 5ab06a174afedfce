"""Claude Code and the Claude Agent SDK. Their spans name no calls, only stop reasons."""

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.values import Attributes, count, text
from spanguard.model.spans import AGENT, MODEL, ROLE_DECIDED, SELF_TRUNCATED, TOOL, SpanSummary
from spanguard_proto.view_pb2 import Span

_ROLES = {
    "claude_code.interaction": AGENT,
    "claude_code.llm_request": MODEL,
    "claude_code.tool": TOOL,
    "claude_code.tool.execution": TOOL,
}


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if (role := _ROLES.get(summary.name)) is None:
        return
    summary.role = role
    summary.traits |= ROLE_DECIDED
    if role == MODEL:
        summary.tokens_in = count(attributes, "input_tokens")
        summary.tokens_out = count(attributes, "output_tokens")
    else:
        # A background sub-agent goes on after the call and the prompt that started it.
        summary.traits |= SELF_TRUNCATED
        summary.label = text(attributes, "tool_name")


DIALECT = Dialect(
    markers=("llm_request.context",), read=_read, scope="com.anthropic.claude_code.tracing"
)
