"""Sorts span summaries by trace in a temporary database, so that memory stays level."""

import sqlite3
import time
from collections import Counter
from collections.abc import Iterable, Iterator

import msgspec

from spanguard.detector import Decisions, Detector, Gap, Waits
from spanguard.dialects.described import dialects_of
from spanguard.dialects.logs import evidence_in
from spanguard.dialects.reader import reader_for
from spanguard.model.policy import Policy
from spanguard.model.spans import REPEATED, UNRECOGNISED, LogEvidence, SpanSummary
from spanguard.otlp.validation import NO_SPAN, NO_TRACE, Traces

_Piece = tuple[list[SpanSummary], list[LogEvidence]]
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Piece).decode


class BatchChecker:
    def __init__(self, policy: Policy) -> None:
        self.spans = 0
        # Spans with no usable id, which belong to no trace.
        self.unplaced = 0
        # By service and scope: all spans, and those that look like an LLM's and match no dialect.
        self.scopes: Counter[tuple[str, str]] = Counter()
        self.unrecognised: Counter[tuple[str, str]] = Counter()
        self._described = dialects_of(policy.dialects)
        self.detector = Detector(policy, Waits(), 0, time.time)
        self._samples: dict[tuple[str, int, bool], SpanSummary] = {}
        self._last_ends: dict[bytes, int] = {}
        self._left_out: set[bytes] = set()
        # With no name, SQLite keeps the database in its cache and spills to a file of its own.
        self._database = sqlite3.connect("")
        self._database.executescript(
            "PRAGMA cache_size = -32768; PRAGMA journal_mode = OFF;"
            "CREATE TABLE pieces (trace BLOB, genai INTEGER, content BLOB);"
        )

    def close(self) -> None:
        self._database.close()

    def add(self, request: Traces | bytes) -> None:
        """Add a trace request, or the protobuf of a logs request."""
        pieces: dict[bytes, _Piece] = {}
        if isinstance(request, bytes):
            for trace_id, log in evidence_in(request):
                pieces.setdefault(trace_id, ([], []))[1].append(log)
        else:
            self.spans += request.count
            seen: dict[tuple[bytes, bytes], SpanSummary] = {}
            for scope in request.scopes:
                reader = reader_for(scope, self._described, self.detector.policy.owner_attributes)
                self.scopes[reader.origin.service, reader.origin.scope] += len(scope.spans)
                for raw, trace_id in zip(scope.spans, scope.trace_ids, strict=True):
                    span = reader.read(raw)
                    span.read()
                    if span.traits & UNRECOGNISED:
                        self.unrecognised[span.origin.service, span.origin.scope] += 1
                    if trace_id in NO_TRACE or span.id in NO_SPAN:
                        self.unplaced += 1
                        continue
                    if (trace_id, span.id) in seen:
                        seen[trace_id, span.id].traits |= REPEATED
                        continue
                    seen[trace_id, span.id] = span
                    pieces.setdefault(trace_id, ([], []))[0].append(span)
                    self._samples[span.origin.service, span.role, not span.parent] = span
                    if span.end > self._last_ends.get(span.origin.process, 0):
                        self._last_ends[span.origin.process] = span.end
        self._database.executemany(
            "INSERT INTO pieces VALUES (?, ?, ?)",
            (
                (trace_id, any(span.is_genai for span in piece[0]), _encode(piece))
                for trace_id, piece in pieces.items()
            ),
        )

    def leave_out(self, trace_id: bytes) -> None:
        """Give no result for a trace. Its spans still count as evidence about others."""
        self._left_out.add(trace_id)

    def note_unread(self, signal: str, start: int, end: int) -> None:
        """Traces from this time are missing from the input; `signal` is as in `Gap`."""
        self.detector.note_gap(Gap("unread", start, end, signal=signal), 0)

    def results(self, *, explain: bool = False) -> Iterator[tuple[bytes, Decisions]]:
        """Yield each GenAI trace once, with its id."""
        self._database.execute("CREATE INDEX by_trace ON pieces (trace, genai)")
        for trace_id, decisions in self.detector.judge_all(self, explain=explain):
            for verdict in decisions.verdicts:
                if verdict.reason == "hop_trouble":
                    verdict.reason = "not_read"
            if trace_id not in self._left_out:
                yield trace_id, decisions

    @property
    def traces(self) -> int:
        return int(self._database.execute("SELECT count(DISTINCT trace) FROM pieces").fetchone()[0])

    # ---- What the detector reads ----

    def __iter__(self) -> Iterator[bytes]:
        query = "SELECT trace FROM pieces GROUP BY trace HAVING max(genai)"
        return (row[0] for row in self._database.execute(query))

    def __contains__(self, trace_id: bytes) -> bool:
        query = "SELECT 1 FROM pieces WHERE trace = ?"
        return self._database.execute(query, (trace_id,)).fetchone() is not None

    def samples(self) -> Iterable[SpanSummary]:
        return self._samples.values()

    def last_ends(self) -> dict[bytes, int]:
        return self._last_ends

    def read(self, trace_id: bytes) -> tuple[dict[bytes, SpanSummary], list[LogEvidence]]:
        spans: dict[bytes, SpanSummary] = {}
        logs: dict[str, LogEvidence] = {}
        query = "SELECT content FROM pieces WHERE trace = ? ORDER BY rowid"
        for (content,) in self._database.execute(query, (trace_id,)):
            some_spans, some_logs = _decode(content)
            for span in some_spans:
                spans.setdefault(span.id, span).traits |= span.traits & REPEATED
            logs |= {repr(log): log for log in some_logs}
        return spans, list(logs.values())
