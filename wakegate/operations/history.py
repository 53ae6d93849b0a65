"""A routine's checks and runs, newest first."""

import uuid
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import groupby
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import BeforeValidator, Field

from wakegate.changes.entity import from_json
from wakegate.changes.source import SourceError
from wakegate.engine.app import App
from wakegate.model.check import Outcome, Tier
from wakegate.model.errors import Invalid, NotFound, Unavailable, did_you_mean
from wakegate.model.routine import RoutineRow, parse
from wakegate.model.run import RunSnapshot
from wakegate.operations.definition import canonical, parsed
from wakegate.operations.lookup import key_in, routine_in, run_in
from wakegate.operations.results import BAD_CURSOR, Page, Result, check_limit, serial
from wakegate.store import changes, history, subscriptions
from wakegate.store.dialect import storable
from wakegate.store.routines import Scope
lazy from wakegate.changes.keys import net_changes

RunStatus = Literal["Pending", "Running", "Success", "Failed", "Cancelled"]

_CHARS_A_PAGE = 8_000_000
_EPOCH, _TICK = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)


KeyValue = Annotated[
    Any, BeforeValidator(lambda text: text and from_json(text)), Field(description="With forEach.")
]


def _listed(given: Any) -> Any:
    return given if isinstance(given, list) else parsed(given) or []


class StepLine(Result):
    name: str
    answer: Literal["yes", "no", "unread", "error"]
    detail: str
    values: list[tuple[str, Any]] = Field(description="The parts of an expression, each with its value.")


class CheckLine(Result):
    id: int
    key: KeyValue
    first_checked_at: datetime
    checked_at: datetime
    count: int = Field(description="How many checks in a row ended just so.")
    outcome: Outcome
    decided_by_tier: Tier
    trigger: str = Field(validation_alias="cause")
    reason: str
    score: float | None
    changed_count: int
    tokens: int
    cost_usd: float
    run_id: str | None
    useful: bool | None
    shadow_outcome: str | None
    steps: Annotated[list[StepLine], BeforeValidator(_listed)]


class RunError(Result):
    at: datetime
    error: str
    was_attempt: bool = Field(description="False if it was cancelled, or failed, between attempts.")


class RunLine(Result):
    id: str
    routine_id: str
    routine_name: str
    key: KeyValue
    status: RunStatus
    attempt: int = Field(description="Counted afresh from a retry by hand.")
    trigger: str = Field(validation_alias="cause")
    target_type: str
    created_at: datetime
    ready_at: datetime = Field(description="While Pending: when the next attempt may start.")
    started_at: datetime | None
    completed_at: datetime | None
    result_summary: str | None
    error_message: str | None
    superseded_by: str | None = Field(
        description="The run that succeeded since this one failed or was cancelled."
    )
    useful: bool | None
    input_tokens: int
    output_tokens: int
    cost_usd: float | None = Field(description="Null where it took tokens whose price is not known.")
    errors: Annotated[list[RunError], BeforeValidator(_listed)] = Field(
        description="Oldest first. A retry keeps them."
    )

    @property
    def earlier_errors(self) -> list[RunError]:
        """Without the one that it has now."""
        return self.errors[:-1] if self.status in ("Failed", "Cancelled") else self.errors

    @property
    def attempts(self) -> int:
        """Those before a retry by hand included."""
        ended_badly = sum(each.was_attempt for each in self.errors)
        return max(self.attempt, ended_badly + (self.status in ("Running", "Success")))


class RunDetail(RunLine):
    envelope: dict[str, Any]


class ChangedKey(Result):
    alias: str
    key: Any
    kind: changes.ChangeKind


class ChangedRow(ChangedKey):
    record: dict[str, Any] | None = Field(
        description="As the check read it; if it did not, as it is now. Null if the row is gone."
    )


class Difference(Result):
    path: str = Field(description="Such as wake_configuration.wakeGate.skipIfUnchanged.")
    old: Any
    new: Any


def list_checks(
    app: App,
    reference: str,
    *,
    key: str | None = None,
    cursor: str | None = None,
    limit: int = 50,
    scope: Scope | None = None,
) -> Page[CheckLine]:
    """Skips at tier 0 leave no record."""
    check_limit(limit)
    with app.store.read() as tx:
        row = routine_in(tx, reference, scope)
        found = history.checks(tx, row.id, serial(cursor), limit + 1, key_id=_key_id(row, key))
    return Page[CheckLine].cut(list(map(CheckLine.model_validate, found)), limit, lambda each: str(each.id))


def list_runs(
    app: App,
    reference: str | None = None,
    *,
    status: str | None = None,
    key: str | None = None,
    cursor: str | None = None,
    limit: int = 50,
    scope: Scope | None = None,
) -> Page[RunLine]:
    """Of one routine, or of all."""
    check_limit(limit)
    if (status := status and status.capitalize()) and status not in get_args(RunStatus):
        raise Invalid(f"status: it is one of {', '.join(get_args(RunStatus))}")
    with app.store.read() as tx:
        row = None if reference is None else routine_in(tx, reference, scope)
        found = history.runs(
            tx,
            routine_id=row.id if row else None,
            key_id=_key_id(row, key),
            status=status,
            scope=scope,
            before=_place(cursor),
            limit=limit + 1,
        )
    lines = list(map(RunLine.model_validate, found))
    return Page[RunLine].cut(lines, limit, lambda run: f"{(run.created_at - _EPOCH) // _TICK}_{run.id}")


