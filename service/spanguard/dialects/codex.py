"""OpenAI's Codex CLI. Its spans are named after its functions, and hold no messages."""

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.values import Attributes, text
from spanguard.model.spans import (
    AGENT,
    ENCLOSES_TOOLS,
    FINISHED,
    MODEL,
    ROLE_DECIDED,
    SELF_TRUNCATED,
    TOOL,
    SpanSummary,
)
from spanguard_proto.view_pb2 import Span

_DISPATCH = ("aborted", "call_id", "tool_name")


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if summary.name == "session_task.turn":
        # Tools run as tasks of their own, which an interrupted turn need not wait for.
        summary.role = AGENT
        summary.traits |= ROLE_DECIDED | SELF_TRUNCATED
    elif summary.name == "try_run_sampling_request":
        # It has no finish reason, so only a further request suggests that it asked for tools.
        summary.role = MODEL
        summary.traits |= ROLE_DECIDED | ENCLOSES_TOOLS | FINISHED
    elif all(key in attributes for key in _DISPATCH):
        summary.role = TOOL
        summary.traits |= ROLE_DECIDED
        summary.label, summary.call_id = text(attributes, "tool_name"), text(attributes, "call_id")
    elif "codex.usage.total_tokens" in attributes:
        # The stream's last event has GenAI's token counts, and is no model call.
        summary.traits |= ROLE_DECIDED


DIALECT = Dialect(
    markers=("turn.id", "turn_id", "aborted", "codex.usage.total_tokens"),
    read=_read,
    first_marker_is_a_kind=False,
)
