"""Reads attribute values, which the view schema leaves encoded. Odd types read as absent."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import msgspec
from opentelemetry.proto.common.v1.common_pb2 import AnyValue

from spanguard.model.spans import MAX_NAME

# Keys to encoded AnyValues. Test with `in` first: indexing a missing key inserts it.
Attributes = Mapping[str, bytes]

_STRING_TAG = 0x0A
_CACHED_SIZE = 64
# How a value of each size begins if it is one string field and nothing else.
_SHORT_STRINGS = {size + 2: bytes((_STRING_TAG, size)) for size in range(128)}


_object = msgspec.json.Decoder(dict[str, Any]).decode


def plain(value: AnyValue) -> Any:
    """Convert to Python's own types."""
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [plain(item) for item in value.array_value.values]
    if kind == "kvlist_value":
        return {item.key: plain(item.value) for item in value.kvlist_value.values}
    return None if kind in (None, "string_value_strindex") else getattr(value, str(kind))


def _decode(encoded: bytes) -> Any:
    return plain(AnyValue.FromString(encoded))


_decode_cached = lru_cache(maxsize=16384)(_decode)


def value(attributes: Attributes, key: str) -> Any:
    """Read a value that tends to recur, such as a kind or a count. Do not change the result."""
    if key not in attributes:
        return None
    encoded = attributes[key]
    return _decode_cached(encoded) if len(encoded) <= _CACHED_SIZE else _decode(encoded)


def text(attributes: Attributes, key: str) -> str:
    """Read a name or an id."""
    if key not in attributes:
        return ""
    encoded = attributes[key]
    if encoded[:2] == _SHORT_STRINGS.get(len(encoded)):
        return encoded[2:].decode()
    found = _decode(encoded)
    return str(found)[:MAX_NAME] if type(found) in (str, int) else ""


def _count(encoded: bytes) -> int:
    return as_count(_decode(encoded))


def as_count(found: Any) -> int:
    try:
        return min(max(int(found), -1), 2**62)
    except (TypeError, ValueError, OverflowError):
        return -1


_count_cached = lru_cache(maxsize=32768)(_count)


def count(attributes: Attributes, key: str) -> int:
    """Read a token count; -1 if there is none."""
    if key not in attributes:
        return -1
    encoded = attributes[key]
    return _count_cached(encoded) if len(encoded) <= _CACHED_SIZE else -1


def document(attributes: Attributes, key: str) -> bytes | None:
    """Read JSON text, whether it was recorded as a string or as a structured value."""
    if key not in attributes:
        return None
    encoded = attributes[key]
    size = len(encoded)
    if size > 130:
        # One string field with a length of two bytes, and nothing else.
        if encoded[0] == _STRING_TAG and encoded[1] >= 128 > encoded[2]:
            if encoded[1] - 128 + (encoded[2] << 7) == size - 3:
                return encoded[3:]
    elif encoded[:2] == _SHORT_STRINGS.get(size):
        return encoded[2:]
    return as_json(_decode(encoded))


def unquoted(attributes: Attributes, key: str) -> str:
    """Read a name or an id that may be JSON-encoded."""
    return text(attributes, key).strip('"')


def fields(content: bytes | None) -> dict[str, Any]:
    """Read a JSON object."""
    try:
        return _object(content or b"{}")
    except (ValueError, RecursionError):
        return {}


def as_json(found: Any) -> bytes | None:
    """Return a string as the JSON that it holds, and anything else encoded as JSON."""
    if isinstance(found, str):
        return found.encode()
    return found if found is None or isinstance(found, bytes) else msgspec.json.encode(found)
