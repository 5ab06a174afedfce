"""Connections and transactions. All that differs between SQLite and PostgreSQL is here."""

import sqlite3
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, Final

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from spanguard.store import schema
from spanguard.store.location import Location, without_password
from spanguard.store.records import StoreError

# The readers that may run at once, and the writer.
CONNECTIONS: Final = 4
_PAGE: Final = 4096
_SCHEMA_LOCK: Final = schema.digest("spanguard schema")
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

# Given the row that could not be inserted, returns what to set in the one that is there.
Merge = Callable[[Any], dict[str, Any]]


def log_allowance(size: int) -> int:
    """The part of a SQLite store's size that is kept for its write-ahead log."""
    return min(max(size // 16, 2**20), 32 * 2**20)


def _open_sqlite(path: Path, log_size: int) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=5, isolation_level=None, check_same_thread=False)
    try:
        # Setting `auto_vacuum` takes the write lock, and matters only to a new file.
        if not connection.execute("PRAGMA page_count").fetchone()[0]:
            connection.executescript(f"PRAGMA page_size = {_PAGE}; PRAGMA auto_vacuum = 2")
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = OFF;"
            "PRAGMA cache_size = -4096; PRAGMA temp_store = MEMORY;"
            f"PRAGMA wal_autocheckpoint = {log_size // 3 // _PAGE};"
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


@lru_cache(maxsize=256)
def _insert_text(dialect: sa.Dialect, table: sa.Table, merge: Merge | None, rows: int) -> str:
    statement = (sqlite if dialect.name == "sqlite" else postgresql).insert(table)
    if dialect.name != "sqlite":
        # One array for each column, since a statement for each row would be planned for each row.
        arrays = ", ".join(f"?::{column.type.compile(dialect)}[]" for column in table.c)
        select: sa.Select[Any] = sa.select(sa.text("*")).select_from(sa.text(f"unnest({arrays})"))
        statement = statement.from_select(table.c.keys(), select)
    if merge is not None:
        key, values = list(table.primary_key), merge(statement.excluded)
        statement = statement.on_conflict_do_update(index_elements=key, set_=values)
    text = str(statement.compile(dialect=dialect))
    if dialect.name != "sqlite":
        # A binary parameter, whose % SQLAlchemy would have escaped.
        return text.replace("?", "%b")
    one = f"({', '.join('?' * len(table.c))})"
    return text.replace(one, ", ".join([one] * rows))


def _array(values: Collection[int]) -> sa.ColumnElement[Any]:
    return sa.literal(list(values), postgresql.ARRAY(sa.BigInteger))


def replace(new: Any) -> dict[str, Any]:
    return {column.name: column for column in new if not column.primary_key}


class Session:
    """One transaction. Changes to `head` are saved with it."""

    def __init__(self, connection: sa.Connection, *, lock: bool) -> None:
        self.execute = connection.execute
        self._connection = connection
        self._sqlite = connection.dialect.name == "sqlite"
        query = _LOCK_HEAD if lock else _READ_HEAD
        self.head: dict[str, int] = connection.execute(query).one()._asdict()
        schema.require_current(self.head["version"])

    def among(self, column: sa.Column[int], values: Collection[int]) -> sa.ColumnElement[bool]:
        """`IN` with a single parameter, so that the statement is the same for any list."""
        if self._sqlite:
            return column.in_(sa.select(self._listed(values)))
        return column == sa.any_(_array(values))

    def absent(self, column: sa.Column[int], values: Collection[int]) -> Sequence[int]:
        """Return the values that no row has."""
        value = self._listed(values)
        return (
            self.execute(sa.select(value).where(~sa.exists().where(column == value)))
            .scalars()
            .all()
        )

    def _listed(self, values: Collection[int]) -> sa.ColumnElement[int]:
        if self._sqlite:
            listed = sa.func.json_each(msgspec.json.encode(list(values)).decode())
            return listed.table_valued("value").c.value
        return sa.func.unnest(_array(values)).table_valued("value").render_derived().c.value

    def insert(
        self, table: sa.Table, rows: Sequence[Sequence[Any]], merge: Merge | None = None
    ) -> None:
        """Insert rows that have the table's columns in order, and distinct keys."""
        connection = self._connection
        if rows and not self._sqlite:
            text = _insert_text(connection.dialect, table, merge, 1)
            connection.exec_driver_sql(text, tuple(map(list, zip(*rows, strict=True))))
            return
        # SQLite's executemany gives up the GIL for each row, and beside a busy event loop waits
        # milliseconds to get it back. So each statement holds many rows.
        done = 0
        while done < len(rows):
            count = min(512, 1 << (len(rows) - done).bit_length() - 1)
            text = _insert_text(connection.dialect, table, merge, count)
            connection.exec_driver_sql(text, tuple(chain.from_iterable(rows[done : done + count])))
            done += count

    def server_time(self) -> float:
        """PostgreSQL's clock, in seconds since the epoch."""
        query = "SELECT extract(epoch FROM clock_timestamp())"
        return float(self._connection.exec_driver_sql(query).scalar_one())

    def bytes_used(self) -> int:
        """What counts against the data folder, free pages aside."""
        if not self._sqlite:
            return 0
        query = "SELECT page_count - freelist_count FROM pragma_page_count, pragma_freelist_count"
        return int(self._connection.exec_driver_sql(query).scalar_one()) * _PAGE


_READ_HEAD: Final = schema.head.select()
_LOCK_HEAD: Final = schema.head.select().with_for_update()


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
                paramstyle="format",
                pool_pre_ping=True,
                **pool,
            )

    @contextmanager
    def reading(self) -> Iterator[Session]:
        """A consistent view, which holds up no writer."""
        with self._transaction(write=False) as connection:
            yield Session(connection, lock=False)

    @contextmanager
    def writing(self) -> Iterator[Session]:
        """Writers take turns, across replicas too."""
        with self._transaction(write=True) as connection:
            session = Session(connection, lock=True)
            before = dict(session.head)
            yield session
            if session.head != before:
                connection.execute(schema.head.update(), session.head)

    @contextmanager
    def _transaction(self, *, write: bool) -> Iterator[sa.Connection]:
        try:
            if not self._migrated:
                with self._begin(write=True) as connection:
                    if self.path is None:
                        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_SCHEMA_LOCK)))
                    schema.migrate(connection)
                self._migrated = True
            with self._begin(write=write) as connection:
                yield connection
        except Exception as error:
            self.close()
            raise StoreError(self._cause(error)) from error

    @contextmanager
    def _begin(self, *, write: bool) -> Iterator[sa.Connection]:
        with self._engine.begin() as connection:
            if self.path is not None:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            else:
                snapshot = "" if write else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ;"
                connection.exec_driver_sql(snapshot + _POSTGRES_SETUP)
            yield connection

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
            if excess >= _PAGE or log.stat().st_size > allowance:
                vacuum = f"PRAGMA incremental_vacuum({excess // _PAGE});" * (excess >= _PAGE)
                with self._engine.connect() as connection:
                    driver: Any = connection.connection.driver_connection
                    driver.executescript(f"{vacuum} PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self._migrated = False
        self._engine.dispose()
