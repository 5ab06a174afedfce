"""The hop's window and examiner with nothing to forward and no disk. The caller gives the time."""

from collections.abc import Collection
from typing import Final

from spanguard.checks.policy import Policy
from spanguard.checks.report import Finding, Report
from spanguard.otlp.tenants import NO_TENANT
from spanguard.validate.traces import Traces
from spanguard.window.decisions import Decisions
from spanguard.window.dossier import Dossier
from spanguard.window.examiner import Examiner
from spanguard.window.footprints import Footprints
from spanguard.window.held import Receipt
from spanguard.window.shelf import Page
from spanguard.window.trouble import Trouble
from spanguard.window.window import Waits, Window

_REMEMBER: Final = 3600.0
_FOOTPRINTS: Final = 2**18
# A stray's post, a run's claim on it and the stray's answer to that take a round each.
_ROUNDS: Final = 4


class _Pages(dict[int, Page]):
    def page_keys(self, number: int) -> bytes:
        return self[number].keys

    def page_content(self, number: int) -> bytes:
        return self[number].content


class _Examiner(Examiner):
    """Can decide a trace's absences without the wait."""

    # Traces with an absence that is waited on, and those whose wait is to be cut short.
    waiting: set[bytes]
    hurried: Collection[bytes] = ()
    # Spans that have a child which is still open.
    open_below: Collection[bytes] = ()

    def examine(self, key: bytes, dossier: Dossier, now: float) -> tuple[Report, Decisions]:
        grace = self._grace
        if key in self.hurried and dossier.facts.keys().isdisjoint(self.open_below):
            self._grace = 0
        try:
            report, decisions = super().examine(key, dossier, now)
        finally:
            self._grace = grace
        (self.waiting.add if decisions.pending else self.waiting.discard)(key)
        return report, decisions


class Watch:
    """`found` collects each finding as it is raised."""

    def __init__(
        self, policy: Policy, settle: float, grace: float, memory: int, now: float
    ) -> None:
        self.found: list[Finding] = []
        self._memory = memory
        self._pages = _Pages()
        footprints = Footprints(bytearray(_FOOTPRINTS), _REMEMBER, now)
        self._examiner = _Examiner(
            policy, grace, _REMEMBER, self._pages, footprints, Trouble(), self._decided
        )
        self._examiner.waiting = set()
        # Nothing is marked here, so spans need be held no longer than it takes to judge them.
        self._waits = Waits(settle, grace, max(settle, grace), memory // 8)
        self._window = Window(self._waits, self._examiner, self._discard)

    def _decided(self, decisions: Decisions, dossier: Dossier) -> None:
        self.found += decisions.raised

    def _discard(self) -> None:
        for parcel in self._window.leaving:
            parcel.leaving.clear()
        self._window.leaving.clear()
        self._window.leaving_size = 0

    def add(self, request: Traces, now: float) -> None:
        self._window.admit(request.groups, NO_TENANT, Receipt(0, 0, 0, now), now)
        self._window.shrink(self._memory // 2, now)

    def missed(self, start: int, end: int, now: float) -> None:
        """Note that spans from between two timestamps went unseen."""
        self._examiner.trouble.add(start, end, now)

    def inherited(self, trace_ids: Collection[bytes], wall_time: float, now: float) -> None:
        """Note that another process has seen the spans so far, and will see these traces end."""
        self.missed(0, int(wall_time * 1e9), now)
        self._examiner.footprints.mark(trace_ids)

    def step(self, now: float, wall_time: float) -> None:
        """Judge what is due, and forget what does not fit."""
        window, examiner = self._window, self._examiner
        while window.next_due <= now:
            window.step(now)
        self._discard()
        shelf = examiner.shelf
        window.save()
        pages = shelf.new_pages(now)
        self._pages.update((page.number, page) for page, _ in pages)
        shelf.saved(pages)
        examiner.trim(now, wall_time, self._memory // 4, self._memory // 4)
        for number in shelf.discarded:
            del self._pages[number]
        shelf.discarded.clear()
        examiner.knowledge.unsaved.clear()
        examiner.waiting = {k for k in examiner.waiting if k in shelf.index or k in window.traces}

    def hurry(self, open_below: Collection[bytes], now: float) -> None:
        """Judge everything now, but wait on in a trace where a span outlives its parent."""
        examiner = self._examiner
        self._judge_all(now)
        examiner.hurried, examiner.open_below = examiner.waiting.copy(), open_below
        try:
            self._window.wake(examiner.hurried, now)
            self._judge_all(now)
        finally:
            examiner.hurried = examiner.open_below = ()

    def _judge_all(self, now: float) -> None:
        window, ties = self._window, self._examiner.ties
        for _ in range(_ROUNDS):
            ties.hasten(now)
            window.wake(ties.take_due(now, 2**63), now)
            window.shrink(0, now)

    def finish(self, now: float) -> None:
        """Judge as if no span were ever to come again."""
        window = self._window
        self._judge_all(now)
        end = now + _REMEMBER + 2 * self._waits.max_hold + 1
        while window.next_due <= end:
            now = max(now, window.next_due)
            window.step(now)
