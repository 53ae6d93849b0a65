"""One evaluation: what it was given, and the steps that it has left."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from wakegate.routine.errors import Invalid

MAX_STEPS = 100_000
# Native work is paid for before it is done, so the step limit bounds memory as well as time.
CHARACTERS_A_STEP = 128
COPIED_ITEMS_A_STEP = 8


class ExpressionError(Exception):
    """An evaluation that failed. It is neither a yes nor a no."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.column: int | None = None

    def __str__(self) -> str:
        return f"column {self.column or 1}: {self.cause}"


def refusal(offset: int, cause: str) -> Invalid:
    """An error in the text itself, found before any evaluation."""
    return Invalid(f"column {offset + 1}: {cause}")


@dataclass(slots=True)
class Run:
    text: str
    variables: Mapping[str, Any]
    now: datetime
    steps_left: float = MAX_STEPS
    read_truncated: bool = False
    bound: dict[str, Any] = field(default_factory=dict)
    """Parameters and constants. Their names are unique and nothing recurses, so one scope serves."""


current: ContextVar[Run] = ContextVar("expression_run")


def out_of_steps() -> ExpressionError:
    return ExpressionError(f"the expression takes more than {MAX_STEPS:,} steps, or builds too large a value")


def charge(steps: float) -> None:
    run = current.get()
    run.steps_left -= steps
    if run.steps_left < 0:
        raise out_of_steps()


def charge_text(characters: float) -> None:
    charge(characters / CHARACTERS_A_STEP)


def charge_copy(items: int) -> None:
    charge(items / COPIED_ITEMS_A_STEP)
