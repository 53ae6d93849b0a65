"""Tiers 2 and 3."""

from wakegate.gate.climb import Climb
from wakegate.llm.models import Models
from wakegate.routine.errors import Invalid
from wakegate.routine.routine import Routine
from wakegate.routine.verdict import Verdict


class ModelTiers:
    def __init__(self, models: Models) -> None:
        self._models = models

    def verify(self, routine: Routine) -> None:
        raise Invalid("this build has no tiers 2 and 3")

    async def ask(self, climb: Climb, *, dry: bool = False) -> Verdict:
        raise Invalid("this build has no tiers 2 and 3")

    def pass_over(self, climb: Climb) -> Verdict:
        raise Invalid("this build has no tiers 2 and 3")
