"""Spares a large table the polls between its writes, where its database can hint that there were none."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress

from wakegate.changes.source import SourceError
from wakegate.sources.sql.catalog import Catalog

LARGE_BYTES = 8 * 1024 * 1024
"""A smaller table is read at every poll, which costs little more than asking for a hint."""
LONGEST_REST_SECONDS = 30


class WriteHints:
    """A hint only brings a poll forward. It may lag or be wrong, so nothing counts as unchanged by it."""

    def __init__(self, catalog: Catalog, unsettled: Callable[[str], Collection[int]]) -> None:
        self._catalog, self._unsettled = catalog, unsettled
        self._polled: dict[str, tuple[object, float]] = {}
        """By entity, the hint just before all its watches were last polled, and when that was."""

    def affected(self, name: str) -> set[int] | None:
        """The ids of the watches to poll, or None for all of them."""
        hint, now, entity = None, time.monotonic(), self._catalog.known(name, None)
        if entity:
            database = self._catalog.database(name)
            with suppress(SourceError), database.connect() as connection:
                hint = database.dialect.write_hint(connection, entity.table, LARGE_BYTES)
        last, polled_at = self._polled.get(name, (None, now))
        if entity and hint is not None and hint == last and now < polled_at + LONGEST_REST_SECONDS:
            return set(self._unsettled(entity.name))
        self._polled[name] = hint, now
        return None
