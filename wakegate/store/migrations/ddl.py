"""Columns and statements that migrations share. Released migrations rely on these: add, never change."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from wakegate.store.dialect import ID, SERIAL, SQLITE_TIME, TIME, is_postgres

_SQLITE_UUID = (
    "lower(printf('%s-%s-4%.3s-8%.3s-%s', hex(randomblob(4)), hex(randomblob(2)), hex(randomblob(2)), "
    "hex(randomblob(2)), hex(randomblob(6))))"
)


def on_postgres() -> bool:
    return is_postgres(op.get_bind())


def run(*statements: str) -> None:
    for statement in statements:
        op.get_bind().exec_driver_sql(statement, execution_options={"no_parameters": True})


def uuid_key() -> sa.Column[Any]:
    default = "gen_random_uuid()" if on_postgres() else f"({_SQLITE_UUID})"
    return sa.Column("id", ID, primary_key=True, server_default=sa.text(default))


def serial_key() -> sa.Column[Any]:
    return sa.Column("id", SERIAL, sa.Identity(), primary_key=True)


def reference(name: str, table: str, *, on_delete: str = "CASCADE", nullable: bool = False) -> sa.Column[Any]:
    return sa.Column(name, ID, sa.ForeignKey(f"{table}.id", ondelete=on_delete), nullable=nullable)


def stamp(name: str) -> sa.Column[Any]:
    """A time that defaults to now."""
    default = "clock_timestamp()" if on_postgres() else "(" + SQLITE_TIME.format("'now'") + ")"
    return sa.Column(name, TIME, nullable=False, server_default=sa.text(default))


def counter(name: str, start: int = 0) -> sa.Column[Any]:
    return sa.Column(name, sa.BigInteger, nullable=False, server_default=sa.text(str(start)))


def flag(name: str, default: bool = False) -> sa.Column[Any]:
    return sa.Column(name, sa.Boolean, nullable=False, server_default=sa.true() if default else sa.false())


def one_of(name: str, *values: str, default: bool = True) -> sa.Column[Any]:
    """Text with fixed spellings, of which the first is the default."""
    listed = ", ".join(f"'{value}'" for value in values)
    check = sa.CheckConstraint(f"{name} IN ({listed})", name=f"{name} is {', '.join(values)}"[:63])
    return sa.Column(name, sa.Text, check, nullable=False, server_default=values[0] if default else None)


def index(name: str, table: str, columns: str, *, where: str = "", unique: bool = False) -> None:
    kind, condition = "UNIQUE INDEX" if unique else "INDEX", where and f" WHERE {where}"
    run(f"CREATE {kind} {name} ON {table} ({columns}){condition}")
