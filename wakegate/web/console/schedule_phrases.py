"""Schedules as people say them, such as "weekdays at 9:00", turned into cron expressions."""

import re

EXAMPLES = (
    *("every minute", "every 5 minutes", "every hour", "every 6 hours"),
    *("every day at 9:00", "weekdays at 9:00", "Monday and Thursday at 17:30"),
)

_WEEK = ("sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday")
_DAYS = {"day": "*", "daily": "*", "weekday": "MON-FRI", "weekend": "SAT,SUN"} | {
    spelt: day[:3].upper() for day in _WEEK for spelt in (day, day[:3])
}
_INTERVAL = re.compile(r"every (?:([0-9]{1,6}) ?)?(sec|second|min|minute|hour|day)s?")
_TIME = re.compile(r"(.*?) ?\bat ([0-9]{1,2})(?::([0-5][0-9]))? ?(am|pm)?(?: (.+))?")


def cron_of(said: str) -> str:
    """Text that is no such phrase stays as it is, to be read as cron."""
    text = " ".join(said.lower().split())
    text = {"hourly": "every hour", "daily": "every day"}.get(text, text)
    if found := _INTERVAL.fullmatch(text):
        return _every(int(found[1] or 1), found[2][0])
    if found := _TIME.fullmatch(text):
        hour, days = _hour(int(found[2]), found[4]), _days(f"{found[1]} {found[5] or ''}")
        if hour is not None and days:
            return f"{int(found[3] or 0)} {hour} * * {days}"
    return said


def is_in_words(said: str) -> bool:
    """Whether it begins with a word, as no cron expression does."""
    return bool(re.match(r"\s*[^\W\d]{2,}(\s|,|$)", said))


def _every(count: int, unit: str) -> str:
    step = "*" if count == 1 else f"*/{count}"
    # A step starts again with each hour or day, so only one that divides it is even.
    if unit == "m" and 0 < count < 60 and 60 % count == 0:
        return f"{step} * * * *"
    if unit == "h" and 0 < count < 24 and 24 % count == 0:
        return f"0 {step} * * *"
    return "0 0 * * *" if (count, unit) == (1, "d") else f"@every {count}{unit}"


def _hour(hour: int, half: str | None) -> int | None:
    if not half:
        return hour if hour < 24 else None
    return hour % 12 + (12 if half == "pm" else 0) if 1 <= hour <= 12 else None


def _days(text: str) -> str | None:
    words = [each for each in text.replace(",", " ").split() if each not in ("every", "each", "on", "and")]
    days = [_DAYS.get(each.removesuffix("s"), "") for each in words]
    if not all(days):
        return None
    return "*" if not days or "*" in days else ",".join(dict.fromkeys(days))
