"""The names that a routine can refer to, for an editor to offer."""

from wakegate.daemon.parts import Parts
from wakegate.store import prompts


def choices(parts: Parts) -> dict[str, list[str]]:
    settings = parts.settings
    with parts.store.read() as tx:
        prompt_names = prompts.names(tx)
    return {
        "agents": sorted(settings.agents),
        "actions": sorted(settings.actions),
        "prompts": sorted(prompt_names),
        "entities": sorted(settings.entities),
        "channels": sorted(settings.channels),
    }
