"""The spool's tables. One thread uses it, and a commit is synced before it returns.

SQLite notices a broken structure but not a changed value, so each row carries a checksum.
"""

import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final, Literal, NamedTuple

import msgspec
import zstandard
from isal.isal_zlib import crc32

from spanguard.detector import StatePage
from spanguard.otlp.signals import SIGNALS, Signal
from spanguard.otlp.tenants import NO_TENANT, Tenant

# Covers the tables, the queued requests, the journal and the named state. What is remembered of
# traces in flight has a version of its own: `detector.core.LAYOUT`.
# Since 1, a row can have headers without a tenant's name, and one table has been renamed.
FORMAT: Final = 2
PAGE_SIZE: Final = 32 * 1024
# Nothing is acknowledged while the log is folded in, so that is done in short steps.
_FOLD_PAGES: Final = 128
# At this level, compressing a request costs less than writing the bytes that it saves.
_compress: Final = zstandard.ZstdCompressor(level=-15).compress

# `inbox` holds requests as they came, `outbox` batches that wait for the downstream, and
# `rejected` what it will not take. The body is last, so that the rest is read without it.
Table = Literal["inbox", "outbox", "rejected"]
_ROWS: Final = """
CREATE TABLE {} (
    id INTEGER PRIMARY KEY, signal TEXT, tenant TEXT, count INTEGER, stored REAL,
    size INTEGER, crc INTEGER, body BLOB
);"""
_SCHEMA: Final = f"""
BEGIN;
{_ROWS.format("inbox")} {_ROWS.format("outbox")} {_ROWS.format("rejected")}
CREATE INDEX outbox_lanes ON outbox (signal, tenant, id, count, size);
CREATE TABLE trace_state (
    id INTEGER PRIMARY KEY, saved_at REAL, latest TEXT, crc INTEGER, keys BLOB, content BLOB
);
CREATE TABLE journal (id INTEGER PRIMARY KEY, crc INTEGER, content BLOB);
CREATE TABLE state (key BLOB PRIMARY KEY, crc INTEGER, value BLOB);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_UPGRADE: Final = (
    f"BEGIN; ALTER TABLE shelf RENAME TO trace_state; PRAGMA user_version = {FORMAT}; COMMIT;"
)
_BROKEN_SCHEMA: Final = re.compile(
    r"no such (table|column)|has \d+ columns|already exists|unsupported file format"
)


class FormatError(Exception):
    pass


class Damaged(sqlite3.DatabaseError):
    sqlite_errorcode = sqlite3.SQLITE_CORRUPT


class Row(NamedTuple):
    id: int
    signal: Signal
    tenant: Tenant
    items: int
    # Wall-clock time.
    stored: float
    body: bytes


class Backlog(NamedTuple):
    signal: Signal
    tenant: Tenant
    rows: int
    items: int
    size: int


def _text(tenant: Tenant) -> str:
    return msgspec.json.encode(tenant).decode() if tenant.headers else ""


def _queue(signal: str, tenant: str) -> tuple[Signal, Tenant]:
    try:
        return SIGNALS[signal], msgspec.json.decode(tenant, type=Tenant) if tenant else NO_TENANT
    except (KeyError, TypeError, ValueError, msgspec.DecodeError):
        raise Damaged("a row's signal or tenant cannot be read") from None


def _checksum(content: bytes, *labels: object) -> int:
    return crc32(content, crc32(ascii(labels).encode()))


def _verified(checksum: int, content: object, *labels: object) -> bytes:
    if not isinstance(content, bytes) or _checksum(content, *labels) != checksum:
        raise Damaged("a row does not match its checksum")
    return content


def _columns(row: Row, *, compress: bool) -> tuple[object, ...]:
    """A body is compressed if, and only if, it is shorter than its `size`."""
    labels = row.signal.name, _text(row.tenant), row.items
    body = min(row.body, _compress(row.body), key=len) if compress else row.body
    return row.id, *labels, row.stored, len(row.body), _checksum(body, *labels), body


def _row(found: Any) -> Row:
    number, signal, tenant, items, stored, size, checksum, body = found
    body = _verified(checksum, body, signal, tenant, items)
    try:
        body = body if len(body) == size else zstandard.decompress(body)
    except zstandard.ZstdError:
        raise Damaged("a row does not match its size") from None
    return Row(number, *_queue(signal, tenant), items, stored, body)


def is_damage(error: BaseException) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code == sqlite3.SQLITE_ERROR:
        # SQLite has no code of its own for a schema that has lost a part.
        return _BROKEN_SCHEMA.search(str(error)) is not None
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Spool:
    def __init__(self, path: Path, log_size: int, *, damaged: bool = False) -> None:
        """A spool that is known to be `damaged` is opened even if it has been cut short."""
        self._db = sqlite3.connect(path, isolation_level=None)
        self._db.text_factory = lambda text: text.decode(errors="replace")
        self._log_pages = 0
        self._damage: sqlite3.Error | None = None
        try:
            self._db.executescript(
                f"PRAGMA writable_schema = {damaged}; PRAGMA cell_size_check = ON;"
                f"PRAGMA page_size = {PAGE_SIZE}; PRAGMA locking_mode = EXCLUSIVE;"
            )
            version = self._one("PRAGMA user_version")
            if not 0 <= version <= FORMAT:
                raise FormatError(
                    f"{path} has format {version}, and this spanguard reads format {FORMAT}; "
                    "run the release that wrote it, or a later one"
                )
            if version == 0:
                self._db.execute("PRAGMA auto_vacuum = INCREMENTAL")
            self._db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
                "PRAGMA secure_delete = OFF; PRAGMA cache_size = -4096;"
            )
            self.limit_log(log_size)
            if version == 0:
                self._db.executescript(_SCHEMA)
            elif version < FORMAT and not damaged:
                self._db.executescript(_UPGRADE)
        except BaseException as error:
            self._db.close()
            if isinstance(error, UnicodeDecodeError):
                raise Damaged("its schema cannot be read") from None
            raise

    def close(self) -> None:
        self._db.close()

    def check_schema(self) -> None:
        """Raise unless every table is there, without reading any."""
        self._db.execute("EXPLAIN SELECT * FROM inbox, outbox, rejected, journal, state").close()

    def _one(self, query: str, *parameters: object) -> Any:
        found = self._db.execute(query, parameters).fetchone()
        return found and found[0]

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self._damage is not None:
            raise self._damage
        self._db.execute("BEGIN IMMEDIATE")
        try:
            yield
            self._db.execute("COMMIT")
        except BaseException:
            if self._db.in_transaction:
                self._db.execute("ROLLBACK")
            raise

    # ---- Requests and batches ----

    def insert(self, table: Table, rows: Iterable[Row]) -> None:
        # A backlog keeps its size, so that the outage which the disk can take is known.
        columns = (_columns(row, compress=table == "inbox") for row in rows)
        self._db.executemany(f"INSERT INTO {table} VALUES (?, ?, ?, ?, ?, ?, ?, ?)", columns)

    def delete(self, table: Table | Literal["trace_state", "journal"], ids: Iterable[int]) -> None:
        self._db.executemany(f"DELETE FROM {table} WHERE id = ?", [(number,) for number in ids])

    def last_id(self, table: Table | Literal["journal"]) -> int:
        return int(self._one(f"SELECT max(id) FROM {table}") or 0)

    def id_after(self, table: Table | Literal["journal"], after: int) -> int | None:
        # Here and below, `>` would visit the page of the row before, which may be damaged.
        query = f"SELECT id FROM {table} WHERE id >= ? ORDER BY id LIMIT 1"
        number: int | None = self._one(query, after + 1)
        return number

    def after(self, table: Table, after: int) -> Row | None:
        query = f"SELECT * FROM {table} WHERE id >= ? ORDER BY id LIMIT 1"
        found = self._db.execute(query, (after + 1,)).fetchone()
        return found and _row(found)

    def waiting(self, signal: Signal, tenant: Tenant, after: int) -> Iterator[int]:
        """Yield the ids of a queue's next batches."""
        query = (
            "SELECT id FROM outbox WHERE signal = ? AND tenant = ? AND id > ? ORDER BY id LIMIT 64"
        )
        while rows := self._db.execute(query, (signal.name, _text(tenant), after)).fetchall():
            yield from (row[0] for row in rows)
            after = rows[-1][0]

    def oldest_waiting(self, signal: Signal, tenant: Tenant) -> float | None:
        query = "SELECT stored FROM outbox WHERE signal = ? AND tenant = ? ORDER BY id LIMIT 1"
        stored: float | None = self._one(query, signal.name, _text(tenant))
        return stored

    def backlogs(self, table: Table, after: int = 0) -> list[Backlog]:
        query = (
            f"SELECT signal, tenant, count(*), sum(count), sum(size) FROM {table} "
            "WHERE id > ? GROUP BY signal, tenant"
        )
        found = self._db.execute(query, (after,))
        return [Backlog(*_queue(*row[:2]), *row[2:]) for row in found]

    # ---- The detector's pages ----

    def add_pages(self, pages: Iterable[StatePage]) -> None:
        # A timestamp is unsigned, and may not fit SQLite's integers.
        rows = [
            (*page[:2], str(page.latest), _checksum(page.keys, str(page.latest)), *page[3:])
            for page in pages
        ]
        self._db.executemany("INSERT INTO trace_state VALUES (?, ?, ?, ?, ?, ?)", rows)

    def forget_pages(self) -> None:
        self._db.execute("DELETE FROM trace_state")

    def pages(self) -> Iterator[tuple[StatePage, int]]:
        query = (
            "SELECT id, saved_at, latest, crc, keys, length(content) FROM trace_state ORDER BY id"
        )
        for number, saved_at, latest, checksum, keys, size in self._db.execute(query):
            _verified(checksum, keys, latest)
            yield StatePage(number, saved_at, int(latest), keys, b""), len(keys) + size

    def page_keys(self, number: int) -> bytes:
        query = "SELECT crc, keys, latest FROM trace_state WHERE id = ?"
        return _verified(*self._db.execute(query, (number,)).fetchone() or (0, None))

    def page_content(self, number: int) -> bytes:
        """The content has a checksum of its own."""
        return bytes(self._one("SELECT content FROM trace_state WHERE id = ?", number) or b"")

    # ---- The journal of findings, and named state ----

    def add_to_journal(self, number: int, content: bytes) -> None:
        self._db.execute(
            "INSERT INTO journal VALUES (?, ?, ?)", (number, _checksum(content), content)
        )

    def journal(self, after: int, most: int) -> list[tuple[int, bytes]]:
        query = "SELECT id, crc, content FROM journal WHERE id >= ? ORDER BY id LIMIT ?"
        try:
            return [(r[0], _verified(*r[1:])) for r in self._db.execute(query, (after + 1, most))]
        except sqlite3.Error as error:
            # The journal's reader outlives any error, so the next commit reports this one.
            if is_damage(error):
                self._damage = error
            raise

    def journal_size(self) -> int:
        return int(self._one("SELECT sum(length(content)) FROM journal") or 0)

    def set_state(self, values: dict[bytes, bytes | None]) -> None:
        """None removes a key."""
        items = values.items()
        self._db.executemany(
            "REPLACE INTO state VALUES (?, ?, ?)",
            [(k, _checksum(v, k), v) for k, v in items if v is not None],
        )
        self._db.executemany(
            "DELETE FROM state WHERE key = ?", [(k,) for k, v in items if v is None]
        )

    def state(self) -> dict[bytes, bytes]:
        found = self._db.execute("SELECT key, crc, value FROM state ORDER BY rowid")
        return {key: _verified(checksum, value, key) for key, checksum, value in found}

    # ---- Space ----

    def limit_log(self, size: int) -> None:
        """Keep the write-ahead log to this size. It overshoots by the last transaction."""
        if (pages := max(4, size // PAGE_SIZE)) != self._log_pages:
            self._log_pages = pages
            self._db.executescript(
                f"PRAGMA wal_autocheckpoint = {min(pages, _FOLD_PAGES)};"
                f"PRAGMA journal_size_limit = {pages * PAGE_SIZE * 5 // 4};"
            )

    def size(self) -> int:
        """Of the file, once the log is folded in."""
        return int(self._one("PRAGMA page_count")) * PAGE_SIZE

    def free_inside(self) -> int:
        """Bytes of the file that hold nothing and will be used first."""
        return int(self._one("PRAGMA freelist_count")) * PAGE_SIZE

    def shrink(self, size: int) -> None:
        """Give free pages back. The file gets shorter only when the log is folded in."""
        pages = max(1, size // PAGE_SIZE)
        self._db.executescript(f"PRAGMA incremental_vacuum({pages}); PRAGMA wal_checkpoint")
