"""A request to a chat model, in words that need no import of pydantic-ai."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Tuning:
    effort: int | None = None
    """From 1 to 100."""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    timeout: float | None = None

    @property
    def level(self) -> Literal["low", "medium", "high"] | None:
        if self.effort is None:
            return None
        return "low" if self.effort <= 33 else "medium" if self.effort <= 66 else "high"


@dataclass(frozen=True, slots=True)
class Request:
    system: str
    turns: tuple[str, ...]
    """The user's, then the model's and the user's by turns."""
    schema: dict[str, Any] | None = None
    tuning: Tuning = field(default_factory=Tuning)


def object_schema(**properties: dict[str, Any]) -> dict[str, Any]:
    """In the strict form, which providers can enforce."""
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
