"""All about one routine, and how good its gate is."""

from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from pydantic import Field

from wakegate.engine.app import App
from wakegate.model.config import WakeConfiguration, read_configuration
from wakegate.model.cron import in_words
from wakegate.model.errors import Invalid
from wakegate.model.routine import RoutineRow
from wakegate.model.zones import zone_named
from wakegate.operations.definition import Definition, state_of, version_of
from wakegate.operations.history import (
    CheckLine,
    RunLine,
    list_checks,
    list_runs,
)
from wakegate.operations.learning import Learning, learning_of
from wakegate.operations.listing import RoutineLine, key_line, line_in
from wakegate.operations.lookup import key_row_in, no_daemon, out_of_service, present, routine_in, running
from wakegate.operations.results import Note, Result, check_limit
from wakegate.operations.revisions import RevisionLine, list_revisions
from wakegate.store import examples, history, keys
from wakegate.store.routines import Scope


class Quality(Result):
    routine_id: str
    routine_name: str
    wakes: int = Field(0, description="That succeeded, not counting those by hand.")
    rated: int = Field(0, description="Whose reply said whether it was useful.")
    wasted: int = Field(0, description="The gate said yes, and the reply said not useful.")
    wasted_usd: float = 0
    shadowed: int = Field(0, description="Made while the gate was a shadow.")
    shadow_skips: int = Field(0, description="That the shadow gate would have skipped.")
    missed: int = Field(0, description="The shadow gate said no, and the reply said useful.")
    learning: Learning | None = Field(None, description="With wakeGate.learn.")


def gate_quality(app: App, reference: str, *, days: float = 30, scope: Scope | None = None) -> Quality:
    with app.store.read() as tx:
        row = routine_in(tx, reference, scope)
        found = history.gate_quality(tx, row.id, tx.now - span(days), 1)
    own = found[0] if found else {"routine_id": row.id, "routine_name": row.name}
    return Quality.model_validate(own | {"learning": learning_of(app, row)})


def worst_gates(app: App, *, days: float = 30, limit: int = 20) -> list[Quality]:
    """Of the routines with a rated or a shadow wake, most missed and wasted first; then those that learn."""
    check_limit(limit)
    with app.store.read() as tx:
        found = {
            each["routine_id"]: each for each in history.gate_quality(tx, None, tx.now - span(days), limit)
        }
        learners = examples.classifiers(tx)
    return [
        gate_quality(app, each, days=days) if each in learners else Quality.model_validate(found[each])
        for each in [*(found | learners)][:limit]
    ]


def span(days: float) -> timedelta:
    if not 0 < days <= 36_500:
        raise Invalid("days: it is more than 0, and at most 36,500")
    return timedelta(days=days)


NEXT_CHECKS = 5


class Spend(Result):
    wakes: int
    model_calls: int
    tokens: int
    cost_usd: float
    unpriced_calls: int = Field(description="Their cost is not known, and is not in costUsd.")


class KeyCounts(Result):
    keys: int
    waiting: int = Field(description="For a check.")
    running: int
    failing: int


class RoutineDetail(RoutineLine):
    version: str = Field(description="Pass it back with an edit, so that a newer one is not overwritten.")
    definition: Definition
    schedule: str = Field(description="In words.")
    watches: list[str] = Field(description="The entities that it watches.")
    next_checks: list[datetime]
    created_at: datetime
    last_woken_at: datetime | None
    key: Any = Field(None, description="If one was asked for: then the state and the history are its own.")
    keys: KeyCounts | None = Field(None, description="With forEach.")
    resume_state: Any
    wake_reason: Any
    notes: list[Note]
    spend_day: Spend = Field(description="In the last 24 hours.")
    spend_month: Spend = Field(description="In the last 30 days.")
    quality: Quality
    checks: list[CheckLine]
    runs: list[RunLine]
    revisions: list[RevisionLine]


def show(
    app: App, reference: str, *, key: str | None = None, recent: int = 5, scope: Scope | None = None
) -> RoutineDetail:
    """`recent` is how many checks, runs and revisions."""
    with app.store.read() as tx:
        row = routine_in(tx, reference, scope)
        own, line = row if key is None else key_row_in(tx, row, key), line_in(tx, row.id)
        counts, notes = keys.counts(tx, row.id), present(out_of_service(row), running(own), no_daemon(tx))
        day, month = (history.spend(tx, row.id, tx.now - timedelta(days=days)) for days in (1, 30))
    if own.key:
        line = key_line(line, own)
    saved, config = state_of(row._replace(wake_configuration=own.saved)), _config_of(row)
    return RoutineDetail(
        **dict(line),
        key=own.key and own.key.value,
        keys=KeyCounts(**counts._asdict()) if counts.keys or config.for_each else None,
        version=version_of(row),
        definition=Definition.of(row),
        schedule=schedule_in_words(row.schedule_mode, row.cron_expression, row.timezone),
        next_checks=next_checks(own, line.next_check_at, tx.now),
        watches=[each.entity_name for each in config.watched_entities],
        created_at=row.created_at,
        last_woken_at=own.last_woken_at,
        resume_state=saved.get("resumeState"),
        wake_reason=saved.get("wakeReason"),
        notes=notes,
        spend_day=Spend(**day),
        spend_month=Spend(**month),
        quality=gate_quality(app, row.id),
        checks=list_checks(app, row.id, key=key, limit=recent).items,
        runs=list_runs(app, row.id, key=key, limit=recent).items,
        revisions=list_revisions(app, row.id, limit=recent).items,
    )


def _config_of(row: RoutineRow) -> WakeConfiguration:
    """An empty one in place of one that is invalid."""
    try:
        return read_configuration(row.wake_configuration)
    except Invalid:
        return WakeConfiguration()


def schedule_in_words(mode: str, cron: str | None, zone: str) -> str:
    try:
        ticks = in_words(cron, zone) if cron and cron.strip() else None
    except Invalid:
        return "An invalid cron expression"
    if mode == "OneShot":
        return f"Once, checked until it wakes: {ticks}" if ticks else "Once, checked until it wakes"
    if mode == "Adaptive":
        return f"When its target asks, else: {ticks}" if ticks else "When its target asks"
    return ticks or "No cron: checked after 1, 2, 4 and up to 60 minutes"


def next_checks(row: RoutineRow, first: datetime | None, now: datetime) -> list[datetime]:
    """The next check, and then the cron's ticks. Changes, signals and replies may add others."""
    if row.status != "Active" or row.hold == "invalid":
        return []
    if row.key:
        return [first] if first else []
    schedule, found = row.schedule, list[datetime]()
    with suppress(Invalid):
        hours = read_configuration(row.wake_configuration).trigger.active_hours
        moment = first or schedule.first_tick(now)
        while moment and len(found) < NEXT_CHECKS:
            opens = hours.next_open(max(moment, now), zone_named(schedule.zone)) if hours else now
            if opens > now and not (moment := schedule.within(opens)):
                break
            found.append(moment)
            moment = (
                schedule.next_tick(max(moment, now)) if schedule.cron and schedule.mode != "OneShot" else None
            )
    return found
