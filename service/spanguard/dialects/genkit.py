"""Genkit's built-in tracing."""

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.exchanges import read_request, read_usage
from spanguard.dialects.parsing.messages import read_output
from spanguard.dialects.parsing.values import Attributes, document, fields, text
from spanguard.model.spans import MODEL, OTHER, ROLE_DECIDED, STEP, TOOL, SpanSummary
from spanguard_proto.view_pb2 import Span

_NAME = "genkit:name"
_OUTPUT = "genkit:output"
# `generate` nests one level deeper with each turn, so the outermost step is the run.
_ROLES = {"flow": STEP, "executable-prompt": STEP, "model": MODEL, "tool": TOOL, "tool.v2": TOOL}


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if not (name := text(attributes, _NAME)):
        return
    role = _ROLES.get(text(attributes, "genkit:metadata:subtype"), OTHER)
    role = summary.role = STEP if role == OTHER and name.startswith("generate") else role
    summary.traits |= ROLE_DECIDED
    if role == MODEL:
        summary.output = read_output(response := document(attributes, _OUTPUT))
        read_usage(summary, fields(response).get("usage"))
    elif role != OTHER:
        summary.label = name


def _read_messages(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if summary.role == MODEL and _NAME in attributes:
        read_request(summary, document(attributes, "genkit:input"), document(attributes, _OUTPUT))


DIALECT = Dialect(markers=(_NAME,), read=_read, read_messages=_read_messages)
