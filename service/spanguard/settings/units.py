"""Values that users write with a unit or in a fixed form. Each type parses itself."""

import ipaddress
import re
import socket
from typing import Self

_SECONDS = {"ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0, "d": 86400.0, "w": 604800.0}
_BYTES = {"": 1, "k": 1000, "m": 1000**2, "g": 1000**3, "t": 1000**4}
_BYTES |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)\s*"
_PERIOD = re.compile(rf"{_NUMBER}(ms|min|[smhdw])\s*")


class Duration(float):
    """Seconds."""

    written: str

    @classmethod
    def parse(cls, written: object) -> Self:
        text = str(written).strip().lower()
        if text != "0" and (not text or _PERIOD.sub("", text)):
            raise ValueError(f"{written!r} is not a duration such as 500ms, 30s, 5m or 1h")
        made = cls(sum(float(number) * _SECONDS[unit] for number, unit in _PERIOD.findall(text)))
        made.written = text
        return made

    @property
    def nanoseconds(self) -> int:
        return round(self * 1e9)

    def __str__(self) -> str:
        return self.written


class Size(int):
    """Bytes."""

    written: str

    @classmethod
    def parse(cls, written: object) -> Self:
        match = re.fullmatch(rf"{_NUMBER}([kmgt]i?|)b?", str(written).strip().lower())
        if match is None:
            raise ValueError(f"{written!r} is not a size such as 512MiB or 2GiB")
        made = cls(float(match[1]) * _BYTES[match[2]])
        made.written = str(written)
        return made

    def __str__(self) -> str:
        return self.written


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Address(str):
    """Where to listen. `:4317` means every interface, over IPv4 and IPv6."""

    host: str
    port: int

    @classmethod
    def parse(cls, written: object) -> Self:
        match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]*)):(\d{1,5})", str(written).strip())
        if match is None or int(match[3]) > 65535:
            raise ValueError(f"{written!r} is not an address such as 127.0.0.1:4317")
        host = match[1] or match[2] or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
        made = cls(f"[{host}]:{match[3]}" if ":" in host else f"{host}:{match[3]}")
        made.host, made.port = host, int(match[3])
        return made

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)


class Secret(str):
    """Text that no error or log may show."""

    @classmethod
    def parse(cls, written: object) -> Self:
        # YAML would have read 010 as 8, and `no` as False.
        if not isinstance(written, str):
            raise ValueError("it must be text; put it in quotes")
        return cls(written.strip())

    def __repr__(self) -> str:
        return "<secret>"
