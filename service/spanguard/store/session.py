"""One transaction, and the statements that differ between SQLite and PostgreSQL."""

from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any, Final, Literal

import msgspec
import sqlalchemy as sa

from spanguard.store.records import storable

PAGE_SIZE: Final = 4096
Condition = sa.ColumnElement[bool]


class Session:
    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        self.execute = connection.execute
        # The row of `schema.state`. A writer's changes to it are saved with the transaction.
        self.state: dict[str, int] = {}
        self._sqlite = connection.dialect.name == "sqlite"

    def among(self, column: sa.Column[Any], values: Collection[Any]) -> Condition:
        """`IN` with a single parameter, so that the list may have any length."""
        if self._sqlite:
            listed = sa.func.json_each(msgspec.json.encode(list(values)).decode())
            return column.in_(sa.select(listed.table_valued("value")))
        return column == sa.any_(sa.literal(list(values), sa.ARRAY(column.type)))

    def insert(
        self,
        table: sa.Table,
        rows: Collection[Sequence[Any]],
        existing: Literal["fail", "keep", "replace"] = "fail",
    ) -> None:
        """Insert rows that have the table's columns in order, and distinct keys."""
        rows = [[storable(v) if type(v) is str else v for v in row] for row in rows]
        start = f"INSERT INTO {table.name} ({', '.join(table.c.keys())})"
        end = "ON CONFLICT DO NOTHING" if existing == "keep" else ""
        if existing == "replace":
            new = ", ".join(f"{c.name} = excluded.{c.name}" for c in table.c if not c.primary_key)
            end = f"ON CONFLICT ({', '.join(table.primary_key.c.keys())}) DO UPDATE SET {new}"
        run, dialect = self.connection.exec_driver_sql, self.connection.dialect
        if rows and not self._sqlite:
            # One array for each column, since a statement for each row is planned for each row.
            arrays = ", ".join(f"%b::{column.type.compile(dialect)}[]" for column in table.c)
            by_column = tuple(map(list, zip(*rows, strict=True)))
            run(f"{start} SELECT * FROM unnest({arrays}) {end}", by_column)
            return
        # SQLite's executemany gives up the GIL for each row, and beside a busy event loop waits
        # milliseconds to get it back. So a statement holds many rows, in one of a few sizes.
        while rows:
            count = min(128, 1 << len(rows).bit_length() - 1)
            values = ", ".join([f"({', '.join('?' * len(table.c))})"] * count)
            run(f"{start} VALUES {values} {end}", tuple(chain.from_iterable(rows[:count])))
            rows = rows[count:]

    def server_time(self) -> float:
        """PostgreSQL's clock, in seconds since the epoch."""
        return float(
            self.connection.scalar(sa.text("SELECT extract(epoch FROM clock_timestamp())"))
        )

    def bytes_used(self) -> int:
        """What counts against the data folder, free pages aside."""
        query = "SELECT page_count - freelist_count FROM pragma_page_count, pragma_freelist_count"
        return int(self.connection.scalar(sa.text(query))) * PAGE_SIZE if self._sqlite else 0
