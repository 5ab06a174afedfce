"""Zipkin's API v2."""

import heapq
from collections.abc import Iterator, Sequence
from functools import partial

from msgspec import Struct

from spanguard.fetch.backend import MS, Backend, Document, Listed, Period
from spanguard.fetch.windows import newest_first


class _Span(Struct, rename="camel"):
    trace_id: str
    timestamp: int = 0


class Zipkin(Backend):
    example = "http://zipkin:9411"

    def connect(self) -> list[str]:
        return self.api.ask(list[str], "/api/v2/services")

    def search(self, services: Sequence[str], period: Period) -> Iterator[Listed]:
        names: Sequence[str | None] = services or [None]
        each = (newest_first(partial(self._search, name), period, MS) for name in names)
        return iter(heapq.merge(*each, reverse=True))

    def _search(self, service: str | None, window: Period, limit: int) -> list[Listed]:
        query = {
            "serviceName": service,
            "endTs": window.end // MS,
            "lookback": (window.end - window.start) // MS,
            "limit": limit,
        }
        return [
            Listed(min((s.timestamp for s in spans if s.timestamp), default=0) * 1000, trace_id)
            for spans in self.api.ask(list[list[_Span]], "/api/v2/traces", query)
            for trace_id in {span.trace_id for span in spans}
        ]

    def read(self, ids: Sequence[str]) -> Iterator[Document]:
        return self.read_each("/api/v2/trace", ids)
