"""Reads tool execution logs: CSV with any usual separator, JSON lines, or a JSON document."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import Any, Final

from spanguard.backfill.rows import Row
from spanguard.backfill.times import TimeFormat, Unclear, nanoseconds
from spanguard.model.spans import MAX_NAME

MAX_LINE: Final = 16 * 2**20
MAX_DOCUMENT: Final = 256 * 2**20
# How far down a header, or the first JSON line, may be.
_HEAD: Final = 100
_TIME_ENDINGS: Final = (
    "",
    "time",
    "timestamp",
    "ts",
    "edat",
    "timeunixnano",
    "s",
    "ms",
    "us",
    "ns",
)
# The names that each column goes by, without case and punctuation; the better ones first.
_COLUMNS: Final = {
    "call_id": ("callid", "toolcallid", "genaitoolcallid"),
    "start": tuple(f"start{ending}" for ending in _TIME_ENDINGS),
    "end": (*(f"end{ending}" for ending in _TIME_ENDINGS), "finishedat"),
    "tool": ("tool", "toolname", "genaitoolname"),
    "error": ("error", "errormessage", "errortype"),
}
_REQUIRED: Final = ("call_id", "start", "end")
_NOTHING: Final = ("", "-", "null", "none", "nil", "nan", "n/a", "na", "#n/a", "\\n")
_NO_ERROR: Final = (*_NOTHING, "false", "f", "no", "n", "0", "0.0", "ok")
# Terminal colours, and what fixed-width exports fill a field with.
_PADDING: Final = re.compile(r"\x1b\[[\d;]*m|\x00+$")
_BETWEEN_RECORDS: Final = re.compile(r"[\s,\[\]]*")
# Numbers stay text, so that nanoseconds are not rounded.
_JSON: Final = json.JSONDecoder(parse_float=str, parse_int=str, strict=False)

# A line number, with that line's fields or with why it has none.
_Record = tuple[int, dict[str, Any] | str]


class LogError(Exception):
    """The file cannot be used. The text says why, and where."""


def read_log(file: io.BufferedReader, time_format: TimeFormat) -> Iterator[tuple[int, Row | str]]:
    """Yield each row, or why it is invalid, with its line number."""
    try:
        for line, record in _records(file):
            try:
                yield line, record if isinstance(record, str) else _row(record, time_format)
            except ValueError as error:
                yield line, str(error)
            except Unclear as error:
                raise LogError(f"line {line}: {error}") from None
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise LogError(str(error)) from None


def _text(value: object) -> str:
    text = _PADDING.sub("", value).strip() if isinstance(value, str) else ""
    return "" if text.lower() in _NOTHING else text.encode(errors="replace").decode()


def _row(record: dict[str, Any], time_format: TimeFormat) -> Row:
    if lacking := [name for name in _REQUIRED if not _text(record.get(name))]:
        raise ValueError(f"no {', '.join(lacking)}")
    times = []
    for name in ("start", "end"):
        try:
            times.append(nanoseconds(_text(record[name]), time_format))
        except (ValueError, Unclear) as error:
            kind = Unclear if isinstance(error, Unclear) else ValueError
            raise kind(f"{name} {record[name][:60]!a} {error}") from None
    if times[1] < times[0]:
        raise ValueError("end is before start")
    # An export puts an apostrophe before what a spreadsheet would take for a formula.
    call_id = re.sub(r"^'(?=[=+@-])", "", _text(record["call_id"]))
    failure = record.get("error")
    failed = failure.strip().lower() not in _NO_ERROR if isinstance(failure, str) else bool(failure)
    return Row(call_id[:MAX_NAME], times[0], times[1], _text(record.get("tool"))[:MAX_NAME], failed)


@lru_cache(maxsize=64)
def _columns(names: tuple[str, ...]) -> dict[str, int]:
    """Return where each known column is. A unit in brackets is no part of its name."""
    plain = [re.sub(r"\(.*\)|\[.*\]|[\W_]", "", name[:100].lower()) for name in names]
    places = {
        ours: [plain.index(n) for n in known if n in plain] for ours, known in _COLUMNS.items()
    }
    return {ours: found[0] for ours, found in places.items() if found}


def _lines(file: io.BufferedReader) -> Iterator[str]:
    if file.peek(2).startswith(b"\x1f\x8b"):
        file = io.BufferedReader(gzip.GzipFile(fileobj=file))
    text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="replace")
    # Files that were joined have a byte order mark each.
    while line := text.readline(MAX_DOCUMENT):
        yield line.removeprefix("\ufeff")


def _records(file: io.BufferedReader) -> Iterator[_Record]:
    lines = _lines(file)
    head = list(islice(lines, _HEAD))
    start = "".join(line[:1000] for line in head).lstrip()
    if re.match(r"\[\s*[{\]]|\{\s*\n|\{.*[\[,]\s*\n[ \t]|\{.*\[\s*\n", start):
        return _document(chain(head, lines))
    csv.field_size_limit(MAX_LINE)
    closest: dict[str, int] = {}
    for number, line in enumerate(head, 1):
        if line.lstrip().startswith("{"):
            return _json_lines(chain(head, lines))
        for separator in ",;\t| ":
            names = next(csv.reader([line[:65536]], delimiter=separator, skipinitialspace=True), [])
            columns = _columns(tuple(names))
            if all(name in columns for name in _REQUIRED) and (separator != " " or len(names) < 6):
                return _table(chain(head[number:], lines), number, separator, names)
            closest = max(closest, columns, key=len)
    if not start:
        raise LogError("the file is empty")
    lacking = ", ".join(name for name in _REQUIRED if name not in closest)
    raise LogError(f"it is neither JSON nor CSV with a header; found no column for {lacking}")


def _table(lines: Iterable[str], above: int, separator: str, names: list[str]) -> Iterator[_Record]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    columns = _columns(tuple(names))
    while True:
        line = above + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if above + reader.line_num > line:
                raise LogError(f"line {line}: a quote is not closed") from None
            yield line, "a quote is out of place"
            continue
        if "".join(cells[len(names) :]).strip():
            yield line, f"{len(cells)} cells under a header of {len(names)}"
        elif cells != names and "".join(cells).strip():
            yield line, {name: cells[at] for name, at in columns.items() if at < len(cells)}


def _objects(line: int, value: object) -> Iterator[_Record]:
    if not isinstance(value, dict):
        yield line, "not a JSON object"
        return
    columns, values = _columns(tuple(value)), list(value.values())
    lists = [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict)]
    # An API's answer has its rows in one list, beside counts and cursors.
    if len(lists) == 1 and "call_id" not in columns:
        for item in lists[0]:
            yield from _objects(line, item)
    else:
        yield line, {name: values[at] for name, at in columns.items()}


def _json_lines(lines: Iterable[str]) -> Iterator[_Record]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield from _objects(number, _JSON.decode(line.strip().removesuffix(",")))
            except (ValueError, RecursionError):
                yield number, "not valid JSON"


def _document(lines: Iterable[str]) -> Iterator[_Record]:
    """An array, or objects one after another that each take several lines."""
    whole = io.StringIO()
    for piece in lines:
        whole.write(piece)
        if whole.tell() >= MAX_DOCUMENT:
            raise LogError(f"the document is over {MAX_DOCUMENT >> 20} MiB; write it as JSON lines")
    text, line, start, end = whole.getvalue(), 1, 0, 0
    while (gap := _BETWEEN_RECORDS.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = _JSON.raw_decode(text, start)
            yield from _objects(line, value)
        except (ValueError, RecursionError) as error:
            raise LogError(f"line {getattr(error, 'lineno', line)}: not valid JSON") from None
