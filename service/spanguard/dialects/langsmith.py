"""LangSmith's OpenTelemetry export, which has a run's inputs and outputs as two JSON strings."""

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.exchanges import read_request
from spanguard.dialects.parsing.messages import read_output
from spanguard.dialects.parsing.values import Attributes, document, text
from spanguard.model.spans import FAILED, MODEL, OTHER, ROLE_DECIDED, STEP, TOOL, SpanSummary
from spanguard_proto.view_pb2 import Span

_KIND = "langsmith.span.kind"
_OUTPUT = "gen_ai.completion"
_ROLES = {"chain": STEP, "llm": MODEL, "tool": TOOL}


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if _KIND not in attributes:
        return
    role = summary.role = _ROLES.get(text(attributes, _KIND).lower(), OTHER)
    summary.traits |= ROLE_DECIDED
    # A run that failed keeps the status OK.
    if any(event.name == "exception" for event in span.events):
        summary.traits |= FAILED
    if role == TOOL:
        summary.label = text(attributes, "gen_ai.tool.name") or summary.name
    elif role == MODEL:
        summary.output = read_output(document(attributes, _OUTPUT))


def _read_messages(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if summary.role == MODEL and _KIND in attributes:
        keys = "gen_ai.prompt", _OUTPUT, "gen_ai.tool.definitions"
        read_request(summary, *(document(attributes, key) for key in keys))


DIALECT = Dialect(markers=(_KIND,), read=_read, read_messages=_read_messages, order=30)
