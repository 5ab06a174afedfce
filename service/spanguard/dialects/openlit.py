"""OpenLIT: GenAI's conventions, with graph nodes as agents and calls listed on the model's span."""

from itertools import zip_longest

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.values import Attributes, text, value
from spanguard.model.names import declared_name
from spanguard.model.spans import MAX_NAME, ROLE_DECIDED, STEP, Call, Messages, SpanSummary
from spanguard_proto.view_pb2 import Span

_MARKER = "gen_ai.sdk.version"
_PYDANTIC_AI = "openlit.instrumentation.pydantic_ai"
_OUTPUT = "gen_ai.output.messages"


def _listed(attributes: Attributes, key: str) -> list[str]:
    joined = value(attributes, key)
    return [part[:MAX_NAME] for part in joined.split(", ")] if isinstance(joined, str) else []


def _is_step(attributes: Attributes, operation: str, scope: str) -> bool:
    # Some backends keep no scopes.
    in_phases = not scope and "gen_ai.agent.lifecycle.phase" in attributes
    if operation == "execute_tool" and (in_phases or scope == _PYDANTIC_AI):
        # One follows each answer, with or without calls, and ends before any tool starts.
        return "gen_ai.tool.name" not in attributes
    if operation != "invoke_agent":
        return False
    if scope == "openlit.instrumentation.openai_agents":
        # Turns, guardrails and handoffs get the operation of an agent too.
        return "gen_ai.agent.name" not in attributes or "gen_ai.agent.source" in attributes
    return text(attributes, "gen_ai.provider.name") == "langgraph"


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    operation = text(attributes, "gen_ai.operation.name")
    if _MARKER in attributes and operation.startswith("invoke_"):
        # These lead to the trace in which the agent was created.
        summary.links = ()
    if _is_step(attributes, operation, summary.origin.scope):
        summary.role = STEP
        summary.traits |= ROLE_DECIDED
    elif operation == "chat":
        _read_calls(attributes, summary)


def _read_calls(attributes: Attributes, summary: SpanSummary) -> None:
    # For the Responses API, messages have an item's id in place of its call's.
    is_responses = text(attributes, "openai.api.type") == "responses"
    if is_responses or _OUTPUT not in attributes:
        ids, names = (_listed(attributes, f"gen_ai.tool.{key}") for key in ("call.id", "name"))
        pairs = zip_longest(ids, map(declared_name, names), fillvalue="")
        calls = [Call(*pair) for pair in pairs if any(pair)]
        # Unless it was streamed, only one call is kept, and none that follows any text.
        cut = is_responses and not value(attributes, "gen_ai.request.stream")
        if calls or _OUTPUT in attributes:
            summary.output = Messages(calls, cut=cut)


DIALECT = Dialect(markers=(_MARKER,), read=_read)
