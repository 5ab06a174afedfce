"""Judges a trace's state, decides what is new, and remembers the state between judgements."""

import logging
import math
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Final, NamedTuple

from spanguard.checks import index_keys
from spanguard.checks.context import Report
from spanguard.checks.judge import judge
from spanguard.detector import archive
from spanguard.detector.attribution import Attribution
from spanguard.detector.decisions import decide
from spanguard.detector.events import Decisions, Events
from spanguard.detector.gaps import Gap, IngestGaps
from spanguard.detector.index import CrossTraceIndex, scoped
from spanguard.detector.lookups import Answer, Sources, TraceLookups
from spanguard.detector.partial_traces import PartialTraces
from spanguard.detector.seen import SeenTraceFilter
from spanguard.detector.state import TraceState, tenant_in, trace_key
from spanguard.detector.state_store import KEY_WEIGHT, Pages, TraceStateStore
from spanguard.detector.subscriptions import Subscription, Subscriptions
from spanguard.model.findings import Verdict
from spanguard.model.policy import Policy
from spanguard.model.spans import AGENT, OTHER

if TYPE_CHECKING:
    from spanguard.detector.fleet.member import Member

# In one trace's state, which for a long trace is its undecided runs.
MAX_SPANS: Final = 20_000
_log = logging.getLogger(__name__)


class _Judgement(NamedTuple):
    report: Report
    # All that it depends on.
    grounds: tuple[object, ...]
    answers: list[Answer]


