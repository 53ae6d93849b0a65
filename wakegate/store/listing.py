"""Finding and listing routines for people and agents."""

import uuid
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from wakegate.store import routines
from wakegate.store.database import Tx
from wakegate.store.dialect import storable
from wakegate.store.routines import Row
from wakegate.store.tables import app_user, routine_status, user_routine

r, status = user_routine.c, routine_status.c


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
    target: str | None = None
    owner_id: str | None = None
    scope: Scope | None = None

    def conditions(self) -> list[sa.ColumnElement[bool]]:
        found = within(self.scope)
        if self.id:
            found.append(r.id == self.id)
        if self.search:
            columns = (r.name, r.description, r.target_id)
            found.append(
                sa.or_(*(each.icontains(storable(self.search), autoescape=True) for each in columns))
            )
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


def has_id(tx: Tx, column: sa.ColumnElement[str], text: str) -> sa.ColumnElement[bool]:
    """For text that may be no uuid, which PostgreSQL would refuse to compare."""
    try:
        known = column == str(uuid.UUID(text.strip()))
    except ValueError:
        known = sa.false()
    return known if tx.postgres else known | (column == storable(text))


def find(tx: Tx, reference: str, scope: Scope | None = None) -> Row | None:
    """By name or by id."""
    matches = (r.name == storable(reference, 10_000)) | has_id(tx, r.id, reference)
    found = routines.rows(tx, routines.ROWS.where(matches, *within(scope)))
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


def selected(tx: Tx, selection: Selection, after: str | None, limit: int) -> list[Row]:
    """By name, from the first one after the given name."""
    later = [] if after is None else [r.name > after]
    return routines.rows(
        tx, routines.ROWS.where(*selection.conditions(), *later).order_by(r.name).limit(limit)
    )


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
