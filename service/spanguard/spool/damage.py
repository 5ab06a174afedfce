"""Sets a damaged spool aside, and rescues what can still be read from it."""

import logging
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from spanguard.spool.database import Spool, Table

_log = logging.getLogger(__name__)
# How many ids in a row may be unreadable before the rest of a table is given up.
_MAX_SKIPS = 10_000


def marker(path: Path) -> Path:
    """A running hop that finds damage leaves this file and stops. The next start deals with it."""
    return path.with_name(path.name + ".is-damaged")


def replace_damaged(path: Path, log_size: int, cause: str) -> Spool:
    aside = path.with_name(f"damaged-{time.strftime('%Y%m%dT%H%M%S')}-{path.name}")
    for suffix in ("", "-wal", "-shm"):
        if (part := Path(f"{path}{suffix}")).exists():
            part.rename(f"{aside}{suffix}")
    marker(path).unlink(missing_ok=True)
    spool = Spool(path, log_size)
    rescued = 0
    try:
        with closing(Spool(aside, log_size)) as old:
            tables: tuple[Table, ...] = ("inbox", "outbox", "rejected")
            for table in tables:
                rescued += _rescue(old, spool, table)
    except Exception as error:
        _log.debug("the damaged spool cannot be opened: %s", error)
    _log.error(
        "the spool is damaged (%s) and has been set aside as %s; %d spans, log records and "
        "metrics were rescued from it, and any others that it held are not delivered. "
        "Delete that file when you are done with it: it counts against --disk-limit",
        *(cause, aside, rescued),
    )
    return spool


def _rescue(old: Spool, new: Spool, table: Table) -> int:
    after = skips = items = 0
    while skips < _MAX_SKIPS:
        try:
            row = old.after(table, after)
        except (sqlite3.DatabaseError, ValueError, KeyError):
            after, skips = after + 1, skips + 1
            continue
        if row is None or row.id <= after:
            break
        with new.transaction():
            new.insert(table, [row])
        after, skips, items = row.id, 0, items + row.items
    return items
