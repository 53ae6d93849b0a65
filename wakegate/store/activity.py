"""What the console's overview reads: sums over time, and the routines in trouble."""

from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from wakegate.store.database import Tx
from wakegate.store.dialect import SQLITE_TIME, TIME
from wakegate.store.model_calls import model_call
from wakegate.store.tables import routine_status, user_routine, user_routine_run

call, run, status = model_call.c, user_routine_run.c, routine_status.c

TROUBLES = ("held", "failing", "deferred")
"""The states that need attention, the gravest first."""


class Spend(NamedTuple):
    hour: datetime
    use: str
    dollars: float
    tokens: int
    unpriced_calls: int


class Trouble(NamedTuple):
    id: str
    name: str
    state: str
    cause: str | None


class Wake(NamedTuple):
    id: str
    routine_name: str
    status: str
    created_at: datetime
    text: str | None


def spend_since(tx: Tx, since: datetime) -> list[Spend]:
    hour = (
        "date_trunc('hour', called_at)"
        if tx.postgres
        else SQLITE_TIME.format("substr(called_at, 1, 13) || ':00'")
    )
    keys, tokens = (sa.literal_column(hour, TIME), call.use), call.input_tokens + call.output_tokens
    unpriced = sa.func.count().filter(call.cost_usd.is_(None), tokens > 0)
    sums = sa.select(*keys, sa.func.sum(call.cost_usd), sa.func.sum(tokens), unpriced)
    found = tx.run(sums.where(call.called_at >= since).group_by(*keys))
    return [Spend(at, use, dollars or 0.0, int(used), calls) for at, use, dollars, used, calls in found]


def failed_runs_since(tx: Tx, since: datetime) -> int:
    failed = sa.select(sa.func.count()).where(sa.text("status = 'Failed'"), run.created_at >= since)
    return int(tx.run(failed).scalar_one())


def troubles(tx: Tx, limit: int) -> list[Trouble]:
    gravity = sa.case({state: place for place, state in enumerate(TROUBLES)}, value=status.state)
    cause = sa.func.coalesce(status.last_error, status.last_reason)
    found = sa.select(status.id, status.name, status.state, cause).where(status.state.in_(TROUBLES))
    return list(map(Trouble._make, tx.run(found.order_by(gravity, status.name).limit(limit))))


def latest_wakes(tx: Tx, limit: int) -> list[Wake]:
    text = sa.func.coalesce(run.error_message, run.result_summary)
    found = sa.select(run.id, user_routine.c.name, run.status, run.created_at, text).join_from(
        user_routine_run, user_routine, run.routine_id == user_routine.c.id
    )
    return list(map(Wake._make, tx.run(found.order_by(run.created_at.desc()).limit(limit))))
