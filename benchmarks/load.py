"""The load generator: sends request bodies on a fixed schedule, and retries as OTLP prescribes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

import aiohttp
import grpc
from isal import igzip

from benchmarks.rows import Row
from tests.support.sink import GRPC_SERVICES, PROTOBUF

_REQUEST_TIMEOUT = 30
_RETRY_PAUSE = 0.1
_RETRY_FOR = 60
RETRYABLE_HTTP = {429, 502, 503, 504}
RETRYABLE_GRPC = {
    grpc.StatusCode.ABORTED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DATA_LOSS,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.OUT_OF_RANGE,
    grpc.StatusCode.UNAVAILABLE,
}

Send = Callable[[bytes], Awaitable[None]]


class Refused(Exception):
    def __init__(self, reason: str, retryable: bool) -> None:
        super().__init__(reason)
        self.retryable = retryable


@dataclass
class Sent:
    """`latencies` has the seconds from each request's first attempt to its acknowledgement."""

    seconds: float = 0
    retries: int = 0
    latencies: list[float] = field(default_factory=list)


async def offer(row: Row, url: str, bodies: Iterable[bytes], interval: float) -> Sent:
    """Send a body every `interval` seconds, over each of the row's connections in turn.

    A connection has one request in flight, so a subject that falls behind slows the schedule.
    """
    sent = Sent()
    numbered = enumerate(bodies)
    connect = _grpc if row.protocol == "grpc" else _http

    async def keep_sending(send: Send) -> None:
        for number, body in numbered:
            await asyncio.sleep(start + number * interval - time.monotonic())
            await _deliver(send, body, sent)

    async with AsyncExitStack() as stack:
        senders = [
            await stack.enter_async_context(connect(row, url)) for _ in range(row.connections)
        ]
        start = time.monotonic()
        try:
            async with asyncio.TaskGroup() as group:
                for send in senders:
                    group.create_task(keep_sending(send))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        sent.seconds = time.monotonic() - start
    return sent


async def _deliver(send: Send, body: bytes, sent: Sent) -> None:
    start = time.monotonic()
    while True:
        try:
            await send(body)
        except Refused as refusal:
            if not refusal.retryable or time.monotonic() - start > _RETRY_FOR:
                raise
            sent.retries += 1
            await asyncio.sleep(_RETRY_PAUSE)
        else:
            sent.latencies.append(time.monotonic() - start)
            return


@asynccontextmanager
async def _grpc(row: Row, url: str) -> AsyncIterator[Send]:
    async with grpc.aio.insecure_channel(
        url.removeprefix("http://"),
        # Without a pool of its own, each channel would share one connection with the others.
        options=[("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)],
        compression=grpc.Compression.Gzip if row.compression == "gzip" else None,
    ) as channel:
        export = channel.unary_unary(f"/{GRPC_SERVICES['traces']}/Export")

        async def send(body: bytes) -> None:
            try:
                await export(body, timeout=_REQUEST_TIMEOUT)
            except grpc.aio.AioRpcError as error:
                raise Refused(
                    f"{error.code().name}: {error.details()}", _may_retry(error)
                ) from None

        yield send


def _may_retry(error: grpc.aio.AioRpcError) -> bool:
    if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
        details = (error.trailing_metadata() or {}).get("grpc-status-details-bin") or b""
        return b"google.rpc.RetryInfo" in details
    return error.code() in RETRYABLE_GRPC


@asynccontextmanager
async def _http(row: Row, url: str) -> AsyncIterator[Send]:
    headers = {"Content-Type": "application/json" if row.protocol == "http/json" else PROTOBUF}
    if row.compression == "gzip":
        headers["Content-Encoding"] = "gzip"
    timeout = aiohttp.ClientTimeout(_REQUEST_TIMEOUT)
    async with aiohttp.ClientSession(url, headers=headers, timeout=timeout) as session:

        async def send(body: bytes) -> None:
            data = igzip.compress(body) if row.compression == "gzip" else body
            try:
                async with session.post("/v1/traces", data=data) as response:
                    answer = await response.read()
            except (aiohttp.ClientError, TimeoutError) as error:
                raise Refused(repr(error), retryable=True) from None
            if response.status != 200:
                reason = f"HTTP {response.status}: {answer[:200]!r}"
                raise Refused(reason, response.status in RETRYABLE_HTTP)

        yield send
