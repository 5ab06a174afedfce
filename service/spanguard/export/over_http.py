"""Sends over OTLP/HTTP, in protobuf."""

import os
import re
import ssl
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Final

import aiohttp
from google.protobuf.message import DecodeError

from spanguard import __version__
from spanguard.export.endpoint import Endpoint
from spanguard.export.outcome import Answer, Outcome, delivered
from spanguard.otlp.compression import gzip
from spanguard.otlp.signals import Signal
from spanguard.otlp.tenants import Tenant

_ANSWERS: Final = {
    **dict.fromkeys((400, 422), Answer.REJECTED),
    **dict.fromkeys((403, 406, 418, 451), Answer.BLOCKED),
    **dict.fromkeys((404, 405, 501), Answer.UNSUPPORTED),
    413: Answer.TOO_LARGE,
    500: Answer.FAULT,
}
# 524 is Cloudflare's.
_TIMEOUTS: Final = (408, 504, 524)
_MAX_RESPONSE: Final = 64 * 1024
# Some backends answer protobuf in JSON, whose `partialSuccess` has one count.
_REJECTED: Final = re.compile(rb'"rejected\w+"\s*:\s*"?(\d{1,18})')
_PROTOBUF: Final = "application/x-protobuf"


class HttpSender:
    def __init__(self, endpoint: Endpoint, tls: ssl.SSLContext | None) -> None:
        self._endpoint = endpoint
        self._headers = {"user-agent": f"spanguard/{__version__}", "content-type": _PROTOBUF}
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
                headers=self._headers | self._endpoint.headers_for(tenant),
                allow_redirects=False,
            ) as response:
                content = b""
                while len(content) < _MAX_RESPONSE and (piece := await response.content.readany()):
                    content += piece
        except aiohttp.ClientConnectorError as error:
            return Outcome(Answer.LATER, f"cannot connect: {why_not_connected(error)}")
        except TimeoutError:
            status = f"no answer within {self._endpoint.timeout} s"
            return Outcome(Answer.LATER, status, try_smaller=True)
        except (aiohttp.ClientError, OSError) as error:
            status = f"the connection broke, or the answer is not HTTP: {type(error).__name__}"
            return Outcome(Answer.LATER, status, try_smaller=True)
        return _outcome(response, content)

    async def close(self) -> None:
        await self._session.close()


def why_not_connected(error: aiohttp.ClientConnectorError) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        failure = error.certificate_error
        return f"its certificate is refused: {getattr(failure, 'verify_message', failure)}"
    cause = error.os_error
    if isinstance(cause, ssl.SSLError):
        return f"TLS handshake failed ({cause.reason}); use an http:// URL if it has no TLS"
    if cause.errno and cause.errno > 0:
        return os.strerror(cause.errno)
    # A failed name look-up has a negative number, and its own text.
    return str(cause.strerror or cause)


def _is_page(media_type: str, content: bytes) -> bool:
    """Whether an answer is a web page. Only one that is not labelled is judged by its content."""
    if not content.strip() or media_type.endswith(("json", "protobuf")):
        return False
    return media_type.endswith(("html", "xml")) or b"<" in content


def _outcome(response: aiohttp.ClientResponse, content: bytes) -> Outcome:
    status, media_type = response.status, response.content_type
    answer = Answer.DELIVERED if 200 <= status < 300 else _ANSWERS.get(status, Answer.LATER)
    if status == 400 and b"HTTP request to an HTTPS" in content:
        return Outcome(Answer.LATER, "HTTP 400: the downstream expects an https:// URL")
    if answer is Answer.DELIVERED and media_type.endswith("protobuf"):
        with suppress(DecodeError):
            return delivered(content)
        media_type = ""
    if answer in (Answer.DELIVERED, Answer.REJECTED) and _is_page(media_type, content):
        return Outcome(Answer.BLOCKED, f"HTTP {status} with a web page, not an OTLP answer")
    if answer is Answer.DELIVERED:
        found = _REJECTED.search(content)
        return Outcome(answer, refused_items=int(found[1]) if found else 0)
    if status == 400 and b"too large" in content:
        answer = Answer.TOO_LARGE
    hint = ", a redirect; give --forward the final URL" if 300 <= status < 400 else ""
    retry_after = _retry_after(response.headers.get("retry-after", ""))
    return Outcome(
        answer, f"HTTP {status}{hint}", retry_after, 0, status in _TIMEOUTS, status == 401
    )


def _retry_after(header: str) -> float:
    try:
        if header.isdecimal():
            return float(header)
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0.0
