"""A dry run of a routine's next check. It changes nothing."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from datetime import datetime
from itertools import chain
from typing import Any

from pydantic import Field

from wakegate.changes.keys import Split
from wakegate.changes.source import SourceError
from wakegate.engine.app import App
from wakegate.engine.checker import gather
from wakegate.engine.keys import wakes_left
from wakegate.engine.validate import validate
from wakegate.gate.gate import Gate
from wakegate.model.check import Check, Outcome, Tier, Verdict, iso
from wakegate.model.errors import Invalid
from wakegate.model.key import KeySpace
from wakegate.model.routine import RoutineRow, parse
from wakegate.operations import lookup
from wakegate.operations.definition import Definition
from wakegate.operations.detail import next_checks
from wakegate.operations.editing import draft_in
from wakegate.operations.evidence import SeenCheck, checks_with_changes
from wakegate.operations.history import CheckLine, StepLine
from wakegate.operations.learning import Learning, learning_of
from wakegate.operations.listing import key_line, line_in
from wakegate.operations.lookup import routine_in
from wakegate.operations.results import Named, Note, Result
from wakegate.store import check_requests, history, keys, signals
from wakegate.store.routines import Scope


class Ruling(Result):
    outcome: Outcome
    decided_by_tier: Tier
    reason: str


class LastCheck(Ruling):
    checked_at: datetime


class Explanation(Ruling):
    """What a check would decide now."""

    routine: Named
    key: Any = Field(None, description="With forEach: the one that is explained.")
    checked_at: datetime
    notes: list[Note] = Field(description="What comes before the tiers, and what else stands in the way.")
    next_check_at: datetime | None = None
    retry_at: datetime | None = Field(None, description="Until when a limit or activeHours defers it.")
    tiers: Ruling | None = Field(None, description="What the tiers say, whether or not something overrules.")
    steps: list[StepLine] = Field([], description="Of the tiers, in order.")
    score: float | None = None
    tokens: int = 0
    cost_usd: float = 0
    context: dict[str, Any] | None = Field(None, description="The variables that the tiers see.")
    learning: Learning | None = Field(None, description="With wakeGate.learn.")
    last_check: LastCheck | None = None
    checks: list[CheckLine] = Field([], description="The latest that were recorded.")
    checks_with_changes: list[SeenCheck] = Field([], description="The latest that saw a change.")


def explain(
    app: App, reference: str, *, key: str | None = None, models: bool = False, scope: Scope | None = None
) -> Explanation:
    """Without `models`, it stops before tiers 2 and 3. With `forEach` it is of `key`, or the next."""
    with app.store.read() as tx:
        row = routine_in(tx, reference, scope)
        line, idle = line_in(tx, row.id), lookup.no_daemon(tx)
        key_id = None if key is None else lookup.key_in(row, key).id
        recent = list(map(CheckLine.model_validate, history.checks(tx, row.id, None, 5, key_id=key_id)))
        if own := keys.load(tx, [key_id] if key_id else []).get(key_id or ""):
            line = key_line(line, own)
    try:
        found, stop = _dry_run(app, row, models, key), lookup.out_of_service(row)
    except Invalid as error:
        stop = lookup.held(str(error))
        about = {"routine": Named(id=row.id, name=row.name), "checked_at": tx.now, "notes": []}
        found = Explanation.model_validate(about | _first(stop))
    upcoming = next(iter(next_checks(row, line.next_check_at, tx.now)), None)
    stop = stop or lookup.running(own or row)
    notes = lookup.present(
        stop or (None if key_id else _timing(upcoming, tx.now)), _failing(own or row), idle, *found.notes
    )
    last = None
    if line.last_checked_at and line.last_outcome:
        said = {"outcome": line.last_outcome, "decided_by_tier": line.last_tier, "reason": line.last_reason}
        last = LastCheck.model_validate(said | {"checked_at": line.last_checked_at})
    more: dict[str, Any] = {"notes": notes, "next_check_at": upcoming, "last_check": last, "checks": recent}
    more["checks_with_changes"] = checks_with_changes(app, row, key_id)
    more["learning"] = learning_of(app, row)
    return found.model_copy(update=more | (_first(stop) if stop else {}))


def explain_draft(
    app: App,
    definition: Definition,
    *,
    reference: str | None = None,
    key: str | None = None,
    models: bool = False,
) -> Explanation:
    """Of a definition that is not saved: a new routine, or an edit of `reference`. Raises Invalid."""
    with app.store.read() as tx:
        row = draft_in(tx, definition, routine_in(tx, reference) if reference else None)
    found = _dry_run(app, row, models, key)
    note = Note(kind="draft", detail="this is a draft: a watch that is new has no changes to show yet")
    return found.model_copy(update={"notes": [note, *found.notes]})


def with_gate[T](app: App, work: Callable[[Gate], Awaitable[T]]) -> T:
    """The models' connections belong to one event loop, so these are not the daemon's."""

    async def run() -> T:
        own = App(app.settings, app.store)
        own.gate.learner = app.gate.learner
        try:
            return await work(own.gate)
        finally:
            await own.close()

    return asyncio.run(run())


def _dry_run(app: App, row: RoutineRow, models: bool, key: str | None = None) -> Explanation:
    check, about_key = _of_a_key(app, row, key) if parse(row).is_split else (_gathered(app, row), None)
    whole = check.context
    if whole.routine.config.wake_gate.learn:
        app.gate.learner.refresh(row.id)
    app.gate.decide(check)
    context, decided, tiers = check.context, check.verdict, None
    if not check.fault:
        tiers = with_gate(app, lambda gate: gate.explain(whole, models=models and not decided))
    verdict = decided or tiers
    assert verdict, "a source's error is a verdict"
    unasked = Note(
        kind="models", detail="tiers 2 and 3 were not asked, and may yet skip", mend="add --models"
    )
    return Explanation(
        **dict(_ruling(verdict)),
        routine=Named(id=row.id, name=row.name),
        checked_at=context.now,
        key=check.row.key and check.row.key.value,
        notes=lookup.present(about_key, None if decided or models else unasked),
        retry_at=verdict.retry_at if verdict.outcome == "deferred" else None,
        tiers=_ruling(tiers) if tiers else None,
        steps=[StepLine(**asdict(step)) for step in (tiers.steps if tiers else ())],
        score=verdict.score,
        tokens=verdict.tokens,
        cost_usd=verdict.cost,
        context={name: value for name, value in context.variables().items() if name != "watermarks"},
    )


def _gathered(app: App, row: RoutineRow) -> Check:
    with app.store.read() as tx:
        check = Check.dry(row, tx.now)
        check.row, check.requests = row, check_requests.of(tx, [row.id]).get(row.id, ())
    routine, readings = validate(app, row, tx.now), {}
    try:
        if routine.config.watched_entities:
            readings[row.id] = app.tracker.preview(routine)
    except SourceError as error:
        check.fault = error
    with app.store.read() as tx:
        gather(tx, app, {check: routine}, readings)
    return check


def _of_a_key(app: App, row: RoutineRow, wanted: str | None) -> tuple[Check, Note]:
    """With what the next split would give it."""
    with app.store.read() as tx:
        waiting, signalled = keys.first_waiting(tx, row.id), signals.without_key_ids(tx, row.id)
    routine, fault = validate(app, row, tx.now), None
    split = Split(KeySpace(row.id, routine.config))
    try:
        split = app.tracker.preview_split(routine)
    except SourceError as error:
        fault = error
    space = split.space
    others = chain(
        (each.key for each in split.changes), (space.typed(text) for _, text in signalled), [space.null]
    )
    key = next(others) if (text := waiting if wanted is None else wanted) is None else space.typed(text)
    unsplit = [each for each in split.changes if each.key.id == key.id]
    with app.store.read() as tx:
        own = keys.load(tx, [key.id]).get(key.id) or row.for_new_key(key, tx.now)
        if own.key and unsplit and unsplit[-1].key.total is not None:
            own = own._replace(key=own.key._replace(total=unsplit[-1].key.total))
        check = Check.dry(own, tx.now)
        check.row, check.fault, check.requests = own, fault, check_requests.of(tx, [key.id]).get(key.id, ())
        unaddressed = {number for number, text in signalled if space.typed(text).id == key.id}
        more = [each for each in signals.undelivered(tx, [row.id])[row.id].signals if each.id in unaddressed]
    reading = app.tracker.preview_key(parse(own), unsplit)
    with app.store.read() as tx:
        gather(tx, app, {check: parse(own)}, {key.id: reading})
        check.limit = check.limit or wakes_left(tx, routine)[1]
    check.context = replace(check.context, signals=[*check.context.signals, *more])
    check.on_schedule = bool(own.next_run_at and own.next_run_at <= tx.now)
    # It is shown what the gate will say, without waiting for a debounce.
    check.on_schedule |= bool(check.context.changed_count)
    mend = "add --key for another" if wanted is None else ""
    return check, Note(kind="key", detail=f"this is the key {key.text[:200]}", mend=mend)


def _ruling(verdict: Verdict) -> Ruling:
    return Ruling(outcome=verdict.outcome, decided_by_tier=verdict.tier, reason=verdict.reason)


def _first(stop: Note) -> dict[str, Any]:
    outcome = "error" if stop.kind == "held" else "deferred"
    return {"outcome": outcome, "decided_by_tier": "None", "reason": stop.detail}


def _timing(upcoming: datetime | None, now: datetime) -> Note | None:
    if not upcoming:
        return lookup.ENDED
    if upcoming > now:
        return Note(kind="notDue", detail=f"it is not due until {iso(upcoming.replace(microsecond=0))}")
    return None


def _failing(row: RoutineRow) -> Note | None:
    if not row.failed_runs:
        fault = row.check_error or row.gate_error
        return Note(kind="failing", detail=f"it is failing: {fault}") if fault and not row.hold else None
    count = "run" if row.failed_runs == 1 else f"{row.failed_runs} runs"
    return Note(kind="failing", detail=f"its last {count} failed: {row.run_error}")
