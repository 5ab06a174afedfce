"""Sets a damaged spool aside, and rescues what can still be read from it.

The damaged files wait in a folder called `rescuing` until the hop has resumed from the new spool.
A start that finds that folder begins the rescue again, so an interrupted one loses nothing.
"""

import logging
import shutil
import sqlite3
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Final, Literal

from spanguard.spool.database import PAGE_SIZE, Spool, Table, is_damage
from spanguard.spool.folder import Folder

_RESCUING: Final = "rescuing"
_LOG_SIZE: Final = 2**20
_TABLES: Final[tuple[Table, ...]] = ("inbox", "outbox", "rejected")
# Past an unreadable page, this many ids are tried one by one before the search takes strides.
_SINGLE_STEPS: Final = 1024
_LAST_ID: Final = 2**48
# Where SQLite's header says how many pages the file has. Zero means as many as there are.
_PAGE_COUNT: Final = slice(28, 32)
_log = logging.getLogger(__name__)


def known_damage(folder: Folder) -> str:
    """Say what is wrong before SQLite is asked, which deletes the log of an empty database."""
    if (folder.path / _RESCUING).exists():
        return "its rescue was interrupted"
    if folder.found_damage.exists():
        return "found while the hop last ran"
    if folder.used_before and not _size(folder.spool):
        return "it is empty" if folder.spool.exists() else "it is missing"
    return ""


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _log_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


@contextmanager
def rescue(folder: Folder, cause: str, *, keep_state: bool) -> Iterator[None]:
    """Replace the spool by what is readable in it. The block resumes from the new one."""
    staging = folder.path / _RESCUING
    damaged = staging / folder.spool.name
    staging.mkdir(exist_ok=True)
    if not damaged.exists():
        if _log_of(folder.spool).exists():
            _log_of(folder.spool).rename(_log_of(damaged))
        folder.spool.touch()
        folder.spool.rename(damaged)
    for leftover in (_log_of(folder.spool), folder.spool):
        leftover.unlink(missing_ok=True)
    with closing(Spool(folder.spool, _LOG_SIZE)) as new, _opened(damaged) as old:
        rescued = 0 if old is None else _copy(old, new, keep_state)
    yield
    folder.found_damage.unlink(missing_ok=True)
    aside = mkdtemp(prefix=time.strftime("damaged-%Y%m%dT%H%M%S-"), dir=folder.path)
    staging.rename(aside)
    _log.error(
        "the spool is damaged (%s) and has been set aside in %s; %d spans, log records and "
        "metrics were rescued from it, and any others that it held are not delivered. "
        "Delete that folder when you are done with it: it counts against --disk-limit",
        *(cause, aside, rescued),
    )


@contextmanager
def _passing_over_damage() -> Iterator[None]:
    """Any other error, such as a full disk, stops the rescue so that it is tried again."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        if not is_damage(error):
            raise


@contextmanager
def _opened(damaged: Path) -> Iterator[Spool | None]:
    """Open the file or, if its first page is unreadable, a copy with a sound one."""
    with ExitStack() as stack:
        old = None
        if _size(damaged) >= PAGE_SIZE:
            with _passing_over_damage():
                spool = stack.enter_context(closing(Spool(damaged, _LOG_SIZE, damaged=True)))
                spool.check_schema()
                old = spool
        if old is None:
            stack.close()
            scratch = damaged.with_name("copy")
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            stack.callback(shutil.rmtree, scratch)
            copy = _mended_copy(damaged, scratch)
            with _passing_over_damage():
                old = stack.enter_context(closing(Spool(copy, _LOG_SIZE, damaged=True)))
        yield old


def _mended_copy(damaged: Path, scratch: Path) -> Path:
    """Every spool's tables begin on the same pages, so a new one's first page fits any other."""
    copy = scratch / damaged.name
    Spool(copy, _LOG_SIZE).close()
    with copy.open("r+b") as target, damaged.open("rb") as source:
        first = bytearray(target.read(PAGE_SIZE))
        first[_PAGE_COUNT] = bytes(4)
        target.seek(0)
        target.write(first)
        source.seek(PAGE_SIZE)
        shutil.copyfileobj(source, target)
    with suppress(FileNotFoundError):
        shutil.copyfile(_log_of(damaged), _log_of(copy))
    return copy


def _copy(old: Spool, new: Spool, keep_state: bool) -> int:
    """Return how many items were copied. Trace states are not: with gaps they would mislead."""
    items = 0
    for table in _TABLES:
        for number in _ids(old, table):
            with _passing_over_damage():
                if (row := old.after(table, number - 1)) and row.id == number:
                    new.insert(table, [row])
                    items += row.items
    for number in _ids(old, "journal"):
        with _passing_over_damage():
            for found, content in old.journal(number - 1, 1):
                if found == number:
                    new.add_to_journal(number, content)
    # With the counters, whatever could not be rescued is counted as dropped.
    if keep_state:
        with _passing_over_damage(), new.transaction():
            new.set_state(dict(old.state()))
    return items


def _ids(old: Spool, table: Table | Literal["journal"]) -> Iterator[int]:
    """The table's ids, but for those on pages that cannot be read."""

    def readable(after: int) -> bool:
        with _passing_over_damage():
            found = old.id_after(table, after)
            return found is None or after < found < _LAST_ID
        return False

    after = 0
    while True:
        failed, step = -1, 0
        while not readable(after + step):
            failed, step = step, step + 1 if step < _SINGLE_STEPS else step * 2
            if step > _LAST_ID:
                return
        after += failed + 1
        after += bisect_left(range(after, after + step - failed - 1), True, key=readable)
        if (found := old.id_after(table, after)) is None:
            return
        yield (after := found)
