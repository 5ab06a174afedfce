"""Tells a live span's role at little cost. The dialects read the first span of each sort."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Final
from urllib.parse import quote

from msgspec import Struct
from opentelemetry.sdk.trace import ReadableSpan

from spanguard.dialects import known
from spanguard.dialects.described import dialects_of
from spanguard.dialects.reader import reader_for
from spanguard.model.names import declared_name
from spanguard.model.policy import Policy
from spanguard.model.spans import MAX_NAME, OTHER, TOOL
from spanguard.sdk.capture import as_request
from spanguard.sdk.spans import log

_MAX_NAMES: Final = 4096
_MAX_PER_NAME: Final = 8


class _Sort(Struct, frozen=True):
    """The spans of one name that have the same values for the dialects' kinds."""

    kinds: tuple[tuple[str, object], ...]
    # The role, and a tool's name and no call id as a manifest writes them.
    fields: tuple[int, str]
    # The attributes that hold a tool's name and its call id, if any do.
    tool_key: str
    call_id_key: str


_PLAIN: Final = OTHER, ","


@lru_cache(maxsize=1024)
def _tool_field(name: str) -> str:
    return quote(declared_name(name[:MAX_NAME]), errors="replace") + ","


def _key_of(attributes: Mapping[str, Any], word: str, value: str) -> str:
    return next((k for k, v in attributes.items() if word in k.lower() and v == value != ""), "")


class Roles:
    def __init__(self, policy: Policy) -> None:
        self._described = dialects_of(policy.dialects)
        dialects = self._described + known()
        self._markers = frozenset(key for dialect in dialects for key in dialect.markers)
        self._scopes = frozenset(dialect.scope for dialect in dialects)
        self._kinds = frozenset(d.markers[0] for d in dialects if d.first_marker_is_a_kind)
        self._sorts: dict[str, list[_Sort]] = {}

    def of(self, span: Any) -> tuple[int, str]:
        """Return the role, and the last two fields of the span's entry in a manifest."""
        # The SDK's own mapping is slow to read, and quick to copy.
        attributes = span.attributes.copy()
        for sort in self._sorts.get(span.name, ()):
            for key, value in sort.kinds:
                if attributes.get(key) != value:
                    break
            else:
                if sort.kinds or self._kinds.isdisjoint(attributes):
                    break
        else:
            scope = span.instrumentation_scope
            if self._markers.isdisjoint(attributes) and (scope and scope.name) not in self._scopes:
                return _PLAIN
            sort = self._read(span, attributes)
        if sort.fields[0] != TOOL:
            return sort.fields
        tool = _tool_field(str(attributes.get(sort.tool_key))) if sort.tool_key else sort.fields[1]
        call_id = str(attributes.get(sort.call_id_key, ""))[:MAX_NAME]
        return TOOL, tool + (
            call_id if call_id.isidentifier() else quote(call_id, errors="replace")
        )

    def _read(self, span: ReadableSpan, attributes: dict[str, Any]) -> _Sort:
        try:
            (scope,) = as_request([span]).scopes
            read = reader_for(scope, self._described).read(scope.spans[0])
        except Exception as fault:
            log.debug("could not read a span for the manifest: %s", type(fault).__name__)
            return _Sort((), _PLAIN, "", "")
        kinds = tuple((key, attributes[key]) for key in self._kinds.intersection(attributes))
        tool = read.label if read.role == TOOL else ""
        # A name that the span's own name gives needs no looking up.
        tool_key = "" if span.name.endswith(f" {tool}") else _key_of(attributes, "name", tool)
        keys = tool_key, _key_of(attributes, "id", read.call_id) or "gen_ai.tool.call.id"
        sort = _Sort(kinds, (read.role, _tool_field(tool)), *keys)
        if len(self._sorts) >= _MAX_NAMES:
            self._sorts.clear()
        # What is still open may get more attributes, and so prove nothing of those that have ended.
        if kinds or span.end_time:
            self._sorts[span.name] = [sort, *self._sorts.get(span.name, ())][:_MAX_PER_NAME]
        return sort
