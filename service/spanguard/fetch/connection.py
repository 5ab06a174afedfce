"""Opens a backend with the credentials in the environment, and checks that it is the right one."""

import difflib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Final

import urllib3

from spanguard.export import tls
from spanguard.export.endpoint import parse_headers, split_url
from spanguard.fetch import BACKENDS
from spanguard.fetch.api import Api, FetchError, NotThere
from spanguard.fetch.backend import Backend

TOKEN_VARIABLE: Final = "SPANGUARD_FROM_TOKEN"
HEADERS_VARIABLE: Final = "SPANGUARD_FROM_HEADERS"
_MAX_NAMES: Final = 10


def connect(
    kind: str, written: str, ca: str, services: Sequence[str], environment: Mapping[str, str]
) -> Backend:
    if (backend_type := BACKENDS.get(kind)) is None:
        raise FetchError(f"--from takes one of {', '.join(BACKENDS)}, and then a URL")
    own = " and ".join(backend_type.login_variables), backend_type.token_variable
    variables = ", or ".join(filter(None, (*own, f"{TOKEN_VARIABLE} or {HEADERS_VARIABLE}")))
    url, _ = split_url(written, "--from's URL", backend_type.example, variables)
    api = Api(
        f"{url.scheme or 'http'}://{url.netloc}{url.path.rstrip('/')}",
        _headers(backend_type, environment),
        variables,
        tls.context(server=False, ca=ca, cert="", key="", settings=""),
    )
    backend = backend_type(api)
    try:
        known = backend.connect()
    except NotThere as error:
        if other := _kind_of(api):
            raise FetchError(f"{api.url} is not {kind}; use --from {other}") from None
        hint = f"give the URL of {kind}'s query API, such as {backend.example}"
        raise FetchError(f"{error}; {hint}") from None
    for name in services:
        if known is not None and name not in known:
            nearest = difflib.get_close_matches(name, known, _MAX_NAMES, 0)
            has = (", ".join(nearest) or "none") + (", and more" if known[_MAX_NAMES:] else "")
            raise FetchError(f"{api.url} has no {backend.unit} named {name}; it has {has}")
    return backend


def _kind_of(api: Api) -> str:
    for kind, backend_type in BACKENDS.items():
        with suppress(FetchError):
            backend_type(api).connect()
            return kind
    return ""


def _headers(backend: type[Backend], environment: Mapping[str, str]) -> dict[str, str]:
    """Later ones win, so spanguard's own variables override the backend's."""

    def value(variable: str) -> str:
        text = environment.get(variable, "").strip()
        if not (text.isascii() and text.isprintable()):
            raise FetchError(f"{variable} must be printable ASCII")
        return text

    headers = {name: value(v) for name, v in backend.header_variables.items() if value(v)}
    if (login := [*map(value, backend.login_variables)]) and all(login):
        headers |= urllib3.make_headers(basic_auth=":".join(login))
    for token, more in (
        (backend.token_variable, backend.headers_variable),
        (TOKEN_VARIABLE, HEADERS_VARIABLE),
    ):
        if value(token):
            headers["authorization"] = f"Bearer {value(token)}"
        headers.update(parse_headers(value(more), more))
    return headers
