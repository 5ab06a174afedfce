"""The OTLP/gRPC listener.

Handlers are declared as client-streaming, which is the same on the wire as one unary message. It
lets the hop look at the headers, and wait for memory, before the library reads the body.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Final, NoReturn

import grpc
from google.rpc.error_details_pb2 import RetryInfo

from spanguard.otlp.compression import too_large
from spanguard.otlp.errors import Refusal, Unavailable
from spanguard.otlp.signals import SIGNALS, Signal
from spanguard.receive import RETRY_AFTER, Intake, failure, success
from spanguard.receive.read_limiter import ReadLimiter
from spanguard.settings.catalogue import Settings

_USUAL_DEADLINE: Final = 5.0
_RETRY_INFO: Final = RetryInfo(retry_delay={"seconds": RETRY_AFTER})

Context = grpc.aio.ServicerContext[bytes, bytes]

_read_failed: Final = ContextVar("read_failed", default=False)


def _note_failed_read(message: object, *arguments: object, **options: object) -> None:
    """Replaces the library's debug log, which is the only sign that it refused a message.

    `read` returns EOF alike when a sender goes away and when a message is too large. A log filter
    would do, but would cost a log record for every call. pyproject.toml bounds grpcio for this.
    """
    if isinstance(message, str) and message.startswith("Failed to receive any message"):
        _read_failed.set(True)


async def _abort(context: Context, refusal: Refusal) -> NoReturn:
    trailers: tuple[tuple[str, bytes], ...] = ()
    if isinstance(refusal, Unavailable):
        status = failure(refusal)
        status.details.add().Pack(_RETRY_INFO)
        # The Collector reads the first of these, and the Python SDK the second.
        trailers = (
            ("grpc-status-details-bin", status.SerializeToString()),
            ("google.rpc.retryinfo-bin", _RETRY_INFO.SerializeToString()),
        )
    await context.abort(grpc.StatusCode[refusal.code], str(refusal), trailers)


def _handler(
    intake: Intake, read_limiter: ReadLimiter, signal: Signal
) -> Callable[[Any, Context], Awaitable[bytes]]:
    async def read(context: Context) -> bytes:
        async def read_and_queue() -> object:
            # Queue while holding the read limiter's slot, so that other messages wait unread.
            message = await context.read()
            if isinstance(message, bytes):
                await intake.admission.enter(len(message), arrived)
            return message

        # A call waits inside the library before it gets here, which only its deadline shows. One
        # that is already late is refused unread; for the rest, that wait counts towards MAX_WAIT.
        remaining = context.time_remaining()
        if remaining is not None:
            intake.admission.check_deadline(remaining)
        spent = 0 if remaining is None else max(0, _USUAL_DEADLINE - remaining)
        arrived = asyncio.get_running_loop().time() - spent
        try:
            async with asyncio.timeout(intake.timeout):
                body = await read_limiter.read(read_and_queue)
        except TimeoutError:
            raise Unavailable("the request took too long to arrive", "slow_client") from None
        if isinstance(body, bytes):
            return body
        if _read_failed.get():
            raise too_large(intake.max_size)
        raise Unavailable("the call ended before its message did", "slow_client")

    async def export(_: Any, context: Context) -> bytes:
        headers: dict[str, str] = dict(context.invocation_metadata() or ())  # type: ignore[arg-type]
        try:
            tenant = intake.open(headers)
            began = time.monotonic()
            partial = await intake.submit(signal, tenant, await read(context))
            intake.admission.answered(time.monotonic() - began)
            return success(partial).SerializeToString()
        except Exception as error:
            refusal = intake.refusal_for(error, signal, headers)
        if refusal is None:
            return b""
        await _abort(context, refusal)

    return export


def grpc_server(intake: Intake, settings: Settings) -> grpc.aio.Server:
    """Raises RuntimeError if the address cannot be bound."""
    logging.getLogger("grpc._cython.cygrpc").debug = _note_failed_read  # type: ignore[method-assign,assignment]
    server = grpc.aio.server(
        options=(
            ("grpc.so_reuseport", 0),
            ("grpc.max_receive_message_length", min(int(intake.max_size), 2**31 - 1)),
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.max_ping_strikes", 0),
            ("grpc.max_concurrent_streams", 256),
            ("grpc.server_handshake_timeout_ms", int(intake.timeout * 1000)),
            # A stream that is not being read yet may send only this much.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", 256 * 1024),
        )
    )
    read_limiter = ReadLimiter(intake.memory, intake.readers)
    for signal in SIGNALS.values():
        handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_unary_rpc_method_handler(
            _handler(intake, read_limiter, signal)
        )
        generic = grpc.method_handlers_generic_handler(signal.service, {"Export": handler})
        server.add_generic_rpc_handlers([generic])
    if not settings.tls_cert:
        server.add_insecure_port(settings.grpc_listen)
        return server
    client_ca = Path(settings.tls_client_ca).read_bytes() if settings.tls_client_ca else None
    pair = Path(settings.tls_key).read_bytes(), Path(settings.tls_cert).read_bytes()
    credentials = grpc.ssl_server_credentials([pair], client_ca, client_ca is not None)
    server.add_secure_port(settings.grpc_listen, credentials)
    return server
