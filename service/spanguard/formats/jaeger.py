"""Jaeger's JSON model, as its query API and its UI's download have it."""

from collections.abc import Iterator

from spanguard.formats.spans import Event, Span
from spanguard.formats.values import Fields, any_id, attributes_of, folded, nanoseconds, objects

_MICROSECOND = 1000


def is_span(fields: Fields) -> bool:
    has_ids = "spanid" in fields and "traceid" in fields and "operationname" in fields
    return has_ids and isinstance(fields.get("starttime"), int) and "duration" in fields


def is_trace(fields: Fields) -> bool:
    return "processes" in fields and "spans" in fields


def read_trace(fields: Fields) -> Iterator[Span]:
    resources = {key: _resource(value) for key, value in attributes_of(fields["processes"]).items()}
    for span in objects(fields["spans"]):
        yield read_span(folded(span), resources.get(str(span.get("processID"))))


def _resource(process: object) -> Fields:
    fields = folded(process)
    return attributes_of(fields.get("tags")) | {"service.name": fields.get("servicename")}


def read_span(fields: Fields, resource: Fields | None = None) -> Span:
    trace_id, tags = fields.get("traceid"), attributes_of(fields.get("tags"))
    references = sorted(
        objects(fields.get("references")), key=lambda found: found.get("refType") != "CHILD_OF"
    )
    links = [(found.get("traceID", trace_id), found.get("spanID")) for found in references]
    # Without a CHILD_OF, Jaeger takes a FOLLOWS_FROM in the same trace for the parent.
    within = (span for trace, span in links if any_id(trace, 16) == any_id(trace_id, 16))
    parent = next(within, fields.get("parentspanid"))
    start = nanoseconds(fields.get("starttime"), _MICROSECOND)
    return Span(
        trace_id=trace_id,
        id=fields.get("spanid"),
        parent=parent,
        name=fields.get("operationname"),
        start=start,
        end=start + _duration(fields.get("duration")),
        attributes=tags,
        failed=tags.get("error") in (True, "true"),
        events=[_event(log) for log in objects(fields.get("logs"))],
        links=[link for link in links if link[1] != parent],
        resource=resource or _resource(fields.get("process")),
    )


def _duration(written: object) -> int:
    """A negative duration comes back as an unsigned number."""
    is_negative = isinstance(written, int) and not 0 <= written < 2**53
    return 0 if is_negative else nanoseconds(written, _MICROSECOND)


def _event(log: Fields) -> Event:
    fields = attributes_of(log.get("fields"))
    return Event(fields.pop("event", ""), nanoseconds(log.get("timestamp"), _MICROSECOND), fields)
