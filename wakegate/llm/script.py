"""A prompt with its children, and the messages that it renders to. Tier 3, targets and agents share it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from wakegate.llm.request import Request, Tuning
from wakegate.llm.summary import WARNING, Page, delimited
from wakegate.llm.template import MAX_OUTPUT, compile_template
from wakegate.routine.context import Context
from wakegate.routine.cron import zone_named
from wakegate.routine.errors import Invalid, did_you_mean
from wakegate.routine.prompt import Prompt
from wakegate.routine.routine import Routine
from wakegate.store import prompts
from wakegate.store.database import Tx

MAX_PROMPTS = 64


@dataclass(frozen=True, slots=True)
class Rendered:
    system: str
    user: str
    """With the data that a system message refers to."""


@dataclass(frozen=True, slots=True)
class Script:
    prompt: Prompt
    children: Mapping[str, "Script"]

    def check(self, routine: Routine, placeholders: Mapping[str, str]) -> None:
        """Raise Invalid for a template that is broken, or that reads a name which nothing defines."""
        known = {*_variables(Context(routine=routine, now=routine.created_at), placeholders), *self.children}
        with self._named():
            for name in sorted(compile_template(self.prompt.template).needs - known):
                raise Invalid(f'"{name}" is undefined{did_you_mean(name, known)}')
        for child in self.children.values():
            child.check(routine, placeholders)

    def render(self, context: Context, placeholders: Mapping[str, str]) -> Rendered:
        """`context` is what the model may see. Row text never lands in the system message."""
        blocks: list[str] = []
        labels = {*context.deltas, *(delta.entity_name for delta in context.deltas.values()), ""}
        size = 0

        def mark(text: str) -> str:
            nonlocal size
            if text in labels:
                return text
            if self.prompt.role == "user":
                return delimited(text)
            if (size := size + len(text) + 20) > MAX_OUTPUT:
                raise Invalid(f"its output is past the limit of {MAX_OUTPUT:,} characters")
            blocks.append(delimited(text, len(blocks) + 1))
            return f"[data {len(blocks)}]"

        def expand(script: Script) -> str:
            children = {name: expand(child) for name, child in script.children.items()}
            with script._named():
                return compile_template(script.prompt.template).render(variables | children, mark)

        variables = _variables(context, placeholders)
        text = expand(self)
        return Rendered("", text) if self.prompt.role == "user" else Rendered(text, "\n".join(blocks))

    def tuning(self, *efforts: int | None) -> Tuning:
        """The first of `efforts` that is set wins over the prompt's."""
        effort = next((each for each in efforts if each), self.prompt.effort)
        return Tuning(
            effort, self.prompt.parameters.model_dump(exclude_none=True), self.prompt.timeout_seconds
        )

    def request(
        self,
        page: Page,
        placeholders: Mapping[str, str],
        *,
        task: str = "",
        message: str | None = None,
        schema: dict[str, Any] | None = None,
        effort: int | None = None,
    ) -> Request:
        rendered = self.render(page.context, placeholders)
        user = _joined(rendered.user, message, page.text if self.prompt.include_changes else None)
        system = _joined(rendered.system, task, WARNING if "</data>" in user else None)
        # Most providers refuse a conversation without a user's turn.
        return Request(system, (user or "Begin.",), schema, self.tuning(effort))

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except Invalid as error:
            raise Invalid(f'prompt "{self.prompt.name}": template: {error}') from None


def load(tx: Tx, reference: str | Prompt) -> Script:
    """By name or id, or from an unsaved prompt. Raises Invalid for a missing or bad row, or a cycle."""
    count = 0

    def descend(reference: str | Prompt, above: tuple[str, ...]) -> Script:
        nonlocal count
        prompt = reference if isinstance(reference, Prompt) else prompts.find(tx, reference)
        path = (*above, prompt.name)
        if prompt.name in above:
            raise Invalid(f'prompt "{path[0]}": its children form a cycle: {" > ".join(path)}')
        if (count := count + 1) > MAX_PROMPTS:
            raise Invalid(f'prompt "{path[0]}": it has more than the limit of {MAX_PROMPTS} prompts in it')
        return Script(prompt, {name: descend(child, path) for name, child in prompt.children.items()})

    return descend(reference, ())


def _joined(*pieces: str | None) -> str:
    return "\n\n".join(piece for piece in pieces if piece and not piece.isspace())


def _variables(context: Context, placeholders: Mapping[str, str]) -> dict[str, Any]:
    routine, owner = context.routine, context.routine.owner
    zone = zone_named(owner.timezone if owner and owner.timezone else routine.schedule.zone)
    local = context.now.astimezone(zone)
    first, _, last = (owner.name if owner else "").strip().partition(" ")
    built_in = {
        "CurrentDate": local.date().isoformat(),
        "CurrentTime": local.strftime("%H:%M"),
        "CurrentDateTime": local.isoformat(timespec="seconds"),
        "CurrentTimezone": zone.key,
        "UserName": owner.name if owner else "",
        "UserEmail": owner.email or "" if owner else "",
        "UserFirstName": first,
        "UserLastName": last.strip(),
        "message": routine.message or "",
    }
    return {**built_in, **placeholders, **context.variables(), **routine.payload}
