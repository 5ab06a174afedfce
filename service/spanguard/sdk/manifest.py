"""Notes each model and tool span, as it ends, on an ancestor that is still open."""

from collections.abc import Iterable
from itertools import islice
from typing import Any, Final
from weakref import ref

from msgspec import Struct
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from spanguard.model.manifest import COMPLETE, FULL, KEY, LETTERS, MAX_ENTRIES, VERSION
from spanguard.model.policy import Policy
from spanguard.model.spans import AGENT, MODEL, STEP
from spanguard.sdk.roles import Roles
from spanguard.sdk.spans import log

# Spans that are never ended would otherwise leak.
MAX_OPEN: Final = 65_536
_MAX_DEPTH: Final = 64
_MAX_CROWDED: Final = 1024
_MAX_SEARCHED: Final = 256


class _Manifest(Struct, gc=False):
    # The span that carries it. None once that has ended, or if it has no room.
    span: Any
    span_id: int
    start: int
    rows: list[str]


class ManifestProcessor(SpanProcessor):
    """Lets spanguard prove that a span was made, even with message content off.

    The manifest goes on the nearest agent span, or else on the local root. `policy` is for an
    application that describes its own spans in `Policy.dialects`.
    """

    def __init__(self, policy: Policy | None = None) -> None:
        self._roles = Roles(policy or Policy())
        self._open: dict[int, ref[Span]] = {}
        # For each open span with a listed span below it, the manifest that lists its children.
        self._manifests: dict[int, _Manifest] = {}
        # For each trace, the outermost open span with a manifest.
        self._outermost: dict[int, ref[Span]] = {}
        # The SDK does not tell its limits, so each is learnt from the first write that nears it:
        # how many attributes leave room for one more, and how long a value may be.
        self._known_room, self._max_count = -1, 2**31
        self._known_length, self._max_length = 0, 2**31
        # The names of spans that turned out to need the manifest's place for their own attributes.
        self._crowded: set[str] = set()

    def on_start(self, span: Any, parent_context: Context | None = None) -> None:
        if len(self._open) >= MAX_OPEN:
            self._open, self._manifests, self._outermost = {}, {}, {}
        self._open[span.context.span_id] = ref(span)

    def on_end(self, span: ReadableSpan) -> None:
        try:
            self._note(span)
        except Exception as fault:
            log.debug("could not note a span in its manifest: %s", type(fault).__name__)

    def _note(self, span: Any) -> None:
        own = (context := span.context).span_id
        was_open = self._open.pop(own, None)
        if (below := self._manifests.pop(own, None)) is not None and below.span_id == own:
            below.span = None
            if was_open and self._outermost.get(context.trace_id) is was_open:
                del self._outermost[context.trace_id]
            if span.dropped_attributes and len(self._crowded) < _MAX_CROWDED:
                self._crowded.add(span.name)
        if (parent := span.parent) is None:
            return
        role, names = self._roles.of(span)
        # Above the others, a plain span is listed so that a filter may remove it, and an agent's
        # so that it cannot vanish together with its own manifest.
        if role < MODEL and (role == STEP or below is None):
            return
        manifest = self._manifests.get(parent_id := parent.span_id)
        if manifest is None or manifest.span is None:
            manifest = self._find(parent)
        if manifest is None or (carrier := manifest.span) is None or not context.trace_flags & 1:
            return
        rows, zero, count = manifest.rows, manifest.start, 0
        above = "" if parent_id == manifest.span_id else parent_id.to_bytes(8).hex()
        rows.append(
            f"{LETTERS[role]},{own.to_bytes(8).hex()},{above},"
            f"{span.start_time - zero},{span.end_time - zero},{names};"
        )
        # With no lock, a thread whose value may have overwritten a newer one writes again.
        while count != len(rows):
            if (count := len(rows)) <= MAX_ENTRIES + 1:
                text = "".join(rows) + COMPLETE
            else:
                del rows[(count := MAX_ENTRIES + 1) :]
                text = "".join(rows) + FULL
            if len(text) <= self._known_length:
                carrier.set_attribute(KEY, text)
            else:
                self._write_long(carrier, text)

    def _find(self, context: Any, depth: int = 0) -> _Manifest | None:
        """Return the manifest for a span's children, and note it on each span up to the root."""
        if context.is_remote or depth > _MAX_DEPTH:
            return None
        found_open = self._open.get(context.span_id)
        span: Any = (found_open and found_open()) or self._oldest_open(context.trace_id)
        if span is None:
            return None
        own, parent = span.context.span_id, span.parent
        found = self._manifests.get(own)
        if found is not None and (found.span is not None or found.span_id == own):
            return found
        is_top = parent is None or own != context.span_id
        found = None if is_top else self._find(parent, depth + 1)
        if found is None or self._roles.of(span)[0] == AGENT:
            carrier = span if span.name not in self._crowded and self._make_room(span) else None
            found = _Manifest(carrier, own, span.start_time, [f"{VERSION};"])
            self._outermost.setdefault(context.trace_id, ref(span))
            # Two threads may get here at once, and only the first one's is kept.
            return self._manifests.setdefault(own, found)
        self._manifests[own] = found
        return found

    def _oldest_open(self, trace_id: int) -> Span | None:
        """Stand in for a parent that has ended before its child."""
        if (outermost := self._outermost.get(trace_id)) and (known := outermost()):
            return known
        latest = list(islice(reversed(self._open.values()), _MAX_SEARCHED))
        spans: Iterable[Any] = filter(None, (span() for span in reversed(latest)))
        return next((span for span in spans if span.context.trace_id == trace_id), None)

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
