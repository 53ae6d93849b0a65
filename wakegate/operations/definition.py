"""A routine as people write it: in a file, a form or a request."""

import re
from datetime import UTC, date, datetime
from functools import cache, lru_cache
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    JsonValue,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_core import from_json

from wakegate.daemon.admission import channels_of
from wakegate.routine.config import Name
from wakegate.routine.cron import zone_named
from wakegate.routine.errors import Invalid, causes
from wakegate.routine.routine import NotifyCondition, TargetType
from wakegate.routine.schedule import Mode
from wakegate.routine.strict import Camel
from wakegate.store.routines import Row

Status = Literal["Active", "Paused", "Disabled"]

_CHOICES = {
    "status": Status,
    "schedule_mode": Mode,
    "target_type": TargetType,
    "notify_condition": NotifyCondition,
}


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("a NUL character cannot be stored")
    return text


Word = Annotated[Name, AfterValidator(_without_nul)]
Text = Annotated[str, Field(max_length=100_000), AfterValidator(_without_nul)]


@lru_cache(maxsize=1024)
def squashed(key: object) -> str:
    """One spelling for `cron_expression`, `cronExpression` and `CronExpression`."""
    return re.sub(r"[\s_-]", "", str(key)).casefold()


@cache
def _spellings(model: type[BaseModel]) -> dict[str, str]:
    return {squashed(name): field.alias or name for name, field in model.model_fields.items()}


def respelt(model: type[BaseModel], given: dict[str, Any], synonyms: dict[str, str]) -> dict[str, Any]:
    """The same values, under the model's own spelling of each key that it knows."""
    known, found = _spellings(model), dict[str, Any]()
    for key, value in given.items():
        own = known.get(synonyms.get(squashed(key), squashed(key)), key)
        if own in found:
            raise ValueError(f'"{key}" is given twice, in different spellings')
        found[own] = value
    return found


class Definition(Camel):
    """The columns of `user_routine` that users write. Keys may be in any case, with or without `_`."""

    synonyms: ClassVar[dict[str, str]] = {"user": "owner", "userid": "owner", "cron": "cronexpression"}

    name: Word
    description: Text | None = None
    owner: Word | None = Field(None, description="A user's name or id.")
    status: Status | None = Field(None, description="Default: as it is, and Active for a new routine.")
    routine_type: Word = "Scheduled"
    schedule_mode: Mode = "Recurring"
    cron_expression: Text | None = None
    timezone: Word = "UTC"
    start_at: datetime | None = Field(None, description="Without an offset, in the routine's zone.")
    end_at: datetime | None = None
    target_type: TargetType = "Agent"
    target_id: Word
    initial_message: Text | None = None
    starting_payload: JsonValue = Field(None, description="An object, or its JSON text.")
    wake_configuration: JsonValue = Field(None, description="An object, or its JSON text.")
    notify_condition: NotifyCondition = "Never"
    notify_channels: tuple[Word, ...] = ()

    @classmethod
    def respell(cls, given: dict[str, Any]) -> dict[str, Any]:
        # An empty field of a form, or cell of a sheet, says nothing.
        blank = {key: None for key, value in given.items() if isinstance(value, str) and not value.strip()}
        return respelt(cls, given | blank, cls.synonyms)

    @classmethod
    def read(cls, given: object) -> Self:
        """Raises Invalid."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise Invalid(causes(error)) from None

    @classmethod
    def of(cls, row: Row) -> "Definition":
        """Of any stored row, valid or not. JSON that does not parse stays text."""
        return cls.model_construct(**values_of(row))

    @field_validator(*_CHOICES, mode="before")
    @classmethod
    def _in_any_case(cls, given: Any, info: ValidationInfo) -> Any:
        choices = get_args(_CHOICES[info.field_name or ""])
        return next((each for each in choices if squashed(each) == squashed(str(given))), given)

    @field_validator("start_at", "end_at", mode="before")
    @classmethod
    def _is_a_time(cls, given: Any, info: ValidationInfo) -> datetime:
        try:
            moment = datetime.fromisoformat(given.isoformat() if isinstance(given, date) else given.strip())
        except (AttributeError, ValueError):
            raise ValueError("write a time in ISO 8601, such as 2030-01-31T09:00:00Z") from None
        if not 1900 <= moment.year <= 9998:
            raise ValueError(f"the year {moment.year} is out of range")
        moment = moment.replace(tzinfo=moment.tzinfo or zone_named(info.data.get("timezone", "UTC")))
        # SQLite keeps milliseconds, and a time that came back shorter would look like an edit.
        return moment.astimezone(UTC).replace(microsecond=moment.microsecond // 1000 * 1000)

    @field_validator("starting_payload", "wake_configuration", mode="before")
    @classmethod
    def _may_be_json_text(cls, given: Any) -> Any:
        return json_in(given)

    @field_validator("notify_channels", mode="before")
    @classmethod
    def _may_be_one_text(cls, given: Any) -> Any:
        return channels_of(Row("", "", "", notify_channels=given)) if isinstance(given, str) else given


_FIELDS = tuple(Definition.model_fields)


def values_of(row: Row) -> dict[str, Any]:
    values = {name: getattr(row, name, None) for name in _FIELDS}
    values |= {name: parsed(values[name]) for name in ("starting_payload", "wake_configuration")}
    return values | {"owner": row.owner_name or row.user_id, "notify_channels": channels_of(row)}


def json_in(given: Any) -> Any:
    """The value, or the one that it is the JSON text of."""
    try:
        return from_json(given, allow_inf_nan=False) if isinstance(given, str) else given
    except ValueError as error:
        raise ValueError(f"it is text, but not valid JSON: {error}") from None


def parsed(text: str | None) -> Any:
    """The value in a JSON column; where SQLite holds something else, that text."""
    try:
        return json_in(text or None)
    except ValueError:
        return text
