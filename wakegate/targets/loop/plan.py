"""How one loop agent works for one routine: its prompt, model, effort and actions."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import get_args

from wakegate.llm.chain import Chain
from wakegate.llm.models import Models
from wakegate.llm.prices import has_price
from wakegate.llm.request import Tuning
from wakegate.llm.script import Rendered, Script, load
from wakegate.routine.config import Watch
from wakegate.routine.context import Context
from wakegate.routine.errors import Invalid
from wakegate.routine.routine import Routine
from wakegate.settings.sources import Exposure
from wakegate.settings.targets import LoopSettings
from wakegate.targets.loop.rights import actions_of, check_options

Sight = Mapping[str, Exposure]
"""What a model has been shown, by the entity's name in lower case."""
_LEVELS = get_args(Exposure)


@dataclass(frozen=True, slots=True)
class Plan:
    name: str
    own: LoopSettings
    script: Script | None
    chain: Chain
    tuning: Tuning
    actions: tuple[str, ...]

    def rendered(self, context: Context, placeholders: Mapping[str, str]) -> Rendered:
        return self.script.render(context, placeholders) if self.script else Rendered("", "")

    def may_see(self, sight: Sight) -> bool:
        allowed = self.chain.exposure
        return all(_LEVELS.index(allowed.get(name, "none")) >= _LEVELS.index(sight[name]) for name in sight)

    def require_prices(self) -> None:
        for link in self.chain.links:
            if not has_price(link.settings):
                raise Invalid(f'max_cost cannot be kept: model "{link.name}" has no known price; give it one')


def plan_for(
    models: Models,
    name: str,
    own: LoopSettings,
    routine: Routine,
    seen: Collection[str] = (),
    *,
    below: bool = False,
) -> Plan:
    """Raises Invalid, and may read the store. `below`: as a sub-agent."""
    settings, options, script = models.settings, routine.config.target_options, None
    if not below:
        check_options(settings, name, own, options)
    if own.prompt:
        with models.store.read() as tx:
            script = load(tx, own.prompt)
        script.check(routine, settings.placeholders)
    choices = {
        "the routine": None if below else options.model,
        "the agent": own.model,
        "the prompt": script.prompt.model if script else None,
    }
    # The conversation may hold rows of entities that are no longer watched; their exposure still counts.
    earlier = (Watch(entityName=each) for each in settings.entities if each.casefold() in seen)
    config = routine.config.model_copy(
        update={"watched_entities": (*routine.config.watched_entities, *earlier)}
    )
    chain = models.chain(replace(routine, config=config), choices)
    effort = options.effort or own.effort
    actions = actions_of(settings, own, options.sub_agent_actions if below else options.actions)
    plan = Plan(name, own, script, chain, script.tuning(effort) if script else Tuning(effort), (*actions,))
    if own.max_cost and not below:
        plan.require_prices()
    return plan
