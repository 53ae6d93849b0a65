"""Fetching an entity: once for all routines and replicas, and all of it or nothing.

A kind that is fetched is a module of `sources` with its name, and a function `fetch(Fetch)`. That returns
every row, or None for "unchanged", or raises SourceError.
"""

import json
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from importlib import import_module
from itertools import chain
from typing import Any

import prometheus_client
import structlog
from pydantic import SecretStr

from wakegate.changes.source import SourceError
from wakegate.changes.spool import Spool, SpoolFile
from wakegate.model.errors import Invalid
from wakegate.settings.extras import require
from wakegate.settings.secrets import hidden, masked
from wakegate.settings.sources import FetchedSettings
from wakegate.sources.sql.catalog import Catalog
from wakegate.sources.stored.rows import Encoder, Kept, Row, short_digest
from wakegate.store import entities
from wakegate.store.database import STORE_DOWN, Store, Tx
from wakegate.store.dialect import storable
from wakegate.store.entities import EntityRow, EntityState

log = structlog.get_logger()

MAX_ROWS = 250_000
MAX_ANSWER_BYTES = 50 * 2**20
"""Of one response or output."""
MAX_CHARS = 256 * 2**20
"""Of all the rows."""

FETCHES = prometheus_client.Counter("wakegate_fetches_total", "Fetches of entities.", ["result"])
for _result in ("changed", "unchanged", "error"):
    FETCHES.labels(_result)


@dataclass
class Fetch[S: FetchedSettings]:
    settings: S
    memo: dict[str, Any]
    """Plain JSON for the kind's own notes. It is saved with the rows, and emptied by new settings."""
    catalog: Catalog
    began: float = field(default_factory=time.monotonic)
    columns: list[str] = field(default_factory=list)
    """For a kind that knows them without any row."""
    may_skip_rows: bool = False
    """Rows may have moved between its pages, so one is gone only if a second fetch lacks it too."""

    def require_time(self) -> float:
        """Returns the seconds that are left."""
        if (left := self.began + self.settings.timeout_seconds - time.monotonic()) <= 0:
            raise too_slow(self.settings)
        return left


class RetryLater(SourceError):
    def __init__(self, cause: str, seconds: float) -> None:
        super().__init__(cause)
        self.seconds = seconds


def too_slow(settings: FetchedSettings) -> SourceError:
    return SourceError(f"the fetch took more than {settings.timeout_seconds:g} s (timeout_seconds)")


def too_large(what: str) -> SourceError:
    return SourceError(f"{what} is larger than the limit of {MAX_ANSWER_BYTES // 2**20} MiB")


@dataclass
class _Rows:
    """What a fetch gave, against what the store has."""

    known: dict[str, tuple[int, bool]]
    encoder: Encoder
    listed: set[str] = field(default_factory=set)
    changed: Spool[EntityRow] = field(default_factory=lambda: Spool(SpoolFile()))
    has_changed: bool = False

    def take(self, rows: Iterable[Row | Kept], fetch: Fetch[Any]) -> None:
        """A row that an earlier pass gave stays as that gave it."""
        seen, chars = dict[str, int](), 0
        for key, digest, data in map(self.encoder.encode, rows):
            if seen.setdefault(key, digest) != digest and not fetch.may_skip_rows:
                raise SourceError(
                    "two rows that differ have the same key", mend="set `key` to unique columns"
                )
            chars += len(data or "")
            if len(seen) > MAX_ROWS or chars > MAX_CHARS:
                raise SourceError(
                    f"it has more than the limit of {MAX_ROWS:,} rows or {MAX_CHARS // 2**20} MiB"
                )
            if key not in self.listed and data and digest != self.known.get(key, (0,))[0]:
                self.changed.append(EntityRow(key, digest, data), 200 + len(data))
                self.has_changed = True
            self.listed.add(key)
        for name in fetch.columns:
            self.encoder.columns.setdefault(name, "")

    @property
    def gone(self) -> list[str]:
        return [key for key, (_, was_listed) in self.known.items() if was_listed and key not in self.listed]


