"""Spring AI 1 and 2, through Micrometer. Its spans never hold messages."""

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.values import Attributes, text
from spanguard.model.spans import NESTS_TURNS, OTHER, ROLE_DECIDED, STEP, TOOL, SpanSummary
from spanguard_proto.view_pb2 import Span

_KIND = "spring.ai.kind"
_OFFERED = "spring.ai.model.request.tool.names"
_ROLES = {"chat_client": STEP, "advisor": STEP, "tool_call": TOOL}


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if kind := text(attributes, _KIND):
        summary.role = _ROLES.get(kind, OTHER)
        summary.traits |= ROLE_DECIDED
        summary.label = text(attributes, "spring.ai.tool.definition.name")
        summary.call_id = text(attributes, "spring.ai.tool.call.id")
        if kind == "chat_client":
            summary.label = kind
    elif _OFFERED in attributes:
        # Version 1 streams each further turn from inside the one before.
        summary.traits |= NESTS_TURNS


DIALECT = Dialect(markers=(_KIND, _OFFERED), read=_read)
