"""Reads OTLP requests from files: JSON or protobuf, one or many, gzipped or not."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from typing import IO, Final

import msgspec

from spanguard.otlp.errors import Malformed, Refusal
from spanguard.otlp.json_codec import to_protobuf
from spanguard.otlp.requests import sound_body
from spanguard.otlp.signals import LOGS, TRACES
from spanguard.otlp.validation import Traces, parse_traces

MAX_REQUEST: Final = 256 * 2**20
_BINARY: Final = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_SIGNAL_KEY: Final = re.compile(rb'"resource_?(spans|logs|metrics)"\s*:', re.I)

# A trace request, or the protobuf of a logs request.
Request = Traces | bytes


class InputError(Exception):
    pass


def read_requests(name: str, file: io.BufferedReader) -> Iterator[Request]:
    try:
        head = _head(file)
        if head.startswith(b"\x1f\x8b"):
            file = io.BufferedReader(gzip.GzipFile(fileobj=file), 1 << 20)
            head = _head(file)
        encoding = json.detect_encoding(head)
        if head.startswith((b"\xff\xfe", b"\xfe\xff")) or head[:2] == b"{\0":
            yield from _json(name, (line.encode() for line in io.TextIOWrapper(file, encoding)))
        elif _BINARY.search(head):
            yield from _protobuf(name, file, framed=not head.startswith(b"\n"))
        else:
            yield from _json(name, iter(lambda: file.readline(MAX_REQUEST + 1), b""))
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise InputError(f"{name}: {error}") from None


def _head(file: io.BufferedReader) -> bytes:
    return file.peek(512)[:512]


def _read(file: IO[bytes], most: int) -> bytes:
    """`file.read(most)` would reserve that much memory, however short the file is."""
    content = io.BytesIO()
    while piece := file.read(min(most - content.tell(), 1 << 20)):
        content.write(piece)
    return content.getvalue()


def _protobuf(name: str, file: IO[bytes], *, framed: bool) -> Iterator[Request]:
    """The Collector's file exporter puts each request's length before it."""
    if not framed:
        yield _checked(name, _read(file, MAX_REQUEST + 1))
        return
    number = 0
    while length := file.read(4):
        number += 1
        size = int.from_bytes(length)
        body = _read(file, size) if size <= MAX_REQUEST else b""
        if len(body) != size or len(length) != 4:
            what = "is neither OTLP/JSON nor protobuf" if number == 1 else "is cut short"
            raise InputError(f"{name}, request {number}: the file {what}")
        yield _checked(f"{name}, request {number}", body)


def _json(name: str, lines: Iterator[bytes]) -> Iterator[Request]:
    """A document is one line or, if indented, runs to the next line that holds only its `}`."""
    pending: list[bytes] = []
    size = first = 0
    for number, line in enumerate(lines, 1):
        if not pending:
            line = line.removeprefix(b"\xef\xbb\xbf")
            if not line.strip():
                continue
            first, size = number, 0
        pending.append(line)
        size += len(line)
        if size > MAX_REQUEST or (line.rstrip().endswith(b"}") and _complete(pending)):
            yield from _document(name, first, b"".join(pending))
            pending = []
    if pending:
        yield from _document(name, first, b"".join(pending))


def _complete(lines: list[bytes]) -> bool:
    last = lines[-1]
    if len(lines) == 1 or (last.startswith(b"{") and _SIGNAL_KEY.search(last, 0, 64)):
        return True
    return last.rstrip() == b"}" and lines[1].startswith((b" ", b"\t"))


def _signals_in(text: bytes) -> set[bytes]:
    """Return which of spans, logs and metrics a document has at its top level."""
    if first := _SIGNAL_KEY.match(text[:200].lstrip().removeprefix(b"{").lstrip()):
        return {first[1].lower()}
    try:
        keys = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return set()
    return {match[1].lower() for key in keys if (match := _SIGNAL_KEY.match(f'"{key}":'.encode()))}


def _document(name: str, line: int, text: bytes) -> Iterator[Request]:
    try:
        signals = _signals_in(text)
        if b"logs" in signals:
            yield sound_body(LOGS, to_protobuf(LOGS, text)[0])
        if b"spans" in signals or not signals:
            request = _checked(f"{name}, line {line}", text, json_text=True)
            if not signals and text.translate(None, b" \t\r\n") != b"{}":
                raise Malformed("not OTLP/JSON: it has no resourceSpans at its top level")
            yield request
    except Malformed as error:
        line += text.count(b"\n", 0, error.offset or 0)
        raise InputError(f"{name}, line {line}: {error}") from None


def _checked(where: str, body: bytes, *, json_text: bool = False) -> Traces:
    if len(body) > MAX_REQUEST:
        raise InputError(f"{where}: one request is over {MAX_REQUEST >> 20} MiB; split it up")
    if json_text:
        body = to_protobuf(TRACES, body)[0]
    try:
        traces = parse_traces(body)
    except Refusal as error:
        raise InputError(f"{where}: {error}") from None
    if traces.rejected:
        raise InputError(f"{where}: {traces.why}")
    return traces
