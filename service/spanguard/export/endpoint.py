"""Where and how each signal is sent: the settings, over the standard OTLP exporter variables."""

import ipaddress
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import SplitResult, unquote, urlsplit

from spanguard.otlp.signals import SIGNALS, TRACES, Signal
from spanguard.otlp.tenants import Tenant
from spanguard.settings.catalogue import ROUTING_HEADERS, Settings
from spanguard.settings.load import SettingError
from spanguard.settings.units import Address

_PREFIX = "OTEL_EXPORTER_OTLP_"
# The Python SDK reads the timeout in seconds, so its users set values such as 30.
_LEAST_TIMEOUT = 500
_HEADER_NAME = re.compile(r"[a-z0-9_.-]+")
_OWN_HEADERS = ("content-length", "content-encoding", "transfer-encoding", "te", "connection")
_SET_BY_THE_HOP = ("host", "content-type", "user-agent")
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
    # The setting that named it.
    source: str = field(default="", compare=False)
    # Senders' headers that are meant for the traces' backend, and not for this one.
    withheld: frozenset[str] = frozenset()

    def headers_for(self, tenant: Tenant) -> dict[str, str]:
        return dict(self.headers) | {k: v for k, v in tenant.headers if k not in self.withheld}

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
    shared = _endpoint(signal, settings, environment, ("--forward", settings.forward))
    flag = getattr(settings, f"forward_{signal.name}", "")
    variable = f"{_PREFIX}{signal.name.upper()}_ENDPOINT"
    own = (f"--forward-{signal.name}", flag) if flag else (variable, environment.get(variable, ""))
    found = shared
    if flag or (settings.forward and signal is not TRACES and own[1].strip()):
        found = _endpoint(signal, settings, environment, own)
        if found and shared and found.authority != shared.authority:
            # The credentials and the protocol of one backend are not for another.
            only = {k: v for k, v in environment.items() if f"_{signal.name.upper()}_" in k}
            found = _endpoint(signal, Settings(), only, own)
        # A variable that names the hop itself is meant for an application beside it.
        if found and not flag and _own_listener(found, settings):
            found = shared
    if found and (listener := _own_listener(found, settings)):
        raise SettingError(
            f"{found.source}: {found.authority} is this hop's own listener ({listener}), so spans "
            "would go round for ever; give --forward the next hop's address"
        )
    return found


def endpoints_for(
    settings: Settings, environment: Mapping[str, str]
) -> dict[Signal, Endpoint | None]:
    found = {signal: endpoint_for(signal, settings, environment) for signal in SIGNALS.values()}
    withheld = frozenset(passed_headers(settings, None)).difference(ROUTING_HEADERS)
    for signal, own in found.items():
        if own and (traces := found[TRACES]) and own.authority != traces.authority:
            found[signal] = replace(own, withheld=withheld)
    return found


def _endpoint(
    signal: Signal, settings: Settings, environment: Mapping[str, str], url_from: tuple[str, str]
) -> Endpoint | None:
    def option(name: str, flag: str = "", given: str | None = None) -> tuple[str, str]:
        """Return a value and where it came from."""
        if given:
            return given.strip(), flag
        for variable in (f"{_PREFIX}{signal.name.upper()}_{name}", _PREFIX + name):
            if value := environment.get(variable, "").strip():
                return value, variable
        return "", flag

    def choice(name: str, flag: str, given: str | None, allowed: tuple[str, ...]) -> str:
        value, source = option(name, flag, given)
        if value.lower() not in ("", *allowed):
            raise SettingError(f"{source}: {value!r} is not one of {', '.join(allowed)}")
        return value.lower()

    written, source = option("ENDPOINT", *url_from)
    if not written:
        return None
    url, port = split_url(written, source, "http://collector:4317", "--forward-headers")
    protocol = choice(
        "PROTOCOL", "--forward-protocol", settings.forward_protocol, ("grpc", "http/protobuf")
    )
    grpc = protocol == "grpc" or (not protocol and port == 4317)
    tls = url.scheme == "https" or (not url.scheme and option("INSECURE")[0].lower() != "true")
    path = url.path or "/"
    if source.startswith("--") or source == f"{_PREFIX}ENDPOINT":
        path = path.rstrip("/").removesuffix(TRACES.path).removesuffix(signal.path) + signal.path
    timeout, timeout_source = option("TIMEOUT")
    if timeout and not timeout.isdecimal():
        raise SettingError(f"{timeout_source}: {timeout!r} is not a number of milliseconds")
    if 0 < int(timeout or 0) < _LEAST_TIMEOUT:
        raise SettingError(
            f"{timeout_source}: {timeout} ms is too short for any batch to be delivered; the unit "
            f"is milliseconds, so write {int(timeout) * 1000} for {timeout} s"
        )
    compression = choice(
        "COMPRESSION", "--forward-compression", settings.forward_compression, ("gzip", "none")
    )
    return Endpoint(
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
        headers=parse_headers(*option("HEADERS", "--forward-headers", settings.forward_headers)),
        source=source,
    )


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


def parse_headers(written: str, source: str) -> tuple[tuple[str, str], ...]:
    headers = {}
    for number, pair in enumerate(filter(str.strip, written.split(",")), 1):
        name, equals, value = (unquote(part).strip() for part in pair.partition("="))
        if not (equals and _HEADER_NAME.fullmatch(name.lower()) and _HEADER_VALUE.fullmatch(value)):
            raise SettingError(f"{source}: entry {number} is not name=value in printable ASCII")
        if _is_reserved(name.lower()):
            raise SettingError(f"{source}: entry {number} is a header that the transport reserves")
        headers[name.lower()] = value
    return tuple(headers.items())


def passed_headers(settings: Settings, traces: Endpoint | None) -> tuple[str, ...]:
    """Return the headers that go downstream with the data, beside the tenant's."""
    named = settings.pass_headers.lower().replace(",", " ").split()
    for name in named:
        if not _HEADER_NAME.fullmatch(name) or _is_reserved(name) or name in _SET_BY_THE_HOP:
            raise SettingError(f"--pass-headers: {name!r} is not a header that can be passed on")
    if settings.intake_token and "authorization" in named:
        raise SettingError(
            "--pass-headers: Authorization holds --intake-token, which must not reach the "
            "downstream; authenticate senders with --tls-client-ca instead"
        )
    # A project that the operator has fixed stays so, unless the header is named here too.
    fixed = dict(traces.headers if traces else ())
    known = [] if "none" in named else [name for name in ROUTING_HEADERS if name not in fixed]
    return tuple(sorted({*known, *named} - {"none", *settings.tenant_header_names()}))


def _is_reserved(name: str) -> bool:
    return name in _OWN_HEADERS or name.endswith("-bin")


def _addresses(host: str) -> set[str]:
    try:
        return {str(found[4][0]) for found in socket.getaddrinfo(host, None)}
    except OSError:
        return set()


def _own_listener(endpoint: Endpoint, settings: Settings) -> Address | None:
    listeners = (settings.grpc_listen, settings.http_listen, settings.admin_listen)
    return next((listener for listener in listeners if _is_listener(endpoint, listener)), None)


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
