"""Bringing the store's tables, and the sources' capture triggers, up to date."""

from collections.abc import Iterator

from wakegate.daemon.parts import Parts
from wakegate.store import schema
from wakegate.watch.capture.install import install, install_sql


def migrate(parts: Parts) -> Iterator[str]:
    """Yields what it has done, as it goes: the store is migrated even if a source then refuses."""
    schema.migrate(parts.store)
    yield "The store's tables are up to date."
    yield from install(parts.settings)


def capture_sql(parts: Parts) -> str:
    return install_sql(parts.settings) or "-- The capture triggers are as the settings ask. Nothing to do.\n"
