"""On whose account models are called."""

from dataclasses import dataclass

from wakegate.routine.routine import Routine


@dataclass(slots=True)
class Bill:
    """It adds up the calls that are made with it."""

    use: str
    routine: Routine | None = None
    """Whose limits apply. Without one, only `max_cost_per_day` does."""
    run_id: str | None = None
    attempt: int = 1
    tokens: int = 0
    cost: float = 0
