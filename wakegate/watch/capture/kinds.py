"""The databases that have capture."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from wakegate.routine.errors import Invalid
from wakegate.watch.capture import postgres_triggers, sqlite_triggers
from wakegate.watch.capture.log import Log
from wakegate.watch.capture.postgres_log import PostgresLog
from wakegate.watch.capture.sqlite_log import SqliteLog
from wakegate.watch.entity import Entity
from wakegate.watch.sources.source import Snapshot


class Triggers(Protocol):
    BEGIN: str
    """Starts a transaction that writes, and that waits only briefly for the application's locks."""

    def installed(self, snapshot: Snapshot) -> list[str]: ...

    def installation(self, snapshot: Snapshot, entity: Entity) -> list[str]: ...

    def removal(self, name: str) -> list[str]: ...


class Kind(NamedTuple):
    triggers: Triggers
    log: Callable[[Snapshot, Entity], Log]


KINDS = {"postgres": Kind(postgres_triggers, PostgresLog), "sqlite": Kind(sqlite_triggers, SqliteLog)}


def kind_of(entity: Entity) -> Kind:
    if entity.dialect.name not in KINDS or entity.table.is_view:
        raise Invalid(
            f'entity "{entity.name}": capture needs a table of PostgreSQL or SQLite; set `capture = false`'
        )
    return KINDS[entity.dialect.name]


def open_log(snapshot: Snapshot, entity: Entity) -> Log:
    return kind_of(entity).log(snapshot, entity)
