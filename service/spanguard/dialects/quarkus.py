"""Quarkus LangChain4j. Its spans hold no calls, and some have only a name."""

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.values import Attributes
from spanguard.model.spans import FAILED, MODEL, ROLE_DECIDED, STEP, TOOL, SpanSummary
from spanguard_proto.view_pb2 import Span

_SERVICE = "langchain4j.aiservices."
_TOOL = "langchain4j.tools."


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    name = summary.name
    if name.startswith(_SERVICE):
        # Not an agent: a streaming method's span closes empty, before the calls begin.
        summary.role, summary.label = STEP, name.removeprefix(_SERVICE)
    elif name.startswith(_TOOL):
        summary.role, summary.label = TOOL, name.removeprefix(_TOOL)
    elif name.startswith("completion ") and "gen_ai.request.model" in attributes:
        summary.role = MODEL
    else:
        return
    summary.traits |= ROLE_DECIDED
    # It records an exception and leaves the status unset.
    if any(event.name == "exception" for event in span.events):
        summary.traits |= FAILED


DIALECT = Dialect(
    markers=("gen_ai.client.estimated_cost",),
    read=_read,
    scope="io.quarkus.opentelemetry",
    first_marker_is_a_kind=False,
)
