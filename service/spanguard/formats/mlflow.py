"""What MLflow does to a span: it encodes each value as JSON, and gives every span a type."""

from spanguard.formats.conventions import has_convention
from spanguard.formats.spans import Span
from spanguard.formats.tags import resource_in
from spanguard.formats.values import Fields, attributes_of, first, folded, parsed

_ID = "mlflow.traceRequestId"
_TYPE = "mlflow.spanType"


def resource_of(trace: Fields) -> Fields:
    """It keeps an OTLP resource as the trace's tags."""
    return resource_in(attributes_of(folded(first(trace, "info", "traceinfo")).get("tags")))


def restore(span: Span) -> None:
    attributes = span.attributes
    if _ID not in attributes and _TYPE not in attributes:
        return
    for key, value in attributes.items():
        # An object or an array is read from its text anyway.
        if isinstance(value, str) and not value.startswith(("{", "[")):
            attributes[key] = parsed(value)
    if has_convention(attributes, "mlflow."):
        attributes.pop(_TYPE, None)
