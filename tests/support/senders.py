"""Senders that put exact bytes on the wire, and stop wherever a test wants."""

import socket
import struct
from collections.abc import Callable
from typing import Self

import grpc
import h2.connection
import h2.events
import httpx

from tests.support.processes import LOOPBACK, OtlpPorts, http
from tests.support.shapes import request, span, trace
from tests.support.sink import GRPC_SERVICES, PROTOBUF

TRANSPORTS = ("grpc", "http/protobuf")
JSON = {"content-type": "application/json"}
NO_PROXY = [("grpc.enable_http_proxy", 0)]


def plain_spans(name: str, count: int = 1, size: int = 0) -> bytes:
    """A request of one-span traces, each with `size` bytes of padding."""
    shapes = (span(name, 0, 1, attributes={"pad": "x" * size}) for _ in range(count))
    return request([sent for shape in shapes for sent in trace(shape)])


def post(to: OtlpPorts, body, headers=None, signal: str = "traces") -> httpx.Response:
    headers = {"content-type": PROTOBUF} | (headers or {})
    return http.post(f"http://{to.http_address}/v1/{signal}", content=body, headers=headers)


def call(
    to: OtlpPorts, body: bytes, headers=None, signal="traces", *, tls=None, **options
) -> bytes:
    """Raises `grpc.RpcError`."""
    channel = (
        grpc.secure_channel(to.grpc_address, tls, NO_PROXY)
        if tls
        else grpc.insecure_channel(to.grpc_address, NO_PROXY)
    )
    with channel:
        export = channel.unary_unary(f"/{GRPC_SERVICES[signal]}/Export")
        return export(body, metadata=tuple((headers or {}).items()), timeout=30, **options)


def send(to: OtlpPorts, transport: str, body: bytes, headers=None, signal="traces") -> bytes:
    """Return the response, or raise `grpc.RpcError` or `httpx.HTTPStatusError`."""
    if transport == "grpc":
        return call(to, body, headers, signal)
    return post(to, body, headers, signal).raise_for_status().content


class Http2:
    """One gRPC connection, frame by frame."""

    def __init__(self, to: OtlpPorts) -> None:
        self._socket = socket.create_connection((LOOPBACK, to.grpc_port), timeout=20)
        self.frames = h2.connection.H2Connection()
        self.frames.initiate_connection()

    def __enter__(self) -> Self:
        self.wait_for(lambda event: isinstance(event, h2.events.SettingsAcknowledged))
        return self

    def __exit__(self, *error: object) -> None:
        self._socket.close()

    def begin_export(self, size: int) -> int:
        """Announce a message of this size and send its first byte. Return the stream."""
        stream = self.frames.get_next_available_stream_id()
        path = f"/{GRPC_SERVICES['traces']}/Export"
        headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": LOOPBACK}
        headers |= {"content-type": "application/grpc", "te": "trailers"}
        self.frames.send_headers(stream, list(headers.items()))
        self.frames.send_data(stream, struct.pack(">BIB", 0, size, 0x0A))
        return stream

    def ping(self) -> None:
        self.frames.ping(bytes(8))
        self.wait_for(lambda event: isinstance(event, h2.events.PingAckReceived))

    def status(self) -> int:
        event = self.wait_for(lambda event: b"grpc-status" in dict(getattr(event, "headers", ())))
        return int(dict(event.headers)[b"grpc-status"])

    def wait_for(self, wanted: Callable[[h2.events.Event], bool]) -> h2.events.Event:
        while True:
            self._socket.sendall(self.frames.data_to_send())
            if not (data := self._socket.recv(65536)):
                raise ConnectionError("the server closed the connection")
            for event in self.frames.receive_data(data):
                if isinstance(event, h2.events.ConnectionTerminated):
                    raise ConnectionError(f"GOAWAY {event.additional_data}")
                if wanted(event):
                    return event
