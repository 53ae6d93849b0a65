"""The list of routines, and that of one routine's keys."""

import json
from datetime import datetime
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field

from wakegate.engine.app import App
from wakegate.model.errors import Invalid
from wakegate.model.routine import RoutineRow
from wakegate.operations.lookup import owner_in, routine_in
from wakegate.operations.results import Page, Result, check_limit, serial
from wakegate.store import routines
from wakegate.store.database import Tx
from wakegate.store.dialect import storable
from wakegate.store.routines import Scope, Selection
lazy from wakegate.store import history

State = Literal["active", "paused", "disabled", "held", "failing", "deferred", "ended"]


class RoutineLine(Result):
    id: str
    name: str
    description: str | None
    state: State
    status: str
    owner: str | None
    target_type: str
    target_id: str
    schedule_mode: str
    cron_expression: str | None
    timezone: str
    next_check_at: datetime | None
    last_checked_at: datetime | None
    last_outcome: str | None
    last_tier: str | None
    last_reason: str | None
    last_run_at: datetime | None
    last_run_status: str | None
    last_error: str | None
    live_run_id: str | None


class RoutineList(Page[RoutineLine]):
    total: int = Field(description="How many match, on all pages.")
    offset: int
    states: dict[str, int] = Field(description="How many match in each state, whichever was asked for.")


def list_routines(
    app: App,
    *,
    search: str | None = None,
    state: str | None = None,
    target: str | None = None,
    owner: str | None = None,
    offset: int = 0,
    cursor: str | None = None,
    limit: int = 50,
    scope: Scope | None = None,
) -> RoutineList:
    """By name, paged by `offset` or by `cursor`. `search` looks in names, descriptions and targets."""
    check_limit(limit)
    if not 0 <= offset < 2**31:
        raise Invalid("offset: it is a count of routines, from 0")
    if (state := state and state.lower()) and state not in get_args(State):
        raise Invalid(f"state: it is one of {', '.join(get_args(State))}")
    with app.store.read() as tx:
        owner_id = owner_in(tx, owner).id if owner else None
        selection = Selection(search=search, target=target or None, owner_id=owner_id, scope=scope)
        found = routines.lines(tx, selection, state, limit + 1, offset, cursor)
        states = routines.count_by_state(tx, selection)
    total = states.get(state, 0) if state else sum(states.values())
    page = Page[RoutineLine].cut(list(map(RoutineLine.model_validate, found)), limit, lambda line: line.name)
    return RoutineList(items=page.items, next=page.next, total=total, offset=offset, states=states)


KeyState = Literal["failing", "running", "waiting"]


class KeyLine(Result):
    key: Annotated[Any, BeforeValidator(json.loads)]
    state: KeyState | Literal["idle"]
    last_checked_at: datetime | None
    last_outcome: str | None
    last_reason: str | None
    last_error: str | None
    last_run_at: datetime | None
    next_run_at: datetime | None


def list_keys(
    app: App,
    reference: str,
    *,
    state: str | None = None,
    search: str = "",
    cursor: str | None = None,
    limit: int = 50,
) -> Page[KeyLine]:
    """Those that were checked last come first."""
    check_limit(limit)
    if state and state not in get_args(KeyState):
        raise Invalid(f"state: it is one of {', '.join(get_args(KeyState))}")
    offset = serial(cursor) or 0
    with app.store.read() as tx:
        found = history.keys(tx, routine_in(tx, reference).id, state, storable(search), offset, limit + 1)
    return Page[KeyLine].cut(list(map(KeyLine.model_validate, found)), limit, lambda _: str(offset + limit))


def line_in(tx: Tx, routine_id: str) -> RoutineLine:
    return RoutineLine.model_validate(routines.lines(tx, Selection(id=routine_id), None, 1)[0])


def key_line(line: RoutineLine, row: RoutineRow) -> RoutineLine:
    """A routine's line, with the state of one of its keys."""
    own = (
        "last_checked_at",
        "last_outcome",
        "last_tier",
        "last_reason",
        "last_run_at",
        "last_run_status",
        "live_run_id",
    )
    state = line.state if line.state != "failing" else "active"
    shown = {"state": "failing" if row.error and state == "active" else state, "last_error": row.error}
    return line.model_copy(
        update={name: getattr(row, name) for name in own} | shown | {"next_check_at": row.next_run_at}
    )
