"""What an agent and all its sub-agents share during one attempt: the budget, and the place to save."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from wakegate.llm.bill import Bill
from wakegate.routine.context import Context
from wakegate.settings.targets import LoopSettings
from wakegate.targets.loop.conversation import Conversation
from wakegate.targets.memory import Memory
from wakegate.targets.protocol import Wake

if TYPE_CHECKING:
    from wakegate.targets.registry import Targets


class BudgetSpent(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Tree:
    targets: "Targets"
    wake: Wake
    context: Context
    """What the models may see."""
    limits: LoopSettings
    bill: Bill
    """It starts from what earlier attempts spent."""
    conversation: Conversation
    memory: Memory

    def require_budget(self) -> None:
        run, limits, bill = self.conversation.run, self.limits, self.bill
        for key, used, limit in (
            ("max_steps", run.steps, limits.max_steps),
            ("max_tokens", bill.tokens, limits.max_tokens),
            ("max_cost", bill.cost, limits.max_cost),
        ):
            if limit is not None and used >= limit:
                raise BudgetSpent(
                    f"{key} ({limit:,}) is used up, after {run.steps} steps, {bill.tokens:,} tokens "
                    f"and ${bill.cost:.4f}"
                )

    async def save(self, steps: int = 0) -> None:
        run = self.conversation.run
        run.steps, run.tokens, run.cost = run.steps + steps, self.bill.tokens, self.bill.cost
        await self.memory.save(self.conversation)
