"""Writes that prove a lease, for routines and runs alike.

None of them waits for a lock, so a row that an operator holds delays that row alone.
"""

from collections.abc import Collection, Mapping
from datetime import timedelta
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.types import TypeEngine

from wakegate.store.database import Tx
from wakegate.store.dialect import TIME, batch, columns_of

Held = tuple[str, str]
"""A row's id and the token of its lease."""

UNTIL = sa.bindparam("until", type_=TIME)


def locked(select: sa.Select[*tuple[Any, ...]], table: sa.TableClause) -> sa.CTE:
    """The rows that can be locked at once. Materialized, or PostgreSQL may run the select more than once."""
    locking = select.with_for_update(skip_locked=True, key_share=True, of=table)
    return locking.cte("locked").prefix_with("MATERIALIZED")


def fenced(
    postgres: bool, table: sa.TableClause, more: Mapping[str, TypeEngine[Any]]
) -> tuple[sa.Update, sa.CTE]:
    """An UPDATE of the rows `(id, lease, *more)` whose lease still holds, which returns their ids."""
    given = batch(postgres, columns_of(table, "id", "lease") | dict(more))
    mine = locked(sa.select(given).join_from(given, table, _matches(table, given)), table)
    return sa.update(table).where(table.c.id == mine.c.id).returning(table.c.id), mine


def renew(tx: Tx, table: sa.TableClause, held: Collection[Held], seconds: float) -> None:
    if held:
        tx.run(_renew(tx.postgres, table), rows=held, until=tx.now + timedelta(seconds=seconds))


@cache
def _renew(postgres: bool, table: sa.TableClause) -> sa.Executable:
    return fenced(postgres, table, {})[0].values(leased_until=UNTIL)


def still_held(tx: Tx, table: sa.TableClause, held: Collection[Held]) -> set[Held]:
    return {(row[0], row[1]) for row in tx.run(_still_held(tx.postgres, table), rows=held)} if held else set()


@cache
def _still_held(postgres: bool, table: sa.TableClause) -> sa.Executable:
    given = batch(postgres, columns_of(table, "id", "lease"))
    return sa.select(table.c.id, table.c.lease).join_from(given, table, _matches(table, given))


def _matches(table: sa.TableClause, given: sa.FromClause) -> sa.ColumnElement[bool]:
    return (table.c.id == given.c.id) & (table.c.lease == given.c.lease)
