"""A span whose fields go by the usual names, as the SDKs' own serialisers and most stores have."""

import re
from typing import Any, Final

from spanguard.formats.spans import Event, Span
from spanguard.formats.values import (
    Fields,
    Unusable,
    attributes_of,
    first,
    folded,
    nanoseconds,
    number,
    objects,
    parsed,
    unit_of,
)

_UNITS: Final = {
    **dict.fromkeys(("unixnano", "ns", "nano", "nanos"), 1),
    **{"us": 10**3, "micros": 10**3, "ms": 10**6, "millis": 10**6, "seconds": 10**9, "": 0},
}


def _spellings(*stems: str) -> dict[str, int]:
    return {stem + suffix: unit for stem in stems for suffix, unit in _UNITS.items()}


_START: Final = _spellings("starttime", "start", "starttimestamp", "startedat")
_END: Final = _spellings("endtime", "end", "endtimestamp", "endedat", "finishtime", "finishedat")
_TIME: Final = _spellings("time", "timestamp")
_DURATION: Final = _spellings("duration") | {"latencyms": 10**6, "durationinnanos": 1}
_PERIOD: Final = re.compile(r"PT(?:(\d{1,6})H)?(?:(\d{1,6})M)?(?:(\d{1,9}(?:\.\d+)?)S)?")
_NAME: Final = ("name", "spanname", "operationname")
_ERROR: Final = re.compile(r"(?:.*[._])?error|2", re.I)


def _ids(fields: Fields) -> tuple[Any, Any]:
    context = folded(first(fields, "context", "spancontext"))
    trace_id = first(context, "traceid") or first(fields, "traceid", "contexttraceid")
    return trace_id, first(context, "spanid") or first(fields, "spanid", "contextspanid", "id")


def _key(fields: Fields, spellings: dict[str, int]) -> str:
    """Of several, the one with the finest stated unit."""
    keys = (key for key in fields if key in spellings and fields[key] is not None)
    return min(keys, key=lambda key: (spellings[key] or 2**62, key), default="")


def _time(fields: Fields, spellings: dict[str, int]) -> int:
    key = _key(fields, spellings)
    return nanoseconds(fields[key], spellings[key]) if key else 0


def is_span(fields: Fields, trace_id: Any) -> bool:
    """A log record has ids and a time too, but no start, end or duration."""
    if first(fields, *_NAME, "attributes") is None:
        return False
    own_trace, span_id = _ids(fields)
    if span_id is None or (own_trace or trace_id) is None:
        return False
    lasts = _key(fields, _DURATION) or _key(fields, _END)
    return bool(_key(fields, _START) or (_key(fields, _TIME) and lasts))


def _duration(fields: Fields, key: str) -> int:
    written, unit = fields[key], _DURATION[key]
    if match := _PERIOD.fullmatch(str(written)):
        hours, minutes, seconds = (float(part or 0) for part in match.groups())
        return round((hours * 3600 + minutes * 60 + seconds) * 1e9)
    if not unit and number(written) is not None:
        start = number(fields[_key(fields, _START) or _key(fields, _TIME)])
        # The Collector's ClickHouse exporter writes a date and nanoseconds.
        if start is None and "spanattributes" not in fields:
            raise Unusable("a span has no end, and its duration no unit; name it duration_ms")
        unit = 1 if start is None else unit_of(start)
    return nanoseconds(written, unit)


def _parent(fields: Fields) -> tuple[Any, bool | None]:
    """Return the parent's id, and whether it is in another process."""
    parent = first(fields, "parentspanid", "parentid", "parent", "parentspancontext")
    if isinstance(parent, dict):
        context = folded(parent)
        remote = context.get("isremote")
        return first(context, "spanid", "id"), remote if isinstance(remote, bool) else None
    flags = fields.get("flags")
    return parent, bool(flags & 0x200) if isinstance(flags, int) and flags & 0x100 else None


def _resource(fields: Fields) -> Fields:
    resource = attributes_of(first(fields, "resourceattributes", "resource"))
    if "attributes" in resource:
        resource = attributes_of(resource["attributes"])
    service = first(fields, "servicename", "service")
    return ({"service.name": service} if isinstance(service, str) else {}) | resource


def _event(fields: Fields) -> Event:
    attributes = attributes_of(fields.get("attributes"))
    return Event(first(fields, "name", "eventname"), _time(fields, _TIME), attributes)


def _nested(document: Fields, prefix: str) -> list[Fields]:
    """ClickHouse writes a list of objects as one array for each of their keys."""
    columns = {
        key.removeprefix(prefix): value
        for key, value in document.items()
        if isinstance(value, list) and key.startswith(prefix)
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=False)]


def read_span(document: Fields, fields: Fields, trace_id: Any, parent_id: Any) -> Span:
    """`trace_id` and `parent_id` are those of whatever the span is nested in."""
    own_trace, span_id = _ids(fields)
    parent, remote = _parent(fields)
    start, end = _time(fields, _START) or _time(fields, _TIME), _time(fields, _END)
    if not end and (key := _key(fields, _DURATION)):
        end = start + _duration(fields, key)
    attributes = attributes_of(first(fields, "attributes", "spanattributes", "attrs", "tags"))
    for key, value in document.items():
        if key.startswith("attributes.") and value is not None and value == value:
            attributes[key.removeprefix("attributes.")] = value
    status = first(fields, "statuscode", "status")
    if isinstance(status, dict):
        status = first(folded(status), "code", "statuscode")
    scope = first(fields, "scope", "instrumentationscope", "instrumentationlibrary")
    scope = {"name": scope} if isinstance(scope, str) else folded(scope)
    kind = first(fields, "kind", "spankind")
    events = objects(parsed(first(fields, "events", "spanevents"))) or _nested(document, "Events.")
    links = objects(parsed(fields.get("links"))) or _nested(document, "Links.")
    return Span(
        trace_id=own_trace or trace_id,
        id=span_id,
        parent=parent if parent is not None and parent == parent else parent_id,
        name=first(fields, *_NAME),
        start=start,
        end=end,
        attributes=attributes,
        # The SDKs number their kinds from 0, and OTLP from 1.
        kind=kind + 1 if type(kind) is int and "starttimeunixnano" not in fields else kind,
        failed=bool(_ERROR.fullmatch(str(status)[:64])),
        remote_parent=remote,
        dropped=bool(fields.get("droppedattributescount") or fields.get("droppedeventscount")),
        trace_state=state if isinstance(state := fields.get("tracestate"), str) else None,
        events=[_event(folded(event)) for event in events],
        links=[_ids(folded(link)) for link in links],
        resource=_resource(fields),
        scope=scope.get("name") or first(fields, "scopename", "otelscopename"),
        scope_version=scope.get("version") or fields.get("scopeversion"),
    )
