"""What operations return: the same camelCase JSON for `--json` and for the API."""

from collections.abc import Callable, Sequence
from typing import Generic, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from wakegate.routine.errors import Invalid

MAX_PAGE = 100_000

T = TypeVar("T")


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


class Page(Result, Generic[T]):
    items: list[T]
    next: str | None = Field(None, description="Pass it as `cursor` for the next page; null on the last.")

    @classmethod
    def cut(cls, items: Sequence[T], limit: int, cursor_of: Callable[[T], str]) -> Self:
        """From a query that asked for one more than `limit`."""
        return cls(items=list(items[:limit]), next=cursor_of(items[limit - 1]) if items[limit:] else None)


class Note(Result):
    """Something that stands between a routine and its wake."""

    kind: Literal[
        "paused", "disabled", "held", "running", "ended", "notDue", "failing", "noDaemon", "models", "draft"
    ]
    detail: str
    mend: str = ""


def check_limit(limit: int) -> None:
    if not 1 <= limit <= MAX_PAGE:
        raise Invalid(f"limit: a page holds 1 to {MAX_PAGE:,} items")
