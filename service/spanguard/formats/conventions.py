"""Tells a backend's own spans from those that it took in over OTLP and labelled its own way."""

from typing import Final

from spanguard.dialects import known
from spanguard.formats.values import Fields


def has_convention(attributes: Fields, backend: str) -> bool:
    """Whether a dialect other than the backend's would decide what the span is."""
    return any(
        dialect.markers[0] in attributes and not dialect.markers[0].startswith(backend)
        for dialect in known()
        if dialect.markers[0] != _TOO_COMMON
    )


_TOO_COMMON: Final = "tool.name"
