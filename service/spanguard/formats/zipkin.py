"""Zipkin's v2 JSON."""

from spanguard.formats.spans import Event, Span
from spanguard.formats.values import Fields, attributes_of, folded, nanoseconds, objects

_MICROSECOND = 1000


def is_span(fields: Fields) -> bool:
    if "traceid" not in fields or "id" not in fields or "attributes" in fields:
        return False
    return "localendpoint" in fields or ("tags" in fields and type(fields.get("duration")) is int)


def read_span(fields: Fields) -> Span:
    tags = attributes_of(fields.get("tags"))
    service = folded(fields.get("localendpoint")).get("servicename")
    start = nanoseconds(fields.get("timestamp"), _MICROSECOND)
    return Span(
        trace_id=fields["traceid"],
        id=fields["id"],
        parent=fields.get("parentid"),
        name=fields.get("name"),
        start=start,
        end=start and start + nanoseconds(fields.get("duration"), _MICROSECOND),
        attributes=tags,
        kind=fields.get("kind"),
        failed=tags.get("error", "false") not in ("false", False),
        events=[_event(annotation) for annotation in objects(fields.get("annotations"))],
        # The server stores the endpoint's name in lower case, and leaves the tag alone.
        resource={"service.name": tags.get("service.name") or service},
    )


def _event(annotation: Fields) -> Event:
    time = nanoseconds(annotation.get("timestamp"), _MICROSECOND)
    return Event(annotation.get("value"), time, {})
