"""OpenLIT: GenAI's conventions, with graph nodes as agents and calls listed on the model's span."""

from itertools import zip_longest

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.values import Attributes, text, value
from spanguard.model.names import declared_name
from spanguard.model.spans import MAX_NAME, ROLE_DECIDED, STEP, Call, Messages, SpanSummary
from spanguard_proto.view_pb2 import Span

_MARKER = "gen_ai.sdk.version"


def _listed(attributes: Attributes, key: str) -> list[str]:
    joined = value(attributes, key)
    return [part[:MAX_NAME] for part in joined.split(", ")] if isinstance(joined, str) else []


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    operation = text(attributes, "gen_ai.operation.name")
    if _MARKER in attributes and operation.startswith("invoke_"):
        # These lead to the trace in which the agent was created.
        summary.links = ()
    if operation == "invoke_agent" and text(attributes, "gen_ai.provider.name") == "langgraph":
        summary.role = STEP
        summary.traits |= ROLE_DECIDED
    elif operation == "chat" and "gen_ai.output.messages" not in attributes:
        ids, names = (_listed(attributes, f"gen_ai.tool.{key}") for key in ("call.id", "name"))
        pairs = zip_longest(ids, map(declared_name, names), fillvalue="")
        if calls := [Call(*pair) for pair in pairs if any(pair)]:
            summary.output = Messages(calls)


DIALECT = Dialect(markers=(_MARKER,), read=_read)
