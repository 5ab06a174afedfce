"""Feeds whole traces to a checker, and tells it which ones, and which times, prove nothing."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, Final

from opentelemetry.proto.trace.v1.trace_pb2 import Span, TracesData
from tqdm import tqdm

from spanguard.fetch.api import CONNECTIONS, Failed
from spanguard.fetch.backend import SECOND, Backend, Document, Listed, Period
from spanguard.formats import requests_in
from spanguard.formats.values import any_id
from spanguard.offline.checker import BatchChecker
from spanguard.otlp.validation import NO_SPAN, NO_TRACE, parse_traces

# A span is sent when it ends, so a trace that lacks a parent may be in the middle of a long step.
OPEN_TRACE_FACTOR: Final = 30
# How long before a tool span in a trace of its own the run that asked for it may have begun.
_RUN_LEAD: Final = 600 * SECOND
_FOR_EVER: Final = 2**63
# The ids that were asked for, and what came.
_Answer = tuple[Sequence[str], list[Document]]


class Download:
    """`limit` bounds the traces that are judged, and apart from it those read only as evidence."""

    def __init__(
        self,
        backend: Backend,
        checker: BatchChecker,
        *,
        limit: int,
        now: int,
        min_age: int,
        bar: "tqdm[Any]",
    ) -> None:
        # How many spans each judged trace has.
        self.judged: dict[bytes, int] = {}
        # Traces that may still be running or being ingested.
        self.unfinished = 0
        # Traces that were listed, and then not returned whole.
        self.unreadable = 0
        # The last error that cost only some traces.
        self.failure: Failed | None = None
        # The time at which the limit stopped the search, if it did.
        self.cut_at: int | None = None
        self._backend, self._checker, self._bar = backend, checker, bar
        self._limit, self._now, self._min_age = limit, now, min_age
        # By id, the time at which each trace was listed, or 0.
        self._asked: dict[bytes, int] = {}
        self._links: set[bytes] = set()

    def period(self, services: Sequence[str], period: Period) -> None:
        ids, self.cut_at = self._take(self._backend.search(services, period))
        self.unreadable = len(ids) - len(self._read(ids, judge=True))
        if self.failure and self.unreadable > len(ids) / 2:
            raise self.failure
        start = period.start if self.cut_at is None else self.cut_at
        self._checker.note_unread("tool_spans", 0, start)
        self._checker.note_unread("tool_spans", period.end, _FOR_EVER)
        self._checker.note_unread("claims", 0, start + _RUN_LEAD)
        self._follow_links()

    def traces(self, services: Sequence[str], ids: Sequence[str]) -> list[str]:
        """Also read what began during them, which may hold their tool spans. Return absent ids."""
        found = {name: self._read([name], judge=True) for name in dict.fromkeys(ids)}
        if self.failure:
            raise self.failure
        self._asked |= dict.fromkeys(map(_key, ids), 0)
        for period in (period for periods in found.values() for period in periods):
            around = Period(period.start - SECOND, period.end + SECOND)
            others, cut_at = self._take(self._backend.search(services, around))
            self._read(others, judge=False)
            if cut_at is not None:
                self.cut_at = cut_at
                self._checker.note_unread("tool_spans", around.start, cut_at)
        self._checker.note_unread("claims", 0, _FOR_EVER)
        self._follow_links()
        return [name for name, periods in found.items() if not periods]

    def _take(self, listed: Iterable[Listed]) -> tuple[list[str], int | None]:
        """Return new ids up to the limit, and the time of the first one beyond it."""
        ids: list[str] = []
        self._bar.total = None
        self._bar.reset()
        for time, name in listed:
            if _key(name) not in self._asked:
                if len(ids) == self._limit:
                    return ids, time
                self._asked[_key(name)] = time
                ids.append(name)
                self._bar.update()
        return ids, None

    def _follow_links(self) -> None:
        # The checks already doubt a run whose linked trace is absent.
        ids, _ = self._take(Listed(0, link.hex()) for link in sorted(self._links - NO_TRACE))
        self._read(ids, judge=False)

    def _read(self, ids: Sequence[str], *, judge: bool) -> list[Period]:
        """Return the time that each trace took."""
        periods = []
        self._bar.reset(len(ids))
        for batch, documents in self._answers(ids):
            traces: dict[bytes, list[Span]] = {}
            for document in documents:
                for span in self._add(document):
                    traces.setdefault(span.trace_id, []).append(span)
            if len(traces) < len(batch):
                self._note_absent({*map(_key, batch)} - traces.keys())
            for trace_id, spans in traces.items():
                start = min(span.start_time_unix_nano for span in spans)
                end = max(max(s.start_time_unix_nano, s.end_time_unix_nano) for s in spans)
                periods.append(Period(start, end))
                age = self._min_age * (OPEN_TRACE_FACTOR if _is_open(spans) else 1)
                if judge and (not age or end <= self._now - age):
                    self.judged[trace_id] = len(spans)
                    self._links.update(link.trace_id for span in spans for link in span.links)
                elif trace_id not in self.judged:
                    self.unfinished += judge
                    self._checker.leave_out(trace_id)
            self._bar.update(len(batch))
        return periods

    def _note_absent(self, trace_ids: Iterable[bytes]) -> None:
        """Each may hold another run's tool span, or the run that asked for one."""
        for time in filter(None, map(self._asked.get, trace_ids)):
            self._checker.note_unread("tool_spans", time - SECOND, time + SECOND)
            self._checker.note_unread("claims", time - SECOND, time + _RUN_LEAD)

    def _answers(self, ids: Sequence[str]) -> Iterator[_Answer]:
        """Keep a few requests under way, and no more answers than that in memory."""
        size = self._backend.batch
        with ThreadPoolExecutor(CONNECTIONS) as pool:

            def ask(batch: Sequence[str]) -> _Answer:
                try:
                    return batch, list(self._backend.read(batch))
                except Failed as error:
                    self.failure = error
                    return batch, []

            waiting = (pool.submit(ask, ids[n : n + size]) for n in range(0, len(ids), size))
            under_way = deque(islice(waiting, CONNECTIONS))
            while under_way:
                yield under_way.popleft().result()
                under_way.extend(islice(waiting, 1))

    def _add(self, document: Document) -> Iterator[Span]:
        for request in requests_in(document.content, self._backend.api.url):
            if isinstance(request, bytes):
                continue
            data = TracesData.FromString(request.body)
            for group in data.resource_spans:
                attributes = group.resource.attributes
                for key in sorted(document.resource.keys() - {a.key for a in attributes}):
                    attributes.add(key=key).value.string_value = document.resource[key]
                yield from (span for scope in group.scope_spans for span in scope.spans)
            self._checker.add(
                parse_traces(data.SerializeToString()) if document.resource else request
            )


def _key(trace_id: str) -> bytes:
    """Backends write one id with or without a prefix and leading zeros."""
    return any_id(trace_id, 16)


def _is_open(spans: list[Span]) -> bool:
    present = NO_SPAN | {span.span_id for span in spans}
    return any(span.parent_span_id not in present or not span.end_time_unix_nano for span in spans)
