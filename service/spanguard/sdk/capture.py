"""Collects a provider's spans for a while, and judges them as `check` does."""

import threading
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Final
from weakref import WeakKeyDictionary

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, TracerProvider

from spanguard.detector import Decisions
from spanguard.model.policy import Policy
from spanguard.offline.checker import BatchChecker
from spanguard.otlp.validation import Traces, parse_traces

MAX_SPANS: Final = 100_000
_SECOND: Final = 10**9


def as_request(spans: Sequence[ReadableSpan]) -> Traces:
    """Return spans as the hop would receive them."""
    return parse_traces(encode_spans(spans).SerializeToString())


def key_of(span: ReadableSpan) -> tuple[int, int]:
    return (span.context.trace_id, span.context.span_id) if span.context else (0, 0)


class _Dispatcher(SpanProcessor):
    """A provider cannot remove a processor, so it gets only this one, which captures share."""

    def __init__(self) -> None:
        self.captures: tuple[Capture, ...] = ()

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        for capture in self.captures:
            capture.started(span)

    def on_end(self, span: ReadableSpan) -> None:
        for capture in self.captures:
            capture.ended(span)


_dispatchers: WeakKeyDictionary[TracerProvider, _Dispatcher] = WeakKeyDictionary()
_lock = threading.Lock()


class Capture:
    """The spans that start between `attach` and `detach`."""

    def __init__(self) -> None:
        self.only_trace: int | None = None
        self.full = False
        self._spans: dict[tuple[int, int], ReadableSpan] = {}

    def attach(self, provider: trace.TracerProvider) -> bool:
        """Return whether the provider's spans can be captured."""
        if not isinstance(provider, TracerProvider):
            return False
        with _lock:
            if (dispatcher := _dispatchers.get(provider)) is None:
                dispatcher = _dispatchers[provider] = _Dispatcher()
                provider.add_span_processor(dispatcher)
            if self not in dispatcher.captures:
                dispatcher.captures += (self,)
        return True

    def detach(self) -> None:
        with _lock:
            for dispatcher in _dispatchers.values():
                dispatcher.captures = tuple(c for c in dispatcher.captures if c is not self)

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

    def judged(self, policy: Policy) -> list[Decisions]:
        """A span that is outliving its parent is taken to go on for another second."""
        later = time.time_ns() + _SECOND
        spans = {key_of(span): _ending_at(span, later) for span in self.outliving()}
        spans |= {key_of(span): span for span in self.finished()}
        with closing(BatchChecker(policy)) as checker:
            checker.add(as_request(list(spans.values())))
            return [decisions for _, decisions in checker.results(explain=True)]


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
