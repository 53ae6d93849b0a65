"""When a routine's schedule next asks for a check."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Literal

from wakegate.routine.cron import next_tick, zone_named
from wakegate.routine.errors import Invalid

Mode = Literal["Recurring", "OneShot", "Adaptive"]

# Routines that share a cron are checked together, so their next tick is computed once.
_next_tick = lru_cache(maxsize=4096)(next_tick)


@dataclass(frozen=True, slots=True)
class Schedule:
    mode: Mode = "Recurring"
    cron: str | None = None
    zone: str = "UTC"
    start_at: datetime | None = None
    end_at: datetime | None = None

    def verify(self, now: datetime) -> None:
        zone_named(self.zone)
        if self.cron:
            _next_tick(self.cron, self.zone, now)
        if self.start_at and self.end_at and self.end_at < self.start_at:
            raise Invalid("end_at is before start_at")

    def first_check(self, now: datetime) -> datetime | None:
        """The first check of a new or edited schedule; None when it has ended."""
        if self.cron and self.mode != "OneShot":
            return self.next_check(now)
        if self.cron and not self.start_at:
            return self.within(_next_tick(self.cron, self.zone, now))
        return self.within(now)

    def next_check(self, now: datetime, idle_checks: int = 0) -> datetime | None:
        """The check after one at `now`; None when the schedule has ended.

        Without a cron, the wait doubles with each of the `idle_checks` in a row that found nothing.
        """
        if not self.cron:
            return self.within(now + timedelta(minutes=min(60, 2 ** min(idle_checks, 6))))
        if self.start_at and now < self.start_at:
            if self.mode == "OneShot":
                return self.start_at
            now = self.start_at - timedelta(microseconds=1)
        return self.within(_next_tick(self.cron, self.zone, now))

    def within(self, moment: datetime) -> datetime | None:
        """The moment, put off until the start; None when it is past the end."""
        if self.start_at and moment < self.start_at:
            moment = self.start_at
        return None if self.end_at and moment > self.end_at else moment


def earliest(*moments: datetime | None) -> datetime | None:
    return min(filter(None, moments), default=None)
