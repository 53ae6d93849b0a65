"""Finding, listing and editing `user_routine` rows. The daemon's claims on them are in `leases`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any

import sqlalchemy as sa

from wakegate.model.routine import Routine, RoutineRow
from wakegate.store.database import Tx
from wakegate.store.dialect import Dialect, columns_of, insert_batch, storable
from wakegate.store.tables import app_user, by_table, check_request, routine_status, signal, user_routine

r = user_routine.c

_FREE_TEXTS = ("description", "initial_message", "starting_payload", "wake_configuration")


def _column(name: str) -> sa.ColumnElement[Any]:
    if name == "key":
        return sa.null()
    if name.startswith("owner_"):
        return app_user.c[name.removeprefix("owner_")]
    # The sqlite3 shell's readfile() writes a blob.
    return sa.cast(r[name], sa.Text).label(name) if name in _FREE_TEXTS else r[name]


ROWS = sa.select(*map(_column, RoutineRow._fields)).outerjoin_from(
    user_routine, app_user, r.user_id == app_user.c.id
)
"""Add a condition, and pass the result to `rows`."""


def rows(tx: Tx, select: sa.Executable, **values: Any) -> list[RoutineRow]:
    return list(map(RoutineRow._make, tx.run(select, **values).all()))


def load(tx: Tx, ids: Collection[str]) -> dict[str, RoutineRow]:
    return {row.id: row for row in rows(tx, _load(tx.dialect, lock=False), ids=ids)} if ids else {}


def lock(tx: Tx, ids: Collection[str]) -> dict[str, RoutineRow]:
    """Those that nobody else has locked."""
    return {row.id: row for row in rows(tx, _load(tx.dialect, lock=True), ids=ids)} if ids else {}


@cache
def _load(dialect: Dialect, *, lock: bool) -> sa.Executable:
    select = ROWS.where(dialect.among(r.id))
    return select.with_for_update(skip_locked=True, key_share=True, of=user_routine) if lock else select


def lock_unedited(tx: Tx, routines: Sequence[Routine]) -> set[str]:
    """Lock those that nobody else has locked and that are still at the given revision."""
    return set(
        tx.run(_lock_unedited(tx.dialect), rows=[(each.id, each.revision) for each in routines]).scalars()
    )


@cache
def _lock_unedited(dialect: Dialect) -> sa.Executable:
    given = dialect.batch(columns_of(user_routine, "id", "revision"))
    select = sa.select(r.id).join_from(
        given, user_routine, (r.id == given.c.id) & (r.revision == given.c.revision)
    )
    return select.with_for_update(skip_locked=True, key_share=True, of=user_routine)


def note_followed(tx: Tx, routines: Sequence[Routine]) -> None:
    """Their subscriptions are as this revision asks, so the next edit counts from its own time."""
    ids = lock_unedited(tx, routines)
    tx.run(
        sa.update(user_routine).where(tx.dialect.among(r.id)).values(followed_revision=r.revision), ids=ids
    )


def note_gates(
    tx: Tx, faults: Mapping[str, tuple[str | None, str | None]], table: sa.TableClause = user_routine
) -> None:
    """Set the `gate_error` and `failed_step` of locked routines, or keys."""
    if faults:
        edit(tx, ("gate_error", "failed_step"), faults, table)
        shown = sa.func.coalesce(table.c.check_error, table.c.gate_error, table.c.run_error)
        tx.run(sa.update(table).where(tx.dialect.among(table.c.id)).values(last_error=shown), ids=faults)


def held(tx: Tx) -> list[RoutineRow]:
    return rows(tx, ROWS.where(sa.text("hold = 'invalid'")))


def edit(
    tx: Tx, names: tuple[str, ...], values: Mapping[str, Sequence[Any]], table: sa.TableClause = user_routine
) -> None:
    """Set the named columns of locked routines, or keys, to each one's own values."""
    if values:
        tx.run(_edit(tx.dialect, table, names), rows=[(each, *row) for each, row in values.items()])


@cache
def _edit(dialect: Dialect, table: sa.TableClause, names: tuple[str, ...]) -> sa.Update:
    given = dialect.batch(columns_of(table, "id", *names))
    return sa.update(table).where(table.c.id == given.c.id).values({name: given.c[name] for name in names})


_AFTER_RUN = (
    *("live_run_id", "last_run_at", "last_run_status", "last_woken_at", "run_error", "failed_runs"),
    *("next_run_at", "wake_at", "check_at", "true_step"),
)


def note_runs(tx: Tx, after: Sequence[RoutineRow]) -> None:
    """Write what the end of an attempt changes in its routine or key, which is locked."""
    for table, some in by_table(after):
        tx.run(_note_runs(tx.dialect, table), rows=list(map(attrgetter("state_id", *_AFTER_RUN), some)))


