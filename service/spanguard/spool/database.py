"""The spool's tables. One thread uses it, and a commit is synced before it returns."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final, Literal, NamedTuple

import msgspec

from spanguard.otlp.signals import SIGNALS, Signal
from spanguard.otlp.tenants import NO_TENANT, Tenant
from spanguard.window.shelf import Page

# Covers the tables and everything that is encoded in them: dossiers, ties, state and the journal.
FORMAT: Final = 1
PAGE_SIZE: Final = 32 * 1024

# `inbox` holds requests as they came, `outbox` batches that wait for the downstream, and
# `rejected` what it will not take. The body is last, so that the rest is read without it.
Table = Literal["inbox", "outbox", "rejected"]
_ROWS: Final = """
CREATE TABLE {} (
    id INTEGER PRIMARY KEY, signal TEXT, tenant TEXT, count INTEGER, stored REAL, body BLOB
);"""
_SCHEMA: Final = f"""
BEGIN;
{_ROWS.format("inbox")} {_ROWS.format("outbox")} {_ROWS.format("rejected")}
CREATE INDEX outbox_lanes ON outbox (signal, tenant, id);
CREATE TABLE shelf (id INTEGER PRIMARY KEY, saved_at REAL, latest TEXT, keys BLOB, content BLOB);
CREATE TABLE journal (id INTEGER PRIMARY KEY, content BLOB);
CREATE TABLE state (key BLOB PRIMARY KEY, value BLOB);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class FormatError(Exception):
    pass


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
    return msgspec.json.encode(tenant).decode() if tenant.name else ""


def _tenant(text: str) -> Tenant:
    return msgspec.json.decode(text, type=Tenant) if text else NO_TENANT


def _row(found: Any) -> Row:
    return Row(found[0], SIGNALS[found[1]], _tenant(found[2]), *found[3:])


def is_damage(error: BaseException) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Spool:
    def __init__(self, path: Path, log_size: int) -> None:
        """`log_size` is how large the write-ahead log grows before it is folded in."""
        self._db = sqlite3.connect(path, isolation_level=None)
        try:
            self._db.executescript(
                f"PRAGMA page_size = {PAGE_SIZE}; PRAGMA auto_vacuum = INCREMENTAL;"
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL;"
                "PRAGMA synchronous = FULL; PRAGMA secure_delete = OFF; PRAGMA cache_size = -4096;"
                f"PRAGMA wal_autocheckpoint = {log_size // PAGE_SIZE};"
                f"PRAGMA journal_size_limit = {log_size * 5 // 4};"
            )
            version = self._one("PRAGMA user_version")
            self.is_new = version == 0
            if self.is_new:
                self._db.executescript(_SCHEMA)
            elif version != FORMAT:
                raise FormatError(
                    f"{path} has format {version}, and this spanguard reads format {FORMAT}; "
                    "run the release that wrote it, or a later one"
                )
        except BaseException:
            self._db.close()
            raise

    def close(self) -> None:
        self._db.close()

    def _one(self, query: str, *parameters: object) -> Any:
        found = self._db.execute(query, parameters).fetchone()
        return found and found[0]

    @contextmanager
    def transaction(self) -> Iterator[None]:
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
        self._db.executemany(
            f"INSERT INTO {table} VALUES (?, ?, ?, ?, ?, ?)",
            [(r.id, r.signal.name, _text(r.tenant), r.items, r.stored, r.body) for r in rows],
        )

    def delete(self, table: Table | Literal["shelf", "journal"], ids: Iterable[int]) -> None:
        self._db.executemany(f"DELETE FROM {table} WHERE id = ?", [(number,) for number in ids])

    def last_id(self, table: Table | Literal["journal"]) -> int:
        return int(self._one(f"SELECT max(id) FROM {table}") or 0)

    def after(self, table: Table, after: int) -> Row | None:
        query = f"SELECT * FROM {table} WHERE id > ? ORDER BY id LIMIT 1"
        found = self._db.execute(query, (after,)).fetchone()
        return found and _row(found)

    def waiting(self, signal: Signal, tenant: Tenant, after: int, most: int) -> list[int]:
        """Return the ids of a lane's next batches."""
        query = (
            "SELECT id FROM outbox WHERE signal = ? AND tenant = ? AND id > ? ORDER BY id LIMIT ?"
        )
        return [r[0] for r in self._db.execute(query, (signal.name, _text(tenant), after, most))]

    def oldest_waiting(self) -> float | None:
        stored: float | None = self._one("SELECT stored FROM outbox ORDER BY id LIMIT 1")
        return stored

    def backlogs(self, table: Table, after: int = 0) -> list[Backlog]:
        query = (
            f"SELECT signal, tenant, count(*), sum(count), sum(length(body)) FROM {table} "
            "WHERE id > ? GROUP BY signal, tenant"
        )
        found = self._db.execute(query, (after,))
        return [Backlog(SIGNALS[row[0]], _tenant(row[1]), *row[2:]) for row in found]

    # ---- The shelf ----

    def add_pages(self, pages: Iterable[Page]) -> None:
        # A timestamp is unsigned, and may not fit SQLite's integers.
        rows = [(*page[:2], str(page.latest), *page[3:]) for page in pages]
        self._db.executemany("INSERT INTO shelf VALUES (?, ?, ?, ?, ?)", rows)

    def pages(self) -> Iterator[tuple[Page, int]]:
        query = "SELECT id, saved_at, latest, keys, length(content) FROM shelf ORDER BY id"
        for number, saved_at, latest, keys, size in self._db.execute(query):
            yield Page(number, saved_at, int(latest), keys, b""), len(keys) + size

    def page_keys(self, number: int) -> bytes:
        return bytes(self._one("SELECT keys FROM shelf WHERE id = ?", number) or b"")

    def page_content(self, number: int) -> bytes:
        return bytes(self._one("SELECT content FROM shelf WHERE id = ?", number) or b"")

    # ---- The journal of findings, and named state ----

    def add_to_journal(self, number: int, content: bytes) -> None:
        self._db.execute("INSERT INTO journal VALUES (?, ?)", (number, content))

    def journal(self, after: int, most: int) -> list[tuple[int, bytes]]:
        query = "SELECT id, content FROM journal WHERE id > ? ORDER BY id LIMIT ?"
        return self._db.execute(query, (after, most)).fetchall()

    def journal_size(self) -> int:
        return int(self._one("SELECT sum(length(content)) FROM journal") or 0)

    def set_state(self, values: dict[bytes, bytes | None]) -> None:
        """None removes a key."""
        items = values.items()
        self._db.executemany(
            "REPLACE INTO state VALUES (?, ?)", [i for i in items if i[1] is not None]
        )
        self._db.executemany(
            "DELETE FROM state WHERE key = ?", [(k,) for k, v in items if v is None]
        )

    def state(self) -> dict[bytes, bytes]:
        return dict(self._db.execute("SELECT key, value FROM state ORDER BY rowid"))

    # ---- Space ----

    def free_inside(self) -> int:
        """Bytes of the file that hold nothing and will be used first."""
        return int(self._one("PRAGMA freelist_count")) * PAGE_SIZE

    def shrink(self, size: int) -> None:
        self._db.executescript(f"PRAGMA incremental_vacuum({max(1, size // PAGE_SIZE)})")
