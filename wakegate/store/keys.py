"""The keys of routines with `forEach`: their state, the log of each, and which key each row belongs to.

`routine_key` has the columns in which `user_routine` keeps its state, so the same statements write both.
"""

from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple

import sqlalchemy as sa

from wakegate.model.check import Check, Deferral
from wakegate.model.key import Key
from wakegate.model.routine import RoutineRow
from wakegate.model.schedule import earliest
from wakegate.store import changes, conversations, leases, routines, runs
from wakegate.store.changes import Change, Entry
from wakegate.store.database import Tx
from wakegate.store.dialect import ID, NOW, TIME, Dialect, columns_of
from wakegate.store.tables import (
    INTEGER,
    TEXT,
    HasState,
    app_user,
    check_request,
    routine_key,
    routine_status,
    table,
    user_routine,
    user_routine_run,
)

key_change = table(
    "key_change",
    {
        ID: "key_id",
        INTEGER: "version diff_count",
        TEXT: "alias scope row_key old_hash new_hash sample diffs doubts",
        TIME: "found_at",
    },
)
key_row = table("key_row", {ID: "id routine_id key_id", TEXT: "key"})
k, c, r, n = routine_key.c, key_change.c, user_routine.c, check_request.c

AHEAD = datetime.fromtimestamp(0, UTC)
"""The due time of a wake by hand, which neither waits for other keys nor for a limit."""
HAS_KEYS = sa.text("split_version > 0")

_CHARS_AT_ONCE = 4_000_000


class KeyChange(NamedTuple):
    key: Key
    alias: str
    scope: str
    """Its entity, and the rights with which that was read."""
    change: Change


class KeyEntry(NamedTuple):
    key_id: str
    alias: str
    scope: str
    entry: Entry


# State


def rows_of(tx: Tx, wanted: Iterable[HasState], *, lock: bool = False) -> dict[str, RoutineRow]:
    """By `state_id`, the rows of routines and keys alike. With `lock`, those that nobody else has locked."""
    is_key = {each.state_id: bool(each.key_id) for each in wanted}
    plain = (routines.lock if lock else routines.load)(tx, [each for each in is_key if not is_key[each]])
    return plain | load(tx, [each for each in is_key if is_key[each]], lock=lock)


def load(tx: Tx, ids: Collection[str], *, lock: bool = False) -> dict[str, RoutineRow]:
    """Each has its routine's definition, and its own state."""
    size = len(Key._fields)
    found = tx.run(_load(tx.dialect, lock), ids=ids).all() if ids else ()
    return {row[0]: RoutineRow._make((*row[size:], Key._make(row[:size]))) for row in found}


@cache
def _load(dialect: Dialect, lock: bool) -> sa.Executable:
    own = (k["key" if name == "text" else name] for name in Key._fields)
    columns = zip(RoutineRow._fields[:-1], routines.ROWS.selected_columns, strict=False)
    select = sa.select(*own, *(k[name] if name in k and name != "id" else each for name, each in columns))
    select = select.join_from(routine_key, user_routine, r.id == k.routine_id)
    select = select.outerjoin(app_user, r.user_id == app_user.c.id).where(dialect.among(k.id))
    return select.with_for_update(skip_locked=True, key_share=True, of=routine_key) if lock else select


def begin(tx: Tx, routine_ids: Collection[str]) -> None:
    """Of locked routines that were saved. An edit may have raised a limit or mended a gate."""
    theirs = sa.update(user_routine).where(tx.dialect.among(r.id))
    tx.run(theirs.values(split_version=r.split_version + 1, **_NOT_DEFERRED), ids=routine_ids)
    later = sa.update(check_request).where(tx.dialect.among(n.parent_id), n.due_at > NOW)
    tx.run(later.values(due_at=NOW), ids=routine_ids)


def next_version(tx: Tx, routine_id: str) -> int:
    """Of a locked routine."""
    raised = sa.update(user_routine).where(r.id == routine_id).values(split_version=r.split_version + 1)
    return int(tx.run(raised.returning(r.split_version)).scalar_one())


def ensure(tx: Tx, routine_id: str, given: Iterable[Key], version: int | None = None) -> None:
    """Make or lock these keys. With a `version`, they have changes under it."""
    if rows := {each.id: each[:3] for each in given}:
        statement = _ensure(tx.dialect, version is not None)
        tx.run(statement, rows=rows.values(), routine=routine_id)


@cache
def _ensure(dialect: Dialect, has_changes: bool) -> sa.Executable:
    given, routine = (
        dialect.batch(columns_of(routine_key, "id", "key", "total")),
        sa.bindparam("routine", type_=ID),
    )
    last = sa.select(r.split_version).where(r.id == routine).scalar_subquery()
    start = last - 1 if has_changes else last
    names = ("id", "key", "total", "routine_id", "woken_version", "checked_version", "changed_version")
    new = dialect.insert(routine_key).from_select(
        names, sa.select(given, routine, start, start, last).where(sa.true())
    )
    replaced = ("key", "total", "changed_version") if has_changes else ("routine_id",)
    return new.on_conflict_do_update(
        index_elements=["id"], set_={each: new.excluded[each] for each in replaced}
    )


