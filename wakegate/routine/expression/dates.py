"""Dates. Every one is in UTC, and text without an offset is read as UTC."""

import math
import re
from collections.abc import Callable
from datetime import MAXYEAR, MINYEAR, UTC, datetime
from typing import Any

from wakegate.routine.expression.run import ExpressionError, charge, current
from wakegate.routine.expression.values import EPOCH, MILLISECOND, Date, to_number, to_text

_ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ].{5,30})?")
_LATEST = 8.64e15


def iso_time(text: str) -> float | None:
    """The time of an ISO 8601 date or timestamp, which is how a row's dates arrive. It keeps microseconds."""
    if not _ISO_DATE.fullmatch(text):
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return None
    return _time(moment if moment.tzinfo else moment.replace(tzinfo=UTC))


def _time(moment: datetime) -> float:
    return (moment - EPOCH) / MILLISECOND


def now() -> float:
    return _time(current.get().now) // 1


def parse(value: Any) -> float:
    text = to_text(value)
    time = iso_time(text)
    charge(len(text) / 16)
    # JavaScript guesses at most text that has a digit. NaN in its place would make every comparison false.
    if time is None and any(map(str.isdigit, text)):
        raise ExpressionError("a date must be in ISO 8601, such as 2027-01-31 or 2027-01-31T09:00:00Z")
    return math.nan if time is None else time // 1


def utc(year: Any, month: Any = 0, day: Any = 1, hours: Any = 0, minutes: Any = 0, seconds: Any = 0) -> float:
    """`Date.UTC`: months count from 0, and a part that overflows carries into the next."""
    parts = [to_number(part) for part in (year, month, day, hours, minutes, seconds)]
    if not all(abs(part) < _LATEST for part in parts):
        return math.nan
    year, month, day, hours, minutes, seconds = map(int, parts)
    year += (1900 if 0 <= year <= 99 else 0) + month // 12
    if not MINYEAR <= year <= MAXYEAR:
        raise ExpressionError("the date is outside the years 1 to 9999")
    since_first: int = (((day - 1) * 24 + hours) * 60 + minutes) * 60 + seconds
    return _time(datetime(year, month % 12 + 1, 1, tzinfo=UTC)) + since_first * 1000


def new_date(value: Any = ..., *parts: Any) -> Date:
    if value is ...:
        return Date(now())
    if len(parts) > 5:
        raise ExpressionError("new Date() takes a year, month, day, hour, minute and second at most")
    if parts:
        value = utc(value, *parts)
    time = parse(value) if isinstance(value, str | list | dict) else to_number(value)
    return Date(float(math.trunc(time)) if abs(time) <= _LATEST else math.nan)


def _part(read: Callable[[datetime], int]) -> Callable[[Date], float]:
    return lambda date: date.time if math.isnan(date.time) else read(date.moment())


def _iso_text(date: Date) -> str:
    date.moment()  # raises for an invalid date
    return to_text(date)


_PARTS = {
    "FullYear": _part(lambda moment: moment.year),
    "Month": _part(lambda moment: moment.month - 1),
    "Date": _part(lambda moment: moment.day),
    "Day": _part(lambda moment: moment.isoweekday() % 7),
    "Hours": _part(lambda moment: moment.hour),
    "Minutes": _part(lambda moment: moment.minute),
    "Seconds": _part(lambda moment: moment.second),
}
METHODS: dict[str, Callable[..., Any]] = {
    "getTime": lambda date: date.time,
    "toISOString": _iso_text,
    **{prefix + part: read for part, read in _PARTS.items() for prefix in ("get", "getUTC")},
}
