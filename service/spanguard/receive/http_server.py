"""Runs an ASGI application with uvicorn on the hop's own loop.

Two things here are outside uvicorn's public API, so pyproject.toml bounds its version: `_Protocol`,
and calling `startup` and `shutdown` in place of `serve`, which would take over the hop's signals.
"""

import asyncio
import socket
import ssl
from typing import Any, Final

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from spanguard.settings.units import Address

MAX_CONNECTIONS: Final = 4096
MAX_HEADERS: Final = 64 * 1024
# Longer than any sender's pause between exports, so that it never reuses a closing connection.
_IDLE_TIMEOUT: Final = 620


class _Protocol(HttpToolsProtocol):
    """uvicorn limits neither the size of a request's headers nor the time that they take."""

    header_timeout: float
    _in_headers = True
    _header_size = 0
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._limit_headers(0)

    def connection_lost(self, exc: Exception | None) -> None:
        self._reset_limits()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._in_headers:
            self._limit_headers(len(data))
        elif self.cycle is not None and self.cycle.response_complete:
            # The rest of a refused body, or blank lines. Either has stopped uvicorn's idle timer.
            self._limit_headers(0)

    def on_message_begin(self) -> None:
        if not self._in_headers:
            self._reset_limits()
        self._in_headers = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._reset_limits()
        super().on_headers_complete()

    def _limit_headers(self, size: int) -> None:
        self._header_size += size
        if self._header_size > MAX_HEADERS:
            self.send_400_response(f"The headers are over {MAX_HEADERS} bytes.")
        elif self._deadline is None:
            self._deadline = self.loop.call_later(self.header_timeout, self.transport.close)

    def _reset_limits(self) -> None:
        self._in_headers, self._header_size = False, 0
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None


def bind(address: Address) -> socket.socket:
    """Raises OSError if the address is in use."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    return socket.create_server(
        (address.host, address.port),
        family=family,
        backlog=2048,
        dualstack_ipv6=address.host == "::",
    )


class HttpServer:
    def __init__(
        self, app: ASGIApp, listener: socket.socket, tls: ssl.SSLContext | None, timeout: float
    ) -> None:
        config = uvicorn.Config(
            app,
            http=type("Protocol", (_Protocol,), {"header_timeout": timeout}),
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_keep_alive=_IDLE_TIMEOUT,
            timeout_graceful_shutdown=3,
            ssl_context_factory=None if tls is None else lambda *_: tls,
        )
        config.load()
        self._listener = listener
        self._server = uvicorn.Server(config)
        self._server.lifespan = config.lifespan_class(config)

    async def start(self) -> None:
        await self._server.startup([self._listener])

    async def stop(self) -> None:
        await self._server.shutdown([self._listener])