class Fetcher:
    """For one entity. Any thread may call it."""

    def __init__(self, name: str, settings: FetchedSettings, catalog: Catalog, store: Store) -> None:
        self._name, self._settings, self._catalog, self._store = name.casefold(), settings, catalog, store
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        # So little of the secrets' digest that no guess can be checked against it.
        of_secrets = short_digest(" ".join(_revealed(settings)))[:4]
        self._definition = short_digest(settings.model_dump_json(exclude={"exposure"})) + of_secrets

    def refresh(self) -> EntityState:
        """Fetch if it is time, or wait for the replica that does. Raises the last fetch's SourceError."""
        with self._lock:
            while True:
                with self._store.read() as tx:
                    state = entities.state(tx, self._name)
                # A time in the future was written while the clock was ahead.
                is_sound = bool(state.tried_at and state.tried_at < tx.now + timedelta(minutes=1))
                if is_sound and state.leased_until and state.leased_until > tx.now:
                    time.sleep(0.05)
                elif (
                    is_sound
                    and state.definition == self._definition
                    and tx.now < (state.next_fetch_at or tx.now)
                ):
                    break
                elif fetched := self._fetch(state):
                    state = fetched
                    break
        if state.error:
            raise SourceError(state.error)
        return state

    def _fetch(self, seen: EntityState) -> EntityState | None:
        """None if another replica came first, or took over."""
        settings, name, lease = self._settings, self._name, uuid.uuid4().hex
        with self._store.begin() as tx:
            memo = entities.claim(
                tx, name, seen, self._definition, lease, self._catalog.settings.lease_seconds
            )
        if memo is None:
            return None
        server = tx.server
        # A little early, so that a cron with the same period finds it due at every tick.
        next_at = tx.now + timedelta(seconds=settings.poll_seconds - min(1, settings.poll_seconds / 50))
        ending = {"definition": self._definition, "next_fetch_at": next_at}
        try:
            rows = self._in_time(partial(self._read, memo), lease)
        except SourceError as error:
            FETCHES.labels("error").inc()
            cause = storable(hidden(str(error), settings.secrets()))
            with self._store.begin() as tx:
                if isinstance(error, RetryLater):
                    ending["next_fetch_at"] = max(next_at, tx.now + timedelta(seconds=error.seconds))
                stale = {} if seen.definition == self._definition else {"memo": None}
                is_mine = entities.release(tx, name, lease, error=cause, **ending, **stale)
                return entities.state(tx, name) if is_mine else None
        with self._store.begin() as tx:
            if tx.server != server:
                # The stored rows that it was compared with may have been lost in a failover.
                entities.release(tx, name, lease)
                return None
            if not entities.release(
                tx, name, lease, error=None, fetched_at=tx.now, memo=json.dumps(memo), **ending
            ):
                return None
            has_changed = rows and self._save(tx, rows, seen)
            FETCHES.labels("changed" if has_changed else "unchanged").inc()
            return entities.state(tx, name)

    def _in_time(self, work: Callable[[], _Rows | None], lease: str) -> _Rows | None:
        """In a thread of its own, since not every wait has a timeout. Meanwhile this one renews the lease."""
        if self._thread and self._thread.is_alive():
            raise SourceError("an earlier fetch ran out of time, and has not yet ended")
        result, seconds = Future[_Rows | None](), self._catalog.settings.lease_seconds

        def run() -> None:
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

        self._thread = threading.Thread(target=run, name="fetch", daemon=True)
        self._thread.start()
        deadline = time.monotonic() + self._settings.timeout_seconds + 1
        while time.monotonic() < deadline:
            self._thread.join(min(seconds / 3, deadline - time.monotonic()))
            if result.done():
                self._thread.join()
                return result.result()
            with self._store.begin() as tx:
                entities.renew(tx, self._name, lease, seconds)
        raise too_slow(self._settings)

    def _read(self, memo: dict[str, Any]) -> _Rows | None:
        settings = self._settings
        fetch = Fetch(settings, memo, self._catalog)
        try:
            require(settings.extra, f'kind = "{settings.kind}"')
            kind = import_module(f"wakegate.sources.{settings.kind}")
            if (given := kind.fetch(fetch)) is None:
                return None
            with self._store.read() as tx:
                rows = _Rows(entities.digests(tx, self._name), Encoder(settings))
            rows.take(given, fetch)
            if fetch.may_skip_rows and settings.removals and rows.gone:
                rows.take(kind.fetch(fetch) or (), fetch)
            return rows
        except Invalid as error:
            raise SourceError(str(error)) from None
        except (SourceError, *STORE_DOWN):
            raise
        except Exception as error:
            log.error(
                "fetch_crashed",
                entity=self._name,
                exception=masked(traceback.format_exc(), settings.secrets()),
            )
            raise SourceError(
                f"wakegate failed in this fetch ({type(error).__name__}); see its log"
            ) from None

    def _save(self, tx: Tx, rows: _Rows, seen: EntityState) -> bool:
        name, columns, gone = self._name, rows.encoder.columns, rows.gone
        if self._settings.removals:
            gone = [key for key in rows.known if key not in rows.listed]
        else:
            entities.mark_listed(tx, name, gone, False)
            gone = []
        entities.mark_listed(
            tx, name, [key for key in rows.listed if not rows.known.get(key, (0, True))[1]], True
        )
        if rows.has_changed or gone or columns.keys() - json.loads(seen.columns).keys():
            written = chain(rows.changed, map(EntityRow, gone))
            after = seen.fetched_at if seen.definition == self._definition else None
            entities.write(tx, name, written, columns, is_listed=True, changed_after=after)
        return bool(rows.has_changed or gone)


def _revealed(settings: FetchedSettings) -> Iterator[str]:
    for _, value in settings:
        for each in value.values() if isinstance(value, dict) else [value]:
            if isinstance(each, SecretStr):
                yield each.get_secret_value()
