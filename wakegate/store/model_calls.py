"""The record of what models were asked and what that cost, from which the daily budgets are counted."""

from collections.abc import Collection, Iterable
from dataclasses import asdict, astuple, dataclass, fields
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any

import sqlalchemy as sa

from wakegate.model.reply import Usage
from wakegate.model.routine import Routine
from wakegate.store.database import Tx
from wakegate.store.dialect import ID, TIME, Dialect, insert_batch
from wakegate.store.tables import FLOAT, INTEGER, TEXT, table

_EVER = datetime(1970, 1, 1, tzinfo=UTC)
WINDOW = timedelta(days=1)
STARTED = "started"
"""The result of a call that is under way, or whose replica died."""

model_call = table(
    "model_call",
    {
        ID: "routine_id run_id",
        TEXT: "use result model answered_by why error",
        TIME: "called_at",
        INTEGER: "id attempt input_tokens output_tokens",
        FLOAT: "cost_usd seconds",
    },
)
c = model_call.c
_TOKENS = c.input_tokens + c.output_tokens
# A sum of floats can fall just short of a limit that it has reached.
_SLACK = 1e-9


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelCall:
    use: str
    """tier2, tier3, prompt, loop, explain, eval; or agent, for the usage that an outside agent reports."""
    routine_id: str | None = None
    run_id: str | None = None
    result: str = "ok"
    model: str | None = None
    """Its name in the settings."""
    answered_by: str | None = None
    """Its name as the provider reports it."""
    why: str | None = None
    error: str | None = None
    attempt: int = 1
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = None
    """None when no price is known."""
    seconds: float | None = None


_NAMES = tuple(each.name for each in fields(ModelCall))


def reported(usage: Usage, routine_id: str, run_id: str) -> ModelCall:
    """The usage that an outside target gave in its reply."""
    return ModelCall(
        use="agent",
        routine_id=routine_id,
        run_id=run_id,
        input_tokens=max(usage.input_tokens, usage.total_tokens - usage.output_tokens),
        output_tokens=usage.output_tokens,
        cost_usd=usage.cost_usd,
    )


def record(tx: Tx, calls: Iterable[ModelCall]) -> None:
    insert_batch(tx.conn, model_call, ("called_at", *_NAMES), [(tx.now, *astuple(each)) for each in calls])


def start(tx: Tx, call: ModelCall) -> int:
    values = asdict(call) | {"called_at": tx.now, "result": STARTED}
    return int(tx.conn.execute(sa.insert(model_call).values(values).returning(c.id)).scalar_one())


def finish(tx: Tx, call_id: int, call: ModelCall) -> None:
    tx.conn.execute(sa.update(model_call).where(c.id == call_id).values(asdict(call)))


def latest(tx: Tx, model: str) -> ModelCall | None:
    """The last call that came to an end by itself."""
    ended = sa.select(*(c[name] for name in _NAMES)).where(c.result.not_in([STARTED, "cancelled"]))
    row = tx.run(ended.where(c.model == model).order_by(c.id.desc()).limit(1)).first()
    return ModelCall(**row._asdict()) if row else None


def over_budget(
    tx: Tx, routines: Iterable[Routine], max_cost_per_day: float | None
) -> dict[str, tuple[str, datetime]]:
    """For each routine whose budget is spent: the reason, and when the window will have room again."""
    routines = list(routines)
    over: dict[str, tuple[str, datetime]] = {}

    def defer(routine_id: str, reason: str, until: datetime) -> None:
        if routine_id not in over or over[routine_id][1] < until:
            over[routine_id] = reason, until

    limited = {
        routine.id: limits
        for routine in routines
        if (limits := routine.config.limits).max_tokens_per_day is not None
        or limits.max_cost_per_day is not None
    }
    spent = _spent_by(tx, "routine_id", limited, tx.now - WINDOW)
    for routine_id, limits in limited.items():
        read, written, cost = spent.get(routine_id, (0, 0, 0.0))
        own = c.routine_id == routine_id
        if (tokens := limits.max_tokens_per_day) is not None and read + written >= tokens:
            defer(routine_id, f"maxTokensPerDay ({tokens}) is used up", _room_at(tx, _TOKENS, tokens, own))
        if (dollars := limits.max_cost_per_day) is not None and cost >= dollars - _SLACK:
            defer(
                routine_id, f"maxCostPerDay (${dollars:g}) is used up", _room_at(tx, c.cost_usd, dollars, own)
            )
    if routines and (capped := over_cap(tx, max_cost_per_day)):
        for routine_id in _spenders(tx, routines):
            defer(routine_id, *capped)
    return over


