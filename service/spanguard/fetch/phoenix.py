"""Phoenix's REST API."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, Generic, TypeVar
from urllib.parse import quote

from msgspec import Raw, Struct

from spanguard.fetch.api import FetchError, NotThere
from spanguard.fetch.backend import Backend, Document, Listed, Period, iso, joined, nanoseconds

T = TypeVar("T")


class _Page(Struct, Generic[T]):
    data: list[T]
    next_cursor: str | None = None


class _Project(Struct):
    id: str
    name: str


class _Trace(Struct):
    trace_id: str
    start_time: datetime


class Phoenix(Backend):
    unit = "project"
    example = "http://phoenix:6006"
    batch = 25
    token_variable = "PHOENIX_API_KEY"
    headers_variable = "PHOENIX_CLIENT_HEADERS"

    def _pages(
        self, shape: type[_Page[T]], path: str, query: Mapping[str, Any]
    ) -> Iterator[list[T]]:
        cursor = None
        while True:
            page = self.api.ask(shape, path, {**query, "cursor": cursor})
            yield page.data
            if not (cursor := page.next_cursor):
                return

    def connect(self) -> list[str]:
        pages = self._pages(_Page[_Project], "/v1/projects", {"limit": 100})
        # By id, since a name with a slash cannot go in a path.
        self._paths = {p.name: f"/v1/projects/{quote(p.id)}" for page in pages for p in page}
        self._project_of: dict[str, str] = {}
        return list(self._paths)

    def search(self, services: Sequence[str], period: Period) -> Iterator[Listed]:
        each = (self._search(project, period) for project in services or self._paths)
        return iter(heapq.merge(*each, reverse=True))

    def _search(self, project: str, period: Period) -> Iterator[Listed]:
        query = {"start_time": iso(period.start), "end_time": iso(period.end), "limit": 200}
        try:
            for page in self._pages(_Page[_Trace], f"{self._paths[project]}/traces", query):
                for trace in page:
                    self._project_of[trace.trace_id] = project
                    yield Listed(nanoseconds(trace.start_time), trace.trace_id)
        except NotThere as error:
            raise FetchError(f"{error}; listing traces needs Phoenix 13.15 or later") from None

    def read(self, ids: Sequence[str]) -> Iterator[Document]:
        for project, path in self._paths.items():
            if own := [name for name in ids if self._project_of.get(name, project) == project]:
                query = {"trace_id": own, "limit": 1000}
                pages = self._pages(_Page[Raw], f"{path}/spans", query)
                yield from joined(pages, {"service.name": project})
