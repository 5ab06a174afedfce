"""Tells a backend's own spans from those that it took in over OTLP and labelled its own way."""

from spanguard.dialects import known
from spanguard.formats.values import Fields


def has_convention(attributes: Fields, backend: str) -> bool:
    """Whether a dialect other than the backend's own would decide what the span is."""
    markers = (dialect.markers[0] for dialect in known() if dialect.first_marker_is_a_kind)
    return any(key in attributes and not key.startswith((backend, "tool.name")) for key in markers)
