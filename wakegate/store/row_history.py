"""Reading one row's past: its logged changes, and the checks and runs that came after them."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from wakegate.store.changes import watch_change
from wakegate.store.database import Tx
from wakegate.store.keys import key_change
from wakegate.store.subscriptions import Subscription, s
from wakegate.store.tables import TEXT, routine_check, user_routine_run

run, check = user_routine_run.c, routine_check.c

Log = int | str
"""The id of the subscription, or of the key, whose cursors a change's version compares with."""


class LoggedChange(NamedTuple):
    log: Log
    version: int
    found_at: datetime
    row_key: str
    old_hash: str | None
    new_hash: str | None
    sample: str | None
    doubts: str | None


class KeyedChange(NamedTuple):
    alias: str
    scope: str
    change: LoggedChange


_READ = LoggedChange._fields[1:]


def in_subscription(tx: Tx, of: Subscription, row_keys: Sequence[str], limit: int) -> list[LoggedChange]:
    """The latest since it began, newest first."""
    c, position, found = watch_change.c, of.position, list[LoggedChange]()
    shared = (c.stream == position.watch_id) & c.version.between(position.first + 1, position.last)
    is_row = sa.or_(*(tx.dialect.same_key(c.row_key, sa.literal(each, TEXT)) for each in row_keys))
    for stream in (shared, c.stream == -of.id):
        latest = sa.select(*(c[name] for name in _READ)).where(stream, is_row).order_by(c.version.desc())
        found += (LoggedChange(of.id, *row) for row in tx.run(latest.limit(limit)))
    return found[:limit]


def in_keys(tx: Tx, key_ids: Collection[str], row_keys: Sequence[str], limit: int) -> list[KeyedChange]:
    """The latest, newest first."""
    c = key_change.c
    latest = sa.select(c.alias, c.scope, c.key_id, *(c[name] for name in _READ))
    latest = latest.where(c.key_id.in_(key_ids), c.row_key.in_(row_keys)).order_by(c.version.desc())
    return [KeyedChange(row[0], row[1], LoggedChange(*row[2:])) for row in tx.run(latest.limit(limit))]


def has_forgotten(tx: Tx, of: Subscription) -> bool:
    """Whether some of its changes may have been pruned along with their runs."""
    return bool(
        tx.run(
            sa.select(s.forgotten_version >= s.first_version).where(s.id == of.id, s.forgotten_version > 0)
        ).scalar()
    )


def snapshots(tx: Tx, routine_id: str, key_id: str | None, since: datetime) -> list[tuple[str, str, str]]:
    """The id, status and snapshot of each run from a time on, oldest first."""
    later = sa.select(run.id, run.status, run.basis).where(
        run.routine_id == routine_id, run.key_id == key_id, run.created_at >= since
    )
    return [(each, status, basis) for each, status, basis in tx.run(later.order_by(run.created_at))]


def refusals(tx: Tx, routine_id: str, key_id: str | None, since: datetime, limit: int) -> list[int]:
    """The ids of the first checks from a time on that said no to some changes."""
    later = sa.select(check.id).where(
        check.routine_id == routine_id, check.key_id == key_id, check.checked_at >= since
    )
    said_no = later.where(check.outcome == "skip", check.decided_by_tier != "None", check.changed_count > 0)
    return list(tx.run(said_no.order_by(check.id).limit(limit)).scalars())
