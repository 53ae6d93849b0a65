"""What an agent asks of `schedule_wake`. Models read the descriptions, so they say how to use each key."""

import json
from typing import Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from wakegate.routine.config import Gate, Name, Trigger, Watch
from wakegate.routine.reply import Minutes
from wakegate.routine.strict import Camel

_OPERATORS_KEYS = ("owner", "user", "userId", "agent", "target", "targetId", "limits", "targetOptions")


class WakeRequest(Camel):
    """Ask to be woken later: at a time, on a cron, or when watched rows change.

    A workstreamKey that you have used before updates that wake, and keys that you leave out stay as they are.
    With only a time you are woken once. A cron or watches go on until you cancel them.
    """

    workstream_key: Name = Field(
        description='Your name for this piece of work, such as "invoice-1042". Case does not matter.'
    )
    wake_reason: str | None = Field(None, description="Why you want to be woken. You get it back then.")
    resume_state: dict[str, JsonValue] | None = Field(
        None, description="All that you need to carry on. It replaces the saved state; you get it back."
    )
    message: str | None = Field(None, max_length=20_000, description="What you are to do when woken.")
    wake_at: str | None = Field(
        None,
        description="Wake me then at the latest, whatever the gate says. ISO 8601, such as "
        "2030-01-31T09:00:00Z; without an offset it is in `timezone`.",
    )
    wake_in_minutes: Minutes | None = Field(None, description="Like wakeAt, counted from now.")
    check_at: str | None = Field(
        None, description="Ask the gate then, and wake me only if it says yes. ISO 8601."
    )
    check_in_minutes: Minutes | None = Field(None, description="Like checkAt, counted from now.")
    cron: str | None = Field(None, description='Ask the gate on this schedule, such as "0 9 * * 1-5".')
    timezone: str | None = Field(
        None, description='An IANA name, such as "Europe/Paris". Default: your user\'s zone, else UTC.'
    )
    watched_entities: tuple[Watch, ...] | None = Field(
        None,
        max_length=32,
        description="Wake me when these rows change; it replaces the saved list. describe_entities gives "
        "the entities and their columns. extraFilter is one SQL condition, such as status = 'Open'.",
    )
    wake_gate: Gate | None = Field(
        None,
        description="What must hold for a wake; it replaces the saved gate. With watches, skipIfUnchanged "
        "is true unless you say otherwise. Expressions are JavaScript, such as "
        "deltas.tickets.sampleRecords.some(r => r.priority === 'High'), where tickets is a watch's alias.",
    )
    trigger: Trigger | None = Field(
        None,
        description="When to check. With watches and no cron, onChange is true unless you say otherwise.",
    )
    clear: tuple[Literal["wakeAt", "checkAt", "cron"], ...] = Field(
        (), description="Which of these, asked for earlier, you no longer want."
    )

    @classmethod
    def respell(cls, given: dict[str, Any]) -> dict[str, Any]:
        for key in _OPERATORS_KEYS:
            if key in given:
                raise ValueError(f'"{key}" is for an operator to set: leave it out')
        return given

    @field_validator("workstream_key")
    @classmethod
    def _is_one_line(cls, key: str) -> str:
        if not key.isprintable():
            raise ValueError("write it as one line of printable text")
        return key

    @field_validator("wake_at", "check_at", "cron", "timezone")
    @classmethod
    def _blank_is_absent(cls, text: str) -> str | None:
        return text.strip() or None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for name, given in (
            ("wakeAt", {"wakeAt": self.wake_at, "wakeInMinutes": self.wake_in_minutes}),
            ("checkAt", {"checkAt": self.check_at, "checkInMinutes": self.check_in_minutes}),
            ("cron", {"cron": self.cron}),
        ):
            keys = [key for key, value in given.items() if value is not None]
            keys += [f'clear: ["{name}"]'] if name in self.clear else []
            if len(keys) > 1:
                raise ValueError(f"give only one of {' and '.join(keys)}")
        try:
            text = json.dumps(self.model_dump(), ensure_ascii=False, default=str).encode()
        except UnicodeEncodeError:
            raise ValueError("half of a surrogate pair cannot be stored") from None
        if b"\\u0000" in text.replace(b"\\\\", b""):
            raise ValueError("a NUL character cannot be stored")
        return self

    def given(self) -> dict[str, Any]:
        """The keys that were given, as JSON."""
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True)
