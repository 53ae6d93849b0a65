"""A table or view, as its database describes it."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, TypeVar

T = TypeVar("T")

ALIAS = "t"
"""What every statement, and every rendered filter, calls the watched table."""

Kind = Literal["integer", "text", "other"]

_UPDATED_AT = (
    *("mjupdatedat", "updatedat", "modifiedat", "updatedon", "modifiedon", "lastmodified", "lastmodifiedat"),
    *("lastupdated", "lastupdatedat", "lastupdate", "modifieddate", "datemodified", "updated", "modified"),
)


@dataclass(frozen=True, slots=True)
class Column:
    name: str
    type: str
    """As the database spells it."""
    kind: Kind = "other"
    """`text` is whatever is compared with quoted literals by plain equality, so uuids and enums too."""
    holds_times: bool = False


@dataclass(frozen=True, slots=True)
class Table:
    schema: str
    name: str
    columns: tuple[Column, ...]
    """Those that the reader may select."""
    primary_key: tuple[str, ...] = ()
    is_view: bool = False
    has_row_versions: bool = False
    """Whether the database marks each written row, so that a probe need not read the values."""
    is_lockable: bool = False

    @property
    def updated_at(self) -> Column | None:
        """The column that has one of the usual names."""
        named = {re.sub("[^a-z]", "", each.name.lower()): each for each in self.columns if each.holds_times}
        return next((named[name] for name in _UPDATED_AT if name in named), None)


def pick(name: str, candidates: Iterable[T], name_of: Callable[[T], str]) -> list[T]:
    """The candidates with exactly this name, else those with it in any case."""
    alike = [each for each in candidates if name_of(each).casefold() == name.casefold()]
    return [each for each in alike if name_of(each) == name] or alike


def split_name(text: str) -> tuple[str | None, str]:
    """The schema and the name in `tickets`, `public.tickets` or `"My Schema"."Open.Tickets"`."""
    parts = []
    for part in re.findall(r'"(?:[^"]|"")*"|`(?:[^`]|``)*`|[^.]+', text.strip()):
        parts.append(part[1:-1].replace(part[0] * 2, part[0]) if part[0] in '"`' else part)
    return (parts[0], ".".join(parts[1:])) if len(parts) > 1 else (None, "".join(parts))
