"""Collects a provider's spans for a while, and judges them as `check` does."""

import threading
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Final
from weakref import WeakKeyDictionary

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, TracerProvider

from spanguard.checks.policy import Policy
from spanguard.offline.audit import Audit, Judged
from spanguard.validate.traces import Traces, parse_traces

MAX_SPANS: Final = 100_000
_SECOND: Final = 10**9


def as_request(spans: Sequence[ReadableSpan]) -> Traces:
    """Return spans as the hop would receive them."""
    return parse_traces(encode_spans(spans).SerializeToString())


def key_of(span: ReadableSpan) -> tuple[int, int]:
    return (span.context.trace_id, span.context.span_id) if span.context else (0, 0)


class _Tap(SpanProcessor):
    """A provider cannot give a processor up, so each gets one, which captures come and go on."""

    def __init__(self) -> None:
        self.captures: tuple[Capture, ...] = ()

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        for capture in self.captures:
            capture.started(span)

    def on_end(self, span: ReadableSpan) -> None:
        for capture in self.captures:
            capture.ended(span)


_taps: WeakKeyDictionary[TracerProvider, _Tap] = WeakKeyDictionary()
_lock = threading.Lock()


class Capture:
    """The spans that start between `attach` and `detach`."""

    def __init__(self) -> None:
        self.only_trace: int | None = None
        self.full = False
        self._taps: list[_Tap] = []
        self._spans: dict[tuple[int, int], ReadableSpan] = {}

    def attach(self, provider: TracerProvider) -> None:
        with _lock:
            if (tap := _taps.get(provider)) is None:
                tap = _taps[provider] = _Tap()
                provider.add_span_processor(tap)
            if tap not in self._taps:
                self._taps.append(tap)
                tap.captures += (self,)

    def detach(self) -> None:
        with _lock:
            for tap in self._taps:
                tap.captures = tuple(other for other in tap.captures if other is not self)
            self._taps.clear()

    def started(self, span: ReadableSpan) -> None:
        key = key_of(span)
        if self.only_trace in (None, key[0]):
            self.full = self.full or len(self._spans) >= MAX_SPANS
            if not self.full:
                self._spans[key] = span

    def ended(self, span: ReadableSpan) -> None:
        if (key := key_of(span)) in self._spans:
            self._spans[key] = span

    def finished(self) -> list[ReadableSpan]:
        return [span for span in self._spans.copy().values() if span.end_time is not None]

    def outliving(self) -> list[ReadableSpan]:
        """Return the open spans that have an ancestor which has ended."""
        found: dict[tuple[int, int], ReadableSpan] = {}
        spans = self._spans.copy()
        # Parents start first, so they come first.
        for key, span in spans.items():
            if span.end_time is None and span.parent is not None:
                above = key[0], span.parent.span_id
                if above in found or (above in spans and spans[above].end_time is not None):
                    found[key] = span
        return list(found.values())

    def judged(self, policy: Policy) -> list[Judged]:
        """A span that is outliving its parent is taken to go on for another second."""
        later = time.time_ns() + _SECOND
        spans = {key_of(span): _ending_at(span, later) for span in self.outliving()}
        spans |= {key_of(span): span for span in self.finished()}
        with closing(Audit(policy)) as audit:
            audit.add(as_request(list(spans.values())))
            return list(audit.results())


def _ending_at(span: ReadableSpan, end: int) -> ReadableSpan:
    return ReadableSpan(
        span.name,
        span.context,
        span.parent,
        span.resource,
        dict(span.attributes or {}),
        span.events,
        span.links,
        span.kind,
        start_time=span.start_time,
        end_time=end,
        instrumentation_scope=span.instrumentation_scope,
    )
