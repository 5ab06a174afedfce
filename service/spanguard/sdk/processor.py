"""Runs the hop's checks on the spans that a framework makes, on a thread of its own."""

import logging
import os
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from typing import Final
from weakref import WeakMethod

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from spanguard.model.findings import Finding
from spanguard.model.policy import Policy
from spanguard.model.text import printable
from spanguard.sdk.capture import as_request, key_of
from spanguard.sdk.checker import InProcessChecker
from spanguard.sdk.spans import log
from spanguard.sdk.tools import is_async

_BATCH: Final = 128
_TICK: Final = 0.5
_MAX_OPEN: Final = 16_384
_MAX_REPORTED: Final = 4096
_MIN_MEMORY: Final = 2**16
_LEVELS: Final = {"error": logging.ERROR, "warning": logging.WARNING, "info": logging.INFO}


def log_finding(finding: Finding) -> None:
    log.log(
        _LEVELS[finding.severity],
        "%s: %s (trace %s, span %s)",
        *(finding.kind, printable(finding.message), finding.trace_id, finding.span_id),
    )


class SpanguardProcessor(SpanProcessor):
    """Reports each finding once, to `on_finding` or else to the logger `spanguard.sdk`.

    `settle` and `grace` are the hop's waits, in seconds. `memory_limit` is in bytes, and bounds
    the spans and summaries that are kept. Past it, or past `max_queue_size`, findings that rest on
    a span's absence are held back. It sees only this process's spans and no log records, so
    exempt the tools whose spans another process makes. A late span takes no finding back.
    """

    def __init__(
        self,
        on_finding: Callable[[Finding], object] | None = None,
        *,
        policy: Policy | None = None,
        settle: float = 2.0,
        grace: float = 30.0,
        memory_limit: int = 32 * 2**20,
        max_queue_size: int = 4096,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        for name, value, least in (
            ("settle", settle, 0),
            ("grace", grace, 0),
            ("memory_limit", memory_limit, _MIN_MEMORY),
            ("max_queue_size", max_queue_size, 1),
        ):
            if not least <= value < float("inf"):
                raise ValueError(f"{name} must be finite and at least {least}, not {value!r}")
        if is_async(on_finding) or not (on_finding is None or callable(on_finding)):
            raise TypeError("on_finding must be a plain function: it is called on a thread")
        self._on_finding = log_finding if on_finding is None else on_finding
        self._new_checker = partial(
            InProcessChecker, policy or Policy(), settle, grace, memory_limit
        )
        self._max_queue_size = max_queue_size
        self._clock = clock
        self._stopped = False
        self._start()
        if hasattr(os, "register_at_fork"):
            # A hook cannot be removed, so it must not keep the processor alive.
            weak = WeakMethod(self._forked)
            os.register_at_fork(after_in_child=lambda: (forked := weak()) and forked())

    def _start(self, inherited: set[bytes] | None = None) -> None:
        # How many spans were not judged, for want of room in the queue or through a fault.
        self.unseen = 0
        self._queue: deque[ReadableSpan] = deque()
        # The parent of each span that has started and not ended.
        self._open: dict[tuple[int, int], int] = {}
        self._missed: tuple[int, int] | None = None
        self._missed_lock = threading.RLock()
        self._reported: OrderedDict[str, None] = OrderedDict()
        self._checker = self._new_checker(self._clock())
        # Re-entrant, so that a callback may flush.
        self._lock = threading.RLock()
        self._wakeup = threading.Event()
        self._faults = 0
        if inherited is not None:
            self._checker.missed(0, time.time_ns(), self._clock(), inherited)
        threading.Thread(target=self._work, name="spanguard", daemon=True).start()

    def _forked(self) -> None:
        """Start afresh: the parent goes on judging its own spans, and may have held any lock."""
        self._start({trace_id.to_bytes(16) for trace_id, _ in self._open})

    # ---- On the application's threads ----

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        # Spans that are never ended would otherwise leak.
        if len(self._open) >= _MAX_OPEN:
            self._open.clear()
        self._open[key_of(span)] = span.parent.span_id if span.parent else 0

    def on_end(self, span: ReadableSpan) -> None:
        if len(self._queue) >= self._max_queue_size:
            self._miss([span])
        elif not self._stopped:
            self._queue.append(span)
            if len(self._queue) == min(self._max_queue_size, 4 * _BATCH):
                self._wakeup.set()
        self._open.pop(key_of(span), None)

    def _miss(self, spans: list[ReadableSpan]) -> None:
        times = [when for span in spans for when in (span.start_time, span.end_time) if when]
        with self._missed_lock:
            self.unseen += len(spans)
            times += self._missed or ()
            self._missed = min(times, default=0), max(times, default=0)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        """Judge the runs that have ended, without waiting for `settle` or `grace`."""
        # Before the queue is read, so that a span which ends meanwhile is in one or the other.
        parents = {parent.to_bytes(8) for parent in self._open.copy().values()}
        return self._process(
            lambda now: self._checker.detector.decide_now(now, parents), timeout_millis / 1000
        )

    def shutdown(self) -> None:
        if not self._stopped:
            self._stopped = True
            self._wakeup.set()
            self._process(self._checker.detector.finish, 30)

    # ---- Under the lock ----

    def _work(self) -> None:
        while not self._stopped:
            self._wakeup.wait(_TICK)
            self._wakeup.clear()
            with self._lock:
                if not self._stopped:
                    self._process(lambda now: None, 0)

    def _process(self, then: Callable[[float], None], timeout: float) -> bool:
        if not self._lock.acquire(timeout=min(max(0, timeout), threading.TIMEOUT_MAX)):
            return False
        try:
            now = self._clock()
            self._read_queue(now)
            then(now)
            self._report(self._checker.step(now))
        except Exception as fault:
            self._log_fault("judge", fault)
            return False
        finally:
            self._lock.release()
        return True

    def _read_queue(self, now: float) -> None:
        """Only what is queued now, so that a busy application cannot put judgement off."""
        queued = len(self._queue)
        for taken in range(0, queued, _BATCH):
            spans = [self._queue.popleft() for _ in range(min(_BATCH, queued - taken))]
            try:
                request = as_request(spans)
            except Exception as fault:
                self._log_fault("read", fault)
                self._miss(spans)
                continue
            self._note_missed(now)
            self._checker.add(request, now)
        self._note_missed(now)

    def _note_missed(self, now: float) -> None:
        with self._missed_lock:
            missed, self._missed = self._missed, None
        if missed is not None:
            self._checker.missed(*missed, now)

    def _report(self, found: list[Finding]) -> None:
        for finding in found:
            if finding.id in self._reported:
                continue
            self._reported[finding.id] = None
            if len(self._reported) > _MAX_REPORTED:
                self._reported.popitem(last=False)
            try:
                self._on_finding(finding)
            except KeyboardInterrupt:
                raise
            # `sys.exit` or `pytest.fail` would end the thread, and with it all later checks.
            except BaseException:
                log.exception("the callback for findings failed")

    def _log_fault(self, verb: str, fault: Exception) -> None:
        """The exception's text is left out: it may quote a prompt."""
        self._faults += 1
        # Logged at each power of two, so that a recurring fault does not flood the log.
        if self._faults & (self._faults - 1) == 0:
            kind = type(fault).__name__
            log.error("could not %s some spans: %s (%d so far)", verb, kind, self._faults)
