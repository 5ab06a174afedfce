"""Langfuse's SDKs, from version 3 of the Python one and version 4 of the JavaScript one."""

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.exchanges import read_request, read_usage
from spanguard.dialects.parsing.langchain import tool_call_id
from spanguard.dialects.parsing.messages import Node, finish_trait, input_of, parse, read_output
from spanguard.dialects.parsing.values import Attributes, document, fields, text, unquoted
from spanguard.model.spans import (
    AGENT,
    FINISHED,
    MODEL,
    OTHER,
    ROLE_DECIDED,
    STEP,
    TOOL,
    Messages,
    SpanSummary,
)
from spanguard_proto.view_pb2 import Span

_TYPE = "langfuse.observation.type"
_INPUT = "langfuse.observation.input"
_OUTPUT = "langfuse.observation.output"
_METADATA = "langfuse.observation.metadata"
_ROLES = {"agent": AGENT, "chain": STEP, "generation": MODEL, "tool": TOOL}


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    role = _ROLES.get(text(attributes, _TYPE).lower(), OTHER)
    if role == OTHER:
        return
    # The LangChain handler takes any chain with "agent" in its name for one, a graph's node too.
    summary.role = STEP if role == AGENT and f"{_METADATA}.langgraph_node" in attributes else role
    summary.traits |= ROLE_DECIDED
    if role == TOOL:
        summary.label = summary.name
        summary.call_id = unquoted(attributes, f"{_METADATA}.tool_call_id") or tool_call_id(
            document(attributes, _OUTPUT)
        )
        if summary.call_id.isupper():
            # A masking function has replaced it.
            summary.call_id = ""
    elif role == MODEL:
        summary.output = read_output(document(attributes, _OUTPUT))
        summary.traits |= finish_trait(text(attributes, f"{_METADATA}.finish_reason"))
        if summary.output is None and summary.traits & FINISHED and _OUTPUT in attributes:
            # The OpenAI wrapper records a streamed answer without calls as bare text.
            summary.output = Messages()
        read_usage(summary, fields(document(attributes, "langfuse.observation.usage_details")))


def _is_definition(node: object) -> bool:
    """The LangChain handler appends the offered tools to a prompt, as tool messages."""
    return (
        isinstance(node, Node)
        and node.role == "tool"
        and not node.tool_call_id
        and bytes(node.content).startswith(b"{")
    )


def _read_messages(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if summary.role != MODEL or not (request := document(attributes, _INPUT)):
        return
    nodes, cut = parse(request)
    tools = [bytes(n.content) for n in nodes if isinstance(n, Node) and _is_definition(n)]
    summary.input = input_of([node for node in nodes if not _is_definition(node)], cut)
    offered = b"[%b]" % b",".join(tools) if tools else None
    read_request(summary, request, document(attributes, _OUTPUT), offered)


DIALECT = Dialect(markers=(_TYPE,), read=_read, read_messages=_read_messages, order=30)
