"""The Model Context Protocol. Client and server spans of one call nest, so they count once."""

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.values import Attributes, text, value
from spanguard.model.spans import OTHER, ROLE_DECIDED, TOOL, SpanSummary
from spanguard_proto.view_pb2 import Span

_METHOD = "mcp.method.name"
_CALL = "tools/call"


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if _METHOD not in attributes or summary.traits & ROLE_DECIDED:
        return
    summary.traits |= ROLE_DECIDED
    summary.role = TOOL if value(attributes, _METHOD) == _CALL else OTHER
    if summary.role == TOOL:
        summary.label = (
            text(attributes, "gen_ai.tool.name") or summary.name.removeprefix(_CALL).strip()
        )


DIALECT = Dialect(markers=(_METHOD,), read=_read, order=20)
