"""Jaeger: the API of its web page, or else API v3, since late releases search only by that."""

import heapq
from collections.abc import Iterator, Sequence
from functools import partial

from msgspec import Struct, field

from spanguard.fetch.api import NotThere
from spanguard.fetch.backend import MS, Backend, Document, Listed, Period, iso
from spanguard.fetch.windows import newest_first

# Jaeger traces its own queries, so reading these would make more of them.
_OWN = ("jaeger", "jaeger-all-in-one", "jaeger-query")


class _Services(Struct):
    data: list[str] | None


class _Span(Struct, rename="camel"):
    start_time: int


class _Trace(Struct):
    id: str = field(name="traceID")
    spans: list[_Span]


class _Traces(Struct):
    data: list[_Trace] | None


class _ServicesV3(Struct, forbid_unknown_fields=True):
    services: list[str] = []


class _Otlp(Struct, rename="camel"):
    """Any level of an answer of API v3, from the whole down to one span."""

    result: "_Otlp | None" = None
    resource_spans: "list[_Otlp]" = []
    scope_spans: "list[_Otlp]" = []
    spans: "list[_Otlp]" = []
    trace_id: str = ""
    start_time_unix_nano: int = 0


class Jaeger(Backend):
    example = "http://jaeger:16686"

    def connect(self) -> list[str]:
        try:
            self._services, self._v3 = self.api.ask(_Services, "/api/services").data or [], False
        except NotThere:
            self._services, self._v3 = self.api.ask(_ServicesV3, "/api/v3/services").services, True
        return self._services

    def search(self, services: Sequence[str], period: Period) -> Iterator[Listed]:
        services = services or [name for name in self._services if name not in _OWN]
        search = self._search_v3 if self._v3 else self._search
        each = (newest_first(partial(search, service), period, MS) for service in services)
        return iter(heapq.merge(*each, reverse=True))

    def _search(self, service: str, window: Period, limit: int) -> list[Listed]:
        times = {"start": window.start // 1000, "end": window.end // 1000}
        found = self.api.ask(_Traces, "/api/traces", {"service": service, "limit": limit, **times})
        return [
            Listed(min((span.start_time for span in trace.spans), default=0) * 1000, trace.id)
            for trace in found.data or ()
        ]

    def _search_v3(self, service: str, window: Period, limit: int) -> list[Listed]:
        query = {
            "query.serviceName": service,
            "query.startTimeMin": iso(window.start),
            "query.startTimeMax": iso(window.end),
            "query.searchDepth": limit,
        }
        try:
            found = self.api.ask(_Otlp, "/api/v3/traces", query).result or _Otlp()
        except NotThere:
            # Its answer when nothing matches.
            return []
        spans = (s for r in found.resource_spans for scope in r.scope_spans for s in scope.spans)
        latest_first = sorted(spans, key=lambda span: -span.start_time_unix_nano)
        starts = {span.trace_id: span.start_time_unix_nano for span in latest_first}
        return [Listed(start, trace_id) for trace_id, start in starts.items()]

    def read(self, ids: Sequence[str]) -> Iterator[Document]:
        # Unless asked for raw traces, Jaeger may move spans to fit their parents.
        if self._v3:
            return self.read_each("/api/v3/traces", ids, {"rawTraces": "true"})
        return self.read_each("/api/traces", ids, {"raw": "true"})
