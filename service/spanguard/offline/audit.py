"""Gathers facts by trace in a temporary database, so that memory does not grow with the input."""

import sqlite3
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import msgspec

from spanguard.checks.judge import judge
from spanguard.checks.knowledge import Knowledge
from spanguard.checks.policy import Policy
from spanguard.checks.report import Report
from spanguard.facts.logs import notes_in
from spanguard.facts.model import OTHER, Fact, Note
from spanguard.validate.traces import NO_SPAN, NO_TRACE, Traces

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[list[Fact], list[Note]]).decode


class Judged(NamedTuple):
    trace_id: bytes
    facts: dict[bytes, Fact]
    report: Report


class Audit:
    def __init__(self, policy: Policy, knowledge: Knowledge | None = None) -> None:
        self.spans = 0
        self.traces = 0
        # Spans with no usable id, which belong to no trace.
        self.unplaced = 0
        self._policy = policy
        self.knowledge = knowledge or Knowledge()
        # With no name, SQLite keeps the database in its cache and spills to a file of its own.
        self._database = sqlite3.connect("")
        self._database.executescript(
            "PRAGMA cache_size = -32768; PRAGMA journal_mode = OFF;"
            "CREATE TABLE pieces (trace BLOB, genai INTEGER, content BLOB);"
            "CREATE TABLE again (trace BLOB PRIMARY KEY);"
        )

    def close(self) -> None:
        self._database.close()

    def add(self, request: Traces | bytes) -> None:
        """Add a trace request, or the protobuf of a logs request."""
        pieces: dict[bytes, tuple[list[Fact], list[Note]]] = {}
        if isinstance(request, bytes):
            for trace_id, note in notes_in(request):
                pieces.setdefault(trace_id, ([], []))[1].append(note)
        else:
            self.spans += request.count
            for group in request.groups:
                for raw, place in zip(group.spans, group.places, strict=True):
                    fact = group.source.read(raw)
                    fact.read()
                    if place.trace_id in NO_TRACE or fact.id in NO_SPAN:
                        self.unplaced += 1
                    else:
                        pieces.setdefault(place.trace_id, ([], []))[0].append(fact)
        self._database.executemany(
            "INSERT INTO pieces VALUES (?, ?, ?)",
            (
                (trace_id, any(fact.role != OTHER for fact in piece[0]), _encode(piece))
                for trace_id, piece in pieces.items()
            ),
        )

    def _judge(self, where: str = "") -> Iterator[Judged]:
        query = f"SELECT trace, genai, content FROM pieces {where} ORDER BY trace, rowid"
        for trace_id, group in groupby(self._database.execute(query), itemgetter(0)):
            rows = list(group)
            self.traces += not where
            if not any(row[1] for row in rows):
                continue
            facts: dict[bytes, Fact] = {}
            notes: dict[str, Note] = {}
            for row in rows:
                some_facts, some_notes = _decode(row[2])
                for fact in some_facts:
                    facts.setdefault(fact.id, fact)
                notes |= {repr(note): note for note in some_notes}
            report = judge(
                trace_id, "", facts, notes.values(), self._policy, self.knowledge, final=True
            )
            yield Judged(trace_id, facts, report)

    def results(self) -> Iterator[Judged]:
        """Yield each GenAI trace once. Those that depend on others come after the rest."""
        knowledge, database = self.knowledge, self._database
        database.execute("CREATE INDEX by_trace ON pieces (trace)")
        for judged in self._judge():
            report = judged.report
            knowledge.post("", report.posts)
            knowledge.note_services("", report.instrumented)
            for verdict in report.verdicts:
                knowledge.learn("", verdict)
            if report.watches or any(verdict.toolless for verdict in report.verdicts):
                database.execute("INSERT INTO again VALUES (?)", (judged.trace_id,))
            else:
                yield judged
        # Runs claim strays first, so that the strays know whether to report themselves.
        selection = "WHERE trace IN (SELECT trace FROM again)"
        if knowledge.has_posts:
            for judged in self._judge(selection):
                knowledge.post("", judged.report.posts)
        yield from self._judge(selection)
