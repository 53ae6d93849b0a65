"""The history of edits, which outlives a deleted routine and passes to the one that is restored from it."""

from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from wakegate.store.database import Tx
from wakegate.store.dialect import ID, storable
from wakegate.store.tables import TEXT, routine_revision, table, user_routine

restored_routine = table("restored_routine", {ID: "id successor_id"})
v, moved = routine_revision.c, restored_routine.c


class Revision(NamedTuple):
    id: int
    routine_id: str
    changed_at: datetime
    changed_by: str
    old_definition: str | None
    new_definition: str | None


_REVISIONS = sa.select(*(v[name] for name in Revision._fields)).order_by(v.id.desc())
_DELETIONS = _REVISIONS.where(
    v.new_definition.is_(None), ~sa.exists().where(user_routine.c.id == v.routine_id)
)


def of(tx: Tx, routine_id: str, before: int | None, limit: int) -> list[Revision]:
    """Newest first."""
    earlier = [] if before is None else [v.id < before]
    return list(
        map(Revision._make, tx.run(_REVISIONS.where(v.routine_id == routine_id, *earlier).limit(limit)))
    )


def deletions(tx: Tx, before: int | None, limit: int) -> list[Revision]:
    """The last revision of each routine that is gone, newest first."""
    later = routine_revision.alias()
    is_last = ~sa.exists().where(later.c.routine_id == v.routine_id, later.c.id > v.id)
    earlier = [] if before is None else [v.id < before]
    return list(map(Revision._make, tx.run(_DELETIONS.where(is_last, *earlier).limit(limit))))


def deletion_of(tx: Tx, reference: str) -> Revision | None:
    """By the id of a routine that is gone, or else the latest by its name."""
    name = sa.literal_column("old_definition ->> 'name'", TEXT)
    for matches in (tx.dialect.has_id(v.routine_id, reference), name == storable(reference, 10_000)):
        if found := tx.run(_DELETIONS.where(matches).limit(1)).first():
            return Revision._make(found)
    return None


def hand_over(tx: Tx, routine_id: str, successor_id: str) -> None:
    tx.run(sa.update(routine_revision).where(v.routine_id == routine_id).values(routine_id=successor_id))
    tx.run(
        sa.update(restored_routine).where(moved.successor_id == routine_id).values(successor_id=successor_id)
    )
    tx.run(
        tx.dialect.insert(restored_routine)
        .values(id=routine_id, successor_id=successor_id)
        .on_conflict_do_nothing()
    )


def successor_of(tx: Tx, reference: str) -> str | None:
    """The id that a routine has had since it was restored."""
    return tx.run(sa.select(moved.successor_id).where(tx.dialect.has_id(moved.id, reference))).scalar()
