"""Langfuse's public API: observations v2, or else the traces of servers that lack it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import count
from typing import Any, Generic, TypeVar

from msgspec import Raw, Struct

from spanguard.fetch.api import NotThere
from spanguard.fetch.backend import Backend, Document, Listed, Period, iso, joined, nanoseconds

T = TypeVar("T")

_OBSERVATIONS = "/api/public/v2/observations"
_TRACES = "/api/public/traces"


class _Meta(Struct, rename="camel"):
    cursor: str | None = None
    total_pages: int = 0


class _Page(Struct, Generic[T]):
    data: list[T]
    meta: _Meta


class _Observation(Struct, rename="camel"):
    start_time: datetime
    trace_id: str | None = None


class _Trace(Struct):
    id: str
    timestamp: datetime


class Langfuse(Backend):
    unit = "environment"
    example = "https://cloud.langfuse.com"
    batch = 25
    login_variables = ("LANGFUSE_PUBLIC_KEY", "LANGFUSE_SECRET_KEY")

    def connect(self) -> None:
        try:
            self.api.ask(_Page[Raw], _OBSERVATIONS, {"fields": "core", "limit": 1})
            self._v2 = True
        except NotThere:
            self.api.ask(_Page[Raw], _TRACES, {"fields": "core", "limit": 1})
            self._v2 = False

    def _observations(self, shape: type[_Page[T]], query: Mapping[str, Any]) -> Iterator[list[T]]:
        cursor = None
        while True:
            page = self.api.ask(shape, _OBSERVATIONS, {**query, "limit": 1000, "cursor": cursor})
            yield page.data
            if not (cursor := page.meta.cursor):
                return

    def search(self, services: Sequence[str], period: Period) -> Iterator[Listed]:
        query: dict[str, Any] = {"fields": "core", "environment": list(services)}
        start, end = map(iso, period)
        if self._v2:
            # Roots alone would be fewer, but a trace that has lost its root matters most.
            query |= {"fromStartTime": start, "toStartTime": end}
            for rows in self._observations(_Page[_Observation], query):
                yield from (
                    Listed(nanoseconds(o.start_time), o.trace_id) for o in rows if o.trace_id
                )
            return
        query |= {"fromTimestamp": start, "toTimestamp": end, "orderBy": "timestamp.desc"}
        for number in count(1):
            page = self.api.ask(_Page[_Trace], _TRACES, query | {"page": number, "limit": 100})
            yield from (Listed(nanoseconds(trace.timestamp), trace.id) for trace in page.data)
            if number >= page.meta.total_pages:
                return

    def read(self, ids: Sequence[str]) -> Iterator[Document]:
        if not self._v2:
            return self.read_each(_TRACES, ids)
        among = {"type": "stringOptions", "column": "traceId", "operator": "any of", "value": ids}
        query = {
            "filter": json.dumps([among]),
            "fields": "core,basic,io,metadata,model,usage",
            # Other values are cut at 200 characters. Earlier servers do not know the star.
            "expandMetadata": "*,attributes,resourceAttributes,scope",
        }
        return joined(self._observations(_Page[Raw], query), {})
