"""Finds the spans in a JSON document by their shape, whatever they are wrapped in."""

import re
from collections.abc import Iterator
from typing import Any, Final

from spanguard.formats import jaeger, langfuse, mlflow, otlp, phoenix, plain, zipkin
from spanguard.formats.otlp import Request
from spanguard.formats.spans import Span
from spanguard.formats.values import Fields, first, folded, objects

_MAX_DEPTH: Final = 200
_LISTS: Final = ("data", "result", "traces", "trace", "spans", "observations", "batches")
_CHILDREN: Final = ("children", "childspans", "spans")
_MAX_KEYS: Final = 12
_PLAIN_KEY: Final = re.compile(r"[A-Za-z_@$][\w.-]{0,39}", re.A)


def found_in(
    node: Any, trace_id: Any = None, parent: Any = None, depth: int = 0
) -> Iterator[Span | Request | None]:
    """Yield spans and whole requests, and None for what has a span's id and name but is none."""
    if isinstance(node, list) and depth < _MAX_DEPTH:
        for item in node:
            yield from found_in(item, trace_id, parent, depth + 1)
    if not isinstance(node, dict) or depth >= _MAX_DEPTH:
        return
    fields = folded(node)
    if otlp.matches(fields):
        yield from otlp.read(node, fields)
    elif jaeger.is_trace(fields):
        yield from jaeger.read_trace(fields)
    elif span := _span(node, fields, trace_id, parent):
        yield span
        yield from found_in(first(fields, *_CHILDREN), span.trace_id, span.id, depth + 1)
    elif objects(fields.get("observations")):
        # Langfuse's download lists them in its trace as well, without their messages.
        trace_id = fields.get("id") or folded(fields.get("trace")).get("id")
        yield from found_in(fields["observations"], trace_id, None, depth + 1)
    else:
        if "name" in fields and "spanid" in fields | folded(fields.get("context")):
            yield None
        resource = mlflow.resource_of(fields)
        for found in found_in([*node.values()], fields.get("traceid", trace_id), parent, depth + 1):
            if isinstance(found, Span):
                found.resource = found.resource or resource
            yield found


def _span(node: Fields, fields: Fields, trace_id: Any, parent: Any) -> Span | None:
    if jaeger.is_span(fields) and "attributes" not in fields:
        return jaeger.read_span(fields)
    if langfuse.is_observation(fields):
        return langfuse.read_observation(fields, trace_id)
    if zipkin.is_span(fields):
        return zipkin.read_span(fields)
    if not plain.is_span(fields, trace_id):
        return None
    span = plain.read_span(node, fields, trace_id, parent)
    mlflow.restore(span)
    phoenix.restore(span, fields)
    return span


def is_empty_answer(node: Any) -> bool:
    """Whether a document without spans is what a backend answers when it has none."""
    fields = folded(node)
    lists = [fields[key] for key in _LISTS if key in fields]
    if lists or otlp.matches(fields):
        return all(map(is_empty_answer, lists))
    return all(map(is_empty_answer, node)) if isinstance(node, list) else not node


def described(node: Any, depth: int = 0, *, plural: bool = False) -> str:
    """Say what a document is by its keys. A key that is not a plain word may be content."""
    if isinstance(node, list):
        items = described(node[0], depth + 1, plural=True) if node and depth < 3 else "…"
        return f"an array of {items}"
    if not isinstance(node, dict):
        return "plain values"
    keys = [key for key in node if _PLAIN_KEY.fullmatch(key)][:_MAX_KEYS]
    more = ["…"] if len(keys) < len(node) else []
    what = f"{'objects' if plural else 'an object'} with the keys {', '.join(keys + more)}"
    inner = next((key for key in keys if objects(node[key]) or folded(node[key])), None)
    return f"{what}, whose {inner} is {described(node[inner], 2)}" if inner and not depth else what
