"""Makes dialects of the descriptions in the settings file."""

from functools import partial

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.exchanges import read_request
from spanguard.dialects.parsing.messages import finish_trait, read_output
from spanguard.dialects.parsing.values import Attributes, count, document, text, value
from spanguard.model.policy import Description
from spanguard.model.spans import MODEL, ROLE_DECIDED, ROLE_NAMES, TOOL, SpanSummary
from spanguard_proto.view_pb2 import Span


def _read(keys: Description, span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    role = keys.roles.get(text(attributes, keys.role))
    if role is None or summary.traits & ROLE_DECIDED:
        return
    summary.role = ROLE_NAMES.index(role)
    summary.traits |= ROLE_DECIDED
    summary.label = text(attributes, keys.tool if summary.role == TOOL else keys.agent)
    if summary.role == TOOL:
        summary.call_id = text(attributes, keys.call_id)
        return
    summary.tokens_in = count(attributes, keys.input_tokens)
    summary.tokens_out = count(attributes, keys.output_tokens)
    if summary.role == MODEL:
        summary.traits |= finish_trait(value(attributes, keys.finish_reason))
        summary.output = read_output(document(attributes, keys.output))


def _read_messages(
    keys: Description, span: Span, attributes: Attributes, summary: SpanSummary
) -> None:
    if summary.role == MODEL and keys.role in attributes:
        read_request(summary, document(attributes, keys.input), document(attributes, keys.output))


def dialects_of(descriptions: tuple[Description, ...]) -> tuple[Dialect, ...]:
    return tuple(
        Dialect((keys.role,), partial(_read, keys), partial(_read_messages, keys))
        for keys in descriptions
    )
