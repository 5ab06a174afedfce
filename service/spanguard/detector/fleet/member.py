"""One replica's part in the fleet.

- Index entries travel through the database to whoever subscribes to their keys, so the checks join
  across replicas as they do within one.
- A finding that is due is first asked about, in a message. It is raised once every other replica
  has answered that message, which a replica does only when it has shared all that it knew.
- Without those answers in time, the trace is judged as in an ingest gap, and its spans leave. The
  question stands, and the trace is judged again when the answers come.
- A trace of which another replica has a part is `split`, and absence in it proves nothing.
"""

import math
from collections import deque
from itertools import islice
from typing import Final

from msgspec import Struct

from spanguard.checks import index_keys
from spanguard.checks.context import Report
from spanguard.checks.index_keys import TracePart
from spanguard.detector.decisions import decide
from spanguard.detector.events import Decisions
from spanguard.detector.fleet import splits
from spanguard.detector.fleet.messages import SyncMessage, SyncReply, SyncRequest
from spanguard.detector.fleet.remote_index import ANSWERS, RemoteIndex
from spanguard.detector.gaps import Gap
from spanguard.detector.lookups import TraceLookups
from spanguard.detector.state import TraceState
from spanguard.detector.subscriptions import Subscription
from spanguard.detector.window import Window
from spanguard.model.kinds import PARENT_MISSING
from spanguard.model.spans import TOOL

# How long past its grace a finding waits for answers, and with it the spans that it would mark.
ANSWER_TIMEOUT: Final = 5.0
# Changed keys are acted on within half a second, and what comes of them belongs to the answer.
_ACK_DELAY: Final = 0.7
# After an outage, replicas that the database has never seen get this long to join.
_REJOIN: Final = 3.0
# gRPC waits longer to reconnect the longer a replica was away, up to this.
_MAX_BACKOFF: Final = 120.0
_SWEEP_EVERY: Final = 10.0
# How many traces one round judges early, wakes or asks about, which bounds how long intake waits.
_STEP: Final = 1000
_MAX_PER_MESSAGE: Final = 20_000


class _Question(Struct, gc=False):
    asked_at: float
    # The message that carried it.
    number: float = math.inf
    # Whether the trace has been judged without the answers.
    overdue: bool = False


