"""Connections and transactions, on SQLite or PostgreSQL."""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, Final

import sqlalchemy as sa

from spanguard.store import migrations, schema
from spanguard.store.location import Location, without_password
from spanguard.store.records import StoreError
from spanguard.store.session import PAGE_SIZE, Session

# The readers that may run at once, and the writer.
CONNECTIONS: Final = 4
_SCHEMA_LOCK: Final = schema.digest(b"spanguard schema")
_POSTGRES_DEFAULTS: Final = {
    "application_name": "spanguard",
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "tcp_user_timeout": 15_000,
}
# A replica that freezes while it holds the lock must not stop the others for long.
# Nothing may outlast a transaction, since a pooler may then hand the session to another client.
_POSTGRES_SETUP: Final = (
    "SET LOCAL statement_timeout = '30s'; SET LOCAL idle_in_transaction_session_timeout = '15s';"
    "SET LOCAL jit = off"
)


def log_allowance(size: int) -> int:
    """The part of a SQLite store's size that is kept for its write-ahead log."""
    return min(max(size // 16, 2**20), 32 * 2**20)


def _open_sqlite(path: Path, log_size: int) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=5, isolation_level=None, check_same_thread=False)
    try:
        # Setting `auto_vacuum` takes the write lock, and matters only to a new file.
        if not connection.execute("PRAGMA page_count").fetchone()[0]:
            connection.executescript(f"PRAGMA page_size = {PAGE_SIZE}; PRAGMA auto_vacuum = 2")
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = OFF;"
            "PRAGMA cache_size = -4096; PRAGMA temp_store = MEMORY;"
            f"PRAGMA wal_autocheckpoint = {log_size // 3 // PAGE_SIZE};"
            f"PRAGMA journal_size_limit = {log_size};"
        )
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def _open_postgres(url: str) -> Any:
    import psycopg

    try:
        given = psycopg.conninfo.conninfo_to_dict(url)
    except psycopg.ProgrammingError:
        raise StoreError("the driver does not accept the URL or one of its parameters") from None
    options: dict[str, Any] = _POSTGRES_DEFAULTS | given
    # A prepared statement belongs to the session too.
    return psycopg.connect(**options, prepare_threshold=None)


class Database:
    """Connects on first use, and again after any failure. Every failure is a `StoreError`."""

    def __init__(self, location: Location, size: int) -> None:
        self.path = path = location if isinstance(location, Path) else None
        self._location = location
        self._size = size
        self._migrated = False
        pool: dict[str, Any] = {"poolclass": sa.QueuePool, "pool_size": CONNECTIONS}
        pool |= {"pool_use_lifo": True, "hide_parameters": True}
        if path is not None:
            self._engine = sa.create_engine(
                "sqlite://", creator=lambda: _open_sqlite(path, log_allowance(size)), **pool
            )
        else:
            self._engine = sa.create_engine(
                "postgresql+psycopg://",
                creator=lambda: _open_postgres(str(location)),
                pool_pre_ping=True,
                **pool,
            )

    def reading(self) -> AbstractContextManager[Session]:
        """A consistent view, which holds up no writer."""
        return self._transaction(write=False)

    def writing(self) -> AbstractContextManager[Session]:
        """Writers take turns, across replicas too."""
        return self._transaction(write=True)

    @contextmanager
    def _transaction(self, *, write: bool) -> Iterator[Session]:
        try:
            while not self._migrated:
                with self._begin(write=True) as session:
                    if self.path is None:
                        session.execute(sa.select(sa.func.pg_advisory_xact_lock(_SCHEMA_LOCK)))
                    self._migrated = not migrations.step(session)
            with self._begin(write=write) as session:
                query = schema.state.select().with_for_update() if write else schema.state.select()
                before = session.execute(query).one()._asdict()
                schema.refuse_newer(before["version"])
                session.state |= before
                yield session
                if session.state != before:
                    session.execute(schema.state.update(), session.state)
        except Exception as error:
            self.close()
            raise StoreError(self._cause(error)) from error

    @contextmanager
    def _begin(self, *, write: bool) -> Iterator[Session]:
        with self._engine.begin() as connection:
            if self.path is not None:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            else:
                snapshot = "" if write else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ;"
                connection.exec_driver_sql(snapshot + _POSTGRES_SETUP)
            yield Session(connection)

    def _cause(self, error: Exception) -> str:
        inner = getattr(error, "orig", None) or error
        said = without_password(str(inner), self._location).partition("\n")[0]
        said = " ".join(said.split()) or type(inner).__name__
        if self.path is None:
            return f"PostgreSQL (--store): {said}"
        if type(inner) is sqlite3.DatabaseError:
            said += "; delete the file, and a new one is begun"
        return f"{self.path}: {said}"

    def shrink(self) -> None:
        """Give back what a SQLite store has beyond its size, as after the limit is lowered."""
        if self.path is None:
            return
        log, allowance = Path(f"{self.path}-wal"), log_allowance(self._size)
        with suppress(OSError, sqlite3.Error, sa.exc.DBAPIError):
            excess = min(self.path.stat().st_size - (self._size - allowance), allowance // 4)
            if excess >= PAGE_SIZE or log.stat().st_size > allowance:
                pages = excess // PAGE_SIZE
                vacuum = f"PRAGMA incremental_vacuum({pages});" if pages > 0 else ""
                with self._engine.connect() as connection:
                    driver: Any = connection.connection.driver_connection
                    driver.executescript(f"{vacuum} PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self._migrated = False
        self._engine.dispose()
