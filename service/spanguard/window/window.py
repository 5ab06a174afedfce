"""Decides when each span leaves.

- A whole trace leaves `settle` after its latest span, one with something outstanding after `grace`.
- No span waits longer than `max_hold`. Its facts stay with the examiner.
- A span of a trace that has left whole leaves at once.

Traces without a GenAI span are never looked into: only their ids and parents are read.
"""

import math
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Final, NamedTuple

from spanguard.annotate.marks import Marks, marked, marks_for
from spanguard.facts.model import AGENT, MODEL, OTHER, REMOTE_PARENT, TOOL, Fact, Note
from spanguard.facts.reader import REMOTE_FLAG
from spanguard.otlp.tenants import Tenant
from spanguard.validate.traces import NO_SPAN, NO_TRACE, Group
from spanguard.window.decisions import Decisions
from spanguard.window.dossier import Dossier
from spanguard.window.examiner import MAX_FACTS, Examiner
from spanguard.window.held import Parcel, Receipt, Trace
from spanguard.window.timetable import Timetable

# Memory beyond the spans' own bytes.
_SPAN_WEIGHT: Final = 80
_TRACE_WEIGHT: Final = 400
_FACT_WEIGHT: Final = 1200
# A judgement takes time in proportion to its trace, so a large trace rests in proportion too.
_REST_PER_FACT: Final = 100e-6
# How many traces one step attends to, which bounds how long intake waits.
_STEP: Final = 128
# Far in the past, so that no entry in the timetable matches.
_GONE: Final = -1.0


class Waits(NamedTuple):
    settle: float
    grace: float
    max_hold: float
    max_trace_size: int


