"""Starts and ends spans without letting a fault in telemetry reach the application."""

import logging
from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, StatusCode, Tracer

log = logging.getLogger("spanguard.sdk")


def start(tracer: Tracer, name: str, parent: Context, attributes: Mapping[str, Any]) -> Span:
    try:
        return tracer.start_span(name, parent, attributes=attributes)
    except Exception as fault:
        log.error("could not start the span %r: %s", name, type(fault).__name__)
        return trace.NonRecordingSpan(trace.get_current_span(parent).get_span_context())


def record(span: Span, error: BaseException | None) -> None:
    """A cancelled call has failed too, which is what makes the next attempt a retry."""
    if error is None or isinstance(error, GeneratorExit):
        return
    try:
        span.set_attribute("error.type", type(error).__qualname__)
        span.set_status(StatusCode.ERROR, type(error).__qualname__)
        span.record_exception(error)
    except Exception as fault:
        log.error("could not record an exception: %s", type(fault).__name__)


def end(span: Span) -> None:
    try:
        span.end()
    except Exception as fault:
        log.error("could not end a span: %s", type(fault).__name__)
