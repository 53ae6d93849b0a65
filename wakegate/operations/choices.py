"""The names that a routine can refer to, for an editor to offer."""

from wakegate.daemon.parts import Parts
from wakegate.store import prompts


def choices(parts: Parts) -> dict[str, list[str]]:
    settings = parts.settings
    with parts.store.read() as tx:
        found = {"agents": settings.agents, "actions": settings.actions, "prompts": prompts.names(tx)}
    found |= {"entities": settings.entities, "channels": settings.channels}
    return {kind: sorted(names) for kind, names in found.items()}
