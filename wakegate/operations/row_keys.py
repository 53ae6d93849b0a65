"""From a row's key as someone typed it to the texts that a source may know it by."""

import json
import re
from collections.abc import Sequence
from itertools import product
from typing import Any

from wakegate.changes.entity import Column, to_text
from wakegate.model.errors import Invalid

MAX_CHARS = 2000
_MOST_SPELLINGS = 200
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_INTEGER = re.compile(r"[-+]?[0-9]{1,18}")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_UNKNOWN = Column("", "unknown")


def check_typed(text: str) -> None:
    if not text.strip():
        raise Invalid("row: give the row's key, such as 41")
    if len(text) > MAX_CHARS or re.search("[\0\ud800-\udfff]", text):
        raise Invalid(f"row: a key is text of at most {MAX_CHARS:,} characters, and none of them NUL")


def as_typed(key: Any) -> str:
    """What `spellings` reads as this key."""
    return key if isinstance(key, str) and key.strip() and _parsed(key) == key else to_text(key)


def spellings(text: str, key: Sequence[Column] | None) -> list[str]:
    """As JSON text, the likeliest first. `key` is None where the source cannot say what it is.

    41 and "41" both come of it, since neither a form nor a command line tells them apart.
    """
    value = _parsed(text)
    if key is None and isinstance(value, list):
        key = [_UNKNOWN] * len(value)
    if not key or len(key) == 1:
        column = key[0] if key else _UNKNOWN
        readings = (value, text, text.strip()) if isinstance(value, str) else (text.strip(),)
        return list(dict.fromkeys(each for reading in readings for each in _of_value(reading, column)))
    values = value if isinstance(value, list) else [each.strip() for each in text.split(",")]
    if len(values) != len(key):
        names = ", ".join(each.name for each in key)
        raise Invalid(
            f"its key has the columns {names}", mend="give a value for each, with commas or as a JSON array"
        )
    choices = [_of_value(each, column) for each, column in zip(values, key, strict=True)]
    # Databases differ in whether a space follows the comma.
    found = (f"[{comma.join(parts)}]" for parts in product(*choices) for comma in (",", ", "))
    return [each for each, _ in zip(found, range(_MOST_SPELLINGS), strict=False)]


def _parsed(text: str) -> Any:
    """Numbers stay text, or 1.50 would be spelt anew."""
    try:
        return json.loads(text, parse_int=str, parse_float=str, parse_constant=str)
    except ValueError, RecursionError:
        return text


def _of_value(value: Any, column: Column) -> list[str]:
    if not isinstance(value, str):
        return [to_text(value)]
    if column.kind == "integer" and _INTEGER.fullmatch(value.strip()):
        # Alone, so that the source can use its index.
        return [str(int(value))]
    texts = [to_text(value), *([to_text(value.lower())] if _UUID.fullmatch(value) else ())]
    bare = [value] if _NUMBER.fullmatch(value) or value in ("true", "false") else []
    return [*texts, *bare] if column.kind == "text" else [*bare, *texts]
