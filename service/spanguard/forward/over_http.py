"""Sends over OTLP/HTTP, in protobuf."""

import re
import ssl
import time
from email.utils import parsedate_to_datetime
from typing import Final

import aiohttp

from spanguard import __version__
from spanguard.forward.endpoint import Endpoint
from spanguard.forward.outcome import Answer, Outcome, delivered
from spanguard.otlp.compression import gzip
from spanguard.otlp.signals import Signal
from spanguard.otlp.tenants import Tenant

_ANSWERS: Final = {
    400: Answer.REJECTED,
    413: Answer.TOO_LARGE,
    422: Answer.REJECTED,
    500: Answer.FAULT,
}
_MAX_RESPONSE: Final = 64 * 1024
# Some backends answer protobuf in JSON, whose `partialSuccess` has one count.
_REJECTED: Final = re.compile(rb'"rejected\w+"\s*:\s*"?(\d{1,18})')
_PROTOBUF: Final = "application/x-protobuf"


class HttpSender:
    def __init__(self, endpoint: Endpoint, tls: ssl.SSLContext | None) -> None:
        self._endpoint = endpoint
        self._headers = {"user-agent": f"spanguard/{__version__}", "content-type": _PROTOBUF}
        self._headers |= dict(endpoint.headers)
        if endpoint.gzip:
            self._headers["content-encoding"] = "gzip"
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls or True),
            timeout=aiohttp.ClientTimeout(total=endpoint.timeout),
            # One tenant's cookies must not go out with another's data.
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def send(self, signal: Signal, tenant: Tenant, body: bytes) -> Outcome:
        try:
            async with self._session.post(
                self._endpoint.url,
                data=gzip(body) if self._endpoint.gzip else body,
                headers=self._headers | dict(tenant.headers),
                allow_redirects=False,
            ) as response:
                content = b""
                while len(content) < _MAX_RESPONSE and (piece := await response.content.readany()):
                    content += piece
        except (aiohttp.ClientError, TimeoutError, OSError) as error:
            return Outcome(Answer.LATER, type(error).__name__)
        return _outcome(response, content)

    async def close(self) -> None:
        await self._session.close()


def _outcome(response: aiohttp.ClientResponse, content: bytes) -> Outcome:
    status = response.status
    if status != 413 and status < 429 and content.lstrip()[:5].lower() in (b"<html", b"<!doc"):
        # A login page or a proxy's error page says nothing about the data.
        return Outcome(Answer.LATER, f"HTTP {status} with a web page, not an OTLP answer")
    if 200 <= status < 300:
        if response.content_type == "application/json" and (found := _REJECTED.search(content)):
            return Outcome(Answer.DELIVERED, refused_items=int(found[1]))
        return delivered(content if response.content_type == _PROTOBUF else b"")
    answer = _ANSWERS.get(status, Answer.LATER)
    if status == 400 and b"too large" in content:
        answer = Answer.TOO_LARGE
    elif status == 400 and b"HTTP request to an HTTPS" in content:
        return Outcome(Answer.LATER, "HTTP 400: the downstream expects an https:// URL")
    hint = ", a redirect; give --forward the final URL" if 300 <= status < 400 else ""
    retry_after = _retry_after(response.headers.get("retry-after", ""))
    return Outcome(answer, f"HTTP {status}{hint}", retry_after)


def _retry_after(header: str) -> float:
    try:
        if header.isdecimal():
            return float(header)
        return parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0
