"""Google's Agent Development Kit: its older message attributes and its stand-in tool spans."""

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.messages import read_input, read_output
from spanguard.dialects.parsing.values import Attributes, document, value
from spanguard.model.spans import ENCLOSES_TOOLS, MODEL, OTHER, ROLE_DECIDED, SpanSummary
from spanguard_proto.view_pb2 import Span

_REQUEST = "gcp.vertex.agent.llm_request"
_RESPONSE = "gcp.vertex.agent.llm_response"
# What these attributes hold with content off.
_BLANK = b"{}"


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    tool = value(attributes, "gen_ai.tool.name")
    if tool == "(merged tools)":
        # It sums up a turn's parallel calls and stands for none of them.
        summary.role = OTHER
        summary.traits |= ROLE_DECIDED
    elif tool is None and (_RESPONSE in attributes or summary.name == "call_llm"):
        if value(attributes, "gen_ai.operation.name") == "execute_tool":
            return
        summary.role = MODEL
        summary.traits |= ROLE_DECIDED | ENCLOSES_TOOLS
        response = document(attributes, _RESPONSE)
        summary.output = None if response == _BLANK else read_output(response)


def _read_messages(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    request = document(attributes, _REQUEST)
    if summary.role == MODEL and request not in (None, _BLANK):
        summary.input = read_input(request)


DIALECT = Dialect(
    markers=(_RESPONSE, "gcp.vertex.agent.event_id"),
    read=_read,
    read_messages=_read_messages,
    order=10,
    first_marker_is_a_kind=False,
)
