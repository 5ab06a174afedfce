"""Calls a backend's HTTP API, with retries, and names the cause of each failure."""

import os
import ssl
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Final, TypeVar
from urllib.parse import unquote, urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass

import msgspec
import urllib3
from urllib3 import exceptions

from spanguard import __version__

T = TypeVar("T")

CONNECTIONS: Final = 4
MAX_ANSWER: Final = 256 * 2**20
_MAX_DETAIL: Final = 300
_TIMEOUT: Final = urllib3.Timeout(connect=10, read=120)
# Searches are the only requests with a body, so every method is safe to repeat.
_RETRIES: Final = urllib3.Retry(
    total=8,
    connect=1,
    read=1,
    other=0,
    allowed_methods=None,
    status_forcelist=(429, 502, 503, 504),
    backoff_factor=0.25,
    retry_after_max=120,
    raise_on_status=False,
)


class FetchError(Exception):
    """Its text may quote the backend, so escape it before printing."""


class NotThere(FetchError):
    """The server has no such path or thing, or answers in another API's shape."""


class Failed(FetchError):
    """The server could not give this one answer, and may give others."""


class Api:
    """`variables` names where credentials come from, for errors."""

    def __init__(
        self, url: str, headers: Mapping[str, str], variables: str, tls: ssl.SSLContext
    ) -> None:
        self.url = url
        self._headers, self._variables = headers, variables
        own = urllib3.make_headers(accept_encoding="gzip", user_agent=f"spanguard/{__version__}")
        self._pool = _manager(url)(
            headers=own | {"accept": "application/json", **headers},
            ssl_context=tls,
            maxsize=CONNECTIONS,
            timeout=_TIMEOUT,
        )

    def ask(
        self, shape: type[T], path: str, query: Mapping[str, Any] | None = None, json: Any = None
    ) -> T:
        try:
            return msgspec.json.decode(self.read(path, query, json), type=shape, strict=False)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise NotThere(f"{self.url}{path} did not answer with the expected JSON") from None

    def read(self, path: str, query: Mapping[str, Any] | None = None, json: Any = None) -> bytes:
        """Send a GET, or a POST if there is `json`. What is None in `query` is left out."""
        given = urlencode({k: v for k, v in (query or {}).items() if v is not None}, doseq=True)
        place = self.url + path
        try:
            # The target of a redirect would be handed the credentials.
            with self._pool.request(
                "GET" if json is None else "POST",
                f"{place}?{given}" if given else place,
                json=json,
                retries=_RETRIES,
                redirect=False,
                preload_content=False,
            ) as response:
                content = bytearray()
                for piece in response.stream(1 << 20, decode_content=True):
                    content += piece
                    if len(content) > MAX_ANSWER:
                        raise Failed(f"{place} answered with over {MAX_ANSWER >> 20} MiB")
        except exceptions.HTTPError as error:
            raise FetchError(f"no answer from {self.url}: {_why(error)}") from None
        if response.status != 200:
            raise self._refusal(place, response, content)
        return bytes(content)

    def _refusal(
        self, place: str, response: urllib3.BaseHTTPResponse, content: bytearray
    ) -> FetchError:
        said = f"{place} answered {response.status}"
        if response.status in (401, 403):
            state = "it refused the credentials; check" if self._headers else "set"
            return FetchError(f"{said}: {state} {self._variables}")
        if target := response.get_redirect_location():
            target = self._quoted(target.partition("?")[0])
            return FetchError(f"{said}, a redirect to {target}, which is not followed")
        if response.status == 429:
            return FetchError(f"{said}: its rate limit outlasted the retries; lower --limit")
        if content.strip() and not content.lstrip().startswith(b"<"):
            said += f": {self._quoted(content[: 1 << 16].decode(errors='replace'))}"
        if response.status in (404, 405, 501):
            return NotThere(said)
        return Failed(said) if response.status == 500 else FetchError(said)

    def _quoted(self, text: str) -> str:
        """A server may repeat the headers that it was sent."""
        for value in filter(None, self._headers.values()):
            text = text.replace(value.split()[-1], "<secret>")
        return " ".join(text.split())[:_MAX_DETAIL]


def _manager(url: str) -> Callable[..., urllib3.PoolManager]:
    """Only TLS goes through a proxy, which would otherwise be handed the credentials."""
    target, written = urlsplit(url), getproxies().get("https")
    if target.scheme != "https" or not written or proxy_bypass(target.netloc):
        return urllib3.PoolManager
    try:
        proxy = urllib3.util.parse_url(written if "://" in written else f"http://{written}")
        if proxy.scheme != "http" or not proxy.host:
            raise ValueError
    except ValueError:
        raise FetchError("HTTPS_PROXY must be an http:// URL, or NO_PROXY name the host") from None
    login = urllib3.make_headers(proxy_basic_auth=proxy.auth and unquote(proxy.auth))
    return partial(urllib3.ProxyManager, proxy.url, proxy_headers=login)


def _why(error: exceptions.HTTPError) -> str:
    reason = getattr(error, "reason", None) or error
    if isinstance(reason, exceptions.ProxyError):
        return "the proxy did not connect to it; check HTTPS_PROXY and NO_PROXY"
    cause = next((a for a in reason.args if isinstance(a, OSError)), reason.__cause__)
    if isinstance(cause, ssl.SSLCertVerificationError):
        return f"its certificate is refused ({cause.verify_message}); pass its CA with --ca"
    if isinstance(cause, ssl.SSLError):
        return f"TLS failed ({cause.reason}); use an http:// URL if it has no TLS"
    if isinstance(cause, OSError) and cause.errno:
        # A failed name look-up has a negative number, and its own text.
        return f"{os.strerror(cause.errno) if cause.errno > 0 else cause.strerror}; check the URL"
    if isinstance(reason, exceptions.TimeoutError):
        return "it timed out"
    return "the answer broke off or is not HTTP; check that the port is its query API's"