class Evaluator:
    def __init__(
        self,
        policy: Policy,
        grace: float,
        remember: float,
        pages: Pages,
        seen: SeenTraceFilter,
        in_window: Callable[[bytes], bool],
        unjudged: Callable[[str], int],
        wall_clock: Callable[[], float],
    ) -> None:
        self.policy = policy
        self.events = Events()
        self.seen = seen
        self.gaps = IngestGaps(grace, remember)
        self.index = CrossTraceIndex()
        self.attribution = Attribution(PartialTraces(unjudged))
        self.subscriptions = Subscriptions(self.index, self.gaps)
        self.store = store = TraceStateStore(pages, self.subscriptions)
        self.member: Member | None = None
        # For traces in the window that wait for a span. If none comes, the judgement may stand.
        self.waiting: dict[bytes, _Judgement] = {}
        # While this is set, absences are not waited on, except in traces with one of these spans.
        self.wait_only_for: Collection[bytes] | None = None
        self.sources = Sources(
            self.index,
            self.gaps,
            lambda key: in_window(key) or key in store.index or seen.surely_has(key),
            remember * 1e9,
            (remember + seen.lasts) * 1e9,
            4 * grace,
        )
        self._wall_clock = wall_clock
        self._grace = grace
        self._remember = remember
        self._failures = 0
        self._forgot_early_at = -math.inf

    def recall(self, key: bytes, now: float) -> TraceState:
        """Return a trace's state, which is a new one if it is not remembered."""
        if key not in self.store.index:
            return TraceState(now, now, now, key in self.seen)
        if (state := self.store.get(key)) is None:
            self.gaps.add_to_trace(state := TraceState(now, now, now, True), "state_lost")
        return state

    def evaluate(
        self, key: bytes, state: TraceState, held: Collection[bytes], now: float
    ) -> tuple[Report, Decisions]:
        """`held` are the ids of the trace's spans that have not left."""
        try:
            report, decisions = self._evaluate(key, state, held, now)
        except Exception as error:
            self.count_failure(key, error)
            report, decisions = Report(), _failed(state, tenant_in(key))
        self.events.decisions.append(decisions)
        if len(state.spans) > MAX_SPANS:
            self.gaps.add_to_trace(state, "too_large", state.drop_older_half())
        return report, decisions

    def _evaluate(
        self, key: bytes, state: TraceState, held: Collection[bytes], now: float
    ) -> tuple[Report, Decisions]:
        tenant, member = key[16:].decode(), self.member
        loaded = archive.load_related(self.store, key, state) if state.archived else ()
        # A span whose parent was archived that long ago is not missing it.
        state.seen_before |= state.archived > 0 and state.last > state.first + self._remember
        final = now >= state.last + self._remember
        self.gaps.apply(tenant, state)
        lookups = TraceLookups(self.sources, key[:16], tenant, state)
        lookups.now = now
        if member is not None:
            lookups.incomplete_reason = member.incomplete_reason(
                key, state, lookups, now, final=final
            )
        grounds = state.last, len(state.spans), len(state.logs), final, self.policy
        earlier = self.waiting.pop(key, None)
        if earlier and earlier.grounds == grounds and lookups.still_gives(earlier.answers):
            report = earlier.report
        else:
            lookups.answers, lookups.keys, lookups.cause = [], [], ""
            report = judge(state.spans, state.logs.values(), self.policy, lookups, final=final)
        answers = lookups.answers.copy() if report.findings else []
        if state.pending_findings:
            resumed_at, waits = self.gaps.resumed_at, state.pending_findings.items()
            state.pending_findings = {name: max(since, resumed_at) for name, since in waits}
        hurry = self.wait_only_for is not None and state.spans.keys().isdisjoint(self.wait_only_for)
        grace = 0 if final or hurry else self._grace
        if member is None:
            decisions = decide(state, report, lookups, self.policy, now, grace)
            if decisions.pending and held and not state.archived:
                self.waiting[key] = _Judgement(report, grounds, answers)
        else:
            decisions = member.decide(key, state, report, lookups, now, grace)
        state.judged = now
        if decisions.raised or decisions.resolved:
            decisions.spans = dict(state.spans)
        self.index.learn(tenant, report.shown, decisions.verdicts)
        if not state.surveyed:
            self.attribution.partial_traces.note(state, report, lookups, now)
        self.attribution.learn(tenant, report, decisions)
        if decisions.raised:
            self.attribution.attribute(tenant, report, decisions, now)
            for finding in decisions.raised:
                finding.raised_at = self._wall_clock()
        if self.subscriptions.by_key:
            # A run that links here has been waiting to see whether this trace would come.
            if (
                arrival := scoped(tenant, index_keys.in_trace(key[:16]))
            ) in self.subscriptions.by_key:
                if key not in self.store.index and key not in self.subscriptions.by_trace:
                    self.index.changed_keys.add(arrival)
        due = decisions.next_due
        if report.unfinished:
            due = min(due, state.last + self._remember, lookups.overdue_at)
        elif not report.whole:
            self.seen.mark([key])
        if not state.archived and len(report.verdicts) < archive.MIN_RUNS:
            self._subscribe(key, state, report, lookups, due, now)
            return report, decisions
        self.waiting.pop(key, None)
        changed, self.index.changed_keys = self.index.changed_keys, set()
        self._subscribe(key, state, report, lookups, due, now)
        for record_key in loaded:
            self.subscriptions.set(record_key, None)
        if not state.split:
            parts = archive.decided_parts(state, report, decisions.pending, set(held))
            self._archive(key, state, parts, lookups, due, now)
        # A trace's records must not wake each other in turn as they are loaded and stored.
        self.subscriptions.notify(now, except_trace=key)
        self.index.changed_keys = changed
        return report, decisions

    def _subscribe(
        self,
        key: bytes,
        state: TraceState,
        report: Report,
        lookups: TraceLookups,
        due: float,
        now: float,
    ) -> None:
        new = None
        if report.entries or lookups.keys or due != math.inf:
            services = {span.origin.service for span in state.spans.values()}
            service = services.pop() if len(services) == 1 else ""
            keys = list(set(lookups.keys))
            new = Subscription(report.entries, keys, due, now, service, state.latest_end())
        if self.member is not None:
            self.member.remote.note(key, report.entries, lookups.keys)
        self.subscriptions.set(key, new)

    def _archive(
        self,
        key: bytes,
        state: TraceState,
        parts: list[list[bytes]],
        lookups: TraceLookups,
        due: float,
        now: float,
    ) -> None:
        """Each record takes its share of the subscription along, found by judging it alone."""
        whole = self.subscriptions.by_trace.get(key)
        shared = whole is not None and parts and (whole.entries or whole.keys)

        def subscribe(own_key: bytes, own: TraceState, above: archive.Spans, due: float) -> None:
            asked = TraceLookups(self.sources, key[:16], lookups.tenant, own)
            report = judge(above | own.spans, own.logs.values(), self.policy, asked, final=False)
            if own is state and self.member is not None and whole is not None:
                self.member.keep(whole, report, asked)
            self._subscribe(own_key, own, report, asked, due, now)

        for record_key, record, above in archive.move_out(self.store, key, state, parts):
            if shared:
                subscribe(record_key, record, above, math.inf)
            self.remember(record_key, record, whole=True)
        if shared:
            subscribe(key, state, {}, due)

    def count_failure(self, key: bytes, error: Exception) -> None:
        """Log where a check failed. The exception's text is left out: it may quote a prompt."""
        self.events.failures += 1
        self._failures += 1
        if self._failures & (self._failures - 1) == 0:
            frame = error.__traceback__
            while frame and frame.tb_next:
                frame = frame.tb_next
            where = f"{frame.tb_frame.f_code.co_filename}:{frame.tb_lineno}" if frame else ""
            _log.error(
                "a check failed on trace %s, which leaves unmarked: %s at %s (%d so far)",
                *(key[:16].hex(), type(error).__name__, where, self._failures),
            )

    def remember(self, key: bytes, state: TraceState, *, whole: bool) -> None:
        """Unless the trace is whole, its messages may yet be needed, so they are read now."""
        latest = 0
        for span in state.spans.values():
            if span.end > latest:
                latest = span.end
            if span.reader is None:
                continue
            if whole:
                span.reader, span.unread = None, True
                continue
            try:
                span.read()
            except Exception as error:
                span.unread = True
                self.count_failure(key, error)
        self.store.put(key, state, latest)

    @property
    def memory(self) -> int:
        return len(self.store.index) * KEY_WEIGHT + self.subscriptions.size

    def trim(self, now: float, wall_time: float, memory: int, disk: int) -> None:
        """Forget what is too old, and then the oldest of what does not fit."""
        store = self.store
        self.seen.age(now)
        self.gaps.expire(now)
        self.attribution.partial_traces.forget(now)
        # Last judgements come first, since they need what is about to be forgotten.
        before = min(now, self.subscriptions.next_due) - self._remember - 1
        self.subscriptions.trim(before, memory // 2, now)
        while (oldest := store.oldest) is not None:
            if oldest < before:
                store.forget_oldest()
            elif self.memory <= memory and store.disk_size <= disk:
                break
            else:
                self._forgot_early(*store.forget_oldest(), now, wall_time)
        if store.unsaved_size > memory:
            self._forgot_early(*store.forget_unsaved(), now, wall_time)

    def _forgot_early(self, keys: list[bytes], latest: int, now: float, wall_time: float) -> None:
        self._forgot_early_at = now
        self.seen.mark(traces := set(map(trace_key, keys)))
        # One sender's wrong clock must not put runs that are yet to start in a gap.
        latest = min(latest, int(wall_time * 1e9))
        for tenant in set(map(tenant_in, traces)):
            self.gaps.add(Gap("forgotten", 0, latest, tenant, "state"), now)

    def horizon(self, now: float) -> float:
        """How far back traces are remembered."""
        if now > self._forgot_early_at + self._remember:
            return self._remember
        return min(self._remember, now - (now if self.store.oldest is None else self.store.oldest))


def _failed(state: TraceState, tenant: str) -> Decisions:
    genai = [span for span in state.spans.values() if span.role != OTHER]
    runs = [span for span in genai if span.role == AGENT] or genai[:1]
    fresh = [span for span in runs if span.id not in state.counted]
    state.counted |= {span.id: (span.label, "inconclusive", "check_failed") for span in fresh}
    verdicts = [Verdict(s, s.origin.service, s.label, "check_failed") for s in fresh]
    return Decisions(verdicts, tenant=tenant)
