"""Requests for a check outside the schedule. They are only ever added and, once answered, deleted by id,
so one that arrives during a check is never lost."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cache

import sqlalchemy as sa

from wakegate.routine.verdict import Cause
from wakegate.store.database import Tx
from wakegate.store.dialect import among, insert_batch
from wakegate.store.tables import nudge

n = nudge.c


@dataclass(frozen=True, slots=True)
class Nudge:
    routine_id: str
    cause: Cause
    first_at: datetime
    last_at: datetime
    due_at: datetime
    id: int = 0


def ask(tx: Tx, routine_ids: Iterable[str], cause: Cause) -> None:
    add(tx, [Nudge(each, cause, tx.now, tx.now, tx.now) for each in routine_ids])


def add(tx: Tx, nudges: Iterable[Nudge]) -> None:
    rows = [(each.routine_id, each.cause, each.first_at, each.last_at, each.due_at) for each in nudges]
    insert_batch(tx.conn, nudge, ("routine_id", "cause", "first_at", "last_at", "due_at"), rows)


def of(tx: Tx, routine_ids: Collection[str]) -> dict[str, list[Nudge]]:
    found = defaultdict(list)
    for row in tx.run(_of(tx.postgres), ids=routine_ids):
        found[row.routine_id].append(Nudge(*row))
    return found


@cache
def _of(postgres: bool) -> sa.Executable:
    wanted = sa.select(n.routine_id, n.cause, n.first_at, n.last_at, n.due_at, n.id)
    return wanted.where(among(postgres, n.routine_id))


def answer(tx: Tx, ids: Collection[int]) -> None:
    if ids:
        tx.run(_answer(tx.postgres), ids=ids)


@cache
def _answer(postgres: bool) -> sa.Executable:
    return sa.delete(nudge).where(among(postgres, n.id))


def bring_forward(tx: Tx, routine_ids: Collection[str]) -> None:
    if routine_ids:
        later = among(tx.postgres, n.routine_id) & (n.due_at > tx.now)
        tx.run(sa.update(nudge).where(later).values(due_at=tx.now), ids=routine_ids)
