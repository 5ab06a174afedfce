"""Where and how each signal is sent: the settings, over the standard OTLP exporter variables."""

import ipaddress
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import SplitResult, unquote, urlsplit

from spanguard.otlp.signals import TRACES, Signal
from spanguard.settings.catalogue import Settings
from spanguard.settings.load import SettingError
from spanguard.settings.units import Address

_PREFIX = "OTEL_EXPORTER_OTLP_"
_HEADER_NAME = re.compile(r"[a-z0-9_.-]+")
_OWN_HEADERS = ("content-length", "content-encoding", "transfer-encoding", "te", "connection")
_HEADER_VALUE = re.compile(r"[ -~]*")


@dataclass(frozen=True, slots=True)
class Endpoint:
    grpc: bool
    tls: bool
    host: str
    port: int
    # Empty for gRPC.
    path: str
    gzip: bool
    timeout: float | None
    ca: str
    cert: str
    key: str
    headers: tuple[tuple[str, str], ...] = field(repr=False)

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.authority}{self.path}"

    def __str__(self) -> str:
        return f"{self.url.partition('?')[0]} ({'grpc' if self.grpc else 'http/protobuf'})"


def endpoint_for(
    signal: Signal, settings: Settings, environment: Mapping[str, str]
) -> Endpoint | None:
    """Return None if the signal has no downstream."""

    def option(name: str, flag: str = "", given: str | None = None) -> tuple[str, str]:
        """Return a value and where it came from."""
        if given:
            return given, flag
        for variable in (f"{_PREFIX}{signal.name.upper()}_{name}", _PREFIX + name):
            if value := environment.get(variable, "").strip():
                return value, variable
        return "", flag

    def choice(name: str, flag: str, given: str | None, allowed: tuple[str, ...]) -> str:
        value, source = option(name, flag, given)
        if value.lower() not in ("", *allowed):
            raise SettingError(f"{source}: {value!r} is not one of {', '.join(allowed)}")
        return value.lower()

    written, source = option("ENDPOINT", "--forward", settings.forward)
    if not written:
        return None
    url, port = split_url(written, source, "http://collector:4317", "--forward-headers")
    protocol = choice(
        "PROTOCOL", "--forward-protocol", settings.forward_protocol, ("grpc", "http/protobuf")
    )
    grpc = protocol == "grpc" or (not protocol and port == 4317)
    tls = url.scheme == "https" or (not url.scheme and option("INSECURE")[0].lower() != "true")
    path = url.path or "/"
    if source in ("--forward", f"{_PREFIX}ENDPOINT"):
        path = path.rstrip("/").removesuffix(TRACES.path) + signal.path
    timeout, timeout_source = option("TIMEOUT")
    if timeout and not timeout.isdecimal():
        raise SettingError(f"{timeout_source}: {timeout!r} is not a number of milliseconds")
    compression = choice(
        "COMPRESSION", "--forward-compression", settings.forward_compression, ("gzip", "none")
    )
    endpoint = Endpoint(
        grpc=grpc,
        tls=tls,
        host=url.hostname or "",
        port=port or (443 if tls else 80),
        path="" if grpc else path + (f"?{url.query}" if url.query else ""),
        gzip=compression == "gzip",
        timeout=int(timeout or 10_000) / 1000 or None,
        ca=option("CERTIFICATE", "--forward-ca", settings.forward_ca)[0],
        cert=option("CLIENT_CERTIFICATE", "--forward-cert", settings.forward_cert)[0],
        key=option("CLIENT_KEY", "--forward-key", settings.forward_key)[0],
        headers=_headers(*option("HEADERS", "--forward-headers", settings.forward_headers)),
    )
    for listener in (settings.grpc_listen, settings.http_listen, settings.admin_listen):
        if _is_listener(endpoint, listener):
            raise SettingError(
                f"{source}: {endpoint.authority} is this hop's own listener ({listener}), so spans "
                "would go round for ever; give --forward the next hop's address"
            )
    return endpoint


def split_url(
    written: str, source: str, example: str, credentials: str
) -> tuple[SplitResult, int | None]:
    """Return a URL and its port. No error quotes it, since it may hold a secret."""
    try:
        url = urlsplit(written if "://" in written else f"//{written}")
        port = url.port
        (url.hostname or "").encode("idna")
    except ValueError:
        url = None
    if url is None or url.scheme not in ("", "http", "https") or not url.hostname:
        raise SettingError(f"{source} must be a URL such as {example}")
    if url.username is not None:
        raise SettingError(f"{source} must not hold credentials; put them in {credentials}")
    return url, port


def _headers(written: str, source: str) -> tuple[tuple[str, str], ...]:
    headers = {}
    for number, pair in enumerate(filter(str.strip, written.split(",")), 1):
        name, equals, value = (unquote(part).strip() for part in pair.partition("="))
        if not (equals and _HEADER_NAME.fullmatch(name.lower()) and _HEADER_VALUE.fullmatch(value)):
            raise SettingError(f"{source}: entry {number} is not name=value in printable ASCII")
        if name.lower() in _OWN_HEADERS or name.lower().endswith("-bin"):
            raise SettingError(f"{source}: entry {number} is a header that the transport reserves")
        headers[name.lower()] = value
    return tuple(headers.items())


def _addresses(host: str) -> set[str]:
    try:
        return {str(found[4][0]) for found in socket.getaddrinfo(host, None)}
    except OSError:
        return set()


def _is_listener(endpoint: Endpoint, listener: Address) -> bool:
    if endpoint.port != listener.port:
        return False
    targets, own = _addresses(endpoint.host), _addresses(listener.host)
    if targets & {"0.0.0.0", "::"}:
        targets |= {"127.0.0.1", "::1"}
    if not own & {"0.0.0.0", "::"}:
        return bool(targets & own)
    import psutil

    local = {address.address for found in psutil.net_if_addrs().values() for address in found}
    return any(target in local or ipaddress.ip_address(target).is_loopback for target in targets)
