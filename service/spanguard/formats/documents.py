"""Finds the JSON documents in a stream of text, and holds only a few megabytes of it at a time.

A larger document comes in pieces. Each has the shape of the whole, with a part of its long array.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, Final

from spanguard.otlp.json_codec import exact_number

# The most that is parsed in one piece, where a document cannot be divided.
MAX_VALUE: Final = 64 * 2**20
_WINDOW = 2 * 2**20
_PIECE = 2**18
_DIVISIBLE: Final = re.compile(
    r"data|results?|traces|spans|observations|batches|items|hits|rows|records"
    r"|(resource|scope|instrumentation_?library)_?(spans|logs)|log_?records",
    re.I,
)
_START: Final = re.compile(r'(?:\[\s*){0,4}\{\s*(?:["}]|\Z)|^\[\s*\]', re.M)
_SPACE: Final = re.compile(r"\s*")
_OF_A_TRACE: Final = re.compile(r'(?:trace_?id|span_?id|resource_?spans|resource_?logs)"', re.I)
# What is left of a word, a number or an escape where the text ends.
_STUMP: Final = re.compile(r"[\w.+\\-]{0,12}\s*\Z")
_REST_OF_LINE: Final = re.compile(r".{0,4096}")
_LARGE: Final = object()
_decode = json.JSONDecoder(parse_float=exact_number).raw_decode


class Unreadable(Exception):
    """`cut` says that the text ends inside a document, none of which has been yielded."""

    def __init__(self, line: int, why: str, *, cut: bool = False) -> None:
        super().__init__(f"line {line}: {why}")
        self.line, self.cut = line, cut


class Documents:
    def __init__(self, chunks: Iterator[str], line: int = 1) -> None:
        self._chunks = chunks
        self._text = ""
        self._ended = False
        self._at = self._passed = self._counted = 0
        self._line = line
        self.has_other_text = False

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        """Yield each document, or piece of one, with its first line. Other text is passed over."""
        while self._find_start():
            line = self._line_at(self._at)
            try:
                value = self._small()
            except json.JSONDecodeError as error:
                if self._is_cut(error) or self._is_of_a_trace(error):
                    raise self._unreadable(error, may_be_cut=True) from None
                self.has_other_text = True
                self._at = max(error.pos, self._at + 1)
                continue
            try:
                for piece in self._divided() if value is _LARGE else (value,):
                    yield line, piece
            except json.JSONDecodeError as error:
                raise self._unreadable(error, may_be_cut=False) from None

    def _unreadable(self, error: json.JSONDecodeError, *, may_be_cut: bool) -> Unreadable:
        line = self._line_at(min(error.pos, len(self._text.rstrip())))
        if self._is_cut(error):
            return Unreadable(line, "the JSON is cut short", cut=may_be_cut)
        return Unreadable(line, f"not valid JSON: {error.msg.removesuffix(' at')}")

    def _line_at(self, position: int) -> int:
        self._line += self._text.count("\n", self._counted, position)
        self._counted = position
        return self._line

    def _fill(self, ahead: int) -> None:
        if self._ended or len(self._text) - self._at >= ahead:
            return
        self._line_at(self._at)
        parts = [self._text[self._at :]]
        self._passed += self._at
        size, self._at, self._counted = len(parts[0]), 0, 0
        while size < ahead + _WINDOW and not self._ended:
            parts.append(next(self._chunks, ""))
            size += len(parts[-1])
            self._ended = not parts[-1]
        self._text = "".join(parts)

    def _find_start(self) -> bool:
        while self._peek():
            match = _START.search(self._text, self._at)
            self.has_other_text |= not match or match.start() > self._at
            if match:
                self._at = match.start()
                return True
            # A start may straddle the end of the window.
            self._at = len(self._text) - (0 if self._ended else _WINDOW // 2)
        return False

    def _peek(self) -> str:
        """Move to the next character that is not a space, and return it."""
        while True:
            self._fill(_WINDOW)
            start = self._at
            self._at = space.end() if (space := _SPACE.match(self._text, start)) else start
            if self._at == start:
                return self._text[start : start + 1]

    def _take(self, expected: str) -> str:
        found = self._peek()
        if not found or found not in expected:
            raise json.JSONDecodeError(f"Expecting one of {expected}", self._text, self._at)
        self._at += 1
        return found

    def _is_cut(self, error: json.JSONDecodeError) -> bool:
        return error.msg.startswith("Unterminated") or bool(_STUMP.match(self._text, error.pos))

    def _is_of_a_trace(self, error: json.JSONDecodeError) -> bool:
        rest = _REST_OF_LINE.match(self._text, error.pos)
        return bool(rest and _OF_A_TRACE.search(self._text, self._at, rest.end()))

    def _small(self) -> Any:
        """Parse the next value, unless it runs past the text at hand."""
        self._peek()
        try:
            value, self._at = _decode(self._text, self._at)
        except json.JSONDecodeError as error:
            if self._ended or not self._is_cut(error):
                raise
            return _LARGE
        except (ValueError, RecursionError):
            why = "the JSON is nested too deeply, or has a number that is out of range"
            raise Unreadable(self._line_at(self._at), why) from None
        return value

    def _whole(self) -> Any:
        while (value := self._small()) is _LARGE:
            ahead = len(self._text) - self._at
            if ahead > MAX_VALUE:
                why = f"one trace or value is over {MAX_VALUE >> 20} MiB; split it up"
                raise Unreadable(self._line_at(self._at), why)
            self._fill(min(4 * ahead, MAX_VALUE + 1))
        return value

    def _pieces(self, depth: int) -> Iterator[Any]:
        value = self._small() if depth < 16 else self._whole()
        yield from self._divided(depth + 1) if value is _LARGE else (value,)

    def _divided(self, depth: int = 0) -> Iterator[Any]:
        first = self._peek()
        if first == "[":
            yield from self._array(depth)
        elif first == "{":
            yield from self._object(depth)
        else:
            yield self._whole()

    def _array(self, depth: int) -> Iterator[list[Any]]:
        items: list[Any] = []
        since = self._passed + self._at
        expected = "["
        while self._take(expected) != "]":
            expected = ",]"
            for piece in self._pieces(depth):
                if items and self._passed + self._at - since > _PIECE:
                    yield items
                    items, since = [], self._passed + self._at
                items.append(piece)
        yield items

    def _object(self, depth: int) -> Iterator[dict[str, Any]]:
        members: dict[str, Any] = {}
        expected = "{"
        while self._take(expected) != "}":
            expected = ",}"
            key = str(self._whole())
            self._take(":")
            # A Jaeger trace names its processes after its spans.
            if "traceID" in members or not _DIVISIBLE.fullmatch(key):
                members[key] = self._whole()
            elif (value := self._small()) is not _LARGE:
                members[key] = value
            else:
                yield from (members | {key: piece} for piece in self._divided(depth + 1))
                members = {}
        yield members
