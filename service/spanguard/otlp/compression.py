"""The HTTP content encodings that the Collector sends, each undone within a size limit."""

from collections.abc import Callable
from typing import Any, Final

import cramjam
from isal import isal_zlib

from spanguard.otlp.errors import Malformed, TooLarge, UnsupportedType

_SNAPPY_MAGIC: Final = b"\xff\x06\x00\x00sNaPpY"
_GZIP: Final = 31
_ZLIB: Final = 15
# The Collector and most SDKs send one member; an unbounded number would take quadratic time.
_MAX_MEMBERS: Final = 1024


def gzip(body: bytes) -> bytes:
    return isal_zlib.compress(body, 1, _GZIP)


def too_large(limit: int) -> TooLarge:
    return TooLarge(
        f"the request is over {int(limit)} bytes; send smaller batches or raise --max-request-size"
        " (and --memory-limit, which must be 128MiB plus six times that)"
    )


def _inflate(body: bytes, limit: int, wbits: int) -> bytes:
    members = []
    for _ in range(_MAX_MEMBERS):
        stream = isal_zlib.decompressobj(wbits)
        members.append(stream.decompress(body, limit + 1))
        limit -= len(members[-1])
        if limit >= 0 and not stream.eof:
            raise ValueError("the data is cut short")
        body = stream.unused_data
        if limit < 0 or not body:
            return b"".join(members)
    raise ValueError("it has too many members")


def _framed(codec: Callable[[bytes, bytearray], int], body: bytes, limit: int) -> bytes:
    """The library bounds its output only by the size of a buffer that it is given."""
    size = min(max(len(body) * 16, 1 << 16), limit + 1)
    while True:
        target = bytearray(size)
        try:
            return bytes(memoryview(target)[: codec(body, target)])
        except cramjam.DecompressionError as error:
            if "failed to write whole buffer" not in str(error):
                raise
            if size > limit:
                raise too_large(limit) from None
            size = min(size * 8, limit + 1)


def _snappy(body: bytes, limit: int) -> bytes:
    if body.startswith(_SNAPPY_MAGIC):
        return _framed(cramjam.snappy.decompress_into, body, limit)
    size = cramjam.snappy.decompress_raw_len(body)
    if size > limit:
        raise too_large(limit)
    # The library reserves the stated size at once. At best, 3 bytes of snappy make 64.
    if size * 3 > len(body) * 64:
        raise ValueError("the data is cut short")
    return bytes(cramjam.snappy.decompress_raw(body))


_DECODERS: Final[dict[str, Callable[[bytes, int], bytes]]] = {
    "gzip": lambda body, limit: _inflate(body, limit, _GZIP),
    "zlib": lambda body, limit: _inflate(body, limit, _ZLIB),
    "deflate": lambda body, limit: _inflate(body, limit, _ZLIB),
    "zstd": lambda body, limit: _framed(cramjam.zstd.decompress_into, body, limit),
    "snappy": _snappy,
    "x-snappy-framed": _snappy,
    "lz4": lambda body, limit: _framed(cramjam.lz4.decompress_into, body, limit),
}
_ERRORS: Final[Any] = (ValueError, EOFError, isal_zlib.error, cramjam.DecompressionError)


def decompress(body: bytes, encoding: str, limit: int) -> bytes:
    encoding = encoding.strip().lower()
    if encoding in ("", "identity", "none"):
        return body
    if encoding not in _DECODERS:
        raise UnsupportedType(
            f"Content-Encoding {encoding[:40]!r} is not supported; use {', '.join(_DECODERS)}"
        )
    try:
        content = _DECODERS[encoding](body, limit) if body else b""
    except _ERRORS as error:
        raise Malformed(f"the body is not valid {encoding}: {error}") from None
    if len(content) > limit:
        raise too_large(limit)
    return content
