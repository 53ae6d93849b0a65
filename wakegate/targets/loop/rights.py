"""What a loop agent may use for one routine: `targetOptions` choose within the bounds of the settings."""

from collections.abc import Iterable

from wakegate.routine.config import ActionChanges, TargetOptions
from wakegate.routine.errors import Invalid
from wakegate.settings.root import Settings, named
from wakegate.settings.targets import LoopSettings


def actions_of(settings: Settings, agent: LoopSettings, changes: ActionChanges) -> list[str]:
    """As the settings spell them. Removing wins over adding."""
    added = _spelt(settings, changes.add) & _spelt(settings, agent.optional_actions)
    return sorted((_spelt(settings, agent.actions) | added) - _spelt(settings, changes.remove))


def check_options(settings: Settings, name: str, agent: LoopSettings, options: TargetOptions) -> None:
    if options.model:
        chosen, _ = named("model", settings.models, options.model)
        allowed = (agent.model or "default", *agent.other_models)
        if chosen.casefold() not in {each.casefold() for each in allowed}:
            raise Invalid(f'targetOptions.model: "{chosen}" is not among the other_models of agent "{name}"')
    _check_changes(settings, [agent], options.actions, "actions", f'agent "{name}"')
    below = _loops_below(settings, agent)
    _check_changes(settings, below, options.sub_agent_actions, "subAgentActions", f'a sub-agent of "{name}"')


def _check_changes(
    settings: Settings, agents: list[LoopSettings], changes: ActionChanges, key: str, whose: str
) -> None:
    _spelt(settings, changes.remove)
    allowed = _spelt(settings, (name for agent in agents for name in agent.actions + agent.optional_actions))
    if refused := _spelt(settings, changes.add) - allowed:
        raise Invalid(
            f'targetOptions.{key}.add: "{min(refused)}" is not among the optional_actions of {whose}'
        )


def _loops_below(settings: Settings, agent: LoopSettings) -> list[LoopSettings]:
    found: dict[str, LoopSettings] = {}
    waiting = list(agent.sub_agents)
    while waiting:
        name, below = named("agent", settings.agents, waiting.pop())
        if isinstance(below, LoopSettings) and name not in found:
            found[name] = below
            waiting += below.sub_agents
    return list(found.values())


def _spelt(settings: Settings, actions: Iterable[str]) -> set[str]:
    return {named("action", settings.actions, action)[0] for action in actions}
