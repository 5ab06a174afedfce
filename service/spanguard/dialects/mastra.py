"""Mastra: GenAI's conventions, with a turn's calls on the step around its model and tool spans."""

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.messages import read_output
from spanguard.dialects.parsing.values import Attributes, as_json, document, fields, text
from spanguard.model.spans import (
    COMPLAINED,
    ENCLOSES_TOOLS,
    MODEL,
    RESULT,
    ROLE_DECIDED,
    WRAPS_MODEL,
    Messages,
    Result,
    SpanSummary,
)
from spanguard_proto.view_pb2 import Span

_TYPE = "mastra.span.type"
_OUTPUT = "mastra.model_step.output"
_ANSWERED = "mastra.metadata.toolCallId"


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if isinstance(calls := fields(document(attributes, _OUTPUT)).get("toolCalls"), list):
        summary.role = MODEL
        summary.traits |= ROLE_DECIDED | ENCLOSES_TOOLS | WRAPS_MODEL
        summary.output = read_output(as_json(calls))
    elif text(attributes, _TYPE) == "model_chunk" and _ANSWERED in attributes:
        summary.traits |= RESULT
        summary.call_id = text(attributes, _ANSWERED)


def _read_messages(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if summary.role == MODEL and _TYPE in attributes:
        # Its prompts have one placeholder for a result and for a refusal.
        summary.input = Messages(results=[Result("", "", COMPLAINED)])


DIALECT = Dialect(markers=(_TYPE,), read=_read, read_messages=_read_messages)
