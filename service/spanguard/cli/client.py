"""Calls the admin API of a running hop, for the commands that need one."""

import argparse
import asyncio
from collections.abc import Mapping
from typing import Any, Final

import aiohttp
import msgspec

from spanguard.cli.main import CommandError
from spanguard.export import tls
from spanguard.export.endpoint import split_url
from spanguard.export.over_http import why_not_connected
from spanguard.settings.units import Address

TOKEN_VARIABLE: Final = "SPANGUARD_ADMIN_TOKEN"
_TIMEOUT: Final = 60


def _default_url(environment: Mapping[str, str]) -> str:
    """Where a hop with these variables listens, so that the command works in its container."""
    try:
        address = Address.parse(environment.get("SPANGUARD_ADMIN_LISTEN") or "127.0.0.1:9464")
    except ValueError as error:
        raise CommandError(f"SPANGUARD_ADMIN_LISTEN: {error}") from None
    scheme = "https" if environment.get("SPANGUARD_TLS_CERT") else "http"
    everywhere = address.host in ("0.0.0.0", "::")
    return f"{scheme}://127.0.0.1:{address.port}" if everywhere else f"{scheme}://{address}"


class AdminClient:
    """Takes the flags of `main.add_client_flags`. Every failure is a `CommandError`."""

    def __init__(self, arguments: argparse.Namespace, environment: Mapping[str, str]) -> None:
        written = arguments.url or _default_url(environment)
        url, _ = split_url(written, "--url", "http://127.0.0.1:9464", TOKEN_VARIABLE)
        self.url = f"{url.scheme or 'http'}://{url.netloc}{url.path.rstrip('/')}"
        self._tls = tls.context(server=False, ca=arguments.ca or "", cert="", key="", settings="")
        self._token = environment.get(TOKEN_VARIABLE, "").strip()
        if not self._token.isprintable():
            raise CommandError(f"{TOKEN_VARIABLE} holds a control character")

    def call(
        self, method: str, path: str, *, query: Mapping[str, Any] | None = None, json: Any = None
    ) -> Any:
        """Return the answer's JSON."""
        try:
            status, content = asyncio.run(self._call(method, path, query, json))
        except aiohttp.ClientConnectorCertificateError as error:
            raise CommandError(
                f"{self.url}: {why_not_connected(error)}; pass its CA with --ca"
            ) from None
        except (aiohttp.ClientError, OSError) as error:
            connecting = error if isinstance(error, aiohttp.ClientConnectorError) else None
            cause = why_not_connected(connecting) if connecting else type(error).__name__
            raise CommandError(
                f"no answer from {self.url} ({cause}); check that the hop runs, and "
                "that --url is its admin listener, with https:// if it has --tls-cert"
            ) from None
        if status == 401:
            state = "is not" if self._token else "must be set to"
            raise CommandError(f"{TOKEN_VARIABLE} {state} the --admin-token of {self.url}")
        try:
            answer = msgspec.json.decode(content)
        except msgspec.DecodeError:
            answer = None
        if status == 200 and answer is not None:
            return answer
        if isinstance(answer, dict) and "detail" in answer:
            detail = ascii(str(answer["detail"]))[1:-1]
            raise CommandError(f"{self.url} answered {status}: {detail}")
        raise CommandError(f"{self.url} is not a hop's admin listener (HTTP {status}); see --url")

    async def _call(
        self, method: str, path: str, query: Mapping[str, Any] | None, json: Any
    ) -> tuple[int, bytes]:
        # A proxy from the environment, or the target of a redirect, would be handed the token.
        async with (
            aiohttp.ClientSession(trust_env=False) as session,
            session.request(
                method,
                self.url + path,
                params=query,
                json=json,
                headers={"authorization": f"Bearer {self._token}"} if self._token else None,
                ssl=self._tls,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=_TIMEOUT),
            ) as response,
        ):
            return response.status, await response.read()
