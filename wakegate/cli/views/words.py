"""Values as people read them."""

import json
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from wakegate.cli import screen
from wakegate.cli.screen import Cell
from wakegate.operations.results import Note

_STYLES = {
    **dict.fromkeys(("active", "wake", "success", "yes", "ok", "create", "gained"), "green"),
    **dict.fromkeys(
        ("paused", "deferred", "pending", "running", "unread", "warning", "update", "lost"), "yellow"
    ),
    **dict.fromkeys(("held", "failing", "error", "failed", "problem"), "red"),
    **dict.fromkeys(("skip", "no"), "cyan"),
    **dict.fromkeys(("disabled", "ended", "cancelled"), "dim"),
}


def coloured(word: str | None) -> Cell:
    return word or "", _STYLES.get((word or "").lower(), "")


def label(text: str) -> Cell:
    return text, "dim"


def clock(moment: datetime | None) -> str:
    """In the zone of whoever is reading."""
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S") if moment else ""


def distance(moment: datetime | None) -> str:
    if not moment:
        return ""
    seconds = (moment - datetime.now(UTC)).total_seconds()
    units = (("d", 86_400), ("h", 3600), ("min", 60))
    unit, size = next(((unit, size) for unit, size in units if abs(seconds) >= 2 * size), ("s", 1))
    amount = f"{round(abs(seconds) / size)} {unit}"
    return "now" if abs(seconds) < 1 else f"in {amount}" if seconds > 0 else f"{amount} ago"


def when(moment: datetime | None) -> str:
    return f"{clock(moment)} {moment.astimezone():%Z} ({distance(moment)})" if moment else ""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def dollars(amount: float) -> str:
    return f"${amount:,.4f}" if 0 < amount < 0.1 else f"${amount:,.2f}"


def tier(name: str | None) -> str:
    return "" if name in (None, "None") else f"tier {str(name)[-1]}"


def value(given: Any, most: int = 200) -> str:
    text = json.dumps(given, ensure_ascii=False, default=str)
    return text if len(text) <= most else text[: most - 1] + "…"


def notes(given: Iterable[Note]) -> None:
    for note in given:
        mend = label(f" ({note.mend})" if note.mend else "")
        screen.say(("! ", "yellow"), note.detail[0].upper() + note.detail[1:], mend)
