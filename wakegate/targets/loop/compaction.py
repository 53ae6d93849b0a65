"""After a run, the oldest wakes are folded into the conversation's notes."""

import asyncio

import structlog

from wakegate.llm.bill import Bill
from wakegate.llm.errors import ModelFailed, OverBudget
from wakegate.llm.models import Models
from wakegate.llm.request import Request
from wakegate.llm.summary import WARNING
from wakegate.targets.loop.conversation import Conversation
from wakegate.targets.loop.plan import Plan

log = structlog.get_logger()

MAX_NOTES_CHARS = 4000
LONGEST_SECONDS = 60
TASK = (
    "You keep an agent's notes. Merge its notes and the wakes since into new notes of at most 400 words. "
    f"Keep what is still open, what was promised and decided, and ids. Reply with the notes alone. {WARNING}"
)


async def fold(conversation: Conversation, plan: Plan, models: Models, bill: Bill) -> bool:
    """Whether it changed. A failure is logged, and the next run tries again."""
    keep = plan.own.keep_wakes
    if len(conversation.turns) <= keep:
        return False
    # Down to half, so that most runs need no such call.
    old = conversation.turns[: len(conversation.turns) - (keep + 1) // 2]
    request = Request(TASK, (conversation.recollection(old),))
    try:
        async with asyncio.timeout(LONGEST_SECONDS):
            notes, _ = await models.first_answer(
                plan.chain, lambda client, link: client.chat(link, bill, request, str)
            )
    except (ModelFailed, OverBudget, TimeoutError) as error:
        log.warning("compaction_failed", agent=plan.name, run=bill.run_id, cause=str(error) or "timed out")
        return False
    conversation.notes = notes[:MAX_NOTES_CHARS]
    del conversation.turns[: len(old)]
    return True
