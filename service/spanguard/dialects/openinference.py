"""OpenInference, as Arize's instrumentations write it."""

import re
from functools import partial

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.flattened import nodes_under
from spanguard.dialects.parsing.langchain import tool_call_id
from spanguard.dialects.parsing.messages import (
    finish_trait,
    input_of,
    output_of,
    read_input,
    read_output,
)
from spanguard.dialects.parsing.offered import vet_calls
from spanguard.dialects.parsing.values import Attributes, count, document, text, value
from spanguard.model.spans import (
    AGENT,
    CACHES_CALLS,
    DROPPED,
    EXPORTED,
    LIFETIME_USAGE,
    MODEL,
    OTHER,
    ROLE_DECIDED,
    STEP,
    TOOL,
    SpanSummary,
)
from spanguard_proto.view_pb2 import Span

_KIND = "openinference.span.kind"
_ROLES = {"AGENT": AGENT, "CHAIN": STEP, "LLM": MODEL, "TOOL": TOOL}
_INPUT = "llm.input_messages."
_OUTPUT = "llm.output_messages."
_FINISH = "llm.finish_reason"
_PRIVATE_METHOD = re.compile(r"\._[a-z]")


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    kind = value(attributes, _KIND)
    if not isinstance(kind, str):
        return
    role = summary.role = _ROLES.get(kind.upper(), OTHER)
    summary.traits |= ROLE_DECIDED
    if summary.origin.scope.endswith(".openai_agents") and (role == AGENT or role == STEP):
        # This instrumentation names a span after its agent or workflow, which may be several words.
        summary.label = summary.name if summary.name.count(" ") < 3 else ""
    if summary.origin.scope.endswith(".crewai") or "crew_key" in attributes:
        summary.traits |= CACHES_CALLS
    if summary.traits & EXPORTED and summary.origin.scope.endswith(".smolagents"):
        # It counts a whole conversation, and Langfuse deletes the messages that would show one.
        summary.traits |= 0 if "input.value" in attributes else LIFETIME_USAGE
    if role == TOOL:
        summary.label = text(attributes, "tool.name")
        summary.call_id = (
            text(attributes, "tool.id")
            or text(attributes, "tool_call.id")
            or tool_call_id(document(attributes, "metadata"), document(attributes, "output.value"))
        )
    elif role == AGENT or role == MODEL:
        summary.tokens_in = count(attributes, "llm.token_count.prompt")
        summary.tokens_out = count(attributes, "llm.token_count.completion")
        if role == AGENT:
            summary.label = text(attributes, "agent.name") or summary.label
        else:
            _read_model(attributes, summary)


def _read_model(attributes: Attributes, summary: SpanSummary) -> None:
    if nodes := nodes_under(attributes, _OUTPUT, content=False):
        summary.output = output_of(nodes, cut=bool(summary.traits & DROPPED))
        if (calls := summary.output.calls) and not calls[0].id:
            # The JavaScript instrumentations leave ids out, but keep the raw answer.
            raw = read_output(document(attributes, "output.value"))
            if raw and [call.name for call in raw.calls] == [call.name for call in calls]:
                summary.output = raw
    elif summary.traits & DROPPED:
        summary.output = output_of([], cut=True)
    elif _PRIVATE_METHOD.search(summary.name) and max(summary.tokens_in, summary.tokens_out) < 0:
        # Helper methods of a model class get this kind too, although they call no model.
        summary.role = STEP
    if _FINISH in attributes:
        summary.traits |= finish_trait(value(attributes, _FINISH))


def _read_messages(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if summary.role != MODEL:
        return
    dropped = bool(summary.traits & DROPPED)
    if nodes := nodes_under(attributes, _INPUT, content=True):
        summary.input = input_of(nodes, cut=dropped)
        if (results := summary.input.results) and not results[-1].id:
            raw = read_input(document(attributes, "input.value"))
            summary.input = raw if raw and raw.answering else summary.input
    if summary.output is not None and summary.output.calls and not dropped:
        schemas: list[bytes] = []
        while schema := document(attributes, f"llm.tools.{len(schemas)}.tool.json_schema"):
            schemas.append(schema)
        said = partial(nodes_under, attributes, _OUTPUT, content=True)
        vet_calls(summary.output, b"[%b]" % b",".join(schemas), said)


DIALECT = Dialect(markers=(_KIND,), read=_read, read_messages=_read_messages)
