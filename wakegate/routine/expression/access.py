"""Reading into objects, arrays and strings.

Every value leaves an object through `_read`, so no route to a list that was cut short goes unnoticed.
"""

import re
from typing import Any

from wakegate.routine.expression.run import ExpressionError, charge, charge_text, current
from wakegate.routine.expression.values import UNDEFINED, Set, kind, nullish, to_text, to_units

DELTA_LISTS = frozenset({"sampleRecords", "sampleKeys", "removedKeys", "recordChanges", "pendingKeys"})
_COUNTED_BY = {"pendingKeys": "pendingCount", "removedKeys": "removedCount"}
_INDEX = re.compile(r"0|[1-9][0-9]{0,15}")


def to_key(value: Any) -> str:
    """Finding a key compares its text, so a long one is paid for."""
    key = to_text(value)
    charge_text(len(key))
    return key


def member(holder: Any, key: Any) -> Any:
    """`holder[key]`. Only the data's own keys exist: there is no prototype."""
    name = key if type(key) is str and len(key) < 128 else to_key(key)
    if type(holder) is dict:
        return _read(holder, name)
    if nullish(holder):
        raise ExpressionError(f"cannot read {_shown(name)} of {kind(holder)} (?. reads what may be missing)")
    if isinstance(holder, Set):
        return len(holder) if name in ("size", "length") else UNDEFINED
    if isinstance(holder, list | str):
        items = to_units(holder) if isinstance(holder, str) else holder
        if name == "length":
            return len(items)
        if _INDEX.fullmatch(name) and int(name) < len(items):
            return items[int(name)]
    return UNDEFINED


def member_from_end(holder: Any, key: Any) -> Any:
    """Python's `holder[key]`, where -1 is the last item."""
    if isinstance(holder, list | str) and type(key) in (int, float) and key < 0:
        return member(holder, key + member(holder, "length"))
    return member(holder, key)


def column(row: Any, name: str) -> Any:
    """A row's column. As in a filter, its name may differ in case."""
    if type(row) is dict and name not in row:
        charge(len(row) / 8)
        name = next((each for each in row if len(each) == len(name) and each.lower() == name.lower()), name)
    return member(row, name)


def keys(holder: Any) -> list[str]:
    if nullish(holder):
        raise ExpressionError(f"{kind(holder)} has no keys")
    if type(holder) is dict:
        charge(len(holder) / 2)
        # JavaScript lists whole-number keys first, in order.
        numbered = {key: int(key) for key in filter(_INDEX.fullmatch, holder) if int(key) < 2**32 - 1}
        return sorted(holder, key=lambda key: numbered.get(key, 2**32)) if numbered else list(holder)
    count = member(holder, "length") if type(holder) in (list, str) else 0
    charge(count)
    return [str(index) for index in range(count)]


def values(holder: Any) -> list[Any]:
    return [member(holder, key) for key in keys(holder)]


def entries(holder: Any) -> list[list[Any]]:
    return [[key, member(holder, key)] for key in keys(holder)]


def has_key(holder: Any, key: Any = UNDEFINED) -> bool:
    return member(holder, key) is not UNDEFINED or (type(holder) is dict and to_text(key) in holder)


def get(holder: dict[str, Any], key: Any, default: Any = None) -> Any:
    return member(holder, key) if has_key(holder, key) else default


def items_of(value: Any) -> list[Any]:
    """What a loop or a spread sees: an array's items, a string's characters or an object's keys."""
    if type(value) is dict:
        return keys(value)
    if not isinstance(value, list | str):
        raise ExpressionError(f"an array is needed here, not {kind(value)}")
    charge(len(value) / 8 if isinstance(value, list) else len(value))
    return list(value)


def _read(holder: dict[str, Any], name: str) -> Any:
    value = holder.get(name, UNDEFINED)
    if name in DELTA_LISTS and type(value) is list:
        run = current.get()
        is_delta = any(holder is delta for delta in run.variables.get("deltas", {}).values())
        if is_delta and _is_cut(holder, name):
            run.read_truncated = True
    return value


def _is_cut(delta: dict[str, Any], name: str) -> bool:
    count = delta.get(_COUNTED_BY.get(name, ""))
    if count is None:
        return name != "pendingKeys" and bool(delta.get("truncated"))
    return bool(len(delta[name]) < count)


def _shown(name: str) -> str:
    """A computed key may be a row's text, which must not travel in an error."""
    return f'"{name}"' if name in current.get().text else "a property"
