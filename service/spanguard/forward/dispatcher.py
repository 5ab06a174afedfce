"""Sends the outbox's batches, several at a time."""

import asyncio
import math
from collections.abc import Callable, Mapping
from typing import Final

from spanguard.forward import tls
from spanguard.forward.endpoint import Endpoint
from spanguard.forward.outbox import Batch, Outbox
from spanguard.forward.outcome import Answer, Outcome, Sender
from spanguard.otlp.signals import Signal

_MAX_IN_FLIGHT: Final = 64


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
        outbox: Outbox,
        senders: Mapping[Signal, Sender],
        memory: int,
        clock: Callable[[], float],
        on_outcome: Callable[[], None],
    ) -> None:
        self._outbox = outbox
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
        """Start what may be sent now. Return when a lane's backoff next ends."""
        now, wake = self._clock(), math.inf
        # Lanes with the least in flight go first, so that a slow tenant cannot take every slot.
        for lane in sorted(self._outbox.lanes.values(), key=lambda lane: lane.in_flight):
            while len(self._sending) < _MAX_IN_FLIGHT and self._size < self._memory:
                batch = self._outbox.take(lane, now)
                if batch is None:
                    break
                self._size += len(batch.body)
                self._sending.add(asyncio.create_task(self._send(batch)))
            if lane.retry_at > now:
                wake = min(wake, lane.retry_at)
        return wake

    async def _send(self, batch: Batch) -> None:
        lane = batch.lane
        outcome = Outcome(Answer.LATER, "the hop is stopping")
        try:
            outcome = await self._senders[lane.signal].send(lane.signal, lane.tenant, batch.body)
        except Exception as error:
            outcome = Outcome(Answer.FAULT, type(error).__name__)
        finally:
            self._size -= len(batch.body)
            self._sending.discard(asyncio.current_task())
            self._outbox.settle(batch, outcome, self._clock())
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