def ack(tx: Tx, versions: Mapping[str, int], *, is_delivered: bool) -> None:
    """Move the cursors of locked keys: the checked one at a "no", and both at a success."""
    names = ("checked_version", "woken_version")[: 1 + is_delivered]
    if versions:
        tx.run(_ack(tx.dialect, names), rows=versions.items())


@cache
def _ack(dialect: Dialect, names: tuple[str, ...]) -> sa.Executable:
    given = dialect.batch({"id": ID, "last": INTEGER})
    moved = {name: dialect.greatest(k[name], given.c.last) for name in names}
    return sa.update(routine_key).where(k.id == given.c.id).values(moved)


def forget(tx: Tx, ids: Collection[str]) -> None:
    """Of locked keys. One that has work waiting goes on as if it were new."""
    if ids:
        theirs = tx.dialect.among(k.id)
        is_idle = (k.checked_version >= k.changed_version) & ~sa.exists().where(n.routine_id == k.id)
        tx.run(sa.delete(routine_key).where(theirs, is_idle), ids=ids)
        cleared = ("state", "wake_at", "check_at", "next_run_at", "last_woken_at", "last_run_at", "true_step")
        blank = dict.fromkeys(cleared) | {"created_at": NOW, "woken_version": k.checked_version}
        tx.run(sa.update(routine_key).where(theirs).values(blank), ids=ids)
        conversations.forget(tx, ids)


def drop_backlog(tx: Tx, routine_ids: Collection[str]) -> None:
    behind = sa.update(routine_key).where(tx.dialect.among(k.routine_id), k.woken_version < k.changed_version)
    tx.run(behind.values(woken_version=k.changed_version, checked_version=k.changed_version), ids=routine_ids)
    tx.run(sa.delete(check_request).where(tx.dialect.among(n.parent_id)), ids=routine_ids)
    deferred = sa.update(user_routine).where(tx.dialect.among(r.id), r.keys_deferred_until.is_not(None))
    tx.run(deferred.values(_NOT_DEFERRED), ids=routine_ids)


def note_runs(tx: Tx, after: Iterable[RoutineRow]) -> None:
    """Show the latest run of a key on its routine, unless someone has that locked."""
    latest = {row.id: (row.last_run_at, row.last_run_status) for row in after}
    routines.edit(
        tx, ("last_run_at", "last_run_status"), {each: latest[each] for each in routines.lock(tx, latest)}
    )


def free_stranded(tx: Tx) -> None:
    """After a run was ended, or a key deleted, in plain SQL."""
    run = user_routine_run.c
    left = dict.fromkeys(runs.left_waiting(tx, routine_key), (None, tx.now))
    routines.edit(tx, ("live_run_id", "next_run_at"), left, routine_key)
    # The cast keeps SQLite from the index on keys, and so from reading every run that a key ever had.
    orphaned = runs.LIVE, sa.cast(run.key_id, TEXT).is_not(None), ~sa.exists().where(k.id == run.key_id)
    ended = {
        "status": "Cancelled",
        "completed_at": NOW,
        "error_message": "its key was deleted",
        "lease": None,
    }
    tx.run(sa.update(user_routine_run).where(*orphaned).values(ended))


class Counts(NamedTuple):
    keys: int
    waiting: int
    running: int
    failing: int


def counts(tx: Tx, routine_id: str) -> Counts:
    mine = sa.select(sa.func.count()).where(k.routine_id == routine_id)
    waiting = sa.select(sa.func.count(n.routine_id.distinct())).where(n.parent_id == routine_id)
    selects = mine, waiting, mine.where(k.live_run_id.is_not(None)), mine.where(k.last_error.is_not(None))
    return Counts(*tx.run(sa.select(*(each.scalar_subquery() for each in selects))).one())


def errors(tx: Tx) -> dict[str, str]:
    """By routine, the error of one of its keys."""
    shown = routine_status.c
    failing = shown.id.in_(sa.select(k.routine_id).where(k.last_error.is_not(None)))
    return dict(tx.run(sa.select(shown.id, shown.last_error).where(failing)).all())


def first_waiting(tx: Tx, routine_id: str) -> str | None:
    """The value of the key that is checked next."""
    asked = sa.select(k["key"]).join_from(check_request, routine_key, k.id == n.routine_id)
    return tx.run(asked.where(n.parent_id == routine_id).order_by(n.due_at, n.id).limit(1)).scalar()


# Claims


