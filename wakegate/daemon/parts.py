"""Everything that is built from one version of the settings."""

import asyncio
from functools import cached_property
from typing import TYPE_CHECKING

from wakegate.settings.root import Settings
from wakegate.store.database import Store

if TYPE_CHECKING:
    from wakegate.daemon.agenda import Agenda
    from wakegate.gate.ladder import Ladder
    from wakegate.llm.models import Models
    from wakegate.targets.notifier import Notifier
    from wakegate.targets.registry import Targets
    from wakegate.watch.tracker import Tracker


class Parts:
    """Each part is imported and built when first used, so that a command pays only for what it needs."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings = settings
        self.store = store

    @cached_property
    def tracker(self) -> "Tracker":
        from wakegate.watch.tracker import Tracker

        return Tracker(self.settings, self.store)

    @cached_property
    def models(self) -> "Models":
        from wakegate.llm.models import Models

        return Models(self.settings, self.store)

    @cached_property
    def ladder(self) -> "Ladder":
        from wakegate.gate.ladder import Ladder

        return Ladder(self.settings, self.models)

    @cached_property
    def agenda(self) -> "Agenda":
        from wakegate.daemon.agenda import Agenda

        return Agenda(self)

    @cached_property
    def targets(self) -> "Targets":
        from wakegate.targets.registry import Targets

        return Targets(self.settings, self.store, self.models, self.agenda)

    @cached_property
    def notifier(self) -> "Notifier":
        from wakegate.targets.notifier import Notifier

        return Notifier(self.settings)

    def build_all(self) -> "Parts":
        """Before threads share the parts, so that none is built twice."""
        _ = self.tracker, self.ladder, self.targets, self.notifier
        return self

    async def close(self) -> None:
        built = vars(self)
        for name in ("targets", "notifier", "models"):
            if name in built:
                await built[name].close()
        if "tracker" in built:
            await asyncio.to_thread(self.tracker.close)
