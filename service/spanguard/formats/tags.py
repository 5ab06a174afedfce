"""Undoes OpenTelemetry's mapping to formats that have only tags and strings."""

import re
from typing import Final

from spanguard.formats.spans import Span
from spanguard.formats.values import Fields, attributes_of, number, parsed
from spanguard.model import manifest

# What tells one process from another. Formats without resources put these among the attributes.
_OF_THE_RESOURCE: Final = (
    *("service.name", "service.namespace", "service.version", "service.instance.id"),
    *("deployment.environment", "deployment.environment.name", "host.name", "process.pid"),
    *("k8s.namespace.name", "k8s.pod.name"),
)
# Attributes whose type matters to a dialect, and which a backend may have made strings.
_TYPED: Final = (
    *("gen_ai.agent.truncated", "gen_ai.request.stream", "gen_ai.response.finish_reasons"),
    *("spanguard.backfilled", "ai.prompt.tools", "duration", manifest.KEY),
)
# The SDKs drop attributes past 128, and few formats say so. A backend may take some out, too.
_MANY_ATTRIBUTES: Final = 126
# An event with attributes. Python writes {"name": {…}}, Java "name":{…}, Go name: {…}, and the
# Collector name|{…}|0.
_EVENT = re.compile(
    r'\{"([^"]*)": ?(\{.*\})\}|"?([^"|{]{1,200}?)"?(?:: ?|\|)(\{.*\})(?:\|\d+)?', re.S
)
_LINK: Final = re.compile(r"(\w+)\|(\w+)")


def resource_in(tags: Fields) -> Fields:
    return {key: tags[key] for key in _OF_THE_RESOURCE if key in tags}


def restore(span: Span) -> None:
    tags = span.attributes
    if len(span.resource) <= 1:
        span.resource = resource_in(tags) | span.resource
    span.scope = span.scope or tags.get("otel.scope.name") or tags.get("otel.library.name")
    version = tags.get("otel.scope.version") or tags.get("otel.library.version")
    span.scope_version = span.scope_version or version
    span.kind = span.kind or tags.get("span.kind")
    span.trace_state = span.trace_state or tags.get("w3c.tracestate")
    span.failed |= tags.get("otel.status_code") == "ERROR"
    span.dropped |= len(tags) >= _MANY_ATTRIBUTES or any(
        number(tags.get(key))
        for key in ("otel.dropped_attributes_count", "otel.dropped_events_count")
    )
    for key in _TYPED:
        if key in tags:
            tags[key] = {"True": True, "False": False}.get(str(tags[key]), parsed(tags[key]))
    while link := _LINK.match(str(tags.pop(f"otlp.link.{len(span.links)}", ""))):
        span.links.append((link[1], link[2]))
    for event in span.events:
        if not event.attributes and (match := _EVENT.fullmatch(str(event.name))):
            event.name, event.attributes = match[1] or match[3], attributes_of(match[2] or match[4])
