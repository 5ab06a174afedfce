"""OpenInference, as Arize's instrumentations write it."""

import re
from functools import partial

import msgspec

from spanguard.facts.dialects import Dialect
from spanguard.facts.flattened import nodes_under
from spanguard.facts.messages import finish_trait, input_of, output_of
from spanguard.facts.model import (
    AGENT,
    DROPPED,
    MAX_NAME,
    MODEL,
    OTHER,
    SETTLED_ROLE,
    STEP,
    TOOL,
    Fact,
)
from spanguard.facts.offered import vet_calls
from spanguard.facts.values import Attributes, count, document, text, value
from spanguard_proto.view_pb2 import Span

_KIND = "openinference.span.kind"
_ROLES = {"AGENT": AGENT, "CHAIN": STEP, "LLM": MODEL, "TOOL": TOOL}
_INPUT = "llm.input_messages."
_OUTPUT = "llm.output_messages."
_FINISH = "llm.finish_reason"
_PRIVATE_METHOD = re.compile(r"\._[a-z]")


class _LangChain(msgspec.Struct):
    """LangChain's metadata and tool messages, where its tool spans keep their call id."""

    lc_tool_call_id: str = ""
    tool_call_id: str = ""
    data: "_LangChain | None" = None


_langchain = msgspec.json.Decoder(_LangChain)


def _langchain_call_id(content: bytes | None) -> str:
    if not content or b"tool_call_id" not in content:
        return ""
    try:
        found = _langchain.decode(content)
    except (ValueError, RecursionError):
        return ""
    return (found.lc_tool_call_id or (found.data or found).tool_call_id)[:MAX_NAME]


def _read(span: Span, attributes: Attributes, fact: Fact) -> None:
    kind = value(attributes, _KIND)
    if not isinstance(kind, str):
        return
    role = fact.role = _ROLES.get(kind.upper(), OTHER)
    fact.traits |= SETTLED_ROLE
    if fact.origin.scope.endswith(".openai_agents") and (role == AGENT or role == STEP):
        # This instrumentation names a span after its agent or workflow, which may be several words.
        fact.label = fact.name if fact.name.count(" ") < 3 else ""
    if role == TOOL:
        fact.label = text(attributes, "tool.name")
        fact.call_id = (
            text(attributes, "tool.id")
            or text(attributes, "tool_call.id")
            or _langchain_call_id(document(attributes, "metadata"))
            or _langchain_call_id(document(attributes, "output.value"))
        )
    elif role == AGENT or role == MODEL:
        fact.tokens_in = count(attributes, "llm.token_count.prompt")
        fact.tokens_out = count(attributes, "llm.token_count.completion")
        if role == AGENT:
            fact.label = text(attributes, "agent.name") or fact.label
        else:
            _read_model(attributes, fact)


def _read_model(attributes: Attributes, fact: Fact) -> None:
    if nodes := nodes_under(attributes, _OUTPUT, content=False):
        fact.output = output_of(nodes, cut=bool(fact.traits & DROPPED))
    elif fact.traits & DROPPED:
        fact.output = output_of([], cut=True)
    elif _PRIVATE_METHOD.search(fact.name) and max(fact.tokens_in, fact.tokens_out) < 0:
        # Helper methods of a model class get this kind too, although they call no model.
        fact.role = STEP
    if _FINISH in attributes:
        fact.traits |= finish_trait(value(attributes, _FINISH))


def _read_messages(span: Span, attributes: Attributes, fact: Fact) -> None:
    if fact.role != MODEL:
        return
    dropped = bool(fact.traits & DROPPED)
    if nodes := nodes_under(attributes, _INPUT, content=True):
        fact.input = input_of(nodes, cut=dropped)
    if fact.output is not None and fact.output.calls and not dropped:
        schemas: list[bytes] = []
        while schema := document(attributes, f"llm.tools.{len(schemas)}.tool.json_schema"):
            schemas.append(schema)
        said = partial(nodes_under, attributes, _OUTPUT, content=True)
        vet_calls(fact.output, b"[%b]" % b",".join(schemas), said)


DIALECT = Dialect(markers=(_KIND,), read=_read, read_messages=_read_messages)
