"""This replica's counts of checks, until they are added to the store's."""

from collections import Counter
from collections.abc import Mapping
from datetime import datetime

from wakegate.routine.verdict import Outcome, Tier
from wakegate.store import tallies
from wakegate.store.database import Store


class Tally:
    """For the event loop only. A crash loses the counts since the last save, and nothing else."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsaved: Counter[tallies.Kind] = Counter()

    def count(self, now: datetime, verdicts: Mapping[tuple[Tier, Outcome], int]) -> None:
        hour = now.replace(minute=0, second=0, microsecond=0)
        self._unsaved.update({tallies.Kind(hour, *labels): checks for labels, checks in verdicts.items()})

    async def save(self) -> None:
        counts, self._unsaved = self._unsaved, Counter()
        try:
            if counts:
                await self._store.write(tallies.add, counts)
        except Exception:
            self._unsaved.update(counts)
            raise
