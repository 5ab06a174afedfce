"""Sends the outbox's batches, several at a time."""

import asyncio
import math
from collections.abc import Callable, Mapping
from typing import Final

from msgspec import Struct

from spanguard.export import tls
from spanguard.export.delivery import Delivery
from spanguard.export.endpoint import Endpoint
from spanguard.export.outcome import Answer, Outcome, Sender
from spanguard.export.queue import Batch
from spanguard.otlp.signals import Signal

_MAX_IN_FLIGHT: Final = 64
# A proxy that gives up on a slow upload may answer with any status.
_SLOW_FAILURE: Final = 2.0


def sender_for(endpoint: Endpoint) -> Sender:
    context = None
    if endpoint.tls:
        context = tls.context(
            server=False, ca=endpoint.ca, cert=endpoint.cert, key=endpoint.key, settings="--forward"
        )
    if endpoint.grpc:
        from spanguard.export.over_grpc import GrpcSender

        return GrpcSender(endpoint)
    from spanguard.export.over_http import HttpSender

    return HttpSender(endpoint, context)


class Dispatcher(Struct, eq=False):
    _delivery: Delivery
    _senders: Mapping[Signal, Sender]
    _memory: int
    _clock: Callable[[], float]
    _on_outcome: Callable[[], None]
    _sending: set[asyncio.Task[None]] = set()
    _size: int = 0

    @property
    def busy(self) -> bool:
        return bool(self._sending)

    def pump(self) -> float:
        """Start what may be sent now. Return when a queue's backoff next ends."""
        now, wake = self._clock(), math.inf
        # Queues with the least in flight go first, so that a slow tenant cannot take every slot.
        queues = self._delivery.outbox.queues.values()
        for queue in sorted(queues, key=lambda queue: queue.in_flight):
            while len(self._sending) < _MAX_IN_FLIGHT and self._size < self._memory:
                batch = self._delivery.take(queue, now)
                if batch is None:
                    break
                self._size += len(batch.body)
                self._sending.add(asyncio.create_task(self._send(batch)))
            if queue.retry_at > now:
                wake = min(wake, queue.retry_at)
        return wake

    async def _send(self, batch: Batch) -> None:
        queue, began = batch.queue, self._clock()
        outcome = Outcome(Answer.LATER, "the hop is stopping")
        try:
            outcome = await self._senders[queue.signal].send(queue.signal, queue.tenant, batch.body)
            if outcome.answer is not Answer.DELIVERED and self._clock() > began + _SLOW_FAILURE:
                outcome = outcome._replace(try_smaller=True)
        except Exception as error:
            outcome = Outcome(Answer.LATER, type(error).__name__)
        finally:
            self._size -= len(batch.body)
            self._sending.discard(asyncio.current_task())
            self._delivery.complete(batch, outcome, self._clock())
            self._on_outcome()

    async def close(self) -> None:
        # A task that is cancelled before it has begun would never complete its batch.
        await asyncio.sleep(0)
        sending = list(self._sending)
        for task in sending:
            task.cancel()
        await asyncio.gather(*sending, return_exceptions=True)
        for sender in set(self._senders.values()):
            await sender.close()
