"""The detector's interface. `serve`, `check` and the SDK all drive it, and nothing else."""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from hashlib import blake2b
from typing import Any, Final, NamedTuple

import msgspec

from spanguard.checks.index_keys import INSTRUMENTED
from spanguard.detector import batch, known
from spanguard.detector.evaluator import Evaluator
from spanguard.detector.events import Decisions, Events, SpanGroup
from spanguard.detector.fleet.member import Member
from spanguard.detector.fleet.messages import SyncReply, SyncRequest
from spanguard.detector.gaps import Gap
from spanguard.detector.history import Subject, Versions
from spanguard.detector.index import GENAI_SPANS, Baseline
from spanguard.detector.seen import SeenTraceFilter, Slots
from spanguard.detector.state import TraceState
from spanguard.detector.state_store import Pages, StatePage
from spanguard.detector.subscriptions import Subscription
from spanguard.detector.window import Waits, Window
from spanguard.dialects.described import dialects_of
from spanguard.dialects.logs import evidence_in
from spanguard.dialects.reader import end_of, reader_for
from spanguard.model.policy import Policy
from spanguard.model.rules import Rule
from spanguard.otlp.tenants import Tenant
from spanguard.otlp.validation import ScopeSpans

# The version of what is remembered about traces in flight. It follows any change of their fields
# by itself; raise the number when a field keeps its type and changes its meaning.
_FIELDS: Final = repr(msgspec.inspect.multi_type_info((TraceState, Subscription, Gap)))
LAYOUT: Final = b"2-" + blake2b(_FIELDS.encode(), digest_size=8).digest()
# The names of a snapshot's values. Baselines, services and history outlast a change of layout.
_LAYOUT, _GAPS, _KNOWN, _HISTORY = b"layout", b"gaps", b"known:", b"history1:"
# A baseline that is a few seconds old is as good, and is much larger than a counter.
_SAVE_BASELINES_EVERY: Final = 10.0
# Spans that ended longer ago than this are a replayed capture, not a service being switched over.
_LIVE_WITHIN: Final = 600
# An entry, a run's claim on it and the tool span's answer to that take a round each.
_ROUNDS: Final = 4
_encode: Final = msgspec.msgpack.Encoder().encode


class Snapshot(NamedTuple):
    """What has changed since the last one that was saved."""

    pages: list[StatePage]
    discarded: list[int]
    # None removes a value.
    values: dict[bytes, bytes | None]


class MemoryPages(dict[int, StatePage]):
    """For a driver without a disk."""

    def save(self, snapshot: Snapshot) -> None:
        self.update((page.number, page) for page in snapshot.pages)
        for number in snapshot.discarded:
            del self[number]

    def page_keys(self, number: int) -> bytes:
        return self[number].keys

    def page_content(self, number: int) -> bytes:
        return self[number].content


