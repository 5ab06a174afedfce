"""Sends over OTLP/gRPC."""

from pathlib import Path
from typing import Final

import grpc
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from spanguard import __version__
from spanguard.forward.endpoint import Endpoint
from spanguard.forward.outcome import Answer, Outcome, delivered
from spanguard.otlp.signals import SIGNALS, Signal
from spanguard.otlp.tenants import Tenant

_ANSWERS: Final = {
    grpc.StatusCode.INVALID_ARGUMENT: Answer.REJECTED,
    grpc.StatusCode.INTERNAL: Answer.FAULT,
    grpc.StatusCode.UNKNOWN: Answer.FAULT,
    grpc.StatusCode.FAILED_PRECONDITION: Answer.FAULT,
}
_ABOUT_SIZE: Final = ("larger than max", "too large", "exceeds maximum size", "is over ")
# How gRPC's libraries report a message that they cannot decode. The Collector uses Go's.
_UNREADABLE: Final = ("unmarshal", "deserializing request")
_OPTIONS: Final = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.primary_user_agent", f"spanguard/{__version__}"),
    ("grpc.initial_reconnect_backoff_ms", 250),
    ("grpc.max_reconnect_backoff_ms", 3000),
    # The spool retries, so the channel need not keep its own copy of each batch.
    ("grpc.enable_retries", 0),
)


class GrpcSender:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        compression = grpc.Compression.Gzip if endpoint.gzip else None
        if endpoint.tls:
            files = (endpoint.ca, endpoint.key, endpoint.cert)
            keys = grpc.ssl_channel_credentials(
                *(Path(f).read_bytes() if f else None for f in files)
            )
            self._channel = grpc.aio.secure_channel(endpoint.authority, keys, _OPTIONS, compression)
        else:
            self._channel = grpc.aio.insecure_channel(endpoint.authority, _OPTIONS, compression)
        self._methods: dict[Signal, grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]] = {
            signal: self._channel.unary_unary(f"/{signal.service}/Export")
            for signal in SIGNALS.values()
        }

    async def send(self, signal: Signal, tenant: Tenant, body: bytes) -> Outcome:
        metadata = tuple(dict(self._endpoint.headers + tenant.headers).items())
        try:
            call = self._methods[signal](body, timeout=self._endpoint.timeout, metadata=metadata)
            return delivered(await call or b"")
        except grpc.aio.AioRpcError as error:
            return _failed(error)

    async def close(self) -> None:
        await self._channel.close(None)


def _failed(error: grpc.aio.AioRpcError) -> Outcome:
    code, details, delay = error.code(), (error.details() or "").lower(), _retry_delay(error)
    answer = _ANSWERS.get(code, Answer.LATER)
    # Without RetryInfo this code means either a size limit or, from some servers, a quota.
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED and delay is None:
        if not any(words in details for words in _ABOUT_SIZE):
            return Outcome(Answer.FAULT, f"gRPC {code.name}", may_be_quota=True)
        answer = Answer.TOO_LARGE
    elif code is grpc.StatusCode.INTERNAL and any(words in details for words in _UNREADABLE):
        answer = Answer.REJECTED
    hint = ""
    if code is grpc.StatusCode.UNAVAILABLE and ("ssl" in details or "tls" in details):
        hint = ", TLS handshake failed; use an http:// URL if the downstream has no TLS"
    return Outcome(answer, f"gRPC {code.name}{hint}", delay or 0.0)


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
