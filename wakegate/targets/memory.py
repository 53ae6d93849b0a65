"""A routine's conversation with an agent, as one attempt reads and writes it."""

from dataclasses import dataclass
from typing import TypeVar

from pydantic import BaseModel

from wakegate.routine.errors import Invalid
from wakegate.store import conversations
from wakegate.store.database import Store
from wakegate.targets.protocol import Wake

M = TypeVar("M", bound=BaseModel)


@dataclass(frozen=True, slots=True)
class Memory:
    store: Store
    agent: str
    wake: Wake

    async def load(self, shape: type[M]) -> M:
        content = await self.store.fetch(conversations.load, *self._key)
        return shape.model_validate_json(content or "{}")

    async def save(self, state: BaseModel) -> None:
        content, wake = state.model_dump_json(exclude_defaults=True), self.wake
        if not await self.store.write(
            conversations.save, *self._key, content, run_id=wake.id, attempt=wake.attempt
        ):
            raise Invalid("the run has ended, or a later attempt has taken over")

    @property
    def _key(self) -> tuple[str, str, str | None]:
        routine = self.wake.routine
        return routine.id, self.agent, routine.owner.id if routine.owner else None
