"""Zipkin's v2 JSON."""

import re

from spanguard.formats.builder import Event, Span
from spanguard.formats.values import Fields, attributes_of, folded, nanoseconds, objects

_MICROSECOND = 1000
# An event with attributes. Python writes {"name": {…}}, Java "name":{…}, Go name: {…}, and the
# Collector name|{…}|0.
_EVENT = re.compile(r'\{"([^"]*)": ?(\{.*\})\}|"?([^"|{]*?)"?(?:: ?|\|)(\{.*\})(?:\|\d+)?', re.S)


def is_span(fields: Fields) -> bool:
    if "traceid" not in fields or "id" not in fields or "attributes" in fields:
        return False
    return "localendpoint" in fields or ("tags" in fields and type(fields.get("duration")) is int)


def read_span(fields: Fields) -> Span:
    tags = attributes_of(fields.get("tags"))
    service = folded(fields.get("localendpoint")).get("servicename")
    start = nanoseconds(fields.get("timestamp"), _MICROSECOND)
    links = [str(tags[key]).split("|") for key in tags if key.startswith("otlp.link.")]
    return Span(
        trace_id=fields["traceid"],
        id=fields["id"],
        parent=fields.get("parentid"),
        name=fields.get("name"),
        start=start,
        end=start + nanoseconds(fields.get("duration"), _MICROSECOND),
        attributes=tags,
        kind=fields.get("kind"),
        failed=tags.get("error", "false") not in ("false", False),
        events=[_event(annotation) for annotation in objects(fields.get("annotations"))],
        links=[(link[0], link[1]) for link in links if len(link) > 1],
        # The server stores the endpoint's name in lower case, and leaves the tag alone.
        resource={"service.name": tags.get("service.name") or service},
    )


def _event(annotation: Fields) -> Event:
    text, time = str(annotation.get("value")), nanoseconds(annotation.get("timestamp"), 1000)
    if match := _EVENT.fullmatch(text):
        return Event(match[1] or match[3], time, attributes_of(match[2] or match[4]))
    return Event(text, time, {})
