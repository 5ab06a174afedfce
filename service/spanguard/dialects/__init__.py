"""One module per dialect. Every module in this folder that defines `DIALECT` is in use."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from spanguard.model.spans import SpanSummary

# The SDK's guard imports this package, and should not have to load protobuf for it.
if TYPE_CHECKING:
    from spanguard.dialects.parsing.values import Attributes
    from spanguard_proto.view_pb2 import Span

Reader = Callable[["Span", "Attributes", SpanSummary], None]


def _nothing(span: "Span", attributes: "Attributes", summary: SpanSummary) -> None:
    """For a dialect that records no messages of its own."""


@dataclass(frozen=True, slots=True)
class Dialect:
    """Readers fill in what is blank in a summary, so that several dialects can share a span."""

    # Attribute keys. Spans are read only if one of their scope has one of these.
    markers: tuple[str, ...]
    # Reads the role, names, ids, tokens and a model's output. Runs on every span.
    read: Reader
    # Reads a model's input and an agent's messages. Runs only when a verdict may need them.
    read_messages: Reader = _nothing
    # Lower goes first. Particular dialects precede the general ones that they extend.
    order: int = 0
    # The name of a scope whose spans are read without a marker, since some have no attributes.
    scope: str | None = None
    # Whether that attribute has one of a few values, which may decide the role.
    first_marker_is_a_kind: bool = True


@cache
def known() -> tuple[Dialect, ...]:
    modules = [
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    ]
    return tuple(
        sorted((m.DIALECT for m in modules if hasattr(m, "DIALECT")), key=lambda d: d.order)
    )


@cache
def _markers() -> frozenset[str]:
    return frozenset(key for dialect in known() for key in dialect.markers)


@lru_cache(maxsize=1024)
def _selection(markers: frozenset[str], scope: str) -> tuple[Dialect, ...]:
    return tuple(d for d in known() if d.scope == scope or not markers.isdisjoint(d.markers))


def shown_by(keys: Iterable[str], scope: str = "") -> tuple[Dialect, ...]:
    """Return the dialects that have a marker among these attribute keys, or claim the scope."""
    return _selection(_markers().intersection(keys), scope)