class Due(NamedTuple):
    """When a routine's keys next have work."""

    routine_id: str
    asked_at: datetime | None
    timed_at: datetime | None
    deferred_until: datetime | None
    run_at: datetime | None

    @property
    def check_at(self) -> datetime | None:
        first = earliest(self.asked_at, self.timed_at)
        return first if not first or first == AHEAD else max(first, self.deferred_until or first)


_TIMED = sa.text("routine_key.next_run_at IS NOT NULL AND routine_key.live_run_id IS NULL")
_NOT_DEFERRED = {"keys_deferred_until": None, "keys_deferred_for": None}
_DUE = sa.select(
    r.id,
    sa.select(sa.func.min(n.due_at)).where(n.parent_id == r.id).scalar_subquery(),
    sa.select(sa.func.min(k.next_run_at)).where(k.routine_id == r.id, _TIMED).scalar_subquery(),
    r.keys_deferred_until,
    runs.first_in(sa.cast(r.id, TEXT)),
).where(HAS_KEYS, r.status == "Active", leases.ACCEPTED)


def due(tx: Tx) -> list[Due]:
    return list(map(Due._make, tx.run(_DUE)))


def under_way(tx: Tx, routine_id: str) -> int:
    """How many of its keys are being checked."""
    leased = sa.select(sa.func.count()).where(
        k.routine_id == routine_id, k.lease.is_not(None), k.leased_until >= NOW
    )
    return int(tx.run(leased).scalar_one())


def defer(tx: Tx, routine_id: str, limit: Deferral | None) -> None:
    reason, until = limit or (None, None)
    routines.edit(tx, tuple(_NOT_DEFERRED), dict.fromkeys(routines.lock(tx, [routine_id]), (until, reason)))


def claim(tx: Tx, row: RoutineRow, until: datetime, lease: str, most: int, due_by: datetime) -> list[Check]:
    """Those whose times have come, and then those that were asked for, the oldest first."""
    checks: list[Check] = []
    for statement in (_CLAIM_TIMED, _CLAIM_ASKED):
        values = {"routine": row.id, "token": lease, "until": until, "most": most - len(checks), "by": due_by}
        for key_id, next_at, *rest in tx.run(statement, **values).all():
            is_timed = next_at is not None and next_at <= tx.now
            checks.append(Check(key_id, lease, row.revision, next_at, *rest, tx.now, is_timed, row.id))  # type: ignore[call-arg]
    return checks


def _claiming(wanted: sa.Select[str]) -> sa.Executable:
    free = wanted.where(k.live_run_id.is_(None), k.leased_until.is_(None) | (k.leased_until < NOW))
    chosen = leases.locked(free.limit(sa.bindparam("most")), routine_key)
    taken = sa.update(routine_key).where(k.id.in_(sa.select(chosen.c.id)))
    silent_since = sa.func.coalesce(k.last_woken_at, k.created_at)
    return taken.values(lease=sa.bindparam("token"), leased_until=leases.UNTIL).returning(
        k.id, k.next_run_at, k.wake_at, k.check_at, silent_since, k.idle_checks, k.failed_checks
    )


_ROUTINE, _BY = sa.bindparam("routine", type_=ID), sa.bindparam("by", type_=TIME)
_CLAIM_TIMED = _claiming(
    sa.select(k.id).where(k.routine_id == _ROUTINE, _TIMED, k.next_run_at <= _BY).order_by(k.next_run_at)
)
_CLAIM_ASKED = _claiming(
    sa.select(k.id)
    .join_from(check_request, routine_key, k.id == n.routine_id)
    .where(n.parent_id == _ROUTINE, n.due_at <= _BY)
    .order_by(n.due_at, n.id)
)


# The log

_LOGGED = ("key_id", "version", "alias", "scope", *changes.COLUMNS)


def log(tx: Tx, version: int, found: Iterable[KeyChange]) -> None:
    chunk, chars = [], 0
    for key, alias, scope, change in found:
        chunk.append((key.id, version, alias, scope, *changes.stored(change)))
        if (chars := chars + change.size) > _CHARS_AT_ONCE:
            tx.run(_log(tx.dialect), rows=chunk)
            chunk, chars = [], 0
    if chunk:
        tx.run(_log(tx.dialect), rows=chunk)


@cache
def _log(dialect: Dialect) -> sa.Executable:
    given = dialect.batch(columns_of(key_change, *_LOGGED))
    return sa.insert(key_change).from_select((*_LOGGED, "found_at"), sa.select(given, NOW))


def entries(tx: Tx, wanted: Iterable[Key], after: str = "") -> Generator[KeyEntry]:
    """The changes past each key's woken cursor, by key, row and age."""
    rows = [(each.id, each.woken_version, each.checked_version, each.changed_version) for each in wanted]
    with tx.run(_entries(tx.dialect), rows=rows, after=after) as found:
        for key_id, alias, scope, *entry in found:
            yield KeyEntry(key_id, alias, scope, Entry(0, *entry))


