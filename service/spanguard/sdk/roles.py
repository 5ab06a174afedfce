"""Tells a live span's role at little cost. The dialects read the first span of each sort."""

from collections.abc import Mapping
from typing import Any, Final, NamedTuple

from opentelemetry.sdk.trace import ReadableSpan

from spanguard.dialects import known
from spanguard.dialects.described import dialects_of
from spanguard.dialects.reader import reader_for
from spanguard.model.policy import Policy
from spanguard.model.spans import OTHER
from spanguard.sdk.capture import as_request
from spanguard.sdk.spans import log

_MAX_NAMES: Final = 4096
_MAX_PER_NAME: Final = 8


class Sort(NamedTuple):
    """The spans of one name and scope that have the same values for the dialects' kinds."""

    scope: str
    kinds: tuple[tuple[str, object], ...]
    role: int
    # The tool's name, unless an attribute has it.
    tool: str = ""
    tool_key: str = ""
    call_id_key: str = ""


_PLAIN: Final = Sort("", (), OTHER)


def _key_of(attributes: Mapping[str, Any], word: str, value: str) -> str:
    return next((k for k, v in attributes.items() if word in k.lower() and v == value != ""), "")


class Roles:
    def __init__(self, policy: Policy) -> None:
        self._described = dialects_of(policy.dialects)
        dialects = self._described + known()
        self._markers = frozenset(key for dialect in dialects for key in dialect.markers)
        self._scopes = frozenset(dialect.scope for dialect in dialects)
        self._kinds = frozenset(d.markers[0] for d in dialects if d.first_marker_is_a_kind)
        self._sorts: dict[str, list[Sort]] = {}

    def of(self, span: ReadableSpan, attributes: dict[str, Any]) -> Sort:
        scope = library.name if (library := span.instrumentation_scope) else ""
        for sort in self._sorts.get(span.name, ()):
            for key, value in sort.kinds:
                if attributes.get(key) != value:
                    break
            else:
                if sort.scope == scope and (sort.kinds or self._kinds.isdisjoint(attributes)):
                    return sort
        if self._markers.isdisjoint(attributes) and scope not in self._scopes:
            return _PLAIN
        return self._read(span, scope, attributes)

    def _read(self, span: ReadableSpan, scope: str, attributes: dict[str, Any]) -> Sort:
        try:
            (spans,) = as_request([span]).scopes
            read = reader_for(spans, self._described).read(spans.spans[0])
        except Exception as fault:
            log.debug("could not read a span for the manifest: %s", type(fault).__name__)
            return _PLAIN
        kinds = tuple((key, attributes[key]) for key in self._kinds.intersection(attributes))
        keys = _key_of(attributes, "name", read.label), _key_of(attributes, "id", read.call_id)
        sort = Sort(scope, kinds, read.role, read.label, *keys)
        if len(self._sorts) >= _MAX_NAMES:
            self._sorts.clear()
        # What is still open may get more attributes, and so prove nothing of those that have ended.
        if kinds or span.end_time:
            self._sorts[span.name] = [sort, *self._sorts.get(span.name, ())][:_MAX_PER_NAME]
        return sort
