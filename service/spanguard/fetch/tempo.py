"""Tempo's TraceQL search, and its traces by id."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import msgspec
from msgspec import Struct, field

from spanguard.fetch.api import NotThere
from spanguard.fetch.backend import SECOND, Backend, Document, Listed, Period
from spanguard.fetch.windows import newest_first


class _Match(Struct):
    id: str = field(name="traceID")
    start: int = field(name="startTimeUnixNano", default=0)


class _Matches(Struct):
    traces: list[_Match] = []


class _Answer(Struct):
    trace: dict[str, msgspec.Raw] = {}
    status: str = ""


class Tempo(Backend):
    example = "http://tempo:3200"

    def connect(self) -> None:
        if self.api.read("/api/echo").strip() != b"echo":
            raise NotThere(f"{self.api.url}/api/echo did not answer with `echo`")

    def search(self, services: Sequence[str], period: Period) -> Iterator[Listed]:
        tests = (f"resource.service.name = {json.dumps(s, ensure_ascii=False)}" for s in services)
        return newest_first(partial(self._search, f"{{{' || '.join(tests)}}}"), period, SECOND)

    def _search(self, traceql: str, window: Period, limit: int) -> list[Listed]:
        times = {"start": window.start // SECOND, "end": window.end // SECOND}
        found = self.api.ask(_Matches, "/api/search", {"q": traceql, "limit": limit, **times})
        return [Listed(match.start, match.id) for match in found.traces]

    def read(self, ids: Sequence[str]) -> Iterator[Document]:
        # Given a period, Tempo may return a part of a trace. Only v2 says when its size made it so.
        found = list(self.read_each("/api/v2/traces", ids, {"span_pruning": "false"}))
        for document in found:
            with suppress(msgspec.DecodeError):
                answer = msgspec.json.decode(document.content, type=_Answer)
                if not answer.trace or answer.status == "PARTIAL":
                    continue
            yield document
        if not found:
            yield from self.read_each("/api/traces", ids)