class Detector:
    """Spans and the time go in, and `take_events` gives what follows from them.

    `now` is the driver's own clock, in seconds, which should stand still while it is not running.
    """

    def __init__(
        self,
        policy: Policy,
        waits: Waits,
        now: float,
        wall_clock: Callable[[], float],
        pages: Pages | None = None,
        seen: Slots | None = None,
        *,
        from_start: bool = False,
    ) -> None:
        """`pages` reads back the pages of saved snapshots, and `seen` is a buffer of any size.

        `from_start` says that no sender can have sent spans elsewhere before.
        """
        self._evaluator = Evaluator(
            policy,
            waits.grace,
            waits.remember,
            MemoryPages() if pages is None else pages,
            SeenTraceFilter(seen or bytearray(1), waits.remember, now),
            lambda key: key in self._window.traces,
            lambda tenant: self._window.count_headless(tenant),
            wall_clock,
        )
        self._window: Window = Window(waits, self._evaluator)
        self._waits = waits
        self._described = dialects_of(policy.dialects)
        self._from_start = from_start
        self._wall_clock = wall_clock
        self._baselines_saved_at = now
        self._layout: bytes | None = None
        self.set_rules(policy.rules)

    # ---- In ----

    def add_spans(self, scopes: list[ScopeSpans], tenant: Tenant, ref: object, now: float) -> None:
        """`ref` comes back with the spans when they are released."""
        attribution, owners = self._evaluator.attribution, self.policy.owner_attributes
        for scope in scopes:
            reader = reader_for(scope, self._described, owners)
            if reader.dialects and not self._from_start:
                self._note_service(tenant.name, reader.origin.service, scope, now)
            if reader.dialects or reader.origin.process in attribution.last_heard:
                attribution.hear_from(reader.origin.process, end_of(scope.spans[-1]))
            self._window.admit(scope, SpanGroup(reader, tenant, ref, now), now)
        self._window.index_lone_tools(now)

    def _note_service(self, tenant: str, service: str, scope: ScopeSpans, now: float) -> None:
        """Spans leave a process as they end, so any before a service's first went elsewhere."""
        index = self._evaluator.index
        is_new = index.note_shown(tenant, service, GENAI_SPANS)
        if is_new and not index.has_shown(tenant, service, INSTRUMENTED):
            wall_time = int(self._wall_clock() * 1e9)
            first = min([wall_time, *map(end_of, scope.spans)])
            if first > wall_time - _LIVE_WITHIN * 10**9:
                signal = f"first_spans/{service}"
                self.note_gap(Gap("new_service", 0, first - 1, tenant, signal), now)

    def add_logs(self, body: bytes, tenant: Tenant, now: float) -> None:
        """Take the evidence in a valid logs request."""
        try:
            self._window.add_logs(evidence_in(body), tenant, now)
        except Exception as error:
            self._evaluator.count_failure(b"", error)

    def note_gap(self, gap: Gap, now: float, trace_ids: Iterable[bytes] = ()) -> None:
        """`trace_ids` are traces that have had spans which this detector will never get."""
        self._evaluator.gaps.add(gap, now)
        self._evaluator.seen.mark(trace_ids)

    def set_rules(self, rules: tuple[Rule, ...]) -> None:
        """Those whose end has passed are left out, now and at each `trim`."""
        rules = tuple(rule for rule in rules if rule.ends_at > self._wall_clock())
        if rules != self.policy.rules:
            self._evaluator.policy = msgspec.structs.replace(self.policy, rules=rules)

    # ---- Time ----

    @property
    def next_due(self) -> float:
        return self._window.next_due

    def advance(self, now: float) -> None:
        """Do some of what is due. Call again while `next_due` is not in the future."""
        self._window.step(now)

    def release(self, size: int, now: float) -> int:
        """Let the oldest spans leave early, until those held fit a size. Return how many left."""
        return self._window.shrink(size, now)

    def decide_now(self, now: float, open_parents: Collection[bytes]) -> None:
        """Stop waiting for absent spans, except in traces where one of these has a live child."""
        self._judge_everything(now)
        self._evaluator.wait_only_for = open_parents
        try:
            waiting = self._evaluator.subscriptions.take_due(now + self._waits.grace + 1)
            self._window.wake(waiting, now)
            self._judge_everything(now)
        finally:
            self._evaluator.wait_only_for = None

    def _judge_everything(self, now: float) -> None:
        for _ in range(_ROUNDS):
            self._evaluator.subscriptions.notify(now)
            self._window.wake(self._evaluator.subscriptions.take_due(now), now)
            self._window.shrink(-1, now)

    def finish(self, now: float) -> None:
        """Judge as if no span were ever to come again."""
        self._judge_everything(now)
        end = now + self._waits.remember + 2 * self._waits.max_hold + 1
        while self.next_due <= end:
            self.advance(now := max(now, self.next_due))

    def judge_all(
        self, traces: batch.CompleteTraces, *, explain: bool = False
    ) -> Iterator[tuple[bytes, Decisions]]:
        """Judge a finished input instead of a stream. Each trace is decided once."""
        return batch.judge_all(traces, self._evaluator.policy, self._evaluator.sources, explain)

    # ---- Out ----

    def take_events(self) -> Events:
        events, self._evaluator.events = self._evaluator.events, Events()
        return events

    def move_held(
        self,
        refs: Container[object],
        before: float,
        move: Callable[[SpanGroup, list[bytes]], object],
    ) -> None:
        """Hand over the held spans of some refs, all older than a time. `move` gives a new ref."""
        self._window.move_held(refs, before, move)

    @property
    def policy(self) -> Policy:
        return self._evaluator.policy

    @property
    def held_size(self) -> int:
        """An estimate of the memory that the held spans take."""
        return self._window.size

    @property
    def unsaved_size(self) -> int:
        return self._evaluator.store.unsaved_size

    def look_up(self, trace_id: bytes, tenant: str) -> known.KnownTrace | None:
        return known.look_up(self._window, trace_id + tenant.encode())

    def tenants_waiting(self) -> set[str]:
        return {suffix.decode() for suffix in {key[16:] for key in self._window.traces}}

    def gauges(self, now: float) -> dict[str, float]:
        window, evaluator = self._window, self._evaluator
        return {
            "window_spans": window.held_spans,
            "window_traces": len(window.traces),
            "oldest_held_span_age_seconds": now - window.oldest_arrival(now),
            "remembered_traces": evaluator.store.traces,
            "remember_horizon_seconds": evaluator.horizon(now),
        } | (evaluator.member.gauges(now) if evaluator.member else {})

    # ---- State ----

    def trim(self, now: float, memory: int | None, disk: int) -> None:
        """Forget what is too old or does not fit. Without `memory`, give up half of it."""
        memory = self._evaluator.memory // 2 if memory is None else memory
        self.set_rules(self.policy.rules)
        self._evaluator.trim(now, self._wall_clock(), memory, disk)

    def snapshot(self, now: float, *, complete: bool = False) -> Snapshot:
        """Held spans are left out: after a restart the driver adds them again."""
        evaluator, index = self._evaluator, self._evaluator.index
        self._window.save()
        values: dict[bytes, bytes | None] = {} if self._layout == LAYOUT else {_LAYOUT: LAYOUT}
        if evaluator.gaps.changed:
            values[_GAPS] = _encode(evaluator.gaps.all())
        if complete or now >= self._baselines_saved_at + _SAVE_BASELINES_EVERY:
            self._baselines_saved_at = now
            for key in index.unsaved:
                samples = list(index.baselines[key].samples) if key in index.baselines else None
                known = samples is not None or key in index.services
                values[_KNOWN + key] = _encode(samples) if known else None
            history = evaluator.attribution.history
            for subject in history.unsaved:
                versions = history.subjects.get(subject)
                values[_HISTORY + _encode(subject)] = _encode(versions) if versions else None
        return Snapshot(evaluator.store.new_pages(now), list(evaluator.store.discarded), values)

    def saved(self, snapshot: Snapshot) -> None:
        """Call this once a snapshot is stored, before anything else."""
        self._evaluator.store.saved(snapshot.pages)
        self._evaluator.index.unsaved -= {key.removeprefix(_KNOWN) for key in snapshot.values}
        if any(key.startswith(_HISTORY) for key in snapshot.values):
            self._evaluator.attribution.history.unsaved.clear()
        self._evaluator.gaps.changed, self._layout = False, LAYOUT

    def restore(
        self, values: Mapping[bytes, bytes], pages: Iterable[tuple[StatePage, int]], now: float
    ) -> None:
        """Resume from the saved values and pages; see `TraceStateStore.restore`."""
        evaluator, index = self._evaluator, self._evaluator.index
        for name, value in values.items():
            if (key := name.removeprefix(_KNOWN)) != name:
                if (samples := msgspec.msgpack.decode(value, type=list[int] | None)) is None:
                    index.services[key] = None
                else:
                    index.baselines[key] = Baseline(samples)
            elif (key := name.removeprefix(_HISTORY)) != name:
                subject: Subject = msgspec.msgpack.decode(key, type=Subject)
                versions = msgspec.msgpack.decode(value, type=Versions)
                evaluator.attribution.history.subjects[subject] = versions
        self._layout = values.get(_LAYOUT)
        readable = self._layout == LAYOUT
        gaps: Any = (
            readable and _GAPS in values and msgspec.msgpack.decode(values[_GAPS], type=list[Gap])
        )
        evaluator.gaps.restore(gaps or [], now)
        evaluator.store.restore(pages, readable=readable)
        if not readable:
            self.note_gap(Gap("state_lost", 0, int(self._wall_clock() * 1e9)), now)

    # ---- In a fleet ----

    def join_fleet(self, replica: int, memory: int, now: float) -> None:
        """From now on a finding waits for the other replicas. `memory` bounds their entries."""
        self._evaluator.member = Member(self._window, replica, self._waits.grace, memory, now)

    def sync_request(self, now: float, *, stopping: bool = False) -> SyncRequest:
        """Return what the others should know. Call `apply_remote` before asking for another."""
        assert self._evaluator.member is not None
        return self._evaluator.member.request(now, stopping=stopping)

    def apply_remote(self, request: SyncRequest, reply: SyncReply | None, now: float) -> bool:
        """`reply` is None if the exchange failed. Return whether the next one is urgent."""
        assert self._evaluator.member is not None
        return self._evaluator.member.receive(request, reply, now)
