"""The few ways in which the store differs between PostgreSQL and SQLite.

Building a statement costs more than running it, so the frequent ones are built once for each
dialect, by functions under `@cache`, and take all their values as parameters.
"""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Any

import sqlalchemy as sa
from pydantic_core import to_json
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.engine import Connection, Dialect
from sqlalchemy.types import TypeEngine, UserDefinedType

SQLITE_TIME = "strftime('%Y-%m-%d %H:%M:%f', {})"


class _Native(UserDefinedType[str]):
    """A PostgreSQL type that the driver is set to load as text."""

    cache_ok = True

    def __init__(self, name: str) -> None:
        self.name = name

    def get_col_spec(self, **_: Any) -> str:
        return self.name


class _SqliteTime(sa.TypeDecorator[datetime]):
    """UTC text that sorts, in the form that SQLite's own date functions give."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> str | None:
        return value.astimezone(UTC).isoformat(" ", "milliseconds")[:-6] if value else None

    def process_result_value(self, value: str | None, dialect: Dialect) -> datetime | None:
        return datetime.fromisoformat(value + "Z") if value else None


ID = sa.Text().with_variant(_Native("uuid"), "postgresql")
JSON_TEXT = sa.Text().with_variant(_Native("jsonb"), "postgresql")
"""JSON that operators query. Where a NUL may occur, use plain text: jsonb refuses it."""
TIME = sa.DateTime(timezone=True).with_variant(_SqliteTime(), "sqlite")
SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
NOW = sa.bindparam("now", type_=TIME)


class _Packed(sa.TypeDecorator[Any]):
    """Many values as one parameter, so that one cached statement serves a batch of any size."""

    impl = _Native
    cache_ok = True

    def __init__(self, is_array: bool) -> None:
        # Untyped, so that PostgreSQL reads it once, as a constant, and not again for each row.
        super().__init__("unknown")
        self.is_array = is_array

    def process_bind_param(self, value: Any, dialect: Dialect) -> str:
        text = to_json(list(value)).decode()
        return "{" + text[1:-1] + "}" if self.is_array else text


def is_postgres(conn: Connection) -> bool:
    return conn.dialect.name == "postgresql"


def insert(postgres: bool, table: sa.TableClause) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return postgresql.insert(table) if postgres else sqlite.insert(table)


def among(postgres: bool, column: sa.ColumnElement[Any], name: str = "ids") -> sa.ColumnElement[bool]:
    """`column IN` the ids, numbers or printable texts that are passed as the parameter `name`."""
    values = sa.bindparam(name, type_=_Packed(is_array=postgres))
    if postgres:
        return column == sa.any_(sa.cast(values, postgresql.ARRAY(column.type)))
    return column.in_(sa.select(sa.func.json_each(values).table_valued("value").c.value))


def batch(postgres: bool, columns: Mapping[str, TypeEngine[Any]]) -> sa.FromClause:
    """The tuples that are passed as the parameter `rows`, as a table to join or to insert from."""
    rows = sa.bindparam("rows", type_=_Packed(is_array=False))
    each = sa.func.jsonb_array_elements(sa.cast(rows, JSON_TEXT)) if postgres else sa.func.json_each(rows)
    values = (_unpacked(postgres, n, kind).label(name) for n, (name, kind) in enumerate(columns.items()))
    return sa.select(*values).select_from(each.table_valued("value", name="given")).subquery("batch")


def _unpacked(postgres: bool, index: int, kind: TypeEngine[Any]) -> sa.ColumnElement[Any]:
    if postgres:
        return sa.cast(sa.literal_column(f"given.value ->> {index}"), kind)
    value = f"json_extract(given.value, '$[{index}]')"
    return sa.literal_column(SQLITE_TIME.format(value) if kind is TIME else value, kind)


def columns_of(table: sa.TableClause, *names: str) -> dict[str, TypeEngine[Any]]:
    return {name: table.c[name].type for name in names}


def insert_batch(
    conn: Connection, table: sa.TableClause, names: tuple[str, ...], rows: Sequence[Sequence[Any]]
) -> None:
    if rows:
        conn.execute(_insert_batch(is_postgres(conn), table, names), {"rows": rows})


@cache
def _insert_batch(postgres: bool, table: sa.TableClause, names: tuple[str, ...]) -> sa.Insert:
    return sa.insert(table).from_select(names, sa.select(batch(postgres, columns_of(table, *names))))


def storable(text: str, limit: int = 2000) -> str:
    """Text from outside, cut to a length and freed of what a text column refuses."""
    cut = text if len(text) <= limit else text[: limit - 1] + "…"
    return cut.replace("\0", "\ufffd").encode(errors="replace").decode()
