"""Signals: `new` until a verdict, `waiting` after a gate's no, `delivered` once a wake has carried them."""

from collections import defaultdict
from collections.abc import Collection
from functools import cache
from typing import Literal

import sqlalchemy as sa
from pydantic_core import from_json

from wakegate.routine.context import Signal
from wakegate.routine.verdict import Cause
from wakegate.store.database import Tx
from wakegate.store.dialect import among
from wakegate.store.tables import nudge, signal

s = signal.c

MAX_SIGNALS = 1000
MAX_BYTES = 1024 * 1024
"""Of one check. The others follow in the next."""

_UNDELIVERED = sa.text("state <> 'delivered'")


def routines_asked(tx: Tx, routine_ids: Collection[str]) -> dict[str, set[Cause]]:
    """Those with a new signal or a nudge, and what asks for their checks."""
    found = defaultdict(set)
    for routine_id, cause in tx.run(_routines_asked(tx.postgres), ids=routine_ids) if routine_ids else ():
        found[routine_id].add(cause)
    return found


@cache
def _routines_asked(postgres: bool) -> sa.Executable:
    signalled = sa.select(s.routine_id, sa.literal("signal")).where(_UNDELIVERED, s.state == "new")
    nudged = sa.select(nudge.c.routine_id, nudge.c.cause).where(among(postgres, nudge.c.routine_id))
    return signalled.where(among(postgres, s.routine_id)).union(nudged)


def undelivered(tx: Tx, routine_ids: Collection[str]) -> tuple[dict[str, list[Signal]], set[str]]:
    """Each routine's signals, oldest first, and the routines with more new ones than a check takes."""
    found, more = defaultdict(list), set()
    for row in tx.run(_undelivered(tx.postgres), ids=routine_ids):
        if row.fits:
            each = Signal(
                row.id, _payload(row.payload), row.created_at, row.dedupe_key, row.urgent, row.state == "new"
            )
            found[row.routine_id].append(each)
        elif row.state == "new":
            more.add(row.routine_id)
    return found, more


def _payload(text: str | None) -> object:
    try:
        return from_json(text or "null")
    except ValueError:
        # The databases accept JSON that the parser does not, such as hundreds of levels. It stays text.
        return text


@cache
def _undelivered(postgres: bool) -> sa.Executable:
    size = sa.func.coalesce(sa.func.length(sa.cast(s.payload, sa.Text)), 0)
    order = (s.state, s.urgent.desc(), s.id)
    place = sa.func.row_number().over(partition_by=s.routine_id, order_by=order)
    before = sa.func.sum(size).over(partition_by=s.routine_id, order_by=order) - size
    ranked = sa.select(signal, place.label("place"), before.label("before"))
    rank = ranked.where(among(postgres, s.routine_id), _UNDELIVERED).subquery().c
    fits = (rank.place <= MAX_SIGNALS) & (rank.before < MAX_BYTES)
    payload = sa.case((fits, rank.payload)).label("payload")
    columns = (rank.id, rank.routine_id, rank.created_at, rank.dedupe_key, rank.urgent, rank.state)
    return (
        sa.select(*columns, payload, fits.label("fits"))
        .where(rank.place <= MAX_SIGNALS + 1)
        .order_by(rank.id)
    )


def mark(tx: Tx, ids: Collection[int], state: Literal["waiting", "delivered"]) -> None:
    if ids:
        tx.run(_mark(tx.postgres), ids=ids, to=state)


@cache
def _mark(postgres: bool) -> sa.Executable:
    return sa.update(signal).where(among(postgres, s.id), _UNDELIVERED).values(state=sa.bindparam("to"))
