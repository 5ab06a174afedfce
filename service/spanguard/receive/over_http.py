"""The OTLP/HTTP listener. Three fixed paths need no router, and a router would add redirects."""

import asyncio
from typing import Final

from google.protobuf.json_format import MessageToJson
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from spanguard.otlp.compression import decompress, too_large
from spanguard.otlp.errors import (
    NoSuchPath,
    Unauthenticated,
    Unavailable,
    UnsupportedType,
    WrongMethod,
)
from spanguard.otlp.signals import SIGNALS, Signal
from spanguard.receive import RETRY_AFTER, Intake, Partial, failure, success

_JSON: Final = "application/json"
_PROTOBUF: Final = "application/x-protobuf"
_PATHS: Final = {signal.path: signal for signal in SIGNALS.values()}
_EXTRA_HEADERS: Final = {
    Unavailable: [(b"retry-after", b"%d" % RETRY_AFTER)],
    WrongMethod: [(b"allow", b"POST")],
    Unauthenticated: [(b"www-authenticate", b"Bearer")],
}


class HttpIntake:
    """An ASGI application."""

    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        # Bytes of all the bodies that are being read.
        self._reading = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = {key.decode("latin-1"): _text(value) for key, value in scope["headers"]}
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        json = media_type == _JSON
        signal = _PATHS.get(scope["path"].rstrip("/"))
        status, extra = 200, []
        try:
            if signal is None:
                raise NoSuchPath(f"no such path; OTLP is posted to {', '.join(_PATHS)}")
            if scope["method"] != "POST":
                raise WrongMethod("OTLP is sent with POST")
            answer = success(await self._export(signal, headers, media_type, receive))
        except ClientDisconnect:
            return
        except Exception as error:
            refusal = self._intake.refusal_for(error, signal, headers)
            answer = success(None) if refusal is None else failure(refusal)
            if refusal is not None:
                status, extra = refusal.http_status, _EXTRA_HEADERS.get(type(refusal), [])
                if refusal.reason == "slow_client":
                    extra = [*extra, (b"connection", b"close")]
        body = MessageToJson(answer, indent=None).encode() if json else answer.SerializeToString()
        content_type = (_JSON if json else _PROTOBUF).encode()
        extra = [(b"content-type", content_type), (b"content-length", b"%d" % len(body)), *extra]
        await send({"type": "http.response.start", "status": status, "headers": extra})
        await send({"type": "http.response.body", "body": body})

    async def _export(
        self, signal: Signal, headers: dict[str, str], media_type: str, receive: Receive
    ) -> Partial | None:
        intake = self._intake
        tenant = intake.open(headers)
        if media_type not in (_JSON, _PROTOBUF):
            raise UnsupportedType(f"Content-Type must be {_PROTOBUF} or {_JSON}")
        if int(headers.get("content-length", 0)) > intake.max_size:
            raise too_large(intake.max_size)
        encoding = headers.get("content-encoding", "")
        # The body gets no name here, so that `submit` can free it before it waits for the commit.
        return await intake.submit(
            signal,
            tenant,
            decompress(await self._read(receive), encoding, intake.max_size),
            json=media_type == _JSON,
        )

    async def _read(self, receive: Receive) -> bytes:
        intake = self._intake
        pieces, size = [], 0
        try:
            async with asyncio.timeout(intake.timeout):
                while True:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ClientDisconnect
                    pieces.append(message["body"])
                    size += len(pieces[-1])
                    self._reading += len(pieces[-1])
                    if size > intake.max_size:
                        raise too_large(intake.max_size)
                    if not message["more_body"]:
                        await intake.admission.enter(size, asyncio.get_running_loop().time())
                        return b"".join(pieces)
                    if self._reading > intake.memory and self._reading > size * 3 // 2:
                        raise Unavailable("the hop is busy; try again shortly", "memory")
        except TimeoutError:
            raise Unavailable("the request took too long to arrive", "slow_client") from None
        finally:
            self._reading -= size


def _text(value: bytes) -> str:
    """Go and Node send a project's name in UTF-8, and Python in Latin-1."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")
