"""Who may use the admin listener, and the headers and limits that every route gets."""

import asyncio
import base64
import hmac
from html import escape
from typing import Final

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spanguard.server.intake import bearer_matches
from spanguard.settings.catalogue import Settings
from spanguard.settings.units import is_loopback

OPEN_PATHS: Final = frozenset(("/metrics", "/healthz", "/readyz"))
MAX_BODY: Final = 4 * 2**20
_READ_ONLY: Final = ("GET", "HEAD")
_HEADERS: Final = (
    (
        b"content-security-policy",
        b"default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'self'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
)
_REFUSED: Final = (
    '<!doctype html><meta name="color-scheme" content="light dark"><title>spanguard</title>'
    '<h1>This page is closed to you</h1><p>The hop says: {}.</p><p><a href="">Try again</a></p>'
)
_CHALLENGE: Final = {"www-authenticate": 'Basic realm="spanguard", charset="UTF-8"'}


def _basic_matches(header: str, token: str) -> bool:
    """A browser can ask its user for a password, but not for a bearer token."""
    scheme, _, encoded = header.partition(" ")
    try:
        password = base64.b64decode(encoded).partition(b":")[2]
    except ValueError:
        return False
    return scheme.lower() == "basic" and hmac.compare_digest(password, token.encode())


def _host_name(header: str) -> str:
    name = header.rpartition(":")[0] if ":" in header and not header.endswith("]") else header
    return name.strip("[]").lower()


def _is_cross_origin(headers: Headers) -> bool:
    """Programs send neither header. Browsers send the first only to HTTPS and loopback."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")


class Access:
    """ASGI middleware. A refusal is JSON with a `detail`, like the routes' own errors."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._token = settings.admin_token
        self._local = settings.admin_listen.is_loopback
        self._timeout = float(settings.client_timeout)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        request = Request(scope, receive)
        try:
            if scope["path"] not in OPEN_PATHS or request.method not in _READ_ONLY:
                self._admit(request)
            unread = [{"type": "http.request", "body": await self._body(request)}]
        except ClientDisconnect:
            return
        except HTTPException as error:
            refusal: Response
            refusal = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
            if scope["path"] == "/" and "text/html" in request.headers.get("accept", ""):
                page = _REFUSED.format(escape(error.detail))
                refusal = HTMLResponse(page, error.status_code, error.headers)
            await refusal(scope, receive, send_guarded)
            return

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, receive_again, send_guarded)

    def _admit(self, request: Request) -> None:
        headers = request.headers
        if self._token:
            given = headers.get("authorization", "")
            if not (bearer_matches(given, self._token) or _basic_matches(given, self._token)):
                why = "send the hop's --admin-token as a bearer token, or as the password"
                raise HTTPException(401, why, _CHALLENGE)
        elif not self._local:
            why = "--admin-listen is not on loopback, so this path needs --admin-token to be set"
            raise HTTPException(403, why)
        elif not is_loopback(_host_name(headers.get("host", ""))):
            # A web page can point a name of its own at 127.0.0.1, and then read the answers.
            why = "use localhost or a loopback address as the host, or set --admin-token"
            raise HTTPException(403, why)
        if request.method not in _READ_ONLY and _is_cross_origin(headers):
            raise HTTPException(403, "a page from another origin may not change anything")

    async def _body(self, request: Request) -> bytes:
        # Nobody has been authenticated on the open paths, so nothing is held for them.
        if request.method in _READ_ONLY:
            return b""
        too_large = HTTPException(413, f"the request is over {MAX_BODY} bytes")
        if int(request.headers.get("content-length", 0)) > MAX_BODY:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(self._timeout):
                async for piece in request.stream():
                    body += piece
                    if len(body) > MAX_BODY:
                        raise too_large
        except TimeoutError:
            why = "the request took longer than --client-timeout"
            raise HTTPException(408, why, {"connection": "close"}) from None
        return bytes(body)
