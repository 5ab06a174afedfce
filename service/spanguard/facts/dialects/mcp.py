"""The Model Context Protocol. Client and server spans of one call nest, so they count once."""

from spanguard.facts.dialects import Dialect
from spanguard.facts.model import OTHER, SETTLED_ROLE, TOOL, Fact
from spanguard.facts.values import Attributes, text, value
from spanguard_proto.view_pb2 import Span

_METHOD = "mcp.method.name"
_CALL = "tools/call"


def _read(span: Span, attributes: Attributes, fact: Fact) -> None:
    if _METHOD not in attributes or fact.traits & SETTLED_ROLE:
        return
    fact.traits |= SETTLED_ROLE
    fact.role = TOOL if value(attributes, _METHOD) == _CALL else OTHER
    if fact.role == TOOL:
        fact.label = text(attributes, "gen_ai.tool.name") or fact.name.removeprefix(_CALL).strip()


DIALECT = Dialect(markers=(_METHOD,), read=_read, order=20)
