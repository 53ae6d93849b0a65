"""Reading a routine's past: its checks, runs and keys."""

import re
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from wakegate.store.database import Tx
from wakegate.store.dialect import JSON_TEXT, TIME
from wakegate.store.examples import gate_example
from wakegate.store.model_calls import model_call
from wakegate.store.routines import Scope, within
from wakegate.store.runs import LIVE
from wakegate.store.tables import (
    BOOLEAN,
    check_request,
    routine_check,
    routine_key,
    user_routine,
    user_routine_run,
)

r, run, check = user_routine.c, user_routine_run.c, routine_check.c

Record = dict[str, Any]

_other = user_routine_run.alias("other").c
_SUCCESSOR = (
    sa.select(_other.id)
    .where(
        _other.routine_id == run.routine_id,
        _other.key_id.is_not_distinct_from(run.key_id),
        _other.status == "Success",
    )
    .where((_other.completed_at > run.created_at) | (_other.created_at >= run.created_at))
    .order_by(_other.completed_at)
    .limit(1)
    .scalar_subquery()
)
"""The first run to succeed since this one was decided. It had the same changes, and has a later state."""
_UNPRICED = model_call.c.cost_usd.is_(None) & (model_call.c.input_tokens + model_call.c.output_tokens > 0)
_IS_UNPRICED = (run.cost_usd == 0) & sa.exists().where(model_call.c.run_id == run.id, _UNPRICED)
_RUN_LINES = sa.select(
    *(column for column in run if column.name not in ("envelope", "basis", "lease", "cost_usd")),
    sa.case((~_IS_UNPRICED, run.cost_usd)).label("cost_usd"),
    sa.literal_column("user_routine_run.errors", JSON_TEXT).label("errors"),
    r.name.label("routine_name"),
    sa.case((run.status.in_(("Failed", "Cancelled")), _SUCCESSOR)).label("superseded_by"),
).join_from(user_routine_run, user_routine, r.id == run.routine_id)


def _records(tx: Tx, select: sa.Executable) -> list[Record]:
    return [row._asdict() for row in tx.run(select)]


def checks(
    tx: Tx,
    routine_id: str,
    before: int | None,
    limit: int,
    *,
    context: bool = False,
    key_id: str | None = None,
    with_changes: bool = False,
) -> list[Record]:
    """With `context`, also what each check saw."""
    select = _checks(context=context).where(check.routine_id == routine_id)
    if before is not None:
        select = select.where(check.id < before)
    if key_id:
        select = select.where(check.key_id == key_id)
    if with_changes:
        select = select.where(check.changed_count > 0)
    return _records(tx, select.order_by(check.id.desc()).limit(limit))


def one_check(tx: Tx, check_id: int) -> Record | None:
    """With what it saw."""
    return next(iter(_records(tx, _checks(context=True).where(check.id == check_id))), None)


def _checks(*, context: bool) -> sa.Select[*tuple[Any, ...]]:
    columns = [column for column in check if context or column.name != "context"]
    select = sa.select(*columns, run.useful, run.status.label("run_status"))
    return select.outerjoin_from(routine_check, user_routine_run, run.id == check.run_id)


def runs(
    tx: Tx,
    *,
    routine_id: str | None,
    status: str | None,
    scope: Scope | None,
    before: tuple[datetime, str] | None,
    limit: int,
    key_id: str | None = None,
) -> list[Record]:
    select = _RUN_LINES.where(*within(scope), *([run.key_id == key_id] if key_id else []))
    if routine_id:
        select = select.where(run.routine_id == routine_id)
    if status:
        # Written out, so that SQLite matches it to the partial indexes.
        select = select.where(run.status == sa.literal(status, literal_execute=True))
    if status in ("Pending", "Running") and not routine_id:
        # They are few, and SQLite would rather walk all runs in order than sort these.
        select = select.where(run.id.in_(sa.select(run.id).where(LIVE).correlate(None)))
    if before:
        moment = sa.literal(before[0], TIME)
        select = select.where(run.created_at <= moment, (run.created_at < moment) | (run.id < before[1]))
    return _records(tx, select.order_by(run.created_at.desc(), run.id.desc()).limit(limit))


def runs_among(tx: Tx, ids: list[str]) -> list[Record]:
    return _records(tx, _RUN_LINES.where(run.id.in_(ids)))


def runs_named(tx: Tx, reference: str, scope: Scope | None) -> list[Record]:
    """Up to two runs, with envelope and basis, whose id is this or begins with these 8 or more digits."""
    start, matches = reference.strip().lower(), tx.dialect.has_id(run.id, reference)
    low, high = (start + "-".join(digit * n for n in (8, 4, 4, 4, 12))[len(start) :] for digit in "0f")
    if len(start) >= 8 and re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", low):
        matches = run.id.between(low, high)
    return _records(
        tx, _RUN_LINES.add_columns(run.envelope, run.basis).where(matches, *within(scope)).limit(2)
    )


