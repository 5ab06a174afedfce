"""Chooses what to send next, and acts on the downstream's answer. Nothing here awaits."""

import logging
import math
from collections import defaultdict
from typing import Final

from google.protobuf.message import DecodeError

from spanguard.export.batch_size import BatchSize
from spanguard.export.outbox import Outbox
from spanguard.export.outcome import Answer, Outcome
from spanguard.export.queue import Batch, ExportQueue, Part
from spanguard.otlp.signals import TRACES, Signal

# A downstream that rejects this many requests in a row is itself at fault, and is tried slowly.
_MAX_REJECTIONS: Final = 128
# If it passes where an item has just failed, the address and the credentials are not the cause.
_EMPTY_REQUEST: Final = Part(b"", 0)
# Nobody here can renew a sender's own credential, so its data waits only this long for it.
_CREDENTIAL_PATIENCE: Final = 300.0
_log = logging.getLogger(__name__)


class Delivery:
    def __init__(self, outbox: Outbox, concurrency: int) -> None:
        self.outbox = outbox
        self.sizes: defaultdict[Signal, BatchSize] = defaultdict(BatchSize)
        self._concurrency = concurrency
        self._said_unsupported: set[Signal] = set()
        self._set_aside = 0
        self._lacks_traces = False
        self._delivered_at = -math.inf

    def take(self, queue: ExportQueue, now: float) -> Batch | None:
        """Return a batch whose `body` may be sent now. A failing queue sends one at a time."""
        most = 1 if queue.failures or queue.ordered else self._concurrency
        if now < queue.retry_at or queue.in_flight >= most:
            return None
        batch = self.outbox.next_batch(queue, now)
        if batch is None:
            return None
        while len(batch.body) > self.sizes[queue.signal].limit and batch.parts[0].items > 1:
            if not self._halve(batch):
                self._go_on(batch, Outcome(Answer.REJECTED), now)
                return None
        queue.in_flight += 1
        return batch

    def complete(self, batch: Batch, outcome: Outcome, now: float) -> None:
        queue, answer = batch.queue, outcome.answer
        queue.in_flight -= 1
        self.outbox.counts[f"attempts/{answer.value}"] += 1
        if outcome.try_smaller or answer is Answer.TOO_LARGE:
            self.sizes[queue.signal].shrink(len(batch.body), for_good=answer is Answer.TOO_LARGE)
        self._note_support(queue, outcome)
        if batch.parts[0] is _EMPTY_REQUEST:
            batch.parts.popleft()
            if answer is Answer.DELIVERED:
                queue.isolation.passed(batch.row_id, empty=True)
            self._go_on(batch, Outcome(Answer.BLOCKED, "it keeps failing while others pass"), now)
        elif answer is Answer.DELIVERED:
            self._delivered(batch, outcome, now)
        elif answer is Answer.REJECTED or answer is Answer.TOO_LARGE:
            self._rejected(batch, outcome, now)
        elif (answer is Answer.FAULT or answer is Answer.BLOCKED) and not outcome.retry_after:
            self._suspect(batch, outcome, now)
        elif outcome.unauthenticated and self._credential_is_void(queue, now):
            self._give_up(
                queue, batch.parts.popleft(), f"{outcome.status} for its sender's credential"
            )
            self._go_on(batch, outcome, now)
        else:
            self._retry_later(batch, outcome, now)

    def _delivered(self, batch: Batch, outcome: Outcome, now: float) -> None:
        queue, part = batch.queue, batch.parts.popleft()
        if queue.failures:
            _log.info("the downstream takes %s again", queue)
        queue.failures = queue.rejections = 0
        self._delivered_at = now
        self._said_unsupported.discard(queue.signal)
        # In an ordered queue, later items have joined those that failed before.
        queue.isolation.passed(0 if queue.ordered and part.offset else batch.row_id, empty=False)
        self.sizes[queue.signal].passed(len(part.body))
        refused = min(outcome.refused_items, part.items)
        self.outbox.count(queue, "forwarded", part.items - refused)
        self.outbox.count(queue, "dropped/partial_success", refused)
        self._go_on(batch, outcome, now)

    def _rejected(self, batch: Batch, outcome: Outcome, now: float) -> None:
        queue = batch.queue
        queue.rejections += 1
        too_many = queue.rejections > _MAX_REJECTIONS
        # Where order is kept, a batch that is all rejected must not hold up the rest for good.
        if batch.parts[0].items == 1 or (too_many and queue.ordered):
            self._give_up(queue, batch.parts.popleft(), outcome.status)
        elif too_many:
            self._retry_later(batch, outcome, now)
            return
        else:
            self._halve(batch)
        if too_many:
            self._back_off(queue, outcome, now)
        self._go_on(batch, outcome, now)

    def _suspect(self, batch: Batch, outcome: Outcome, now: float) -> None:
        queue, blocked = batch.queue, outcome.answer is Answer.BLOCKED
        # An overloaded server answers 500 too, so it gets a pause before more requests.
        patient = not blocked and batch.row_id not in queue.isolation and queue.failures < 2
        self.outbox.save(batch)
        if not queue.isolation.failed(batch.row_id, queue.in_flight, now) or patient:
            self._retry_later(batch, outcome, now)
            return
        if batch.parts[0].items > 1:
            self._halve(batch)
        else:
            batch.failed.append(batch.parts.popleft())
            # Offenders come in runs. The last part is the largest, and the furthest away.
            batch.parts.rotate(queue.isolation.stuck)
            # A server whose database is down may still take an empty request, so not after a 500.
            if blocked and queue.isolation.others_pass(batch.row_id):
                if queue.isolation.stuck or not batch.parts:
                    batch.parts.appendleft(_EMPTY_REQUEST)
        self._go_on(batch, outcome, now)

    def _go_on(self, batch: Batch, outcome: Outcome, now: float) -> None:
        """Queue a batch's next part or, if each has had its answer, decide on those that failed."""
        queue, row = batch.queue, batch.row_id
        if not batch.parts and batch.failed:
            struck = queue.isolation.strike(row)
            if queue.isolation.convicts(row):
                while batch.failed:
                    self._give_up(queue, batch.failed.pop(0), outcome.status)
            elif struck and outcome.answer is Answer.BLOCKED:
                batch.parts.extend(batch.failed)
                batch.failed.clear()
            else:
                self._retry_later(batch, outcome, now)
                return
        if batch.parts:
            self.outbox.save(batch)
            queue.started.append(batch)
        else:
            queue.isolation.forget(row, delivered=outcome.answer is Answer.DELIVERED)
            self.outbox.finish(batch)

    def _halve(self, batch: Batch) -> bool:
        try:
            batch.halve()
        except DecodeError:
            self.outbox.set_aside(batch.queue, batch.parts.popleft(), "damaged")
            return False
        return True

    def _give_up(self, queue: ExportQueue, part: Part, status: str) -> None:
        self.outbox.set_aside(queue, part, "rejected")
        self._set_aside += 1
        if self._set_aside & (self._set_aside - 1) == 0:
            _log.warning(
                "the downstream rejects one of %s (%s); it is set aside for `spanguard resend`",
                *(queue, status),
            )

    def _retry_later(self, batch: Batch, outcome: Outcome, now: float) -> None:
        self.outbox.park(batch)
        self._back_off(batch.queue, outcome, now)

    def _back_off(self, queue: ExportQueue, outcome: Outcome, now: float) -> None:
        new = queue.back_off(outcome.retry_after, now)
        if new and queue.failures % 30 == 1 and not queue.unsupported:
            _log.warning(
                "the downstream does not take %s (%s); they are kept and sent again",
                *(queue, outcome.status or "some keep failing"),
            )

    def _credential_is_void(self, queue: ExportQueue, now: float) -> bool:
        long_refused = queue.failures > 0 and now > queue.failing_since + _CREDENTIAL_PATIENCE
        others_pass = self._delivered_at > queue.failing_since
        return long_refused and others_pass and "authorization" in dict(queue.tenant.headers)

    def _note_support(self, queue: ExportQueue, outcome: Outcome) -> None:
        """A downstream that has no endpoint for traces either is being redeployed, or misnamed."""
        missing = outcome.answer is Answer.UNSUPPORTED
        if queue.signal is TRACES:
            self._lacks_traces = missing
            for other in self.outbox.queues.values() if missing else ():
                other.unsupported = False
            return
        queue.unsupported = missing and not self._lacks_traces
        if queue.unsupported and queue.signal not in self._said_unsupported:
            self._said_unsupported.add(queue.signal)
            _log.warning(
                "the downstream has no endpoint for %(signal)s (%(status)s). The latest are set "
                "aside and tried again every few minutes; traces are not affected. Give them a "
                "destination with --forward-%(signal)s, or discard them with --forward-signals",
                {"signal": queue.signal.name, "status": outcome.status},
            )
