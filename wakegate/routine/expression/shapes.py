"""What is known of a value before any evaluation, so that a misspelling is refused and not read as false."""

from dataclasses import dataclass
from typing import Any

from wakegate.routine.context import DELTA_FIELDS
from wakegate.routine.errors import did_you_mean
from wakegate.routine.expression.access import DELTA_LISTS
from wakegate.routine.expression.run import refusal


@dataclass(frozen=True, slots=True)
class Shape:
    kind: str
    """One of unknown, deltas, delta, row, array and entry: a pair of a key and an item."""
    item: "Shape | None" = None


UNKNOWN, DELTAS, DELTA, ROW = Shape("unknown"), Shape("deltas"), Shape("delta"), Shape("row")
ARRAY = Shape("array")
OF_VARIABLE = {"deltas": DELTAS, "watermarks": DELTAS, "signals": ARRAY}
COMPUTED: Any = ...
"""Stands for a key that is not written out."""

_SAME_ITEMS = {"filter", "slice", "sort", "toSorted", "reverse", "toReversed", "list", "Array.from", "sorted"}
_ONE_ITEM = {"find", "findLast", "at"}


def of_item(shape: Shape) -> Shape:
    return (shape.item if shape.kind == "array" else None) or UNKNOWN


def of_member(shape: Shape, key: Any, aliases: tuple[str, ...], offset: int) -> Shape:
    if shape == DELTAS:
        if key is not COMPUTED and str(key) not in aliases:
            known = ", ".join(f'"{alias}"' for alias in aliases) or "none"
            hint = did_you_mean(str(key), aliases) or f" (the routine's watches: {known})"
            raise refusal(offset, f'no watch is named "{key}"{hint}')
        return DELTA
    if shape == DELTA:
        if key is not COMPUTED and key not in DELTA_FIELDS:
            raise refusal(offset, f'a delta has no field "{key}"{did_you_mean(str(key), DELTA_FIELDS)}')
        return Shape("array", ROW) if key == "sampleRecords" else ARRAY if key in DELTA_LISTS else UNKNOWN
    if shape.kind == "entry":
        return (shape.item if key == 1 else None) or UNKNOWN
    if shape.kind == "array" and isinstance(key, str) and not key.isdigit():
        if key != "length":
            raise refusal(
                offset, f'an array has no property "{key}": use length, or some() to look at its items'
            )
        return UNKNOWN
    return of_item(shape)


def of_call(name: str, subject: Shape, returned: Shape) -> Shape:
    """The result of a method or function, from its receiver or first argument and its callback's result."""
    if subject == DELTAS and name in ("values", "Object.values"):
        return Shape("array", DELTA)
    if subject == DELTAS and name in ("items", "Object.entries"):
        return Shape("array", Shape("entry", DELTA))
    if subject.kind != "array":
        return UNKNOWN
    if name in ("map", "flatMap"):
        return Shape("array", returned if name == "map" else of_item(returned))
    return subject if name in _SAME_ITEMS else of_item(subject) if name in _ONE_ITEM else UNKNOWN


def check_is_no_container(shape: Shape, offset: int) -> None:
    """Refuse `deltas.t > 0` and `signals > 0`, which JavaScript would answer with a silent false."""
    if shape.kind == "array":
        raise refusal(offset, "this is an array, not a number: use its length")
    if shape in (DELTA, DELTAS):
        raise refusal(offset, "this is not a number: use a watch's changedCount, or totalChangedCount")
