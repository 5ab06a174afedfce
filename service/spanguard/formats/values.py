"""Ids, times and attributes, in the many ways that they are written."""

import re
from base64 import b64decode
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from hashlib import blake2b
from string import hexdigits
from typing import Any, Final

import msgspec

Fields = dict[str, Any]

_HEX: Final = re.compile(r"(?:0x|tr-|trace:/[^/]*/)?([0-9a-f]+)", re.I)
_BASE64: Final = {8: re.compile(r"[\w+/-]{11}=", re.A), 16: re.compile(r"[\w+/-]{22}==", re.A)}
_NO_ID: Final = (None, "", "None", "null")
_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)
_NUMBER: Final = re.compile(r"\d{1,20}(\.\d*)?")
_SCALARS: Final = ("stringvalue", "intvalue", "doublevalue", "boolvalue", "bytesvalue")


class Unusable(Exception):
    """Its message names a field, and never quotes a value."""


def exact_id(written: Any, size: int) -> bytes | None:
    """Read an id in hex, with or without its leading zeros, in base64, or as a number."""
    if isinstance(written, int):
        return (written % (1 << 8 * size)).to_bytes(size)
    if not isinstance(written, str):
        return None
    if len(written) == 2 * size and not written.strip(hexdigits):
        return bytes.fromhex(written)
    if (match := _HEX.fullmatch(written)) and len(match[1]) <= 2 * size:
        return bytes.fromhex(match[1].zfill(2 * size))
    return b64decode(written, b"-_") if _BASE64[size].fullmatch(written) else None


def any_id(written: Any, size: int) -> bytes:
    """Any other id is hashed, so that a parent is still found by it."""
    if written in _NO_ID:
        return b""
    return (
        exact_id(written, size)
        or exact_id(str(written).replace("-", ""), size)
        or blake2b(utf8(written), digest_size=size).digest()
    )


def utf8(value: Any) -> bytes:
    """JSON can hold half of a surrogate pair, and protobuf cannot."""
    return b"" if value is None else str(value).encode(errors="replace")


def number(written: Any) -> int | float | None:
    if isinstance(written, str) and (match := _NUMBER.fullmatch(written)):
        return float(written) if match[1] else int(written)
    return written if isinstance(written, int | float) and 0 <= written < 2**64 else None


def unit_of(time: float) -> int:
    """Return the nanoseconds in the unit that puts a time since 1970 in our era."""
    return 1 if time > 1e17 else 10**3 if time > 1e14 else 10**6 if time > 1e11 else 10**9


def scaled(amount: float, unit: int) -> int:
    return int(amount) * unit + round(amount % 1 * unit)


def nanoseconds(written: Any, unit: int = 0) -> int:
    """Read a time: a number, ISO 8601, or JavaScript's pair of seconds and nanoseconds."""
    if written is None or written == "":
        return 0
    if (amount := number(written)) is not None:
        return scaled(amount, unit or unit_of(amount))
    if isinstance(written, list) and [type(part) for part in written] == [int, int]:
        return int(written[0] * 10**9 + written[1])
    try:
        time = datetime.fromisoformat(written.removesuffix(" UTC"))
    except (AttributeError, ValueError):
        raise Unusable("a time is neither ISO 8601 nor a number since 1970") from None
    return (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) * 1000


@lru_cache(maxsize=1024)
def _folded(key: str) -> str:
    return re.sub(r"[\W_]", "", key).lower()


def folded(found: Any) -> Fields:
    """Make `span_id`, `spanId` and `SpanID` one key."""
    if not isinstance(found, dict):
        return {}
    return {_folded(key[:64]): value for key, value in found.items()}


def first(fields: Fields, *keys: str) -> Any:
    for key in keys:
        if (value := fields.get(key)) is not None:
            return value
    return None


def parsed(value: Any) -> Any:
    """Return what a string holds if that is JSON, and anything else as it is."""
    try:
        return msgspec.json.decode(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def objects(found: Any) -> list[Fields]:
    return [item for item in found if isinstance(item, dict)] if isinstance(found, list) else []


def attributes_of(found: Any) -> Fields:
    """Read an object, its JSON text, or a list of keys and values as OTLP and Jaeger have."""
    found = parsed(found)
    if isinstance(found, dict):
        return dict(found)
    return {str(item.get("key")): _unwrapped(item.get("value")) for item in objects(found)}


def _unwrapped(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    kinds = folded(value)
    if (array := kinds.get("arrayvalue")) is not None:
        return [_unwrapped(item) for item in objects(folded(array).get("values"))]
    if (pairs := kinds.get("kvlistvalue")) is not None:
        return attributes_of(folded(pairs).get("values"))
    return first(kinds, *_SCALARS)
