"""Decides when each span leaves.

- A whole trace leaves `settle` after its latest span, one with something outstanding after `grace`.
- No span waits longer than `max_hold`. Its summary stays in the trace's state.
- A span of a trace that has left whole leaves at once.

Traces without a GenAI span are never looked into: only their ids and parents are read.
"""

import math
from collections.abc import Callable, Container, Iterable
from itertools import islice
from typing import Final, NamedTuple

from msgspec import structs

from spanguard.checks.index_keys import shown_by
from spanguard.detector.evaluator import MAX_SPANS, Evaluator
from spanguard.detector.events import Decisions, SpanGroup
from spanguard.detector.marks import Marks, marked, marks_for
from spanguard.detector.releases import Releases
from spanguard.detector.state import TraceState, trace_key
from spanguard.detector.timers import TimerQueue, Trace
from spanguard.model.spans import (
    AGENT,
    MODEL,
    OTHER,
    REMOTE_PARENT,
    REPEATED,
    TOOL,
    UNRECOGNISED,
    LogEvidence,
    SpanSummary,
)
from spanguard.otlp.tenants import Tenant
from spanguard.otlp.validation import NO_SPAN, NO_TRACE, ScopeSpans, is_root

# Memory beyond the spans' own bytes.
_SPAN_WEIGHT: Final = 80
_TRACE_WEIGHT: Final = 400
_SUMMARY_WEIGHT: Final = 1200
_JUDGEMENT_WEIGHT: Final = 5000
# A judgement takes time in proportion to the state, so a large one rests in proportion too.
_REST_PER_SPAN: Final = 100e-6
# How many traces one step attends to, which bounds how long intake waits.
_STEP: Final = 128
# Far in the past, so that no timer matches.
_GONE: Final = -1.0


class Waits(NamedTuple):
    settle: float = 2.0
    grace: float = 30.0
    max_hold: float = 60.0
    remember: float = 3600.0
    max_trace_size: int = 16 * 2**20


