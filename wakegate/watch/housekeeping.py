"""Removes, a bounded step at a time, the subscriptions, watches and changes that no routine needs."""

import time
from dataclasses import dataclass
from datetime import timedelta

from wakegate.store import watch_pruning
from wakegate.store.database import Store

_PRUNE_SECONDS = 600


@dataclass
class Housekeeper:
    store: Store
    retention_days: float
    _after_subscription: int = 0
    _after_watch: int = 0
    _prune_at: float = 0

    def step(self) -> None:
        with self.store.begin() as tx:
            self._after_subscription = watch_pruning.drop_subscriptions(tx, self._after_subscription)
            self._after_watch = watch_pruning.retire_watches(tx, self._after_watch)
        if time.monotonic() >= self._prune_at:
            with self.store.begin() as tx:
                before = tx.now - timedelta(days=self.retention_days)
                removed = watch_pruning.prune_changes(tx, before) or watch_pruning.compact_changes(tx, before)
            self._prune_at = time.monotonic() + (0 if removed else _PRUNE_SECONDS)
