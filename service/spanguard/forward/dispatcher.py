"""Sends the outbox's batches, several at a time."""

import asyncio
import math
from collections.abc import Callable, Mapping
from typing import Final

from spanguard.forward import tls
from spanguard.forward.delivery import Delivery
from spanguard.forward.endpoint import Endpoint
from spanguard.forward.outcome import Answer, Outcome, Sender
from spanguard.forward.queue import Batch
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
        from spanguard.forward.over_grpc import GrpcSender

        return GrpcSender(endpoint)
    from spanguard.forward.over_http import HttpSender

    return HttpSender(endpoint, context)


class Dispatcher:
    def __init__(
        self,
        delivery: Delivery,
        senders: Mapping[Signal, Sender],
        memory: int,
        clock: Callable[[], float],
        on_outcome: Callable[[], None],
    ) -> None:
        self._delivery = delivery
        self._senders = senders
        self._memory = memory
        self._clock = clock
        self._on_outcome = on_outcome
        self._sending: set[asyncio.Task[None]] = set()
        self._size = 0

    @property
    def busy(self) -> bool:
        return bool(self._sending)

    def pump(self) -> float:
        """Start what may be sent now. Return when a queue's backoff next ends."""
        now, wake = self._clock(), math.inf
        # Queues with the least in flight go first, so that a slow tenant cannot take every slot.
        for queue in sorted(
            self._delivery.outbox.queues.values(), key=lambda queue: queue.in_flight
        ):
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
            self._delivery.settle(batch, outcome, self._clock())
            self._on_outcome()

    async def close(self) -> None:
        # A task that is cancelled before it has begun would never settle its batch.
        await asyncio.sleep(0)
        sending = list(self._sending)
        for task in sending:
            task.cancel()
        await asyncio.gather(*sending, return_exceptions=True)
        for sender in set(self._senders.values()):
            await sender.close()
