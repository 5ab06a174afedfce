"""Content encodings."""

import gzip
import random
import tracemalloc
import zlib

import cramjam
import pytest
import zstandard

from spanguard.otlp.compression import decompress
from spanguard.otlp.errors import Malformed, TooLarge, UnsupportedType

LIMIT = 2**20
CONTENT = random.Random(0).randbytes(4096) * (LIMIT // 4096)
unsized_zstd = zstandard.ZstdCompressor(write_content_size=False).compress
encodings = pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", gzip.compress),
        (" GZIP ", gzip.compress),
        ("zlib", zlib.compress),
        ("deflate", zlib.compress),
        ("zstd", zstandard.compress),
        ("zstd", unsized_zstd),
        ("snappy", cramjam.snappy.compress_raw),
        ("snappy", cramjam.snappy.compress),
        ("x-snappy-framed", cramjam.snappy.compress),
        ("lz4", cramjam.lz4.compress),
    ],
)


@encodings
def test_the_limit_is_exact(encoding, compress):
    assert decompress(bytes(compress(CONTENT)), encoding, LIMIT) == CONTENT
    with pytest.raises(TooLarge, match=f"over {LIMIT} bytes"):
        decompress(bytes(compress(CONTENT + b"x")), encoding, LIMIT)


@encodings
def test_a_bomb_is_refused_without_being_expanded(encoding, compress):
    bomb = bytes(compress(bytes(32 * LIMIT)))
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge):
            decompress(bomb, encoding, LIMIT)
        assert tracemalloc.get_traced_memory()[1] < 8 * LIMIT
    finally:
        tracemalloc.stop()


@encodings
def test_a_body_that_is_cut_short_or_not_compressed_is_malformed(encoding, compress):
    whole = bytes(compress(CONTENT))
    for body in (whole[:-3], whole[: len(whole) // 2 + 1], b"\x0a\x02not compressed"):
        with pytest.raises(Malformed, match="not valid"):
            decompress(body, encoding, LIMIT)


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [("gzip", gzip.compress), ("zstd", unsized_zstd), ("lz4", cramjam.lz4.compress)],
)
def test_every_member_is_read_and_checked(encoding, compress):
    body = bytes(compress(b"one")) + bytes(compress(b"two"))
    assert decompress(body, encoding, LIMIT) == b"onetwo"
    with pytest.raises(TooLarge):
        decompress(body, encoding, 5)
    with pytest.raises(Malformed):
        decompress(body[:-2], encoding, LIMIT)


def test_many_lz4_frames_come_out_whole():
    parts = [CONTENT[:300_000], b"", b"short", CONTENT[300_000:900_000], b"last"]
    body = b"".join(bytes(cramjam.lz4.compress(part)) for part in parts)
    assert decompress(body, "lz4", LIMIT) == b"".join(parts)


def test_the_size_that_snappy_states_is_not_reserved(monkeypatch):
    stated = bytes(cramjam.snappy.compress_raw(bytes(LIMIT)))
    assert decompress(stated, "snappy", LIMIT) == bytes(LIMIT)
    monkeypatch.setattr(cramjam.snappy, "decompress_raw", pytest.fail)
    with pytest.raises(Malformed, match="cut short"):
        decompress(stated[:20], "snappy", LIMIT)


@pytest.mark.parametrize("encoding", ["", "identity"])
def test_no_encoding(encoding):
    assert decompress(b"abc", encoding, LIMIT) == b"abc"


def test_an_unknown_encoding_is_named():
    with pytest.raises(UnsupportedType, match="'br' is not supported; use gzip"):
        decompress(b"abc", "br", LIMIT)
