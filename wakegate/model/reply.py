"""What a target answers. Any reply is fine: a key that cannot be used is left out, and named."""

import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    StrictBool,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic.alias_generators import to_camel, to_snake

from wakegate.model.config import MAX_MINUTES
from wakegate.model.errors import causes
from wakegate.model.schedule import earliest

MAX_REPLY_BYTES = 1024 * 1024
CONFIG_KEYS = ("resumeState", "wakeReason", "watchedEntities", "wakeGate")
"""The keys of the wake configuration that a reply can replace."""

Minutes = Annotated[float, Field(ge=0, le=MAX_MINUTES, strict=True)]


def _spelt(*names: str, default: int | None = 0) -> Any:
    return Field(default, ge=0, le=10**12, validation_alias=AliasChoices(*names))


class Usage(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    input_tokens: int = _spelt("inputTokens", "input_tokens", "promptTokens", "prompt_tokens")
    output_tokens: int = _spelt("outputTokens", "output_tokens", "completionTokens", "completion_tokens")
    total_tokens: int = _spelt("totalTokens", "total_tokens", "tokens")
    cost_usd: float | None = _spelt("costUsd", "cost_usd", "cost", default=None)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given


class Reply[State = dict[str, JsonValue]](BaseModel):
    """What a target answers. Every key may be left out, or null."""

    model_config = ConfigDict(
        frozen=True, alias_generator=to_camel, validate_by_name=True, allow_inf_nan=False
    )

    summary: str | None = None
    resume_state: State | None = None
    wake_reason: str | None = None
    wake_at: datetime | None = None
    wake_in_minutes: Minutes | None = None
    check_at: datetime | None = None
    check_in_minutes: Minutes | None = None
    clear: list[Literal["wakeAt", "checkAt"]] | None = None
    done: StrictBool | None = None
    useful: StrictBool | None = None
    usage: Usage | None = None
    watched_entities: list[JsonValue] | None = None
    wake_gate: dict[str, JsonValue] | None = None

    @field_validator("resume_state", mode="before")
    @classmethod
    def _may_be_a_model(cls, given: Any) -> Any:
        return given.model_dump(mode="json", by_alias=True) if isinstance(given, BaseModel) else given

    @field_validator("wake_at", "check_at", mode="before")
    @classmethod
    def _is_a_time(cls, given: Any) -> datetime | None:
        try:
            moment = given if isinstance(given, datetime | None) else datetime.fromisoformat(given)
        except TypeError, ValueError:
            raise ValueError("write a time in ISO 8601, such as 2030-01-31T09:00:00Z") from None
        if moment and not 2000 <= moment.year < 3000:
            raise ValueError(f"the year {moment.year} is out of range")
        return moment


class ReadReply(Reply[dict[str, JsonValue]]):
    """A reply, and what wakegate made of it."""

    faults: tuple[str, ...] = ()
    """Why none of it could be used."""
    left_out: tuple[str, ...] = ()
    """Each names keys that could not be used, and why."""
    watch_starts: dict[int, int] | None = None
    """By id, the version that each of its new watches had when the reply came."""

    @property
    def config(self) -> dict[str, Any]:
        """New values for some of CONFIG_KEYS."""
        values = self.resume_state, self.wake_reason, self.watched_entities, self.wake_gate
        return {key: value for key, value in zip(CONFIG_KEYS, values, strict=True) if value is not None}

    def clears(self, key: str) -> bool:
        return key in (self.clear or ())

    @property
    def problems(self) -> tuple[str, ...]:
        return (*self.faults, *map(left_out, self.left_out))

    def without(self, causes: Mapping[str, str]) -> Self:
        """With these keys left out, each for its cause."""
        told = (*self.left_out, *(f"{key}: {cause}" for key, cause in causes.items()))
        return self.model_copy(update=dict.fromkeys(map(to_snake, causes)) | {"left_out": told})


REPLY_KEYS = frozenset(map(to_camel, Reply.model_fields))
_SPELLINGS = {spelt: key for key in REPLY_KEYS for spelt in (key, to_snake(key))}
_COMMON_WORDS = frozenset({"summary", "done", "useful", "usage", "clear"})
_A_KEY = re.compile(rf"""["']({"|".join(_SPELLINGS)})\\?["']\s*:""")
_MOST_TRIES = 50


def left_out(cause: str) -> str:
    return f"left out of the reply: {cause}"


def read_reply(body: bytes, now: datetime, zone: ZoneInfo) -> ReadReply:
    """Minutes become times in `wake_at` and `check_at`. `zone` is for times that have no offset."""
    if not body:
        return ReadReply()
    if len(body) > MAX_REPLY_BYTES:
        return ReadReply(faults=("the reply is larger than the limit of 1 MiB, and was not read",))
    given, faults = _keys_in(body.decode("utf-8-sig", errors="replace").strip())
    settled: dict[str, Any] = {"faults": faults} if faults else {}
    try:
        reply = ReadReply.model_validate(given)
    except ValidationError as error:
        settled["left_out"], refused = (causes(error),), {each["loc"][0] for each in error.errors()}
        reply = ReadReply.model_validate({key: value for key, value in given.items() if key not in refused})
    for name, at, minutes in (
        ("wake_at", reply.wake_at, reply.wake_in_minutes),
        ("check_at", reply.check_at, reply.check_in_minutes),
    ):
        zoned = at and at.replace(tzinfo=at.tzinfo or zone).astimezone(UTC)
        if moment := earliest(zoned, None if minutes is None else now + timedelta(minutes=minutes)):
            settled[name] = moment
    return reply.model_copy(update=settled) if settled else reply


def _keys_in(text: str) -> tuple[dict[str, Any], tuple[str, ...]]:
    """A reply's keys, with all else as its summary, and what looked like a key but was not taken for one."""
    prose, objects = _objects_in(text)
    given, faults, others = dict[str, Any](), list[str](), list[dict[str, Any]]()
    for each in objects:
        known = {
            _SPELLINGS[key]: value for key, value in each.items() if key in _SPELLINGS and value is not None
        }
        if foreign := {key: value for key, value in each.items() if key not in _SPELLINGS}:
            others.append(foreign)
            # A model server says "done" when it has finished its answer.
            if known.keys() <= {"done", "usage"} and known.pop("done", None):
                faults.append(left_out('"done" stands among keys that are no reply\'s, so it was not obeyed'))
        given |= known
    if "summary" in given and not prose:
        return given, tuple(dict.fromkeys(faults))
    rest = "\n".join(filter(None, (prose, *(json.dumps(each, ensure_ascii=False) for each in others))))
    found = {_SPELLINGS[each] for each in _A_KEY.findall(rest)} - given.keys()
    if unread := sorted(found - _COMMON_WORDS if objects else found):
        cause = (
            "it is no key of the JSON object" if objects else f"the reply is not valid JSON: {_why_not(text)}"
        )
        faults.append(f"{', '.join(unread)} was not applied, as {cause}")
    summary = (rest if given else text) if rest or not objects else None
    return {"summary": summary} | given, tuple(dict.fromkeys(faults))


def _objects_in(text: str) -> tuple[str, list[dict[str, Any]]]:
    """The text before them, and the JSON objects that it ends with: one, or one on each line."""
    if isinstance(whole := _parsed(text), dict):
        return "", [whole]
    if isinstance(whole, list):
        return ("", whole) if len(whole) == 1 and isinstance(whole[0], dict) else (text, [])
    lines, objects = text.split("\n"), []
    while lines and (isinstance(last := _parsed(lines[-1]), dict) or not lines[-1].strip()):
        objects += [last] if isinstance(last, dict) else []
        lines.pop()
    if objects:
        return "\n".join(lines).strip(), objects[::-1]
    for start in [each.start() for each in re.finditer(r"^\{", text, re.MULTILINE)][-_MOST_TRIES:]:
        if isinstance(last := _parsed(text[start:]), dict):
            return text[:start].strip(), [last]
    return text, []


def _parsed(text: str) -> Any:
    try:
        # It reads NaN and half a surrogate pair, which then cost only the keys that hold them.
        return json.loads(text)
    except ValueError, RecursionError:
        return None


def _why_not(text: str) -> str:
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        return str(error)
    return "it is no single object"
