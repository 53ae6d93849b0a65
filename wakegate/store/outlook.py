"""What there is to do, over all tables. One cheap statement is all that an idle daemon runs."""

from collections.abc import Collection
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from wakegate.store import claims, runs
from wakegate.store.database import Tx
from wakegate.store.dialect import NOW
from wakegate.store.tables import nudge, routine_status, user_routine, user_routine_run

r, run = user_routine.c, user_routine_run.c


class Outlook(NamedTuple):
    now: datetime
    edited_at: datetime | None
    unscheduled_at: datetime | None
    held_at: datetime | None
    scheduled_at: datetime | None
    next_scheduled_at: datetime | None
    nudged_at: datetime | None
    next_nudged_at: datetime | None
    run_ready_at: datetime | None
    lease_ends_at: datetime | None


class Backlog(NamedTuple):
    states: dict[str, int]
    due: int
    due_since: datetime | None
    pending: int
    pending_since: datetime | None
    running: int


def _first(column: sa.ColumnElement[datetime], *where: Any) -> sa.ScalarSelect[datetime]:
    return sa.select(sa.func.min(column)).where(*where).scalar_subquery()


@cache
def _look(postgres: bool) -> sa.Executable:
    return sa.select(
        _first(r.saved_at, claims.EDITED),
        _first(r.saved_at, claims.UNSCHEDULED),
        _first(r.saved_at, sa.text("hold = 'invalid'")),
        _first(r.next_run_at, claims.CHECKABLE),
        _first(r.next_run_at, claims.CHECKABLE, r.next_run_at > NOW),
        _first(nudge.c.due_at),
        _first(nudge.c.due_at, nudge.c.due_at > NOW),
        _first(runs.first_ready(postgres).c.ready_at),
        _first(run.leased_until, runs.RUNNING),
    )


def look(tx: Tx, targets: Collection[str]) -> Outlook:
    return Outlook(tx.now, *tx.run(_look(tx.postgres), rows=[(each,) for each in targets]).one())


def backlog(tx: Tx) -> Backlog:
    count = sa.func.count()
    states = tx.run(sa.select(routine_status.c.state, count).group_by(routine_status.c.state))
    due = sa.select(count, sa.func.min(r.next_run_at)).where(claims.CHECKABLE, r.next_run_at <= NOW)
    pending = sa.select(count, sa.func.min(run.created_at)).where(runs.PENDING, runs.IN_SERVICE)
    running = sa.select(count).select_from(user_routine_run).where(runs.RUNNING)
    counts = (value for select in (due, pending, running) for value in tx.run(select).one())
    return Backlog._make(({row[0]: row[1] for row in states}, *counts))
