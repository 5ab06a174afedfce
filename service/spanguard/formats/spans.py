"""The span that every reader fills in."""

from typing import Any

from msgspec import Struct

from spanguard.formats.values import Fields


class Event(Struct):
    name: Any
    time: int
    attributes: Fields


class Span(Struct, kw_only=True):
    """Ids, names and the kind are as the format has them. Times are in nanoseconds."""

    trace_id: Any
    id: Any
    parent: Any
    name: Any
    start: int
    end: int
    attributes: Fields
    kind: Any = None
    failed: bool = False
    # None if the format does not say.
    remote_parent: bool | None = None
    dropped: bool = False
    trace_state: Any = None
    events: list[Event] = []
    # Trace ids and span ids.
    links: list[tuple[Any, Any]] = []
    resource: Fields = {}
    scope: Any = None
    scope_version: Any = None