class Window:
    def __init__(self, waits: Waits, examiner: Examiner, on_leaving: Callable[[], None]) -> None:
        """`on_leaving` is called between traces, so that `leaving` can be put in batches."""
        self.examiner = examiner
        self.traces: dict[bytes, Trace] = {}
        self.leaving: list[Parcel] = []
        self.leaving_size = 0
        self.batch_size = 2**20
        self.held_spans = 0
        self._held_bytes = 0
        self._facts = 0
        self._waits = waits
        self._settle = min(waits.settle, waits.max_hold)
        self._on_leaving = on_leaving
        self._timetable = Timetable()
        # Live traces whose dossier has changed in a way that replaying the spool would not redo.
        self._unsaved: dict[bytes, Trace] = {}
        self._maybe_strays: list[Trace] = []

    @property
    def size(self) -> int:
        """An estimate of the memory in use."""
        overhead = self.held_spans * _SPAN_WEIGHT + len(self.traces) * _TRACE_WEIGHT
        return self._held_bytes + overhead + self._facts * _FACT_WEIGHT

    @property
    def next_due(self) -> float:
        if self.examiner.knowledge.news:
            return 0.0
        return min(self._timetable.next_due, self.examiner.ties.next_due)

    def oldest_arrival(self) -> float | None:
        # Traces are in the order in which they came, unless an old one has released its spans.
        return min((t.first for t in islice(self.traces.values(), 256) if t.held), default=None)

    # ---- In ----

    def admit(self, groups: list[Group], tenant: Tenant, receipt: Receipt, now: float) -> None:
        traces, remembered = self.traces, self.examiner.shelf.index
        suffix = tenant.name.encode()
        due, slot = self._timetable.slot(now + self._settle)
        max_size = self._waits.max_trace_size
        for group in groups:
            parcel = Parcel(group.source, tenant, receipt, now)
            self.held_spans += len(group.spans)
            self._held_bytes += sum(map(len, group.spans))
            marked_scope = bool(group.source.dialects)
            for raw, place in zip(group.spans, group.places, strict=True):
                key = place.trace_id + suffix
                trace = traces.get(key)
                if trace is not None:
                    if not trace.held:
                        trace.first = now
                    trace.held += raw, parcel
                    trace.size += len(raw)
                    trace.last = now
                elif place.trace_id in NO_TRACE:
                    self._release(Trace(key, [raw, parcel], len(raw), now, now))
                    continue
                else:
                    trace = traces[key] = Trace(key, [raw, parcel], len(raw), now, now, False, due)
                    slot.append(trace)
                    if key in remembered:
                        self._open(trace, now)
                if marked_scope or trace.dossier is not None:
                    self._read(trace, raw, parcel, now)
                elif not trace.rooted and (not place.parent_span_id or place.flags & REMOTE_FLAG):
                    trace.rooted = True
                    if trace.due > due:
                        self._timetable.add(trace, due)
                if trace.size > max_size:
                    self._evict(trace, now)
        if self._maybe_strays:
            self._post_strays(now)

    def _post_strays(self, now: float) -> None:
        """Judge a trace of tool spans alone at once: some run's wait for them may be ending."""
        traces, self._maybe_strays = self._maybe_strays, []
        for trace in traces:
            dossier = trace.dossier
            if dossier is None or trace.rest_until > now:
                continue
            roles = {fact.role for fact in dossier.facts.values()}
            trace.rest_until = now + len(dossier.facts) * _REST_PER_FACT
            if TOOL in roles and AGENT not in roles and MODEL not in roles:
                self.preview(trace, now)

    def preview(self, trace: Trace, now: float) -> None:
        """Judge a trace ahead of its time, for the sake of its posts. Its spans stay."""
        if (dossier := trace.dossier) is not None:
            self._facts -= len(dossier.facts)
            self.examiner.examine(trace.key, dossier, now)
            self._facts += len(dossier.facts)
            self._unsaved[trace.key] = trace

    def _open(self, trace: Trace, now: float) -> Dossier:
        dossier = trace.dossier = self.examiner.recall(trace.key, now)
        trace.ids = []
        trace.rest_until = dossier.examined + len(dossier.facts) * _REST_PER_FACT
        self._facts += len(dossier.facts)
        return dossier

    def _read(self, trace: Trace, raw: bytes, parcel: Parcel, now: float) -> None:
        """Add the latest span to its trace's facts, if it or any other is a GenAI span."""
        fact = self._fact(trace, raw, parcel)
        dossier = trace.dossier
        if dossier is None and (fact is None or fact.role != OTHER):
            dossier = self._open_with_earlier(trace, now, len(trace.held) - 2)
        if fact is None or not fact.parent or fact.traits & REMOTE_PARENT or fact.role == AGENT:
            trace.rooted = True
            if dossier is not None and (fact is None or fact.role != AGENT):
                self._maybe_strays.append(trace)
        if trace.rooted and trace.due > now + self._settle + 0.02:
            self._timetable.add(trace, max(now + self._settle, trace.rest_until))
        if dossier is not None:
            self._add(trace, dossier, fact)
            dossier.last = now
            if dossier.left and trace.due > now + 0.02:
                self._timetable.add(trace, max(now, trace.rest_until))
            if len(trace.held) > 2 * MAX_FACTS:
                self._evict(trace, now)

    def _open_with_earlier(self, trace: Trace, now: float, end: int) -> Dossier:
        dossier = self._open(trace, now)
        for index in range(0, end, 2):
            self._add(trace, dossier, self._fact(trace, *trace.held[index : index + 2]))
        return dossier

    def _fact(self, trace: Trace, raw: bytes, parcel: Parcel) -> Fact | None:
        try:
            return parcel.source.read(raw)
        except Exception as error:
            self.examiner.count_failure(trace.key, error)
            return None

    def _add(self, trace: Trace, dossier: Dossier, fact: Fact | None) -> None:
        assert trace.ids is not None
        trace.ids.append(b"" if fact is None else fact.id)
        if fact is None or fact.id in NO_SPAN:
            # It may be the very span that will be missed.
            dossier.gap_until = 2**64 - 1
        elif fact.id not in dossier.facts:
            dossier.facts[fact.id] = fact
            self._facts += 1
        elif dossier.facts[fact.id].unread:
            dossier.facts[fact.id] = fact

    def note(self, notes: Iterable[tuple[bytes, Note]], tenant: Tenant, now: float) -> None:
        """Add evidence from log records."""
        for trace_id, note in notes:
            trace = self._wake(trace_id + tenant.name.encode(), now + self._settle, now)
            dossier = trace.dossier or self._open_with_earlier(trace, now, len(trace.held))
            if len(dossier.notes) < MAX_FACTS:
                dossier.notes[repr(note)] = note
            else:
                dossier.gap_until = 2**64 - 1
            self._unsaved[trace.key] = trace

    def _wake(self, key: bytes, when: float, now: float) -> Trace:
        trace = self.traces.get(key)
        if trace is None:
            trace = self.traces[key] = Trace(key, [], 0, now, now, due=math.inf)
            trace.last = self._open(trace, now).last
        trace.woken = True
        when = max(when, trace.rest_until)
        if trace.due > when:
            self._timetable.add(trace, when)
        return trace

    # ---- Time ----

    def step(self, now: float) -> None:
        """Attend to some of what is due. Call again while `next_due` is not in the future."""
        ties = self.examiner.ties
        if ties.next_due <= now:
            self.wake(ties.take_due(now, _STEP), now)
        if self._timetable.next_due <= now:
            due, traces = self._timetable.take(_STEP)
            self._attend([trace for trace in traces if trace.due == due], now)
        if self.examiner.knowledge.news:
            # Not at once, so that a burst of news costs each watcher one judgement.
            ties.hasten(now + min(0.5, self._waits.grace / 4))

    def wake(self, keys: Iterable[bytes], now: float) -> None:
        for key in keys:
            if key in self.traces or key in self.examiner.shelf.index:
                self._wake(key, now, now)

    def _attend(self, traces: list[Trace], now: float) -> None:
        waits, gone = self._waits, []
        for trace in traces:
            if trace.due == _GONE:
                continue
            dossier = trace.dossier
            late = dossier is not None and dossier.left
            wait = 0 if late else waits.settle if trace.rooted or trace.woken else waits.grace
            deadline = min(trace.last + wait, trace.first + waits.max_hold)
            if deadline > now and trace.held:
                self._timetable.add(trace, deadline)
            elif dossier is None:
                self._release(trace)
                del self.traces[trace.key]
                gone.append(trace.key)
            else:
                self._judge(trace, dossier, now, force=False)
        self.examiner.footprints.mark(gone)

    def _judge(self, trace: Trace, dossier: Dossier, now: float, *, force: bool) -> None:
        waits, examiner = self._waits, self.examiner
        self._facts -= len(dossier.facts)
        report, decisions = examiner.examine(trace.key, dossier, now)
        trace.rooted = trace.woken = False
        trace.rest_until = now + len(dossier.facts) * _REST_PER_FACT
        until = decisions.next_due if decisions.pending else 0.0
        if not report.whole:
            until = max(until, trace.last + waits.grace)
        until = min(until, trace.first + waits.max_hold)
        if trace.held and (force or dossier.left or until <= now):
            if dossier.raised or report.detached or decisions.pending:
                marks = marks_for(dossier.raised.values(), report.detached)
                self._let_go(trace, marks, set() if force else _to_be_marked(decisions), now)
                until = min(decisions.next_due, trace.first + waits.max_hold)
                self._unsaved[trace.key] = trace
            else:
                self._release(trace)
            dossier.left = dossier.left or (report.whole and not force)
        if trace.held:
            self._facts += len(dossier.facts)
            trace.due = _GONE
            trace.rooted = report.whole
            self._timetable.add(trace, max(min(until, decisions.next_due), now + 0.02))
            if decisions.verdicts or decisions.raised or decisions.resolved:
                self._unsaved[trace.key] = trace
            return
        examiner.shelve(trace.key, dossier, whole=report.whole and not decisions.pending)
        del self.traces[trace.key]
        self._unsaved.pop(trace.key, None)
        trace.due, trace.dossier = _GONE, None

    # ---- Out ----

    def _let_go(
        self, trace: Trace, marks: dict[bytes, Marks], keep: set[bytes], now: float
    ) -> None:
        """Mark and release the held spans, but for those in `keep` that may wait longer."""
        ids, held, due = trace.ids or [], trace.held, trace.due
        kept: list[int] = []
        for number, span_id in enumerate(ids):
            if span_id in keep and held[2 * number + 1].arrival + self._waits.max_hold > now:
                kept.append(number)
            elif span_id in marks:
                held[2 * number] = marked(raw := held[2 * number], marks[span_id])
                trace.size += len(held[2 * number]) - len(raw)
                self._held_bytes += len(held[2 * number]) - len(raw)
        staying = [item for number in kept for item in held[2 * number : 2 * number + 2]]
        for number in reversed(kept):
            del held[2 * number : 2 * number + 2]
        size = sum(map(len, staying[::2]))
        trace.size -= size
        self._release(trace)
        trace.held, trace.size, trace.ids, trace.due = staying, size, [ids[n] for n in kept], due
        if staying:
            trace.first = staying[1].arrival

    def _release(self, trace: Trace) -> None:
        items = iter(trace.held)
        for raw, parcel in zip(items, items):  # noqa: B905
            if not parcel.leaving:
                self.leaving.append(parcel)
            parcel.leaving.append(raw)
        self.held_spans -= len(trace.held) >> 1
        self._held_bytes -= trace.size
        self.leaving_size += trace.size
        # A stale entry in the timetable must not keep the spans in memory.
        trace.held.clear()
        trace.due, trace.size = _GONE, 0
        if self.leaving_size >= self.batch_size:
            self._on_leaving()

    def _evict(self, trace: Trace, now: float) -> None:
        """Let a trace's spans leave early. What is outstanding is decided later, from its facts."""
        if trace.dossier is not None:
            self._judge(trace, trace.dossier, now, force=True)
        else:
            self._release(trace)
            del self.traces[trace.key]
            self.examiner.footprints.mark([trace.key])

    def shrink(self, size: int, now: float) -> int:
        """Evict the oldest traces until the window fits a size. Return how many spans left."""
        before = self.held_spans
        while self.traces and self.size > size:
            for trace in list(islice(self.traces.values(), 1024)):
                if self.size > size:
                    self._evict(trace, now)
        return before - self.held_spans

    def save(self) -> None:
        """Put the live dossiers that have changed on the shelf, for the next checkpoint."""
        for trace in self._unsaved.values():
            if trace.dossier is not None:
                self.examiner.shelve(trace.key, trace.dossier, whole=False)
        self._unsaved.clear()

    def stragglers(self, receipts: set[Receipt], before: float) -> list[tuple[Trace, int]]:
        """Return where in `held` the parcels of these receipts are, which all predate a time."""
        return [
            (trace, index)
            for trace in self.traces.values()
            if trace.first <= before
            for index in range(1, len(trace.held), 2)
            if trace.held[index].receipt in receipts
        ]


def _to_be_marked(decisions: Decisions) -> set[bytes]:
    return {
        bytes.fromhex(span_id)
        for finding in decisions.pending
        for span_id in (finding.span_id, finding.run_span_id)
        if span_id
    }
