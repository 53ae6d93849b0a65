"""How routines fare with each entity. Names are case-folded."""

from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from wakegate.store.changes import c
from wakegate.store.database import Tx
from wakegate.store.entities import entity
from wakegate.store.subscriptions import s, subscription
from wakegate.store.tables import user_routine
from wakegate.store.watches import w, watch

r = user_routine.c


class Use(NamedTuple):
    routines: int = 0
    checked_at: datetime | None = None
    error: str | None = None
    """That of one active routine whose check could not read an entity."""


def by_entity(tx: Tx) -> dict[str, Use]:
    is_about_it = sa.func.lower(r.check_error).like('entity "' + w.entity + '"%')
    error = sa.func.max(r.check_error).filter(r.status == "Active", is_about_it)
    sums = sa.select(w.entity, sa.func.count(r.id.distinct()), sa.func.max(r.last_checked_at), error)
    sums = sums.join_from(subscription, watch, w.id == s.watch_id).join(user_routine, r.id == s.routine_id)
    return {row[0]: Use(*row[1:]) for row in tx.run(sums.where(s.state != "closed").group_by(w.entity))}


def has_errors(tx: Tx) -> bool:
    """Whether any entity may be failing. With many routines, this is far quicker than `by_entity`."""
    unread = sa.exists().where(r.check_error.startswith('entity "'))
    return bool(tx.run(sa.select(unread | sa.exists().where(entity.c.error.is_not(None)))).scalar())


def last_changes(tx: Tx) -> dict[str, datetime | None]:
    """When a scan last found a change."""
    latest = sa.select(c.found_at).where(c.stream == w.id, c.version == w.changed_version).limit(1)
    return dict(tx.run(sa.select(w.entity, sa.func.max(latest.scalar_subquery())).group_by(w.entity)).all())