def over_cap(tx: Tx, max_cost_per_day: float | None) -> tuple[str, datetime] | None:
    if max_cost_per_day is None or cost_today(tx) < max_cost_per_day - _SLACK:
        return None
    reason = f"max_cost_per_day (${max_cost_per_day:g}, over all routines) is used up"
    return reason, _room_at(tx, c.cost_usd, max_cost_per_day, sa.true())


def cost_today(tx: Tx) -> float:
    """Dollars in the last 24 hours, over all routines."""
    return float(tx.run(sa.select(sa.func.sum(c.cost_usd)).where(_recent(tx))).scalar() or 0)


def room_is_taken(tx: Tx, max_cost_per_day: float, longest: timedelta) -> bool:
    """Whether the calls under way may use up the cap, were each as dear as the day's dearest.

    Callers take turns until their transactions end, so each sees the calls that the others `start`.
    """
    tx.dialect.take_turn(tx.conn, "wakegate.model_call")
    under_way = sa.func.count().filter(c.result == STARTED, c.called_at > tx.now - longest)
    dearest = sa.func.max(c.cost_usd).filter(c.use != "agent")
    expected = sa.select(sa.func.sum(c.cost_usd) + under_way * dearest).where(_recent(tx))
    return float(tx.run(expected).scalar() or 0) >= max_cost_per_day - _SLACK


def spent_by_runs(tx: Tx, run_ids: Collection[str]) -> dict[str, tuple[int, int, float]]:
    """Input tokens, output tokens and dollars, for those of the runs that made calls."""
    return _spent_by(tx, "run_id", run_ids)


def prune(tx: Tx, before: datetime, limit: int) -> int:
    """Delete up to `limit` old calls, and none that a budget still counts."""
    old = sa.select(c.id).where(c.called_at < min(before, tx.now - WINDOW)).limit(limit)
    return tx.run(sa.delete(model_call).where(c.id.in_(old))).rowcount


def _recent(tx: Tx) -> sa.ColumnElement[bool]:
    return c.called_at > tx.now - WINDOW


def _spent_by(
    tx: Tx, name: str, ids: Collection[str], since: datetime = _EVER
) -> dict[str, tuple[int, int, float]]:
    found = tx.run(_sums_by(tx.dialect, name), ids=ids, since=since) if ids else ()
    return {key: (int(read), int(wrote), cost or 0.0) for key, read, wrote, cost in found}


@cache
def _sums_by(dialect: Dialect, name: str) -> sa.Executable:
    sums = sa.select(c[name], *(sa.func.sum(each) for each in (c.input_tokens, c.output_tokens, c.cost_usd)))
    return sums.where(dialect.among(c[name]), c.called_at > sa.bindparam("since", type_=TIME)).group_by(
        c[name]
    )


def _room_at(tx: Tx, amount: sa.ColumnElement[Any], limit: float, whose: sa.ColumnElement[bool]) -> datetime:
    """When the newest call that fills the budget, together with those after it, leaves the window."""
    since = sa.func.sum(amount).over(order_by=c.called_at.desc()).label("since")
    calls = sa.select(c.called_at, since).where(_recent(tx), whose).subquery()
    filled = sa.select(sa.func.max(calls.c.called_at)).where(
        calls.c.since >= sa.literal(limit - _SLACK, FLOAT)
    )
    return (tx.run(filled).scalar() or tx.now) + WINDOW


def _spenders(tx: Tx, routines: list[Routine]) -> list[str]:
    """All but the actions that cost nothing: a spent cap should not stop a page to whoever is on call."""
    plain = {r.id for r in routines if r.target_type == "Action" and not r.config.wake_gate.uses_models}
    paid = {key for key, (_, _, cost) in _spent_by(tx, "routine_id", plain, tx.now - WINDOW).items() if cost}
    return [routine.id for routine in routines if routine.id not in plain or routine.id in paid]
