"""Strands Agents. Its messages are GenAI span events, so only its token counts need a word."""

from spanguard.facts.dialects import Dialect
from spanguard.facts.model import LIFETIME_USAGE, Fact
from spanguard.facts.values import Attributes, value
from spanguard_proto.view_pb2 import Span

_PROVIDER_KEYS = ("gen_ai.system", "gen_ai.provider.name")


def _read(span: Span, attributes: Attributes, fact: Fact) -> None:
    if any(value(attributes, key) == "strands-agents" for key in _PROVIDER_KEYS):
        fact.traits |= LIFETIME_USAGE


DIALECT = Dialect(markers=("gen_ai.event.start_time",), read=_read)