def _key_id(row: RoutineRow | None, key: str | None) -> str | None:
    if key is not None and not row:
        raise Invalid("key: say of which routine")
    return key_in(row, key).id if row and key is not None else None


def runs_of(app: App, checks: list[CheckLine]) -> dict[str, RunLine]:
    """By id, the runs that these checks started and that are still kept."""
    with app.store.read() as tx:
        found = history.runs_among(tx, [check.run_id for check in checks if check.run_id])
    return {run["id"]: RunLine.model_validate(run) for run in found}


def show_run(app: App, run_id: str, *, scope: Scope | None = None) -> RunDetail:
    with app.store.read() as tx:
        run = run_in(tx, run_id, scope)
    return RunDetail.model_validate(run | {"envelope": parsed(run["envelope"])})


def changed_keys(
    app: App,
    run_id: str,
    *,
    alias: str | None = None,
    pending: bool = False,
    cursor: str | None = None,
    limit: int = 1000,
    scope: Scope | None = None,
) -> Page[ChangedKey]:
    """Every row that a run was woken for, of which its envelope has a sample: in one watch, or in all."""
    found, following = _changed(app, run_id, alias, pending, cursor, limit, scope)
    keys = [
        ChangedKey(alias=each.alias, key=from_json(each.change.key), kind=each.change.kind) for each in found
    ]
    return Page[ChangedKey](items=keys, next=following)


def changed_rows(
    app: App,
    run_id: str,
    *,
    alias: str | None = None,
    pending: bool = False,
    cursor: str | None = None,
    limit: int = 1000,
    scope: Scope | None = None,
) -> Page[ChangedRow]:
    """Like `changed_keys`, with the rows. Those past what a check reads are fetched from their source."""
    found, following = _changed(app, run_id, alias, pending, cursor, limit, scope)
    rows = []
    for (name, entity, role, watch_id), group in groupby(found, lambda each: each[:4]):
        listed = [each.change for each in group]
        unread = [each.key for each in listed if each.kind != "removed" and not each.sample]
        try:
            current = app.tracker.current_rows(watch_id, unread) if unread else {}
        except SourceError as error:
            raise Unavailable(f"some of the rows have to be read from their source: {error}") from None
        for key, kind, sample in listed:
            text = None if kind == "removed" else sample or current.get(key)
            record = app.tracker.shown(entity, role, text) if text else None
            rows.append(ChangedRow(alias=name, key=from_json(key), kind=kind, record=record))
    return Page[ChangedRow](items=rows, next=following)


class _Changed(NamedTuple):
    alias: str
    entity: str
    role: str | None
    watch_id: int
    change: changes.NetChange


def _changed(
    app: App,
    run_id: str,
    alias: str | None,
    pending: bool,
    cursor: str | None,
    limit: int,
    scope: Scope | None,
) -> tuple[list[_Changed], str | None]:
    """A page, and the cursor of the next."""
    check_limit(limit)
    place, _, after = (cursor or "0_").partition("_")
    first, found, chars, last = serial(place) or 0, list[_Changed](), 0, None
    with app.store.read() as tx:
        run = run_in(tx, run_id, scope)
        snapshot, deltas = RunSnapshot.model_validate_json(run["basis"]), parsed(run["envelope"])["deltas"]
        if alias is not None and alias not in deltas:
            raise NotFound(f'the run has no watch named "{alias}"{did_you_mean(alias, deltas)}')
        row, cursors = routine_in(tx, run["routine_id"]), snapshot.cursors or {}
        for index, name in enumerate(deltas):
            if index < first or alias not in (None, name) or not (name in cursors or snapshot.key):
                continue
            start = storable(after, len(after)) if index == first else None
            if snapshot.key:
                watch_ids = [e.watch.id for e in subscriptions.of(tx, [row.id])[row.id] if e.alias == name]
                listed = net_changes(tx, app.settings, parse(row), snapshot.key, name, start, pending=pending)
            else:
                watch_ids = [changes.Cursor(*each).watch_id for each in cursors[name]]
                listed = changes.net_changes(tx, cursors, name, start, pending=pending)
            about = name, deltas[name]["entityName"], row.owner_db_role, watch_ids[-1] if watch_ids else 0
            with closing(listed):
                for change in listed:
                    if len(found) == limit or chars > _CHARS_A_PAGE:
                        return found, last
                    found.append(_Changed(*about, change))
                    chars, last = chars + len(change.sample or ""), f"{index}_{change.key}"
    return found, None


def differences(old: Any, new: Any, path: str = "") -> Iterator[Difference]:
    """Where two JSON values differ, down to the keys of objects."""
    if isinstance(old, dict | None) and isinstance(new, dict | None):
        old, new = old or {}, new or {}
        for key in new | old:
            yield from differences(old.get(key), new.get(key), f"{path}.{key}" if path else key)
    elif canonical(old) != canonical(new):
        yield Difference(path=path, old=old, new=new)


def _place(cursor: str | None) -> tuple[datetime, str] | None:
    if not cursor:
        return None
    ticks, _, run_id = cursor.partition("_")
    try:
        return _EPOCH + int(ticks) * _TICK, str(uuid.UUID(run_id))
    except ValueError, OverflowError:
        raise Invalid(BAD_CURSOR) from None
