"""When a routine is next checked: its schedule, its force deadline and what its target asked for."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

from wakegate.routine.routine import Routine
from wakegate.routine.schedule import Schedule, earliest


@dataclass(frozen=True, slots=True)
class Pace:
    schedule: Schedule
    force_after: timedelta | None
    must_look: bool
    """It has watches whose changes only its regular checks would find."""

    @classmethod
    def of(cls, routine: Routine) -> Self:
        config, schedule = routine.config, routine.schedule
        minutes = config.wake_gate.force_wake_after_minutes
        must_look = bool(config.watched_entities and (schedule.cron or not config.trigger.on_change))
        return cls(schedule, timedelta(minutes=minutes) if minutes else None, must_look)

    def is_overdue(self, silent_since: datetime, now: datetime) -> bool:
        """Whether the longest silence is over."""
        if not self.force_after:
            return False
        # Without some grace, a daily cron would miss a deadline of one day by milliseconds, every other day.
        return now - silent_since >= self.force_after - min(timedelta(seconds=5), self.force_after / 100)

    def next_check(
        self,
        now: datetime,
        *,
        silent_since: datetime,
        idle_checks: int = 0,
        wake_at: datetime | None = None,
        check_at: datetime | None = None,
    ) -> datetime | None:
        """The check after one at `now`; None when the schedule has ended."""
        schedule = self.schedule
        regular = schedule.next_check(now, idle_checks)
        if not (wake_at or check_at or self.force_after):
            return regular
        wake_at, check_at, deadline = (
            moment if moment and moment > now else None
            for moment in (wake_at, check_at, self.deadline(silent_since))
        )
        if schedule.mode != "Recurring" and (check_at or (wake_at and not self.must_look)):
            regular = None
        soonest = earliest(regular, wake_at, check_at, deadline)
        return soonest and schedule.within(soonest)

    def deadline(self, silent_since: datetime) -> datetime | None:
        """The force deadline, where it calls for a check of its own: a cron's next tick serves otherwise."""
        return silent_since + self.force_after if self.force_after and not self.schedule.cron else None
