"""OpenLLMetry (Traceloop): its span kinds, its call ids and its older flattened messages."""

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.flattened import nodes_under
from spanguard.dialects.parsing.messages import Node, finish_trait, input_of, output_of
from spanguard.dialects.parsing.values import Attributes, text, value
from spanguard.model.names import span_name
from spanguard.model.spans import AGENT, DROPPED, MODEL, ROLE_DECIDED, STEP, TOOL, SpanSummary
from spanguard_proto.view_pb2 import Span

_KIND = "traceloop.span.kind"
_REQUEST_TYPE = "llm.request.type"
_FLAT_OUTPUT = ("gen_ai.completion.0.role", "gen_ai.completion.0.finish_reason")
_FLAT_INPUT = "gen_ai.prompt.0.role"
_ROLES = {"workflow": STEP, "task": STEP, "agent": AGENT, "tool": TOOL}


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    role = _ROLES.get(str(value(attributes, _KIND)))
    if "crewai.task.description" in attributes or "crewai.task.id" in attributes:
        # CrewAI's task spans are named after the task's text, however short that is.
        summary.name, summary.label = (
            "crewai.task",
            text(attributes, "crewai.task.agent") or "crewai.task",
        )
    if role == TOOL:
        summary.call_id = text(attributes, "traceloop.association.properties.lc_tool_call_id")
    if (
        role is None
        and (summary.role == MODEL or not summary.traits & ROLE_DECIDED)
        and (
            _FLAT_OUTPUT[0] in attributes
            or _FLAT_OUTPUT[1] in attributes
            or _FLAT_INPUT in attributes
            or value(attributes, _REQUEST_TYPE) in ("chat", "completion")
        )
    ):
        role = MODEL
        _read_output(attributes, summary)
    if role is not None and "gen_ai.operation.name" not in attributes:
        summary.role = role
        summary.traits |= ROLE_DECIDED
        entity = text(attributes, "traceloop.entity.name")
        # Except on a tool, it repeats the span's name, and is as likely to be a task's text.
        summary.label = summary.label or (entity if role == TOOL else span_name(entity, ""))


def _read_output(attributes: Attributes, summary: SpanSummary) -> None:
    nodes = nodes_under(attributes, "gen_ai.completion.", content=False)
    for node in nodes:
        if isinstance(node, Node) and node.finish_reason:
            summary.traits |= finish_trait(node.finish_reason)
    output = output_of(nodes, cut=bool(summary.traits & DROPPED))
    if output.calls or "gen_ai.completion.0.content" in attributes:
        summary.output = output


def _read_messages(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if summary.role == MODEL and (nodes := nodes_under(attributes, "gen_ai.prompt.", content=True)):
        summary.input = input_of(nodes, cut=bool(summary.traits & DROPPED))


DIALECT = Dialect(
    markers=(_KIND, _REQUEST_TYPE, *_FLAT_OUTPUT, _FLAT_INPUT),
    read=_read,
    read_messages=_read_messages,
)
