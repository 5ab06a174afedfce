"""MLflow Tracing, exported over OTLP. Every value is JSON-encoded."""

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.exchanges import read_request, read_usage
from spanguard.dialects.parsing.langchain import tool_call_id
from spanguard.dialects.parsing.messages import read_output
from spanguard.dialects.parsing.values import Attributes, document, fields, unquoted
from spanguard.model.spans import AGENT, MODEL, OTHER, ROLE_DECIDED, STEP, TOOL, SpanSummary
from spanguard_proto.view_pb2 import Span

_TYPE = "mlflow.spanType"
_OUTPUTS = "mlflow.spanOutputs"
_ROLES = {
    **{"AGENT": AGENT, "CHAT_MODEL": MODEL, "LLM": MODEL, "TOOL": TOOL},
    **dict.fromkeys(("CHAIN", "WORKFLOW", "TASK"), STEP),
}


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if _TYPE not in attributes:
        return
    role = summary.role = _ROLES.get(unquoted(attributes, _TYPE), OTHER)
    summary.traits |= ROLE_DECIDED
    if role == TOOL:
        summary.label = summary.name
        summary.call_id = unquoted(attributes, "tool_call_id") or tool_call_id(
            document(attributes, _OUTPUTS)
        )
    elif role == MODEL:
        summary.output = read_output(document(attributes, _OUTPUTS))
        read_usage(summary, fields(document(attributes, "mlflow.chat.tokenUsage")))


def _read_messages(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if summary.role == MODEL and _TYPE in attributes:
        keys = "mlflow.spanInputs", _OUTPUTS, "mlflow.chat.tools"
        read_request(summary, *(document(attributes, key) for key in keys))


DIALECT = Dialect(markers=(_TYPE,), read=_read, read_messages=_read_messages, order=30)
