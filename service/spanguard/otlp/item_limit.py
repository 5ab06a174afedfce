"""Refuses a request of millions of tiny items before parsing it takes fifty times its size."""

from contextlib import suppress
from typing import Final

from spanguard.otlp.envelopes import Bundle, unpack
from spanguard.otlp.errors import TooLarge

MAX_ITEMS: Final = 250_000
# A smaller request cannot hold enough to matter, and is counted after it is parsed.
_SMALL: Final = 2 * 2**20
_MANY_TAGS: Final = 1_000_000
_STRIDE: Final = 251
# The tags of a request's resources, of their scopes, and of those scopes' items.
_TAGS: Final = (0x0A, 0x12, 0x12)
_FIXED_SIZES: Final = {1: 8, 5: 4}


def counted(body: bytes) -> tuple[list[Bundle], bool, int]:
    """Unpack a request and count its items. Raises DecodeError."""
    # Walking the wire format is slow, so a sample of the bytes decides whether it is needed.
    sample = body[::_STRIDE] if len(body) > _SMALL else b""
    if (sample.count(0x0A) + sample.count(0x12)) * _STRIDE > _MANY_TAGS:
        # The parser reports what is malformed.
        with suppress(IndexError):
            _walk(body, 0, len(body), 0, [0, 0, 0])
    bundles, retired = unpack(body, MAX_ITEMS)
    count = sum([len(items) for _, items in bundles])
    if count > MAX_ITEMS or len(bundles) > MAX_ITEMS:
        raise _too_many()
    return bundles, retired, count


def _too_many() -> TooLarge:
    return TooLarge(f"the request has over {MAX_ITEMS} items or scopes; send smaller batches")


def _varint(body: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (body[at] & 0x7F) << shift
        at += 1
        if body[at - 1] < 0x80:
            break
    return value, at


def _walk(body: bytes, at: int, end: int, level: int, fields: list[int]) -> None:
    while at < end:
        fields[level] += 1
        # Beside each scope or item there may be a header and a schema URL.
        if fields[level] > 3 * MAX_ITEMS:
            raise _too_many()
        tag, at = _varint(body, at)
        if tag & 7 in _FIXED_SIZES:
            at += _FIXED_SIZES[tag & 7]
        elif tag & 7 == 0:
            at = _varint(body, at)[1]
        elif tag & 7 == 2:
            size, at = _varint(body, at)
            if tag == _TAGS[level] and level < 2:
                _walk(body, at, min(end, at + size), level + 1, fields)
            at += size
