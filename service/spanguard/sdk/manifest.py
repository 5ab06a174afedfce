"""Notes each model and tool span, as it ends, on an ancestor that is still open."""

from functools import lru_cache
from typing import Any, Final
from urllib.parse import quote

from msgspec import Struct
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor
from opentelemetry.trace import TraceFlags

from spanguard.model.manifest import COMPLETE, FULL, KEY, LETTERS, MAX_ENTRIES, VERSION
from spanguard.model.names import declared_name
from spanguard.model.policy import Policy
from spanguard.model.spans import AGENT, MAX_NAME, MODEL, TOOL
from spanguard.sdk.roles import Roles

# Spans that are never ended would otherwise leak.
MAX_OPEN: Final = 65_536
_MAX_DEPTH: Final = 64


class _Open(Struct, gc=False):
    """A span that has started."""

    # None once it has ended.
    span: Any
    id: int
    above: "_Open | None"
    holds_listed: bool = False
    is_agent: bool | None = None
    start: int = 0
    rows: list[str] | None = None


def _attributes(span: Any) -> dict[str, Any]:
    """The SDK's own mapping is slow to read, and quick to copy."""
    return span.attributes.copy()  # type: ignore[no-any-return]


@lru_cache(maxsize=1024)
def _tool_field(name: str) -> str:
    return quote(declared_name(name[:MAX_NAME]))


class ManifestProcessor(SpanProcessor):
    """Lets spanguard prove that a span was made, even with message content off.

    The manifest goes on the nearest agent span, or else on the local root. `policy` is for an
    application that describes its own spans in `Policy.dialects`.
    """

    def __init__(self, policy: Policy | None = None) -> None:
        self._roles = Roles(policy or Policy())
        self._open: dict[int, _Open] = {}
        self._roots: dict[int, _Open] = {}
        # The SDK does not tell its limits, so each is learnt from the first write that nears it:
        # how many attributes leave room for one more, and how long a value may be.
        self._known_room, self._max_count = -1, 2**31
        self._known_length, self._max_length = 0, 2**31

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        context, parent, above = span.context, span.parent, None
        assert context is not None
        if parent is not None and not parent.is_remote:
            above = self._open.get(parent.span_id) or self._roots.get(context.trace_id)
        own = context.span_id
        node = self._open[own] = _Open(span, own, above)
        if above is None:
            self._roots[context.trace_id] = node
        if len(self._open) > MAX_OPEN:
            self._open, self._roots = {}, {}

    def on_end(self, span: ReadableSpan) -> None:
        context = span.context
        if context is None or (node := self._open.pop(context.span_id, None)) is None:
            return
        node.span = node.rows = None
        if (above := node.above) is None:
            if self._roots.get(trace_id := context.trace_id) is node:
                self._roots.pop(trace_id, None)
            return
        sort = self._roles.of(span, attributes := _attributes(span))
        role, tool, call_id = sort.role, "", ""
        if role == TOOL:
            tool = _tool_field(str(attributes.get(sort.tool_key, sort.tool)))
            call_id = str(attributes.get(sort.call_id_key, ""))[:MAX_NAME]
            call_id = call_id if call_id.isidentifier() else quote(call_id)
        elif role != MODEL and not node.holds_listed:
            return
        above.holds_listed = True
        holder = above if above.above is None else self._holder(above)
        # A plain span is listed so that a filter may remove it from above the others.
        if role in LETTERS and context.trace_flags & TraceFlags.SAMPLED:
            carrier, rows = holder.span, holder.rows or self._begin(holder)
            if rows and carrier is not None:
                parent = "" if holder is above else above.id.to_bytes(8).hex()
                start, end = span.start_time or 0, span.end_time or 0
                rows.append(
                    f"{LETTERS[role]},{node.id.to_bytes(8).hex()},{parent},"
                    f"{start - holder.start},{end - holder.start},{tool},{call_id};"
                )
                self._write(carrier, rows)

    def _holder(self, node: _Open) -> _Open:
        for _ in range(_MAX_DEPTH):
            if node.is_agent is None and (span := node.span) is not None:
                node.is_agent = self._roles.of(span, _attributes(span)).role == AGENT
            if node.above is None or (node.is_agent and node.span is not None):
                break
            node = node.above
        return node

    def _begin(self, holder: _Open) -> list[str] | None:
        if (span := holder.span) is not None and self._make_room(span):
            holder.start = span.start_time
            # Two threads may get here at once, and only the first list is kept.
            holder.rows = holder.rows or [f"{VERSION};"]
        return holder.rows

    def _write(self, span: Span, rows: list[str]) -> None:
        count = 0
        # With no lock, a thread whose value may have overwritten a newer one writes again.
        while count != len(rows):
            if (count := len(rows)) <= MAX_ENTRIES + 1:
                text = "".join(rows) + COMPLETE
            else:
                del rows[(count := MAX_ENTRIES + 1) :]
                text = "".join(rows) + FULL
            if len(text) <= self._known_length:
                span.set_attribute(KEY, text)
            else:
                self._write_long(span, text)

    def _make_room(self, span: Span) -> bool:
        """Return whether the span has room for one more attribute."""
        count = len(attributes := span.attributes or {})
        if self._known_room < count < self._max_count:
            own, dropped = dict(attributes), span.dropped_attributes
            span.set_attribute(KEY, "")
            if span.dropped_attributes == dropped:
                self._known_room = count
            else:
                self._max_count = count
                if KEY in (span.attributes or {}):
                    # Older SDKs evict the oldest attribute. Setting all again evicts this one.
                    span.set_attributes(own)
        return count < self._max_count

    def _write_long(self, span: Span, text: str) -> None:
        if len(text) <= self._max_length:
            span.set_attribute(KEY, text)
            kept = (span.attributes or {}).get(KEY)
            if not isinstance(kept, str) or not text.startswith(kept):
                return
            self._known_length = len(kept)
            if len(kept) == len(text):
                return
            self._max_length = len(kept)
        # The limit applies to each string of an array.
        size = max(1, self._max_length)
        span.set_attribute(KEY, [text[at : at + size] for at in range(0, len(text), size)])