@cache
def _note_runs(dialect: Dialect, table: sa.TableClause) -> sa.Executable:
    given, own = dialect.batch(columns_of(table, "id", *_AFTER_RUN)), table.c
    values = {name: given.c[name] for name in _AFTER_RUN}
    last_error = sa.func.coalesce(own.check_error, own.gate_error, given.c.run_error)
    has_ended = given.c.next_run_at.is_(None) & (own.has_ended | own.next_run_at.is_not(None))
    update = sa.update(table).where(own.id == given.c.id)
    return update.values(last_error=last_error, has_ended=has_ended, **values)


def revisions(tx: Tx, ids: Collection[str]) -> dict[str, int]:
    return dict(tx.run(sa.select(r.id, r.revision).where(tx.dialect.among(r.id)), ids=ids).all())


def revalidate(tx: Tx, ids: Collection[str]) -> None:
    """Have the daemon take these in again, as if they were edited."""
    if unlocked := list(lock(tx, ids)):
        again = sa.update(user_routine).where(tx.dialect.among(r.id)).values(accepted_revision=0)
        tx.run(again.values(hold=None, lease=None, leased_until=None), ids=unlocked)


status = routine_status.c


@dataclass(frozen=True, slots=True)
class Scope:
    """One agent's routines for one owner; None is "no owner", not "any"."""

    agent: str
    owner_id: str | None = None


@dataclass(frozen=True, slots=True)
class Selection:
    """The routines that meet every condition given."""

    id: str | None = None
    search: str | None = None
    """Each of its words is in the name, the description or the target."""
    target: str | None = None
    owner_id: str | None = None
    scope: Scope | None = None

    def conditions(self) -> list[sa.ColumnElement[bool]]:
        found = within(self.scope)
        if self.id:
            found.append(r.id == self.id)
        # Cut short, since SQLite refuses a very long chain of conditions.
        for word in storable((self.search or "")[:500]).split():
            columns = (r.name, r.description, r.target_id)
            found.append(sa.or_(*(each.icontains(word, autoescape=True) for each in columns)))
        if self.target is not None:
            found.append(_targets(self.target))
        if self.owner_id:
            found.append(r.user_id == self.owner_id)
        return found


def within(scope: Scope | None) -> list[sa.ColumnElement[bool]]:
    if not scope:
        return []
    return [r.target_type == "Agent", _targets(scope.agent), r.user_id == scope.owner_id]


def _targets(name: str) -> sa.ColumnElement[bool]:
    return sa.func.lower(sa.func.trim(r.target_id)) == sa.func.lower(storable(name.strip()))


def find(tx: Tx, reference: str, scope: Scope | None = None) -> RoutineRow | None:
    """By name or by id."""
    matches = (r.name == storable(reference, 10_000)) | tx.dialect.has_id(r.id, reference)
    found = rows(tx, ROWS.where(matches, *within(scope)))
    return min(found, key=lambda row: row.name != reference, default=None)


def names_near(tx: Tx, text: str, scope: Scope | None) -> list[str]:
    """Some names that begin or end as this text does, from which to suggest one."""
    text = storable(text.strip())
    found: list[str] = []
    for alike in (
        r.name.istartswith(text[:4], autoescape=True),
        r.name.iendswith(text[-4:], autoescape=True),
    ):
        found += tx.run(sa.select(r.name).where(alike, *within(scope)).limit(300)).scalars()
    return found


def selected(tx: Tx, selection: Selection, after: str | None, limit: int) -> list[RoutineRow]:
    """By name, from the first one after the given name."""
    later = [] if after is None else [r.name > after]
    return rows(tx, ROWS.where(*selection.conditions(), *later).order_by(r.name).limit(limit))


def lines(
    tx: Tx, selection: Selection, state: str | None, limit: int, offset: int = 0, after: str | None = None
) -> list[dict[str, Any]]:
    """The `routine_status` of a page of routines, by name, with what else a list shows."""
    # The page is chosen first, so that the next check is worked out only for the routines on it.
    page = sa.select(status.id).where(*_chosen(selection, state)).order_by(status.name)
    page = page.where(status.name > storable(after, len(after))) if after else page
    ids = page.offset(offset).limit(limit).subquery()
    more = (r.description, r.status, r.schedule_mode, r.cron_expression, r.timezone, r.live_run_id)
    select = (
        sa.select(routine_status, *more, app_user.c.name.label("owner"))
        .join_from(ids, routine_status, ids.c.id == status.id)
        .join(user_routine, r.id == ids.c.id)
        .outerjoin(app_user, app_user.c.id == r.user_id)
    )
    return [row._asdict() for row in tx.run(select.order_by(status.name))]


def count_by_state(tx: Tx, selection: Selection) -> dict[str, int]:
    counts = sa.select(status.state, sa.func.count()).where(*_chosen(selection, None))
    return dict(tx.run(counts.group_by(status.state)).all())