def keys(tx: Tx, routine_id: str, state: str | None, search: str, offset: int, limit: int) -> list[Record]:
    """Those that were checked last come first."""
    k = routine_key.c
    states = {
        "running": k.live_run_id.is_not(None),
        "failing": k.last_error.is_not(None),
        "waiting": k.id.in_(
            sa.select(check_request.c.routine_id).where(check_request.c.parent_id == routine_id)
        ),
    }
    own = sa.case(*((condition, name) for name, condition in states.items()), else_="idle").label("state")
    shown = k[
        "key", "last_checked_at", "last_outcome", "last_reason", "last_error", "last_run_at", "next_run_at"
    ]
    select = sa.select(own, *shown).where(k.routine_id == routine_id, *([states[state]] if state else ()))
    if search:
        select = select.where(k["key"].icontains(search, autoescape=True))
    newest = sa.func.coalesce(k.last_checked_at, k.created_at).desc()
    return _records(tx, select.order_by(newest, k.id).offset(offset).limit(limit))


def judged(tx: Tx, routine_id: str, question: str, kind: str, limit: int) -> list[Record]:
    """The latest rows that a gate which learns has `skipped`, `missed` by an audit, or `passed` on."""
    e, later = gate_example.c, gate_example.alias().c
    matters = sa.func.coalesce(e.operator_said, e.agent_said, e.model_said, type_=BOOLEAN)
    is_miss = (e.chance < 1) & ~e.was_skipped & sa.func.coalesce(matters, sa.false())
    wanted = {"skipped": e.was_skipped, "missed": is_miss, "passed": ~e.was_skipped & ~is_miss}[kind]
    is_latest = ~sa.exists().where(later.key_id == e.key_id, later.id > e.id)
    select = sa.select(*e["id", "created_at", "text", "run_id", "operator_said"], routine_key.c["key"])
    select = select.add_columns(matters.label("matters"), is_latest.label("is_latest"))
    select = select.outerjoin_from(gate_example, routine_key, routine_key.c.id == e.key_id)
    select = select.where(e.routine_id == routine_id, e.question == question, wanted)
    return _records(tx, select.order_by(e.id.desc()).limit(limit))


def latest_judged(tx: Tx, key_id: str) -> tuple[int, bool | None] | None:
    """The id of a key's latest example, and what an operator said of it."""
    e = gate_example.c
    found = tx.run(
        sa.select(e.id, e.operator_said).where(e.key_id == key_id).order_by(e.id.desc()).limit(1)
    ).first()
    return (found[0], found[1]) if found else None


def spend(tx: Tx, routine_id: str, since: datetime) -> Record:
    call, count, total = model_call.c, sa.func.count(), sa.func.sum
    sums = sa.select(
        count, total(call.input_tokens + call.output_tokens), total(call.cost_usd), count.filter(_UNPRICED)
    )
    calls, tokens, cost, unpriced = tx.run(
        sums.where(call.routine_id == routine_id, call.called_at > since)
    ).one()
    wakes = tx.run(sa.select(count).where(run.routine_id == routine_id, run.created_at > since)).scalar_one()
    return {
        "wakes": wakes,
        "model_calls": calls,
        "tokens": int(tokens or 0),
        "cost_usd": cost or 0,
        "unpriced_calls": unpriced,
    }


def mean_cost(tx: Tx, routine_id: str, since: datetime) -> float:
    mean = sa.select(sa.func.avg(run.cost_usd)).where(run.routine_id == routine_id, run.created_at > since)
    return float(tx.run(mean.where(run.status == "Success")).scalar() or 0)


def gate_quality(tx: Tx, routine_id: str | None, since: datetime, limit: int) -> list[Record]:
    """How wakes were rated, by what the gate said. Over all routines: those with a rating, worst first."""
    own = [check.routine_id == routine_id] if routine_id else []
    # Shadow checks are few, so they are picked out first; joining every run to its check takes far longer.
    shadows = sa.select(check.run_id, check.shadow_outcome).where(check.shadow_outcome.is_not(None), *own)
    shadow = shadows.cte("shadow").prefix_with("MATERIALIZED")
    count, vetoed = sa.func.count, sa.func.coalesce(shadow.c.shadow_outcome, "") == "skip"
    is_wasted = sa.and_(~vetoed, ~run.useful)
    counts = (
        sa.select(
            run.routine_id,
            count().label("wakes"),
            count(run.useful).label("rated"),
            count().filter(is_wasted).label("wasted"),
            sa.func.coalesce(sa.func.sum(run.cost_usd).filter(is_wasted), 0).label("wasted_usd"),
            count(shadow.c.run_id).label("shadowed"),
            count().filter(vetoed).label("shadow_skips"),
            count().filter(vetoed, run.useful).label("missed"),
        )
        .outerjoin_from(user_routine_run, shadow, run.id == shadow.c.run_id)
        .where(run.created_at > since, run.status == "Success", run.cause != "manual")
        .where(*([run.routine_id == routine_id] if routine_id else []))
        .group_by(run.routine_id)
        .subquery()
    )
    select = sa.select(counts, r.name.label("routine_name")).join(user_routine, r.id == counts.c.routine_id)
    if not routine_id:
        select = select.where(counts.c.rated + counts.c.shadowed > 0)
    return _records(tx, select.order_by(counts.c.missed.desc(), counts.c.wasted.desc(), r.name).limit(limit))
