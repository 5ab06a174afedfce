"""DSPy under OpenInference, which records requests and responses as Python's `repr` of them."""

import re

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.outcomes import outcome_of
from spanguard.dialects.parsing.values import Attributes, document
from spanguard.model.names import declared_name
from spanguard.model.spans import MODEL, TOOL, Call, Messages, Result, SpanSummary
from spanguard_proto.view_pb2 import Span

_CALL = re.compile(rb"ToolCallPart\(id='([\w-]{1,200})', name='([\w.-]{1,200})'")
_RESULT = re.compile(rb"ToolResultPart\(id='([\w-]{1,200})', content=\((?:TextPart\(text=)?")


def _calls(text: bytes) -> list[Call]:
    return [Call(id_.decode(), declared_name(name.decode())) for id_, name in _CALL.findall(text)]


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if not summary.origin.scope.endswith(".dspy"):
        return
    if summary.role == TOOL:
        summary.label = summary.label or summary.name.rpartition(".")[0]
    elif summary.role == MODEL and summary.output is None:
        response = document(attributes, "output.value") or b""
        if response.startswith(b'"Response('):
            summary.output = Messages(_calls(response), cut=not response.endswith(b')"'))


def _read_messages(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if summary.role != MODEL or not summary.origin.scope.endswith(".dspy"):
        return
    request = document(attributes, "input.value") or b""
    latest = request[max(0, request.rfind(b"Message(role='assistant'")) :]
    results = []
    for match in _RESULT.finditer(latest):
        content = latest[match.end() : match.end() + 400].partition(b", continuation=")[0]
        results.append(Result(match[1].decode(), "", outcome_of(content)))
    if results:
        summary.input = Messages(_calls(latest), results, history=True, answering=True)


DIALECT = Dialect(("openinference.span.kind",), _read, _read_messages, order=10)
