"""Google's Agent Development Kit: its older message attributes and its stand-in tool spans."""

from spanguard.facts.dialects import Dialect
from spanguard.facts.messages import read_input, read_output
from spanguard.facts.model import ENCLOSES_TOOLS, MODEL, OTHER, SETTLED_ROLE, Fact
from spanguard.facts.values import Attributes, document, value
from spanguard_proto.view_pb2 import Span

_REQUEST = "gcp.vertex.agent.llm_request"
_RESPONSE = "gcp.vertex.agent.llm_response"
# What these attributes hold with content off.
_BLANK = b"{}"


def _read(span: Span, attributes: Attributes, fact: Fact) -> None:
    tool = value(attributes, "gen_ai.tool.name")
    if tool == "(merged tools)":
        # It sums up a turn's parallel calls and stands for none of them.
        fact.role = OTHER
        fact.traits |= SETTLED_ROLE
    elif tool is None and (_RESPONSE in attributes or fact.name == "call_llm"):
        if value(attributes, "gen_ai.operation.name") == "execute_tool":
            return
        fact.role = MODEL
        fact.traits |= SETTLED_ROLE | ENCLOSES_TOOLS
        response = document(attributes, _RESPONSE)
        fact.output = None if response == _BLANK else read_output(response)


def _read_messages(span: Span, attributes: Attributes, fact: Fact) -> None:
    request = document(attributes, _REQUEST)
    if fact.role == MODEL and request not in (None, _BLANK):
        fact.input = read_input(request)


DIALECT = Dialect(
    markers=(_RESPONSE, "gcp.vertex.agent.event_id"),
    read=_read,
    read_messages=_read_messages,
    order=10,
)