@cache
def _entries(dialect: Dialect) -> sa.Executable:
    given = dialect.batch({"id": ID} | dict.fromkeys(("woken", "checked", "last"), INTEGER))
    g, after = given.c, sa.bindparam("after", type_=TEXT)
    length, key = sa.func.length(c.row_key), c.row_key.collate(dialect.binary_collation)
    is_unread = c.version > g.checked
    return (
        sa.select(c.key_id, c.alias, c.scope, length, c.row_key, is_unread, c.old_hash, c.new_hash)
        .add_columns(sa.case((is_unread, c.sample)), c.doubts, sa.case((is_unread, c.diffs)), c.diff_count)
        .join_from(given, key_change, (c.key_id == g.id) & (c.version > g.woken) & (c.version <= g.last))
        .where(sa.tuple_(length, key) > sa.tuple_(sa.func.length(after), after))
        .order_by(c.key_id, length, key, c.version)
        .execution_options(yield_per=1000)
    )


def compact(tx: Tx, ids: Collection[str]) -> None:
    """Of a row's changes that the gate has skipped, only the first and the last say anything."""
    if ids:
        tx.run(_compact(tx.dialect), ids=ids)


@cache
def _compact(dialect: Dialect) -> sa.Executable:
    place = sa.literal_column(f"key_change.{dialect.row_address}", TEXT)
    first, last = (
        edge(c.version).over(partition_by=(c.key_id, c.alias, c.row_key))
        for edge in (sa.func.min, sa.func.max)
    )
    skipped = (c.key_id == k.id) & (c.version > k.woken_version) & (c.version <= k.checked_version)
    ranked = sa.select(place.label("place"), c.version.between(first + 1, last - 1).label("is_between"))
    rank = (
        ranked.join_from(routine_key, key_change, skipped)
        .where(dialect.among(k.id))
        .correlate(None)
        .subquery()
        .c
    )
    return sa.delete(key_change).where(
        dialect.in_few(place, sa.select(rank.place).where(rank.is_between).scalar_subquery())
    )


def prune(tx: Tx, before: datetime, most: int) -> int:
    """Old changes that were delivered, or whose key is gone."""
    place = sa.literal_column(f"key_change.{tx.dialect.row_address}", TEXT)
    is_pending = sa.exists().where(k.id == c.key_id, k.woken_version < c.version)
    old = sa.select(place).select_from(key_change).where(c.found_at < before, ~is_pending).limit(most)
    return tx.run(
        sa.delete(key_change).where(tx.dialect.in_few(place, old.correlate(None).scalar_subquery()))
    ).rowcount


# Which key each row belongs to, where `by` is not the entity's key. A removal does not tell.


def listed_for(tx: Tx, routine_id: str) -> str:
    """What `start_listing` was last given."""
    return tx.run(sa.select(r.keys_listed_for).where(r.id == routine_id)).scalar() or ""


def start_listing(tx: Tx, routine_id: str, listing: str, *, afresh: bool) -> None:
    routines.edit(tx, ("keys_listed_for",), {routine_id: (listing,)})
    if afresh:
        tx.run(sa.delete(key_row).where(key_row.c.routine_id == routine_id))


def of_rows(tx: Tx, row_ids: Collection[str]) -> dict[str, Key]:
    known = sa.select(key_row.c.id, key_row.c.key_id, key_row.c["key"]).where(tx.dialect.among(key_row.c.id))
    return {row_id: Key(key_id, text) for row_id, key_id, text in tx.run(known, ids=row_ids)}


def assign(tx: Tx, routine_id: str, rows: Mapping[str, Key | None]) -> None:
    """None for a row that is gone."""
    if gone := [each for each, key in rows.items() if not key]:
        tx.run(sa.delete(key_row).where(tx.dialect.among(key_row.c.id)), ids=gone)
    if present := [(each, key.id, key.text) for each, key in rows.items() if key]:
        given = tx.dialect.batch(columns_of(key_row, "id", "key_id", "key"))
        select = sa.select(given, sa.literal(routine_id, ID)).where(sa.true())
        new = tx.dialect.insert(key_row).from_select(("id", "key_id", "key", "routine_id"), select)
        moved = {name: new.excluded[name] for name in ("key_id", "key")}
        tx.run(new.on_conflict_do_update(index_elements=["id"], set_=moved), rows=present)


def recount(tx: Tx, ids: Sequence[str]) -> None:
    total = sa.select(sa.func.count()).where(key_row.c.key_id == k.id).scalar_subquery()
    tx.run(sa.update(routine_key).where(tx.dialect.among(k.id)).values(total=total), ids=ids)
