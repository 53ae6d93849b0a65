"""The hours of the week in which a routine may wake."""

from datetime import UTC, datetime, time, timedelta
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, Field, WithJsonSchema

from wakegate.routine.strict import Camel

_DAYS = ("sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday")


def _day_number(given: Any) -> int:
    text = str(given).strip().lower()
    if text in tuple("01234567"):
        return int(text) % 7
    for number, name in enumerate(_DAYS):
        if len(text) >= 3 and name.startswith(text):
            return number
    raise ValueError(f'"{given}" is no day: write Mon to Sun, or 0 to 7 as in cron')


def _clock_time(given: Any) -> time:
    if not isinstance(given, str):
        raise ValueError('write a time of day in quotes, such as "09:00"')
    text = given.strip()
    try:
        return time() if text == "24:00" else time(*map(int, text.split(":", 2)))  # type: ignore[arg-type]
    except (ValueError, OverflowError):
        raise ValueError(f'"{given}" is no time of day: write it as "09:00"') from None


Day = Annotated[int, BeforeValidator(_day_number), WithJsonSchema({"type": ["string", "integer"]})]
ClockTime = Annotated[time, BeforeValidator(_clock_time), WithJsonSchema({"type": "string"})]


class ActiveHours(Camel):
    """A window that opens on each of `days`. One that ends before it starts runs past midnight."""

    days: tuple[Day, ...] = Field(tuple(range(7)), min_length=1)
    opens: ClockTime = Field(time(), alias="from")
    closes: ClockTime = Field(time(), alias="to")

    def next_open(self, now: datetime, zone: ZoneInfo) -> datetime:
        """`now` when the window is open, else the time at which it next opens."""
        today = now.astimezone(zone).date()
        length = timedelta(days=self.closes <= self.opens)
        return next(
            max(now, datetime.combine(day, self.opens, zone).astimezone(UTC))
            for day in (today + timedelta(days=offset) for offset in range(-1, 9))
            if day.isoweekday() % 7 in self.days and now < datetime.combine(day + length, self.closes, zone)
        )