class Member:
    def __init__(self, window: Window, replica: int, grace: float, memory: int, now: float) -> None:
        self._window = window
        self._evaluator = evaluator = window.evaluator
        self._replica = replica
        self._grace = grace
        self.remote = RemoteIndex(evaluator.index, evaluator.subscriptions, memory)
        # In the order of asking.
        self._questions: dict[bytes, _Question] = {}
        self._sent: list[_Question] = []
        # Traces that are about to be judged: those with their answers, and those found split.
        self._cleared: dict[bytes, float] = {}
        self._split: set[bytes] = set()
        self._seen: set[bytes] = set()
        self._message = SyncMessage()
        self._previewed: dict[bytes, tuple[float, float]] = {}
        self._cursor: int | None = None
        self._answered = 0
        # When each message that has been read counts as answered.
        self._pending_acks: deque[tuple[float, int]] = deque()
        self._latest = SyncReply(0, 0)
        self._failing = self._caught_up = self._ack_needed = False
        self._swept_at = now
        self._gaps_shared_through = 0.0
        # After a restart, senders have yet to deliver what they held back.
        resumed_at = evaluator.gaps.resumed_at
        self._ready_at = resumed_at + grace if resumed_at > now else now
        self._counts = dict.fromkeys(("posts", "split_traces", "unanswered_traces"), 0)
        for key, subscription in evaluator.subscriptions.by_trace.items():
            if ANSWERS in subscription.keys:
                self._questions[key] = _Question(now, overdue=True)

    # ---- Judging ----

    def incomplete_reason(
        self, key: bytes, state: TraceState, lookups: TraceLookups, now: float, *, final: bool
    ) -> str:
        if key in self._seen:
            self._seen.remove(key)
            state.seen_before = True
        parts = lookups.entries(index_keys.parts_of(lookups.trace_id), subscribe=False)
        if not state.split and (key in self._split or set(parts) - {TracePart(self._replica)}):
            state.split = not splits.is_backfill(state)
            self._counts["split_traces"] += state.split
        self._split.discard(key)
        if state.split:
            self._questions.pop(key, None)
            return "split"
        if state.raised and self.remote.subscribes_to_any(key, self.remote.stale):
            # Its findings may rest on other replicas' entries, which no restart keeps.
            self._questions.setdefault(key, _Question(now)).overdue = True
        question = self._questions.get(key)
        if question is not None and (question.overdue or now >= self._deadline(question)):
            self._counts["unanswered_traces"] += not question.overdue
            question.overdue = True
            return "hop_trouble"
        # The rest of a trace that has stayed unfinished may have gone with a replica.
        unknown = final and self._latest.gone
        return (
            "hop_trouble"
            if unknown or self.remote.subscribes_to_any(key, self.remote.too_large)
            else ""
        )

    def decide(
        self,
        key: bytes,
        state: TraceState,
        report: Report,
        lookups: TraceLookups,
        now: float,
        grace: float,
    ) -> Decisions:
        cleared = self._cleared.pop(key, -math.inf)
        if not report.whole and splits.is_backfill(state):
            report.entries, report.unfinished = [], False
            return Decisions([])
        splits.extend(state, report, lookups, self._replica)
        if not self.remote.subscribe(key, lookups.keys):
            cleared = -math.inf
        if lookups.incomplete_reason:
            # What has waited its time as one kind of finding does not wait again as another.
            waited = any(since + grace <= now for since in state.pending_findings.values())
            grace, cleared = 0 if waited else grace, math.inf
        decisions = decide(state, report, lookups, self._evaluator.policy, now, grace, cleared)
        question = self._questions.get(key)
        if question is not None and question.overdue:
            lookups.keys.append(ANSWERS)
            if decisions.raised:
                del self._questions[key]
                self._questions[key] = _Question(now, overdue=True)
        elif decisions.next_due <= now:
            question = self._questions.setdefault(key, _Question(now))
            decisions.next_due = max(now, self._deadline(question))
        elif not decisions.pending:
            self._questions.pop(key, None)
        if not state.split and (report.unfinished or decisions.pending):
            self._look_for_parts(key, state, report, decisions)
        return decisions

    def keep(self, before: Subscription, report: Report, lookups: TraceLookups) -> None:
        """Carry the fleet's part of a subscription over, when runs have been archived."""
        own = ANSWERS, index_keys.parts_of(lookups.trace_id), index_keys.in_trace(lookups.trace_id)
        lookups.keys += [key for key in own if key in before.keys]
        report.entries += [keyed for keyed in before.entries if isinstance(keyed[1], TracePart)]

    def _look_for_parts(
        self, key: bytes, state: TraceState, report: Report, decisions: Decisions
    ) -> None:
        if not report.whole:
            _add(self._message.asked, key)
        lacking = any(finding.kind == PARENT_MISSING.name for finding in decisions.pending)
        only_tools = not report.whole and {s.role for s in state.spans.values() if s.role} == {TOOL}
        if lacking and self._latest.gone:
            state.seen_before = True
        elif not state.seen_before and (lacking or only_tools):
            _add(self._message.sought, key)

    def _deadline(self, question: _Question) -> float:
        """While older questions go unanswered, a new one is not waited for either."""
        oldest = next(iter(self._questions.values()))
        return question.asked_at if self._failing else oldest.asked_at + ANSWER_TIMEOUT

    # ---- Rounds ----

    def request(self, now: float, *, stopping: bool) -> SyncRequest:
        remote, questions = self.remote, self._questions
        if now >= self._swept_at + _SWEEP_EVERY:
            self._sweep(now)
        previewed_all = stopping or self._preview(now)
        entries, wanted = remote.take_entries(), remote.wanted()
        message, self._message = self._message, SyncMessage()
        unsent = (key for key, question in questions.items() if question.number == math.inf)
        asked = [] if remote.unshared else list(islice(unsent, _STEP * 5))
        message.asked = list({*message.asked, *asked})
        self._sent = [questions[key] for key in asked]
        complete = not remote.unshared
        self._caught_up = previewed_all and complete and len(wanted) == len(remote.unread)
        gaps = self._evaluator.gaps.recent(now)
        fresh = [g for g in gaps if g.noted > self._gaps_shared_through and g.cause != "fleet"]
        message.refused += [(gap.tenant, gap.signal) for gap in fresh if gap.tenant is not None]
        self._gaps_shared_through = max([self._gaps_shared_through, *(g.noted for g in fresh)])
        # A replica that may have missed anybody's spans cannot confirm an absence.
        ready = now >= self._ready_at and all(gap.tenant is not None for gap in gaps)
        if self._caught_up and ready and not stopping:
            while self._pending_acks and self._pending_acks[0][0] <= now:
                self._answered = self._pending_acks.popleft()[1]
        return SyncRequest(
            self._cursor, self._answered, entries, message, wanted, remote.subscribed, complete
        )

    def _preview(self, now: float) -> bool:
        """Judge the traces that are held for long, so that their entries are shared in time."""
        lag, before, due = self._grace / 4, self._previewed, []
        self._previewed = {}
        for trace in self._window.traces.values():
            if (state := trace.state) is None or trace.first > now - lag:
                continue
            mark = self._previewed[trace.key] = before.get(trace.key, (-math.inf, -math.inf))
            # One that has a root is judged anyway, unless it keeps growing.
            waiting = trace.rooted and trace.first > now - 2 * lag
            changed = state.last > mark[0] and state.last >= state.judged
            if changed and not waiting and now >= max(mark[1] + lag, trace.rest_until):
                due.append((trace, state.last))
        for trace, last in due[:_STEP]:
            self._previewed[trace.key] = last, now
            self._window.preview(trace, now)
        return len(due) <= _STEP

    def _sweep(self, now: float) -> None:
        self._swept_at = now
        self.remote.sweep()
        live = self._evaluator.subscriptions.by_trace
        self._questions = {key: q for key, q in self._questions.items() if key in live}
        self._cleared = {key: at for key, at in self._cleared.items() if key in live}
        self._split = set(filter(self._knows, self._split))
        self._seen = set(filter(self._knows, self._seen))

    def _knows(self, key: bytes) -> bool:
        trace = self._window.traces.get(key)
        return (trace is not None and trace.state is not None) or key in self._evaluator.store.index

    def _failed(self, sent: SyncRequest, now: float) -> None:
        self._failing = True
        self._ready_at = max(self._ready_at, now + _REJOIN)
        self.remote.unshared.update(dict.fromkeys(sent.entries, True))
        for name in ("asked", "sought", "seen", "refused"):
            items = {*getattr(sent.message, name), *getattr(self._message, name)}
            setattr(self._message, name, list(islice(items, _MAX_PER_MESSAGE)))

    def receive(self, sent: SyncRequest, reply: SyncReply | None, now: float) -> bool:
        if reply is None:
            self._failed(sent, now)
            return False
        self._counts["posts"] += sum(map(len, sent.entries.values()))
        for question in self._sent:
            question.number = reply.number
        self.remote.receive(reply)
        self._ready_at += min(reply.away, _MAX_BACKOFF)
        # The first reply names every timeout, and old ones matter only to questions from before.
        if reply.timed_out - self._latest.timed_out and (
            self._cursor is not None or self._questions
        ):
            self._evaluator.gaps.add(Gap("fleet"), now - self._grace / 2)
        if reply.needs_resync and self._cursor is not None:
            self.remote.resync()
            self._answered, self._caught_up = 0, False
            self._ready_at = max(self._ready_at, now + _REJOIN)
            self._pending_acks.clear()
            for question in self._questions.values():
                question.number = math.inf
        busy = self._answer(reply.messages, now) or bool(self._evaluator.index.changed_keys)
        self._ack_needed |= reply.cursor != self._cursor or reply.needs_resync
        if self._ack_needed and not reply.unread:
            self._schedule_ack(now + _ACK_DELAY * busy, reply.cursor)
        self._cursor, self._latest, self._failing = reply.cursor, reply, False
        behind = not (self._caught_up and reply.complete) or bool(reply.unread)
        if behind or now < self._ready_at:
            return behind
        return self._clear(min(reply.answered, default=reply.cursor), now)

    def _schedule_ack(self, when: float, cursor: int) -> None:
        """Those that are due are merged, so that a replica that cannot answer holds only a few."""
        acks, self._ack_needed = self._pending_acks, False
        while len(acks) > 1 and acks[1][0] <= when - _ACK_DELAY:
            acks.popleft()
        acks.append((when, cursor))

    def _answer(self, messages: list[SyncMessage], now: float) -> bool:
        """Return whether any trace has to be judged for it."""
        window, affected = self._window, set()
        for message in messages:
            affected.update(found := [*filter(self._knows, message.asked)])
            self._split.update(found)
            affected.update(found := [*filter(self._knows, message.seen)])
            self._seen.update(found)
            for key in message.sought:
                if key in window.traces or key in self._evaluator.seen:
                    _add(self._message.seen, key)
            for tenant, signal in message.refused:
                self._evaluator.gaps.add(Gap("fleet", tenant=tenant, signal=signal), now)
        for key in affected:
            if trace := window.traces.get(key):
                window.preview(trace, now)
        window.wake(affected, now)
        return bool(affected)

    def _clear(self, answered: int, now: float) -> bool:
        """Wake the traces whose question has its answers. Return whether there may be more."""
        done = (key for key, question in self._questions.items() if question.number <= answered)
        keys = list(islice(done, _STEP))
        for key in keys:
            self._cleared[key] = self._questions.pop(key).asked_at
        self._window.wake(keys, now)
        return len(keys) == _STEP

    def gauges(self, now: float) -> dict[str, float]:
        oldest = next((question.asked_at for question in self._questions.values()), now)
        return {
            "fleet_up": self._cursor is not None and not self._failing,
            "fleet_replicas": len(self._latest.answered) + 1,
            "fleet_backlog": len(self.remote.unshared) + len(self.remote.unread),
            "fleet_waiting_traces": len(self._questions),
            "fleet_oldest_wait_seconds": now - oldest,
        } | {f"fleet_{name}_total": count for name, count in self._counts.items()}


def _add(keys: list[bytes], key: bytes) -> None:
    if len(keys) < _MAX_PER_MESSAGE:
        keys.append(key)
