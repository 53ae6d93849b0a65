"""Bounded steps that remove what no routine needs of watches and their log. Nothing pending is lost."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from wakegate.store import buckets
from wakegate.store.changes import Mark, Position, c, watch_change
from wakegate.store.database import Tx
from wakegate.store.dialect import among
from wakegate.store.subscriptions import forget, remove, s
from wakegate.store.tables import user_routine
from wakegate.store.watches import w, watch

PAGE, ROWS, ROWS_WITH_RUNS = 10_000, 20_000, 1_000_000


def drop_subscriptions(tx: Tx, after: int) -> int:
    """Those of deleted routines, and closed ones that are used up. Returns where the next page begins."""
    page, following = _page(tx, s.id, after)
    orphaned = ~sa.exists().where(user_routine.c.id == s.routine_id)
    spent = sa.select(s.id).where(page, orphaned | (s.woken_version >= s.last_version))
    remove(tx, tx.run(spent.with_for_update(skip_locked=True)).scalars().all())
    return following


def retire_watches(tx: Tx, after: int) -> int:
    """Free the members of watches that nobody follows. Returns where the next page begins."""
    page, following = _page(tx, w.id, after)
    unused = ~sa.exists().where(s.watch_id == w.id, s.state != "closed")
    ids = tx.run(sa.select(w.id).where(page, unused).with_for_update(skip_locked=True)).scalars().all()
    if ids:
        # Asked again under the lock, since a subscription may have been committed in between.
        retire = sa.update(watch).where(among(tx.postgres, w.id), unused).values(digest=None, state=None)
        buckets.clear(tx, tx.run(retire.returning(w.id), ids=ids).scalars().all())
        unread = sa.exists().where(s.watch_id == w.id)
        tx.run(sa.delete(watch).where(among(tx.postgres, w.id), ~unread), ids=ids)
    return following


def _page(tx: Tx, ids: sa.ColumnElement[int], after: int) -> tuple[sa.ColumnElement[bool], int]:
    last = tx.run(sa.select(ids).where(ids > after).order_by(ids).offset(PAGE).limit(1)).scalar()
    return (ids.between(after + 1, last), last) if last else (ids > after, 0)


def prune_changes(tx: Tx, before: datetime) -> int:
    """Old changes that every subscriber has been woken for."""
    old = sa.select(_place(tx)).select_from(watch_change).where(c.found_at < before)
    return _delete(tx, old.where(~_behind(s.woken_version)))


def prune_with_runs(tx: Tx, marks: Sequence[Mark]) -> None:
    """The changes that these successful runs used up, as far as no other subscriber's runs need them."""
    forget(tx, marks)
    if ids := {Position(*each).watch_id for mark in marks for read in mark.values() for each in read}:
        since = sa.case((s.forgotten_version > s.first_version, s.forgotten_version), else_=s.first_version)
        theirs = sa.select(_place(tx)).select_from(watch_change).where(among(tx.postgres, c.stream))
        _delete(tx, theirs.where(~_behind(since)), ROWS_WITH_RUNS, ids=ids)


def compact_changes(tx: Tx, before: datetime) -> int:
    """Of old changes that are read but still pending, keep each row's first and last between two wakes."""
    wakes = sa.select(sa.func.count()).where(s.watch_id == c.stream, s.woken_version < c.version)
    starts = sa.select(sa.func.count()).where(s.watch_id == c.stream, s.first_version < c.version)
    alike = (c.stream, c.row_key, wakes.scalar_subquery(), starts.scalar_subquery())
    first, last = (edge(c.version).over(partition_by=alike) for edge in (sa.func.min, sa.func.max))
    # A closed subscription ends at a version of its own, where the row's value must stay known.
    is_cut_short = sa.exists().where(s.watch_id == c.stream, s.state == "closed")
    read = sa.select(_place(tx).label("place"), c.version.between(first + 1, last - 1).label("is_between"))
    ranked = read.where(c.found_at < before, ~_behind(s.checked_version), ~is_cut_short).subquery()
    return _delete(tx, sa.select(ranked.c.place).where(ranked.c.is_between))


def _behind(cursor: sa.ColumnElement[int]) -> sa.ColumnElement[bool]:
    within = s.last_version.is_(None) | (s.last_version >= c.version)
    shared = sa.exists().where(s.watch_id == c.stream, cursor < c.version, within)
    return shared | sa.exists().where(s.id == -c.stream, cursor < c.version)


def _place(tx: Tx) -> sa.ColumnElement[Any]:
    return sa.literal_column("watch_change.ctid" if tx.postgres else "watch_change.rowid")


def _delete(tx: Tx, places: sa.Select[Any], most: int = ROWS, **values: Any) -> int:
    some = places.limit(most).correlate(None).scalar_subquery()
    listed = _place(tx) == sa.any_(sa.func.array(some)) if tx.postgres else _place(tx).in_(some)
    return tx.run(sa.delete(watch_change).where(listed), **values).rowcount
