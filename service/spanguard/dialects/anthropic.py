"""The Anthropic SDK's built-in tracing: GenAI's conventions, with a finish reason of its own."""

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.messages import finish_trait
from spanguard.dialects.parsing.values import Attributes, value
from spanguard.model.spans import SpanSummary
from spanguard_proto.view_pb2 import Span

_STOP_REASON = "anthropic.message.stop_reason"


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    summary.traits |= finish_trait(value(attributes, _STOP_REASON))


DIALECT = Dialect(markers=(_STOP_REASON,), read=_read)