def _chosen(selection: Selection, state: str | None) -> list[sa.ColumnElement[bool]]:
    conditions = selection.conditions()
    chosen = [status.id.in_(sa.select(r.id).where(*conditions))] if conditions else []
    return [*chosen, *([status.state == state] if state else ())]


def names_starting(tx: Tx, start: str) -> list[str]:
    alike = sa.select(r.name).where(r.name.startswith(storable(start), autoescape=True))
    return list(tx.run(alike.order_by(r.name).limit(200)).scalars())


s = signal.c

DEFINITION = (
    *("name", "description", "user_id", "status", "routine_type", "schedule_mode", "cron_expression"),
    *("timezone", "start_at", "end_at", "target_type", "target_id", "initial_message", "starting_payload"),
    *("wake_configuration", "notify_condition", "notify_channels"),
)


_values = attrgetter(*DEFINITION)


def is_same_definition(one: RoutineRow, other: RoutineRow) -> bool:
    """To the letter."""
    return bool(_values(one) == _values(other))


def create(tx: Tx, rows: Sequence[RoutineRow]) -> None:
    insert_batch(tx.conn, user_routine, ("id", *DEFINITION), [(row.id, *_values(row)) for row in rows])


def redefine(tx: Tx, rows: Sequence[RoutineRow]) -> None:
    """Of routines that this transaction has locked."""
    edit(tx, DEFINITION, {row.id: _values(row) for row in rows})


def named(tx: Tx, names: Collection[str]) -> dict[str, RoutineRow]:
    given = tx.dialect.batch(columns_of(user_routine, "name"))
    select = ROWS.where(sa.func.trim(r.name).in_(sa.select(given.c.name)))
    found = rows(tx, select, rows=[(name,) for name in names])
    # A name from plain SQL may have spaces around it, which a file's loses. An exact one comes first.
    return {row.name.strip(" "): row for row in found} | {row.name: row for row in found}


def names(tx: Tx) -> list[str]:
    return list(tx.run(sa.select(r.name)).scalars())


def delete(tx: Tx, routine_id: str) -> None:
    tx.run(sa.delete(user_routine).where(r.id == routine_id))


def of_set(tx: Tx, name: str) -> dict[str, str]:
    """By id, the names of the routines that `apply --set` made."""
    return dict(tx.run(sa.select(r.id, r.name).where(r.applied_set == name).order_by(r.name)).all())


def join_set(tx: Tx, name: str, created: Collection[str], applied: Collection[str]) -> None:
    """A routine that has moved from another set's files is no longer that set's to prune."""
    theirs = sa.update(user_routine).where(tx.dialect.among(r.id)).values(applied_set=name)
    tx.run(theirs, ids=created)
    tx.run(theirs.where(r.applied_set != name), ids=applied)


def with_status(tx: Tx, selection: Selection, statuses: Collection[str]) -> list[str]:
    return list(tx.run(sa.select(r.id).where(r.status.in_(statuses), *selection.conditions())).scalars())


def set_status(tx: Tx, ids: Collection[str], status: str) -> list[str]:
    """Returns those that it reached: the ones that nobody else has locked."""
    free = sa.select(r.id).where(tx.dialect.among(r.id)).with_for_update(skip_locked=True, key_share=True)
    update = sa.update(user_routine).where(r.id.in_(free.correlate(None))).values(status=status)
    return list(tx.run(update.returning(r.id), ids=ids).scalars())


def take_up_run(tx: Tx, row: RoutineRow, run_id: str) -> None:
    """Voiding the lease keeps a check that is under way from starting a second run."""
    for table, _ in by_table([row]):
        edit(tx, ("live_run_id", "lease", "leased_until"), {row.state_id: (run_id, None, None)}, table)


def add_signal(
    tx: Tx, routine_id: str, payload: str | None, dedupe_key: str | None, urgent: bool, key: str | None
) -> int | None:
    """Its id; None when the routine has had this `dedupe_key`."""
    values = {
        "routine_id": routine_id,
        "payload": payload,
        "dedupe_key": dedupe_key,
        "urgent": urgent,
        "key": key,
    }
    added: int | None = tx.run(sa.insert(signal).values(values).returning(s.id)).scalar()
    return added


def drop_requests(tx: Tx, ids: Collection[str]) -> None:
    """Undelivered signals, and requests for a check. The signals' rows stay, for their `dedupe_key`s."""
    waiting = sa.update(signal).where(tx.dialect.among(s.routine_id), sa.text("state <> 'delivered'"))
    tx.run(waiting.values(state="delivered"), ids=ids)
    tx.run(sa.delete(check_request).where(tx.dialect.among(check_request.c.routine_id)), ids=ids)
