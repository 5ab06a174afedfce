"""Reads the files that `check` is given."""

import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import cast

from spanguard.offline.checker import BatchChecker
from spanguard.offline.inputs import InputError, Request, read_requests

# Below this size, reading is over before a progress bar could be read.
_LONG_INPUT = 8 * 2**20


def read_files(names: list[str], checker: BatchChecker) -> None:
    requests = 0
    for name in names:
        for request in _requests(name):
            requests += 1
            checker.add(request)
    if not requests:
        raise InputError(f"{', '.join(names)}: no traces or logs in the input")


def _size(name: str) -> int | None:
    status = os.fstat(0) if name == "-" else os.stat(name)
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def _requests(name: str) -> Iterator[Request]:
    shown = "standard input" if name == "-" else name
    try:
        size = _size(name)
        stdin = nullcontext(cast(io.BufferedReader, sys.stdin.buffer))
        with stdin if name == "-" else open(name, "rb", 1 << 20) as file:
            requests = read_requests(shown, cast(io.BufferedReader, file))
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
