"""MLflow Tracing, exported over OTLP. Every value is JSON-encoded."""

import re

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.exchanges import read_request, read_usage
from spanguard.dialects.parsing.langchain import tool_call_id
from spanguard.dialects.parsing.messages import read_output
from spanguard.dialects.parsing.values import Attributes, document, fields, unquoted
from spanguard.model.spans import AGENT, MODEL, OTHER, ROLE_DECIDED, STEP, TOOL, SpanSummary
from spanguard_proto.view_pb2 import Span

_TYPE = "mlflow.spanType"
_CALL_ID = "tool_call_id"
_OUTPUTS = "mlflow.spanOutputs"
_ROLES = {
    **{"AGENT": AGENT, "CHAT_MODEL": MODEL, "LLM": MODEL, "TOOL": TOOL},
    **dict.fromkeys(("CHAIN", "WORKFLOW", "TASK"), STEP),
}
# Autologging names many spans after a class and its method, which is not what a model calls.
_METHOD = re.compile(r"[A-Z]\w*\.\w+")
# Zipkin puts names in lower case.
_LOWERED = re.compile(r"\w*tool\.\w+")

_HELPER = re.compile(r"\.(?:_prepare|(?:list_tools|count_tokens)$)")


def _role(attributes: Attributes, name: str) -> int:
    if "mlflow.openai.agent_run_root" in attributes:
        # It wraps OpenAI's runner. Each agent has a span of its own, not always below it.
        return STEP
    role = _ROLES.get(unquoted(attributes, _TYPE), OTHER)
    # A method has its class's type, even if it calls no model or tool.
    return OTHER if role >= MODEL and _HELPER.search(name) else role


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    # Another instrumentation's spans get no type, and in GenAI mode nor do MLflow's own.
    if unquoted(attributes, _TYPE) in ("", "null", "UNKNOWN"):
        if "gen_ai.tool.name" in attributes and "gen_ai.tool.call.id" not in attributes:
            summary.call_id = summary.call_id or unquoted(attributes, _CALL_ID)
        return
    role = summary.role = _role(attributes, summary.name)
    summary.traits |= ROLE_DECIDED
    if role == TOOL:
        is_method = _METHOD.fullmatch(summary.name) or _LOWERED.fullmatch(summary.name)
        summary.label = unquoted(attributes, "name") if is_method else summary.name
        summary.call_id = unquoted(attributes, _CALL_ID) or tool_call_id(
            document(attributes, _OUTPUTS)
        )
    elif role == AGENT and _METHOD.fullmatch(summary.name):
        summary.label = unquoted(attributes, "name")
    elif role == MODEL:
        summary.output = read_output(document(attributes, _OUTPUTS))
        read_usage(summary, fields(document(attributes, "mlflow.chat.tokenUsage")))


def _read_messages(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if summary.role == MODEL and _TYPE in attributes:
        keys = "mlflow.spanInputs", _OUTPUTS, "mlflow.chat.tools"
        read_request(summary, *(document(attributes, key) for key in keys))


DIALECT = Dialect(markers=(_TYPE, _CALL_ID), read=_read, read_messages=_read_messages, order=30)
