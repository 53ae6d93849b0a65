"""Turn what a database holds into plain JSON of a bounded size."""

import json
import math
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

MAX_TEXT = 16_000


def from_json(text: str) -> Any:
    """Parse JSON from a database. A number that a float would round stays text."""
    return _decoder.decode(text)


def plain(value: Any) -> Any:
    match value:
        case float() if not math.isfinite(value):
            return json.dumps(value)
        case Decimal():
            return _number(str(value))
        case bytes():
            return "\\x" + value.hex()
        case date() | time():
            return value.isoformat()
        case timedelta():
            return str(value)
    return value


def sample(row: Mapping[str, Any]) -> tuple[str, bool]:
    """A row as JSON text, and whether a value had to be cut."""
    values = {name: plain(value) for name, value in row.items()}
    text = json.dumps(values)
    if len(text) <= MAX_TEXT:
        return text, False
    cut = {name: shorten(value) for name, value in values.items()}
    return json.dumps(cut), cut != values


def shorten(value: Any) -> Any:
    """The value, or the start of its text where that is past the limit."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return value if len(text) <= MAX_TEXT else text[: MAX_TEXT - 1] + "…"


def _number(text: str) -> int | float | str:
    if text.lstrip("-").isdecimal():
        return int(text) if len(text) <= 20 else text
    number = float(text)
    return number if Decimal(repr(number)) == Decimal(text) else text


_decoder = json.JSONDecoder(parse_float=_number, parse_int=_number, parse_constant=str)
