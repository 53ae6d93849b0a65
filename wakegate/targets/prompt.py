"""A Prompt target: a `prompt` row is put to a chat model, whose answer is the reply."""

import asyncio
import re
from contextlib import suppress
from typing import TYPE_CHECKING

from pydantic_core import from_json

from wakegate.llm.bill import Bill
from wakegate.llm.chain import Chain, Link
from wakegate.llm.errors import ModelFailed, OverBudget
from wakegate.llm.models import Models
from wakegate.llm.request import Request
from wakegate.llm.script import Script, load
from wakegate.llm.summary import compact
from wakegate.routine.errors import Invalid
from wakegate.routine.reply import REPLY_KEYS
from wakegate.routine.routine import Routine
from wakegate.settings.root import Settings
from wakegate.targets.briefing import briefing, failure
from wakegate.targets.protocol import Failed, Replied, Result, Wake

if TYPE_CHECKING:
    from wakegate.llm.client import Client
    from wakegate.llm.output import Output

_FENCED_AT_THE_END = re.compile(r"```(?:json)?\s*(\{(?:(?!\n```).)*})\s*```\Z", re.DOTALL | re.IGNORECASE)


class PromptTarget:
    def __init__(self, settings: Settings, models: Models) -> None:
        self._placeholders, self._models = settings.placeholders, models

    def verify(self, routine: Routine) -> None:
        """Raise Invalid for a prompt that cannot run. It reads the store, so use a thread."""
        self._resolve(routine)

    async def deliver(self, wake: Wake) -> Result:
        bill = Bill("prompt", wake.routine, wake.id, wake.attempt)

        async def ask(client: "Client", link: Link) -> str:
            if output:
                return compact(await output.obtain(client, link, bill, request))
            return await client.chat(link, bill, request, str)

        try:
            chain, request, output = await asyncio.to_thread(self._prepare, wake)
            answer, _ = await self._models.first_answer(chain, ask)
        except (Invalid, ModelFailed, OverBudget) as error:
            return failure(error) or Failed(str(error))
        return Replied(_reply(answer).encode(errors="replace"))

    async def close(self) -> None:
        """The models belong to the caller."""

    def _resolve(self, routine: Routine) -> tuple[Script, Chain, "Output | None"]:
        with self._models.store.read() as tx:
            script = load(tx, routine.target_id)
        script.check(routine, self._placeholders)
        choices = {"the routine": routine.config.target_options.model, "the prompt": script.prompt.model}
        chain = self._models.chain(routine, choices)
        if not script.prompt.output_schema:
            return script, chain, None
        from wakegate.llm.output import Output

        return script, chain, Output(script.prompt, script.prompt.output_schema)

    def _prepare(self, wake: Wake) -> tuple[Chain, Request, "Output | None"]:
        script, chain, output = self._resolve(wake.routine)
        page = briefing(wake, chain)
        request = script.request(
            page,
            self._placeholders,
            task=output.task if output else "",
            message=page.context.routine.message,
            schema=script.prompt.output_schema,
            effort=wake.routine.config.target_options.effort,
        )
        return chain, request, output


def _reply(answer: str) -> str:
    """A JSON answer is a JSON reply, fenced or not. Its usage is on record already."""
    with suppress(ValueError):
        fenced = _FENCED_AT_THE_END.search(answer)
        given = from_json(fenced[1] if fenced else answer)
        prose = answer[: fenced.start()].strip() if fenced else ""
        # After prose, a block with none of a reply's keys is only part of the text.
        if isinstance(given, dict) and not (prose and REPLY_KEYS.isdisjoint(given)):
            kept = {key: value for key, value in given.items() if key != "usage"}
            return compact({"summary": prose} | kept if prose else kept)
    return answer
