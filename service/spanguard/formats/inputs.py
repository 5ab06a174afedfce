"""Reads a stream of bytes: compressed or not, framed or not, protobuf or text."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import IO, Final

from spanguard.formats import otlp
from spanguard.formats.errors import InputError, NotTraces, Warn
from spanguard.formats.otlp import Request
from spanguard.formats.text import requests_in_text
from spanguard.formats.values import Unusable

MAX_REQUEST: Final = 256 * 2**20
# A longer line of OTLP is read in pieces.
_MAX_LINE: Final = 32 * 2**20
_CHUNK: Final = 2**20
_MAX_LAYERS: Final = 3
_GZIP: Final = b"\x1f\x8b"
_ZSTD: Final = b"\x28\xb5\x2f\xfd"
# Control characters, except those that a program prints to a terminal.
_BINARY: Final = re.compile(rb"[\x00-\x06\x0e-\x19\x1c-\x1f]")
_WIDE: Final = re.compile(rb"\xff\xfe|\xfe\xff|[\s{\[]\0[\s\"{\[]\0|\0[{\[]\0")


def requests_in(document: bytes, where: str) -> Iterator[Request]:
    """Read one answer of a backend's API. An answer that lists no spans yields nothing."""
    return read_requests(where, io.BufferedReader(io.BytesIO(document)), _refuse)


def _refuse(warning: str) -> None:
    raise InputError(warning)


def read_requests(
    name: str, file: io.BufferedReader, warn: Warn, layers: int = 0
) -> Iterator[Request]:
    try:
        head = file.peek(512)[:512]
        if layers > _MAX_LAYERS:
            raise NotTraces(name, "an archive of archives")
        if head.startswith(_GZIP):
            file = io.BufferedReader(gzip.GzipFile(fileobj=file), _CHUNK)
            yield from read_requests(name, file, warn, layers + 1)
        elif head.startswith(_ZSTD):
            from spanguard.formats.zstd import decompressed

            yield from read_requests(name, decompressed(file), warn, layers + 1)
        elif _WIDE.match(head) or not _BINARY.search(head):
            yield from _text(name, file, head, warn)
        elif head.startswith(b"\n"):
            yield _protobuf(name, otlp.unwrapped(_read(file, MAX_REQUEST + 1)))
        elif layers and head[0] > MAX_REQUEST >> 24:
            raise NotTraces(name, "compressed binary data")
        else:
            yield from _frames(name, file, warn, layers)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{name}: {error}") from None


def _read(file: IO[bytes], most: int) -> bytes:
    """`file.read(most)` would reserve that much memory, however short the file is."""
    content = io.BytesIO()
    while piece := file.read(min(most - content.tell(), _CHUNK)):
        content.write(piece)
    return content.getvalue()


def _protobuf(where: str, body: bytes) -> Request:
    if len(body) > MAX_REQUEST:
        raise InputError(f"{where}: one request is over {MAX_REQUEST >> 20} MiB; split it up")
    try:
        return otlp.of_protobuf(body)
    except Unusable as error:
        raise InputError(f"{where}: {error}") from None


def _frames(name: str, file: IO[bytes], warn: Warn, layers: int) -> Iterator[Request]:
    """The Collector's file exporter puts each request's length before it."""
    number = 0
    while length := file.read(4):
        number += 1
        where, size = f"{name}, request {number}", int.from_bytes(length)
        body = _read(file, size) if size <= MAX_REQUEST else b""
        if number == 1 and not body.startswith((b"\n", b"{", _ZSTD)) and (size or file.read(1)):
            raise NotTraces(name, "binary data")
        if len(length) == 4 and size > MAX_REQUEST:
            raise InputError(f"{where}: its length is over {MAX_REQUEST >> 20} MiB")
        if len(body) != size or len(length) != 4:
            if number == 1:
                raise InputError(f"{where}: the file is cut short")
            warn(f"{where}: the file is cut short")
        elif body.startswith((b"{", _ZSTD)):
            yield from read_requests(where, io.BufferedReader(io.BytesIO(body)), warn, layers + 1)
        else:
            yield _protobuf(where, body)


def _text(name: str, file: IO[bytes], head: bytes, warn: Warn) -> Iterator[Request]:
    """Lines of sound OTLP go straight to protobuf. The first other line ends that."""
    number, line, found = 1, b"", False
    while otlp.LINE.match(head) and (line := file.readline(_MAX_LINE)):
        if match := otlp.LINE.match(line):
            if not line[-64:].rstrip().endswith(b"}") or len(line) == _MAX_LINE:
                break
            signal = match[1].lower()
            try:
                if signal != b"metrics":
                    yield otlp.of_json(line, logs=signal == b"logs")
            except Unusable:
                break
            found = True
        elif line.strip():
            break
        number += 1
    encoding = json.detect_encoding(head) if _WIDE.match(head) else "utf-8-sig"
    read = (line[at : at + _CHUNK] for at in range(0, len(line), _CHUNK))
    chunks = codecs.iterdecode(
        chain(read, iter(lambda: file.read(_CHUNK), b"")), encoding, "replace"
    )
    yield from requests_in_text(name, chunks, number, warn, found=found)