class Window:
    def __init__(self, waits: Waits, evaluator: Evaluator) -> None:
        self.evaluator = evaluator
        self.traces: dict[bytes, Trace] = {}
        self.held_spans = 0
        self._held_bytes = 0
        self._summaries = 0
        self._releases = Releases(lambda release: evaluator.events.releases.append(release))
        self._waits = waits
        self._settle = min(waits.settle, waits.max_hold)
        self._timers = TimerQueue()
        # Live traces whose state has changed in a way that adding their spans again would not redo.
        self._unsaved: dict[bytes, Trace] = {}
        self._maybe_lone_tools: list[Trace] = []

    @property
    def size(self) -> int:
        """An estimate of the memory in use."""
        overhead = self.held_spans * _SPAN_WEIGHT + len(self.traces) * _TRACE_WEIGHT
        overhead += len(self.evaluator.waiting) * _JUDGEMENT_WEIGHT
        return self._held_bytes + overhead + self._summaries * _SUMMARY_WEIGHT

    @property
    def next_due(self) -> float:
        if self.evaluator.index.changed_keys:
            return 0.0
        return min(self._timers.next_due, self.evaluator.subscriptions.next_due, self._releases.due)

    def oldest_arrival(self, now: float) -> float:
        # Traces are in the order in which they came, unless an old one has released its spans.
        return min((t.first for t in islice(self.traces.values(), 256) if t.held), default=now)

    def count_headless(self, tenant: str) -> int:
        """Count the GenAI traces that wait for their run's span, and have not been judged."""
        suffix, unrooted = tenant.encode(), (t for t in self.traces.values() if not t.rooted)
        states = (trace.state for trace in unrooted if trace.key[16:] == suffix)
        return sum(not (state.surveyed or state.is_headless) for state in states if state)

    # ---- In ----

    def admit(self, scope: ScopeSpans, group: SpanGroup, now: float) -> None:
        traces, remembered = self.traces, self.evaluator.store.index
        suffix, max_size = group.tenant.name.encode(), self._waits.max_trace_size
        due, slot = self._timers.slot(now + self._settle)
        self.held_spans += len(scope.spans)
        self._held_bytes += sum(map(len, scope.spans))
        marked_scope, all_roots = bool(group.reader.dialects), scope.all_roots
        for raw, trace_id in zip(scope.spans, scope.trace_ids, strict=True):
            key = trace_id + suffix
            trace = traces.get(key)
            if trace is not None:
                if not trace.held:
                    trace.first = now
                trace.held += raw, group
                trace.size += len(raw)
                trace.last = now
            elif trace_id in NO_TRACE:
                self._release(Trace(key, [raw, group], len(raw), now, now), now)
                continue
            else:
                trace = traces[key] = Trace(key, [raw, group], len(raw), now, now, False, due)
                slot.append(trace)
                if key in remembered:
                    self._open(trace, now)
            if marked_scope or trace.state is not None:
                self._read(trace, raw, group, now)
            elif all_roots or (all_roots is None and not trace.rooted and is_root(raw)):
                trace.rooted = True
                if trace.due > due:
                    self._timers.add(trace, due)
            if trace.size > max_size:
                self._evict(trace, now)

    def index_lone_tools(self, now: float) -> None:
        """Judge a trace of tool spans alone at once: some run's wait for them may be ending."""
        traces, self._maybe_lone_tools = self._maybe_lone_tools, []
        for trace in traces:
            if (state := trace.state) is not None and trace.rest_until <= now:
                roles = {span.role for span in state.spans.values()}
                trace.rest_until = now + len(state.spans) * _REST_PER_SPAN
                if TOOL in roles and AGENT not in roles and MODEL not in roles:
                    self.preview(trace, now)

    def preview(self, trace: Trace, now: float) -> None:
        """Judge a trace ahead of its time, for the sake of its index entries. Its spans stay."""
        if (state := trace.state) is not None:
            self._summaries -= len(state.spans)
            self.evaluator.evaluate(trace.key, state, trace.ids or (), now)
            self._summaries += len(state.spans)
            self._unsaved[trace.key] = trace

    def _open(self, trace: Trace, now: float, earlier: int = 0) -> TraceState:
        """`earlier` is where in `held` the spans end that came before any was a GenAI span."""
        state = trace.state = self.evaluator.recall(trace.key, now)
        trace.ids = []
        trace.rest_until = state.judged + len(state.spans) * _REST_PER_SPAN
        self._summaries += len(state.spans)
        for index in range(0, earlier, 2):
            self._add(trace, state, self._summary(trace, *trace.held[index : index + 2]))
        return state

    def _read(self, trace: Trace, raw: bytes, group: SpanGroup, now: float) -> None:
        """Add the latest span to its trace's state, if it or any other is a GenAI span."""
        span, state = self._summary(trace, raw, group), trace.state
        if span is not None and span.traits & UNRECOGNISED:
            self.evaluator.events.unrecognised.append(span.origin)
        if state is None and (span is None or span.role != OTHER or span.manifest):
            state = self._open(trace, now, len(trace.held) - 2)
        if span is None or not span.parent or span.traits & REMOTE_PARENT or span.role == AGENT:
            trace.rooted = True
            if span is not None and span.role >= AGENT:
                # Whichever of a run and a lone span is judged first must know of the other's like.
                self.evaluator.index.learn(group.tenant.name, shown_by((span,)), ())
            if state is not None and (span is None or span.role != AGENT):
                self._maybe_lone_tools.append(trace)
        if trace.rooted and trace.due > now + self._settle + 0.02:
            self._timers.add(trace, max(now + self._settle, trace.rest_until))
        if state is not None:
            self._add(trace, state, span)
            state.last = now
            if state.left and trace.due > now + 0.02:
                self._timers.add(trace, max(now, trace.rest_until))
            if len(trace.held) > MAX_SPANS:
                self._evict(trace, now)

    def _summary(self, trace: Trace, raw: bytes, group: SpanGroup) -> SpanSummary | None:
        try:
            return group.reader.read(raw)
        except Exception as error:
            self.evaluator.count_failure(trace.key, error)
            return None

    def _add(self, trace: Trace, state: TraceState, span: SpanSummary | None) -> None:
        assert trace.ids is not None
        trace.ids.append(b"" if span is None else span.id)
        if span is None or span.id in NO_SPAN:
            # It may be the very span that will be missed.
            self.evaluator.gaps.add_to_trace(state, "unreadable")
        elif span.id not in state.spans:
            state.spans[span.id] = span
            self._summaries += 1
        elif state.spans[span.id].unread and span.id not in state.stand_ins:
            state.spans[span.id] = span
        elif trace.has_latest_twice():
            # What is replayed after a restart may be several requests' spans in one.
            if trace.last >= self.evaluator.gaps.resumed_at:
                state.spans[span.id].traits |= REPEATED

    def add_logs(
        self, logs: Iterable[tuple[bytes, LogEvidence]], tenant: Tenant, now: float
    ) -> None:
        for trace_id, log in logs:
            trace = self._wake(trace_id + tenant.name.encode(), now + self._settle, now)
            state = trace.state or self._open(trace, now, len(trace.held))
            if len(state.logs) < MAX_SPANS:
                state.logs[repr(log)] = log
            else:
                self.evaluator.gaps.add_to_trace(state, "too_large")
            self._unsaved[trace.key] = trace

    def _wake(self, key: bytes, when: float, now: float) -> Trace:
        trace = self.traces.get(key)
        if trace is None:
            trace = self.traces[key] = Trace(key, [], 0, now, now, due=math.inf)
            trace.last = self._open(trace, now).last
        trace.woken = True
        when = max(when, trace.rest_until)
        if trace.due > when:
            self._timers.add(trace, when)
        return trace

    # ---- Time ----

    def step(self, now: float) -> None:
        subscriptions = self.evaluator.subscriptions
        if subscriptions.next_due <= now:
            self.wake(subscriptions.take_due(now, _STEP), now)
        if self._timers.next_due <= now:
            due, traces = self._timers.take(_STEP)
            self._attend([trace for trace in traces if trace.due == due], now)
        if self.evaluator.index.changed_keys:
            # Not at once, so that a burst of changes costs each subscriber one judgement.
            subscriptions.notify(now + min(0.5, self._waits.grace / 4))
        if self._releases.due <= now:
            self._releases.close()

    def wake(self, keys: Iterable[bytes], now: float) -> None:
        """A key may be that of an archived run."""
        for key in keys:
            own = trace_key(key)
            if own in self.traces or own in self.evaluator.store.index:
                if (state := self._wake(own, now, now).state) is not None and key != own:
                    state.wanted += (key,)

    def _attend(self, traces: list[Trace], now: float) -> None:
        waits, gone = self._waits, []
        for trace in traces:
            if trace.due == _GONE:
                continue
            state = trace.state
            late = state is not None and state.left
            wait = 0 if late else waits.settle if trace.rooted or trace.woken else waits.grace
            deadline = min(trace.last + wait, trace.first + waits.max_hold)
            if deadline > now and trace.held:
                self._timers.add(trace, deadline)
            elif state is None:
                self._release(trace, now)
                del self.traces[trace.key]
                gone.append(trace.key)
            else:
                self._judge(trace, state, now, force=False)
        self.evaluator.seen.mark(gone)

    def _judge(self, trace: Trace, state: TraceState, now: float, *, force: bool) -> None:
        waits, evaluator = self._waits, self.evaluator
        self._summaries -= len(state.spans)
        report, decisions = evaluator.evaluate(trace.key, state, trace.ids or (), now)
        trace.rooted = trace.woken = False
        trace.rest_until = now + len(state.spans) * _REST_PER_SPAN
        until = decisions.next_due if decisions.pending else 0.0
        if not report.whole:
            until = max(until, trace.last + waits.grace)
        until = min(until, trace.first + waits.max_hold)
        if trace.held and (force or state.left or until <= now):
            if state.raised or report.detached or decisions.pending:
                marks = marks_for(state.raised.values(), report.detached, state.spans)
                self._mark_and_release(
                    trace, marks, set() if force else _to_be_marked(decisions), now
                )
                until = min(decisions.next_due, trace.first + waits.max_hold)
                self._unsaved[trace.key] = trace
            else:
                self._release(trace, now)
            state.left = state.left or (report.whole and not force)
        if trace.held:
            self._summaries += len(state.spans)
            trace.due = _GONE
            trace.rooted = report.whole
            self._timers.add(trace, max(min(until, decisions.next_due), now + 0.02))
            if decisions.verdicts or decisions.raised or decisions.resolved or state.archived:
                self._unsaved[trace.key] = trace
            return
        evaluator.remember(trace.key, state, whole=report.whole and not decisions.pending)
        del self.traces[trace.key]
        self._unsaved.pop(trace.key, None)
        evaluator.waiting.pop(trace.key, None)
        trace.due, trace.state = _GONE, None

    # ---- Out ----

    def _mark_and_release(
        self, trace: Trace, marks: dict[bytes, Marks], keep: set[bytes], now: float
    ) -> None:
        """Those in `keep` stay, unless they have waited as long as any span may."""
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
        self._release(trace, now)
        trace.held, trace.size, trace.ids, trace.due = staying, size, [ids[n] for n in kept], due
        if staying:
            trace.first = staying[1].arrival

    def _release(self, trace: Trace, now: float) -> None:
        self._releases.add(trace.held, trace.size, now)
        self.held_spans -= len(trace.held) >> 1
        self._held_bytes -= trace.size
        # A stale timer must not keep the spans in memory.
        trace.held.clear()
        trace.due, trace.size = _GONE, 0

    def _evict(self, trace: Trace, now: float) -> None:
        """Let a trace's spans leave early. What is outstanding is decided later, from its state."""
        if trace.state is not None:
            self._judge(trace, trace.state, now, force=True)
        else:
            self._release(trace, now)
            del self.traces[trace.key]
            self.evaluator.seen.mark([trace.key])

    def shrink(self, size: int, now: float) -> int:
        before = self.held_spans
        while self.traces and self.size > size:
            for trace in list(islice(self.traces.values(), 1024)):
                if self.size > size:
                    self._evict(trace, now)
        if not self.traces:
            self._releases.close()
        return before - self.held_spans

    def save(self) -> None:
        """Put the live states that have changed in the store, for the next snapshot."""
        for trace in self._unsaved.values():
            if trace.state is not None:
                self.evaluator.remember(trace.key, trace.state, whole=False)
        self._unsaved.clear()

    def move_held(
        self,
        refs: Container[object],
        before: float,
        move: Callable[[SpanGroup, list[bytes]], object],
    ) -> None:
        places: dict[SpanGroup, list[tuple[Trace, int]]] = {}
        for trace in self.traces.values():
            for index in range(1, len(trace.held) if trace.first <= before else 0, 2):
                if trace.held[index].ref in refs:
                    places.setdefault(trace.held[index], []).append((trace, index))
        for group, found in places.items():
            # A copy, since spans of the group that have been released keep the old ref.
            moved = structs.replace(group, ref=move(group, [t.held[n - 1] for t, n in found]))
            for trace, index in found:
                trace.held[index] = moved


def _to_be_marked(decisions: Decisions) -> set[bytes]:
    ids = (i for finding in decisions.pending for i in (finding.span_id, finding.run_span_id))
    return {bytes.fromhex(span_id) for span_id in ids if span_id}
