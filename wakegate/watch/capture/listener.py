"""Hears of writes to captured PostgreSQL tables. It only shortens the wait for the next poll.

NOTIFY makes all of a server's commits queue up, so writers send it only while they cannot get a shared
advisory lock, which a listener holds exclusively while it sleeps. When writes come fast, it lets go and
looks at the log instead. It gets the lock back only once every writer that kept silent has finished.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import structlog

from wakegate.routine.errors import Invalid
from wakegate.store.database import connect_options
from wakegate.watch.capture.glance import glance
from wakegate.watch.capture.naming import CHANNEL, bell, slug
from wakegate.watch.catalog import Catalog
from wakegate.watch.sources.source import Source

log = structlog.get_logger()

_BUSY_SECONDS = 0.005
"""Notifications that come closer together than this make it let go."""
_PAUSE_SECONDS, _SLEEP_SECONDS, _RECONNECT_SECONDS = 0.02, 0.5, 2


@dataclass(slots=True)
class _Bell:
    entity: str
    key: int
    is_held: bool = False
    heard_at: float = 0
    retry_at: float = 0
    seen: str | None = None


class Listener:
    def __init__(self, source: Source, entities: Sequence[str], callback: Callable[[str], None]) -> None:
        self._source, self._entities, self._callback = source, entities, callback
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="listener", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        import psycopg

        url, last_cause = self._source.url, None
        options = {**self._source.engine.dialect.create_connect_args(url)[1], **connect_options(url)}
        while not self._closed.is_set():
            try:
                # A connection of its own, since its lock and its LISTEN must end with it.
                with closing(psycopg.connect(autocommit=True, **options)) as connection:
                    if cause := hindrance(connection):
                        log.info("not_listening", entities=self._entities, cause=cause)
                        return
                    self._listen(connection)
            except psycopg.Error as error:
                cause = self._source.dialect.explain(error, discreet=False)
                if cause != last_cause and not self._closed.is_set():
                    log.warning("listening_interrupted", entities=self._entities, cause=cause)
                last_cause = cause
                self._closed.wait(_RECONNECT_SECONDS)

    def _listen(self, connection: Any) -> None:
        bells = {slug(name): _Bell(name, bell(slug(name))) for name in self._entities}
        connection.execute(f"SET statement_timeout = '10s'; SET idle_session_timeout = 0; LISTEN {CHANNEL}")
        while not self._closed.is_set():
            for each in bells.values():
                if not each.is_held and each.retry_at <= time.monotonic():
                    self._take(connection, each)
            waits = [each.retry_at - time.monotonic() for each in bells.values() if not each.is_held]
            heard = list(connection.notifies(timeout=max(0, min([_SLEEP_SECONDS, *waits])), stop_after=1))
            for name in {each.payload for each in heard} & bells.keys():
                self._answer(connection, bells[name], is_crowded=len(heard) > 1)

    def _answer(self, connection: Any, rung: _Bell, *, is_crowded: bool) -> None:
        now = time.monotonic()
        self._ring(rung)
        if rung.is_held and (is_crowded or now < rung.heard_at + _BUSY_SECONDS):
            letting_go = f"SELECT pg_current_snapshot()::text, pg_advisory_unlock({rung.key})"
            rung.seen = connection.execute(letting_go).fetchone()[0]
            rung.is_held, rung.retry_at = False, now + _PAUSE_SECONDS
        rung.heard_at = now

    def _take(self, connection: Any, free: _Bell) -> None:
        [(free.is_held, is_shared)] = connection.execute(
            f"SELECT pg_try_advisory_lock({free.key}), pg_try_advisory_xact_lock_shared({free.key})"
        )
        # While another replica holds the lock, we hear the same notifications as it does.
        free.retry_at = time.monotonic() + (_PAUSE_SECONDS if is_shared else _SLEEP_SECONDS)
        try:
            seen, entries = glance(connection, free.entity, free.seen)
        except self._source.driver_error:
            if connection.closed:
                raise
            return  # this entity's checks show what is wrong with its log
        if entries or free.seen is None:
            self._ring(free)
        free.seen = seen

    def _ring(self, rung: _Bell) -> None:
        if not self._closed.is_set():
            self._callback(rung.entity)


def listeners(catalog: Catalog, callback: Callable[[str], None]) -> list[Listener]:
    """Start one for each PostgreSQL source that has entities with `capture` and `notify`."""
    wanted = defaultdict(list)
    for name, entity in catalog.settings.entities.items():
        if entity.capture and entity.notify:
            with suppress(Invalid):  # it holds the entity's routines, which show the cause
                wanted[catalog.source(name)].append(name)
    return [
        Listener(each, names, callback) for each, names in wanted.items() if each.dialect.name == "postgres"
    ]


def hindrance(connection: Any) -> str | None:
    """Why this connection cannot listen."""
    [(process, is_replica)] = connection.execute("SELECT pg_backend_pid(), pg_is_in_recovery()")
    if is_replica:
        return "the source is a read replica"
    # A pooler makes up the process id, and would leave our lock on a connection that others go on to use.
    return "the source is behind a connection pooler" if process != connection.info.backend_pid else None
