"""What operators do to routines."""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from wakegate.store import routines
from wakegate.store.database import Tx
from wakegate.store.dialect import among, batch, columns_of, insert_batch
from wakegate.store.listing import Selection
from wakegate.store.routines import Row
from wakegate.store.tables import nudge, signal, user_routine

r, s = user_routine.c, signal.c

DEFINITION = (
    *("name", "description", "user_id", "status", "routine_type", "schedule_mode", "cron_expression"),
    *("timezone", "start_at", "end_at", "target_type", "target_id", "initial_message", "starting_payload"),
    *("wake_configuration", "notify_condition", "notify_channels"),
)


def _values(row: Row) -> list[Any]:
    return [getattr(row, name) for name in DEFINITION]


def create(tx: Tx, rows: Sequence[Row]) -> None:
    insert_batch(tx.conn, user_routine, ("id", *DEFINITION), [(row.id, *_values(row)) for row in rows])


def redefine(tx: Tx, rows: Sequence[Row]) -> None:
    """Of routines that this transaction has locked."""
    routines.edit(tx, DEFINITION, {row.id: _values(row) for row in rows})


def named(tx: Tx, names: Collection[str]) -> dict[str, Row]:
    given = batch(tx.postgres, columns_of(user_routine, "name"))
    select = routines.ROWS.where(sa.func.trim(r.name).in_(sa.select(given.c.name)))
    found = routines.rows(tx, select, rows=[(name,) for name in names])
    # A name from plain SQL may have spaces around it, which a file's loses. An exact one comes first.
    return {row.name.strip(" "): row for row in found} | {row.name: row for row in found}


def names(tx: Tx) -> list[str]:
    return list(tx.run(sa.select(r.name)).scalars())


def delete(tx: Tx, routine_id: str) -> None:
    tx.run(sa.delete(user_routine).where(r.id == routine_id))


def with_status(tx: Tx, selection: Selection, statuses: Collection[str]) -> list[str]:
    return list(tx.run(sa.select(r.id).where(r.status.in_(statuses), *selection.conditions())).scalars())


def set_status(tx: Tx, ids: Collection[str], status: str) -> list[str]:
    """Returns those that it reached: the ones that nobody else has locked."""
    free = sa.select(r.id).where(among(tx.postgres, r.id)).with_for_update(skip_locked=True, key_share=True)
    update = sa.update(user_routine).where(r.id.in_(free.correlate(None))).values(status=status)
    return list(tx.run(update.returning(r.id), ids=ids).scalars())


def take_up_run(tx: Tx, routine_id: str, run_id: str) -> None:
    """Voiding the lease keeps a check that is under way from starting a second run."""
    update = sa.update(user_routine).where(r.id == routine_id)
    tx.run(update.values(live_run_id=run_id, lease=None, leased_until=None))


def add_signal(
    tx: Tx, routine_id: str, payload: str | None, dedupe_key: str | None, urgent: bool
) -> int | None:
    """Its id; None when the routine has had this `dedupe_key`."""
    values = {"routine_id": routine_id, "payload": payload, "dedupe_key": dedupe_key, "urgent": urgent}
    added: int | None = tx.run(sa.insert(signal).values(values).returning(s.id)).scalar()
    return added


def drop_requests(tx: Tx, ids: Collection[str]) -> None:
    """Undelivered signals, and requests for a check. The signals' rows stay, for their `dedupe_key`s."""
    waiting = sa.update(signal).where(among(tx.postgres, s.routine_id), sa.text("state <> 'delivered'"))
    tx.run(waiting.values(state="delivered"), ids=ids)
    tx.run(sa.delete(nudge).where(among(tx.postgres, nudge.c.routine_id)), ids=ids)
