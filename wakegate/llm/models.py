"""The models of the settings."""

from wakegate.settings.root import Settings
from wakegate.store.database import Store


class Models:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings, self.store = settings, store

    async def close(self) -> None:
        pass
