"""Reads the files and folders that `check` is given."""

import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import cast

from spanguard.formats import InputError, NotTraces, Request, read_requests
from spanguard.model.text import printable
from spanguard.offline.checker import BatchChecker

# Below this size, reading is over before a progress bar could be read.
_LONG_INPUT = 8 * 2**20
# Documents and code may quote a span, so they are not searched for one.
_NOT_DATA = (".md", ".rst", ".html", ".py", ".ipynb", ".js", ".ts", ".go", ".sh", ".yaml", ".yml")


def read_files(names: list[str], checker: BatchChecker) -> None:
    requests = 0
    for name in names:
        for request in _in_folder(name) if name != "-" and os.path.isdir(name) else _requests(name):
            requests += 1
            checker.add(request)
    if not requests:
        raise InputError(f"{', '.join(names)}: no traces or logs in the input")


def _warn(message: str) -> None:
    print(f"spanguard check: warning: {printable(message)}; the rest is judged", file=sys.stderr)


def _refuse(error: OSError) -> None:
    raise InputError(f"{error.filename}: {error.strerror}")


def _in_folder(top: str) -> Iterator[Request]:
    """Hidden files and folders are left out."""
    for folder, folders, names in os.walk(top, onerror=_refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in sorted(Path(folder, name) for name in names if not name.startswith(".")):
            if path.suffix.lower() in _NOT_DATA or not path.is_file():
                _warn(f"{path}: skipped, as it is not a trace file")
                continue
            try:
                yield from _requests(str(path))
            except NotTraces as error:
                _warn(f"{path}: skipped, as there are no spans in {error.found}")


def _size(name: str) -> int | None:
    status = os.fstat(0) if name == "-" else os.stat(name)
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def _requests(name: str) -> Iterator[Request]:
    shown = "standard input" if name == "-" else name
    try:
        size = _size(name)
        stdin = nullcontext(cast(io.BufferedReader, sys.stdin.buffer))
        with stdin if name == "-" else open(name, "rb", 1 << 20) as file:
            requests = read_requests(shown, cast(io.BufferedReader, file), _warn)
            if not sys.stderr.isatty() or (size is not None and size < _LONG_INPUT):
                yield from requests
                return
            from tqdm import tqdm

            unit = "B" if size else " requests"
            with tqdm(desc=shown, total=size, unit=unit, unit_scale=True, leave=False) as bar:
                for request in requests:
                    bar.update(file.tell() - bar.n if size else 1)
                    yield request
    except OSError as error:
        raise InputError(f"{shown}: {error.strerror}") from None
