"""Strands Agents. Its messages are GenAI span events, so only its token counts need a word."""

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.values import Attributes, value
from spanguard.model.spans import LIFETIME_USAGE, SpanSummary
from spanguard_proto.view_pb2 import Span


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    providers = value(attributes, "gen_ai.system"), value(attributes, "gen_ai.provider.name")
    if "strands-agents" in providers:
        summary.traits |= LIFETIME_USAGE


DIALECT = Dialect(markers=("gen_ai.event.start_time",), read=_read, first_marker_is_a_kind=False)
