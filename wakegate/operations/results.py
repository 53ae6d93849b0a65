"""What operations return: the same camelCase JSON, and the same errors, for `--json` and for the API."""

from collections.abc import Callable, Sequence
from typing import Literal, Self

import sqlalchemy.exc
from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from wakegate.changes.source import SourceError
from wakegate.model.errors import Invalid
from wakegate.store.database import STORE_DOWN, cause_of

MAX_PAGE = 100_000
BAD_CURSOR = "cursor: pass the `next` of the page before"


class Result(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        alias_generator=to_camel,
        serialize_by_alias=True,
        validate_by_name=True,
        defer_build=True,
        json_schema_serialization_defaults_required=True,
    )


class Named(Result):
    id: str
    name: str


class Page[T](Result):
    items: list[T]
    next: str | None = Field(None, description="Pass it as `cursor` for the next page; null on the last.")

    @classmethod
    def cut(cls, items: Sequence[T], limit: int, cursor_of: Callable[[T], str]) -> Self:
        """From a query that asked for one more than `limit`."""
        return cls(items=list(items[:limit]), next=cursor_of(items[limit - 1]) if items[limit:] else None)


class Note(Result):
    """Something that stands between a routine and its wake."""

    kind: Literal[
        "paused",
        "disabled",
        "held",
        "running",
        "ended",
        "notDue",
        "deferred",
        "failing",
        "noDaemon",
        "models",
        "draft",
        "key",
    ]
    detail: str
    mend: str = ""


def check_limit(limit: int) -> None:
    if not 1 <= limit <= MAX_PAGE:
        raise Invalid(f"limit: a page holds 1 to {MAX_PAGE:,} items")


def serial(cursor: str | None) -> int | None:
    """A cursor that is a number."""
    if cursor and not (cursor.isascii() and cursor.isdecimal() and len(cursor) < 19):
        raise Invalid(BAD_CURSOR)
    return int(cursor) if cursor else None


def in_words(error: Exception) -> str | None:
    """None for a fault in wakegate, which deserves its traceback."""
    if isinstance(error, Invalid | SourceError):
        return str(error)
    if isinstance(error, STORE_DOWN):
        return f"the store (database_url) cannot be used: {cause_of(error)}"
    if isinstance(error, sqlalchemy.exc.DBAPIError):
        return f"the store (database_url) refused: {cause_of(error)}"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return None
