"""Sends over OTLP/gRPC."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Final
from urllib.parse import quote

import grpc
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from spanguard import __version__
from spanguard.export.endpoint import Endpoint
from spanguard.export.outcome import Answer, Outcome, delivered
from spanguard.otlp.signals import SIGNALS, Signal
from spanguard.otlp.tenants import Tenant

_ANSWERS: Final = {
    grpc.StatusCode.INVALID_ARGUMENT: Answer.REJECTED,
    grpc.StatusCode.INTERNAL: Answer.FAULT,
    grpc.StatusCode.UNKNOWN: Answer.FAULT,
    grpc.StatusCode.FAILED_PRECONDITION: Answer.FAULT,
    grpc.StatusCode.PERMISSION_DENIED: Answer.BLOCKED,
    grpc.StatusCode.UNIMPLEMENTED: Answer.UNSUPPORTED,
}
_ABOUT_SIZE: Final = ("larger than max", "too large", "exceeds maximum size", "is over ")
# How gRPC's libraries report a message that they cannot decode. The Collector uses Go's.
_UNREADABLE: Final = ("unmarshal", "deserializing request")
# How the library's own reports begin. Any other text is the downstream's, and is not logged.
_NOT_CONNECTED: Final = ("failed to connect", "errors resolving", "dns resolution")
_TIMEOUTS_BEFORE_RECONNECT: Final = 3
_PRINTABLE: Final = bytes(range(32, 127))
_OPTIONS: Final = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.primary_user_agent", f"spanguard/{__version__}"),
    ("grpc.initial_reconnect_backoff_ms", 250),
    ("grpc.max_reconnect_backoff_ms", 3000),
    # The spool retries, so the channel need not keep its own copy of each batch.
    ("grpc.enable_retries", 0),
    # Otherwise a new channel would be handed the old one's connection.
    ("grpc.use_local_subchannel_pool", 1),
    # For calls without a timeout. A Go server drops a client that pings more often than this.
    ("grpc.keepalive_time_ms", 310_000),
)


class GrpcSender:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._keys = None
        if endpoint.tls:
            files = (endpoint.ca, endpoint.key, endpoint.cert)
            self._keys = grpc.ssl_channel_credentials(
                *(Path(f).read_bytes() if f else None for f in files)
            )
        self._closing: set[asyncio.Task[None]] = set()
        self._connect()

    def _connect(self) -> None:
        target = self._endpoint.authority
        compression = grpc.Compression.Gzip if self._endpoint.gzip else None
        if self._keys is not None:
            self._channel = grpc.aio.secure_channel(target, self._keys, _OPTIONS, compression)
        else:
            self._channel = grpc.aio.insecure_channel(target, _OPTIONS, compression)
        self._methods: dict[Signal, grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]] = {
            signal: self._channel.unary_unary(f"/{signal.service}/Export")
            for signal in SIGNALS.values()
        }
        self._timeouts = 0

    async def send(self, signal: Signal, tenant: Tenant, body: bytes) -> Outcome:
        # Metadata must be printable ASCII.
        headers = self._endpoint.headers_for(tenant).items()
        metadata = tuple((name, quote(value, _PRINTABLE)) for name, value in headers)
        channel, timeout = self._channel, self._endpoint.timeout
        try:
            response = await self._methods[signal](body, timeout=timeout, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            if channel is self._channel:
                self._count_timeout(error.code() is grpc.StatusCode.DEADLINE_EXCEEDED)
            return _failed(error)
        self._timeouts = 0
        with suppress(DecodeError):
            return delivered(response or b"")
        return Outcome(Answer.DELIVERED)

    def _count_timeout(self, timed_out: bool) -> None:
        """The library keeps a connection whose peer has gone silent, so replace the channel."""
        self._timeouts = self._timeouts + 1 if timed_out else 0
        if self._timeouts == _TIMEOUTS_BEFORE_RECONNECT:
            closing = asyncio.create_task(self._channel.close(self._endpoint.timeout))
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)
            self._connect()

    async def close(self) -> None:
        await asyncio.gather(self._channel.close(None), *self._closing)


def _failed(error: grpc.aio.AioRpcError) -> Outcome:
    code, details, delay = error.code(), (error.details() or "").lower(), _retry_delay(error)
    answer, status = _ANSWERS.get(code, Answer.LATER), f"gRPC {code.name}"
    try_smaller = code is grpc.StatusCode.DEADLINE_EXCEEDED
    # Without RetryInfo this code means either a size limit or, from some servers, a quota.
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED and delay is None:
        try_smaller = True
        answer = Answer.TOO_LARGE if any(words in details for words in _ABOUT_SIZE) else answer
    elif code is grpc.StatusCode.INTERNAL and any(words in details for words in _UNREADABLE):
        answer = Answer.REJECTED
    elif code is grpc.StatusCode.UNAVAILABLE and details.startswith(_NOT_CONNECTED):
        status += f", {ascii(error.details())[1:-1][:300]}"
        if "ssl" in details or "tls" in details:
            status += "; use an http:// URL if the downstream has no TLS"
    return Outcome(
        answer, status, delay or 0.0, 0, try_smaller, code is grpc.StatusCode.UNAUTHENTICATED
    )


def _retry_delay(error: grpc.aio.AioRpcError) -> float | None:
    for key, value in tuple(error.trailing_metadata() or ()):
        if not isinstance(value, bytes):
            continue
        try:
            found = [value] if key == "google.rpc.retryinfo-bin" else []
            if key == "grpc-status-details-bin":
                details = Status.FromString(value).details
                found = [detail.value for detail in details if detail.Is(RetryInfo.DESCRIPTOR)]
            if found:
                return float(RetryInfo.FromString(found[0]).retry_delay.ToNanoseconds() / 1e9)
        except DecodeError:
            continue
    return None
