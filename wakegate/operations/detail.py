"""All about one routine."""

from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from pydantic import Field

from wakegate.daemon.parts import Parts
from wakegate.operations.definition import Definition
from wakegate.operations.drafts import state_of, version_of
from wakegate.operations.history import (
    CheckLine,
    RevisionLine,
    RunLine,
    list_checks,
    list_revisions,
    list_runs,
)
from wakegate.operations.listing import RoutineLine, line_in
from wakegate.operations.lookup import routine_in
from wakegate.operations.obstacles import no_daemon, out_of_service, present, running
from wakegate.operations.quality import Quality, gate_quality
from wakegate.operations.results import Note, Result
from wakegate.routine.cron import in_words
from wakegate.routine.errors import Invalid
from wakegate.routine.schedule import Schedule
from wakegate.store import history
from wakegate.store.listing import Scope
from wakegate.store.routines import Row

NEXT_CHECKS = 5


class Spend(Result):
    wakes: int
    model_calls: int
    tokens: int
    cost_usd: float


class RoutineDetail(RoutineLine):
    version: str = Field(description="Pass it back with an edit, so that a newer one is not overwritten.")
    definition: Definition
    schedule: str = Field(description="In words.")
    next_checks: list[datetime]
    created_at: datetime
    last_woken_at: datetime | None
    resume_state: Any
    wake_reason: Any
    notes: list[Note]
    spend_day: Spend = Field(description="In the last 24 hours.")
    spend_month: Spend = Field(description="In the last 30 days.")
    quality: Quality
    checks: list[CheckLine]
    runs: list[RunLine]
    revisions: list[RevisionLine]


def show(parts: Parts, reference: str, *, recent: int = 5, scope: Scope | None = None) -> RoutineDetail:
    """`recent` is how many checks, runs and revisions."""
    with parts.store.read() as tx:
        row = routine_in(tx, reference, scope)
        line, notes = line_in(tx, row.id), present(out_of_service(row), running(row), no_daemon(tx))
        day, month = (history.spend(tx, row.id, tx.now - timedelta(days=days)) for days in (1, 30))
    return RoutineDetail(
        **dict(line),
        version=version_of(row),
        definition=Definition.of(row),
        schedule=schedule_in_words(row.schedule_mode, row.cron_expression, row.timezone),
        next_checks=next_checks(row, line.next_check_at, tx.now),
        created_at=row.created_at,
        last_woken_at=row.last_woken_at,
        resume_state=state_of(row).get("resumeState"),
        wake_reason=state_of(row).get("wakeReason"),
        notes=notes,
        spend_day=Spend(**day),
        spend_month=Spend(**month),
        quality=gate_quality(parts, row.id),
        checks=list_checks(parts, row.id, limit=recent).items,
        runs=list_runs(parts, row.id, limit=recent).items,
        revisions=list_revisions(parts, row.id, limit=recent).items,
    )


def schedule_in_words(mode: str, cron: str | None, zone: str) -> str:
    try:
        ticks = f"{in_words(cron)} ({zone})" if cron and cron.strip() else None
    except Invalid:
        return "An invalid cron expression"
    if mode == "OneShot":
        return f"Once, checked until it wakes: {ticks}" if ticks else "Once, checked until it wakes"
    if mode == "Adaptive":
        return f"When its target asks, else: {ticks}" if ticks else "When its target asks"
    return ticks or "No cron: checked after 1, 2, 4 and up to 60 minutes"


def next_checks(row: Row, first: datetime | None, now: datetime) -> list[datetime]:
    """The next check, and then the cron's ticks. Changes, signals and replies may add others."""
    if row.status != "Active" or row.hold == "invalid":
        return []
    cron, zone = (row.cron_expression or "").strip() or None, row.timezone.strip() or "UTC"
    schedule, found = Schedule(row.schedule_mode, cron, zone, row.start_at, row.end_at), list[datetime]()
    with suppress(Invalid):
        moment = first or schedule.first_check(now)
        while moment and len(found) < NEXT_CHECKS:
            found.append(moment)
            moment = schedule.next_check(max(moment, now)) if cron and schedule.mode != "OneShot" else None
    return found
