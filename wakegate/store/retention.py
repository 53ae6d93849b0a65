"""Pruning the history, by age and by count. Pending work is never pruned."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import sqlalchemy as sa
from pydantic_core import from_json

from wakegate.settings.root import RetentionSettings
from wakegate.store import tallies, watch_pruning
from wakegate.store.database import Tx
from wakegate.store.dialect import NOW
from wakegate.store.tables import (
    nudge,
    routine_check,
    routine_revision,
    signal,
    user_routine,
    user_routine_run,
)

BATCH = 5000


def prune(tx: Tx, keep: RetentionSettings) -> bool:
    """Delete one batch of each kind; true when there may be more."""
    tallies.prune(tx, tx.now - timedelta(days=keep.days))
    counts = [_delete(tx, table, doomed) for table, doomed in _doomed(tx, keep)]
    return max(counts) >= BATCH


def _doomed(tx: Tx, keep: RetentionSettings) -> Iterator[tuple[sa.TableClause, sa.Select[*tuple[Any, ...]]]]:
    cutoff = tx.now - timedelta(days=keep.days)
    run = user_routine_run.c
    # Until `keep_until`, a run counts towards a limit on wakes.
    ended = run.status.not_in(("Pending", "Running")) & (run.keep_until.is_(None) | (run.keep_until < NOW))
    for table, written, order, most, prunable in (
        (user_routine_run, "created_at", "created_at", keep.runs_per_routine, ended),
        (routine_check, "checked_at", "id", keep.checks_per_routine, sa.true()),
        (routine_revision, "changed_at", "id", keep.revisions_per_routine, sa.true()),
        (signal, "created_at", "id", keep.signals_per_routine, sa.text("state = 'delivered'")),
    ):
        ids = sa.select(table.c.id).where(prunable)
        yield table, ids.where(table.c[written] < cutoff)
        yield table, ids.where(table.c.id.in_(_surplus(table, order, most)))
    n, later = nudge.c, nudge.alias()
    yield nudge, sa.select(n.id).where(~sa.exists().where(user_routine.c.id == n.routine_id))
    # A routine that is paused or held answers no nudges, and the latest of a kind says it all.
    latest = sa.select(sa.func.max(later.c.id)).group_by(later.c.routine_id, later.c.cause)
    stale = sa.select(n.id).where(n.due_at < tx.now - timedelta(minutes=1))
    yield nudge, sa.select(n.id).where(n.id.in_(stale.except_(latest)))


def _surplus(table: sa.TableClause, order: str, most: int) -> sa.Select[*tuple[Any, ...]]:
    counted, ranked = table.alias(), table.alias()
    crowded = sa.select(counted.c.routine_id).group_by(counted.c.routine_id).having(sa.func.count() > most)
    place = (
        sa.func.row_number()
        .over(partition_by=ranked.c.routine_id, order_by=ranked.c[order].desc())
        .label("place")
    )
    places = sa.select(ranked.c.id, place).where(ranked.c.routine_id.in_(crowded)).subquery()
    return sa.select(places.c.id).where(places.c.place > most)


def _delete(tx: Tx, table: sa.TableClause, doomed: sa.Select[*tuple[Any, ...]]) -> int:
    chosen = doomed.limit(BATCH).with_for_update(skip_locked=True, of=table).correlate(None)
    delete = sa.delete(table).where(table.c.id.in_(chosen))
    if table is not user_routine_run:
        return tx.run(delete).rowcount
    runs = tx.run(delete.returning(table.c.status, table.c.basis)).all()
    marks = (from_json(basis).get("mark") for status, basis in runs if status == "Success")
    watch_pruning.prune_with_runs(tx, list(filter(None, marks)))
    return len(runs)
