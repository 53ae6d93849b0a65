"""Connections to the store, and its clock."""

import asyncio
import re
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Concatenate

import sqlalchemy as sa
from sqlalchemy.engine import URL, Connection
lazy from psycopg.types.string import TextLoader

from wakegate.model.errors import Invalid, Unavailable
from wakegate.store.dialect import DIALECTS, Dialect

SCHEMA = "wakegate"
THREADS = 6
PATIENCE_SECONDS = 5
STORE_ERRORS = sa.exc.DBAPIError
STORE_DOWN = (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.InternalError, sa.exc.TimeoutError)
"""What a store that is down, restarting or blocked raises."""

# Set for each transaction, since behind PgBouncer a session's settings do not last. The idle
# timeout frees the row locks of a replica that is suspended in the middle of a transaction.
_PREPARE = f"""
SELECT clock_timestamp(), pg_postmaster_start_time(),
       set_config('search_path', '{SCHEMA}', true), set_config('TimeZone', 'UTC', true),
       set_config('statement_timeout', %(statement)s, true), set_config('lock_timeout', %(lock)s, true),
       set_config('idle_in_transaction_session_timeout', %(idle)s, true),
       set_config('jit', 'off', true), set_config('random_page_cost', '1.1', true),
       set_config('wakegate.own', 'on', true)
"""


class Plans:
    """Planning takes most of a small statement's time, so direct connections prepare their statements.

    A plan that was made for a nearly empty table would be slow in a burst, and PostgreSQL replaces it only
    at the next ANALYZE. So after a large batch, every connection plans anew.
    """

    FEW_ROWS = 200

    def __init__(self) -> None:
        self._generation = object()

    def outdate(self) -> None:
        self._generation = object()

    def renew(self, conn: Connection) -> None:
        if conn.info.get("prepares") not in (None, self._generation):
            conn.info["prepares"] = self._generation
            conn.exec_driver_sql("DISCARD PLANS")


@dataclass(frozen=True, slots=True)
class Tx:
    """A transaction, and the time at its start by the clock that replicas share."""

    conn: Connection
    now: datetime
    dialect: Dialect
    plans: Plans | None = None
    server: object = None
    """Differs after a restart or a failover. That may have lost commits, so versions and ids can come a
    second time, and nothing that was read before it may be written after it."""

    def run(self, statement: sa.Executable, **values: Any) -> sa.CursorResult[*tuple[Any, ...]]:
        """Execute with named parameters, of which `now` is always one."""
        given = values.get("rows", values.get("ids"))
        if self.plans and isinstance(given, Sized) and len(given) > Plans.FEW_ROWS:
            self.plans.outdate()
        if self.plans:
            self.plans.renew(self.conn)
        return self.conn.execute(statement, {"now": self.now, **values})

    def try_turn(self, name: str) -> bool:
        """True for one transaction at a time, until it ends."""
        return self.dialect.try_turn(self.conn, f"wakegate {name}")


class Store:
    def __init__(self, url: str, *, idle_seconds: float = 30, pool_size: int = 15) -> None:
        self.url = database_url(url)
        if self.url.get_backend_name() not in DIALECTS:
            raise Invalid("database_url: the store is PostgreSQL or SQLite; other databases can be sources")
        self.dialect = DIALECTS[self.url.get_backend_name()]
        self.is_server = self.dialect.is_server
        with naming_bad_options():
            self.engine = _postgres(self.url, pool_size) if self.is_server else _sqlite(self.url)
        self._idle_seconds, self._plans = idle_seconds, Plans()
        self._threads = ThreadPoolExecutor(THREADS, "store")
        # SQLite has one writer, and its own waiting is by sleeping: a lock here hands over at once.
        self._writer: AbstractContextManager[Any] = nullcontext() if self.is_server else threading.RLock()

    @contextmanager
    def begin(self, *, seconds: float = 60) -> Iterator[Tx]:
        """A transaction that may write. `seconds` bounds each statement; 0 lifts every bound."""
        with self._writer, self.engine.begin() as conn:
            yield self._prepare(conn, "BEGIN IMMEDIATE", seconds)

    @contextmanager
    def read(self, *, seconds: float = 60) -> Iterator[Tx]:
        """A transaction that only reads, and so never waits for SQLite's writer."""
        with self.engine.begin() as conn:
            yield self._prepare(conn, "BEGIN", seconds)

    async def write[**P, T](
        self, work: Callable[Concatenate[Tx, P], T], *args: P.args, **named: P.kwargs
    ) -> T:
        """Run `work` in a transaction of its own, off the event loop."""
        return await self._in_thread(self.begin, lambda tx: work(tx, *args, **named))

    async def fetch[**P, T](
        self, work: Callable[Concatenate[Tx, P], T], *args: P.args, **named: P.kwargs
    ) -> T:
        """Like `write`, for work that only reads."""
        return await self._in_thread(self.read, lambda tx: work(tx, *args, **named))

    def patiently[T](self, attempt: Callable[[Tx], T | None]) -> T:
        """Repeat a transaction that returns None while a row that it needs is locked."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with self.begin() as tx:
                result = attempt(tx)
            if result is not None:
                return result
            time.sleep(0.05)
        raise Unavailable("the routine is locked by an open transaction; try again")

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self.engine.dispose()

    async def _in_thread[T](
        self, begin: Callable[[], AbstractContextManager[Tx]], work: Callable[[Tx], T]
    ) -> T:
        def transact() -> T:
            with begin() as tx:
                return work(tx)

        return await asyncio.get_running_loop().run_in_executor(self._threads, transact)

    def _prepare(self, conn: Connection, sqlite_begin: str, seconds: float) -> Tx:
        if not self.is_server:
            conn.exec_driver_sql(sqlite_begin)
            now = datetime.now(UTC)
            return Tx(conn, now.replace(microsecond=now.microsecond // 1000 * 1000), self.dialect)
        bounds = {"statement": seconds, "lock": seconds and 5, "idle": seconds and self._idle_seconds}
        found = conn.exec_driver_sql(_PREPARE, {name: str(int(each * 1000)) for name, each in bounds.items()})
        now, server, *_ = found.one()
        return Tx(conn, now.astimezone(UTC), self.dialect, self._plans, server)


def announce(tx: Tx) -> None:
    """Shorten the daemons' wait for what this transaction wrote. Nothing depends on it."""
    tx.dialect.announce(tx.conn)


@contextmanager
def acting_as(tx: Tx, actor: str) -> Iterator[None]:
    """Name who makes the edits inside, for `routine_revision`."""
    tx.dialect.name_actor(tx.conn, actor)
    yield
    tx.dialect.name_actor(tx.conn, None)


def database_url(text: str) -> URL:
    """A URL as users write it, with the driver that wakegate ships."""
    try:
        url = sa.make_url(text.strip())
    except sa.exc.ArgumentError, ValueError:
        raise Invalid("a database URL looks like postgresql://user@host/db or sqlite:///file.db") from None
    if "@" in (url.host or ""):
        # Or the rest of the password would be shown, as a host that cannot be found.
        raise Invalid("in a database URL, write an @ in the password as %40")
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    return url.set(drivername="sqlite") if url.get_backend_name() == "sqlite" else url


@contextmanager
def naming_bad_options() -> Iterator[None]:
    """Drivers refuse a URL's options with plain exceptions, whose text may hold the URL."""
    try:
        yield
    except Invalid:
        raise
    except (TypeError, ValueError, sa.exc.ArgumentError) as error:
        unknown = re.search(r"unexpected keyword argument ('[\w-]+')", str(error))
        cause = f"the option {unknown[1]}" if unknown else "a part or an option"
        raise Invalid(f"a database URL has {cause} that its driver does not take") from None


def is_outage(error: BaseException) -> bool:
    """Whether the same statement may work later. The driver files "too large" under the same exception."""
    state = getattr(getattr(error, "orig", None), "sqlstate", None) or ""
    return isinstance(error, STORE_DOWN) and not state.startswith("54")


def is_contention(error: BaseException) -> bool:
    """Whether it was another writer, or a connection that was lost, and no refusal."""
    cause = getattr(error, "orig", None)
    if isinstance(cause, sqlite3.Error):
        return cause.sqlite_errorname.startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))
    return (getattr(cause, "sqlstate", None) or "08")[:2] in ("08", "40", "55", "57")


def cause_of(error: BaseException) -> str:
    """The first line of a database's complaint, without the statement and its values."""
    lines = str(getattr(error, "orig", None) or error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def connect_options(url: URL) -> dict[str, Any]:
    """For psycopg: notice a dead server within seconds, and prepare nothing, for PgBouncer's sake."""
    defaults = {
        "connect_timeout": 5,
        "keepalives_idle": 10,
        "keepalives_interval": 5,
        "tcp_user_timeout": 20_000,
    }
    wanted = defaults | {"application_name": "wakegate", "client_encoding": "utf8"}
    return {key: value for key, value in wanted.items() if key not in url.query} | {"prepare_threshold": None}


def _postgres(url: URL, size: int) -> sa.Engine:
    engine = sa.create_engine(
        url,
        connect_args=connect_options(url),
        pool_size=(kept := min(size, THREADS + 2)),
        max_overflow=size - kept,
        pool_use_lifo=True,
        hide_parameters=True,
        isolation_level="READ COMMITTED",
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, record: Any) -> None:
        # A pooler gives a process id of its own, and may not keep prepared statements.
        [(process,)] = connection.execute("SELECT pg_backend_pid()")
        connection.commit()
        if process == connection.info.backend_pid:
            connection.prepare_threshold, connection.prepared_max, record.info["prepares"] = 2, 200, True
        for name in ("uuid", "jsonb"):
            connection.adapters.register_loader(name, TextLoader)

    return engine


def _sqlite(url: URL) -> sa.Engine:
    if url.database in (None, "", ":memory:"):
        raise Invalid("database_url: name a file, as in sqlite:///wakegate.db")
    options = {"timeout": 30, "isolation_level": None, "check_same_thread": False}
    engine = sa.create_engine(url, connect_args=options, max_overflow=32, hide_parameters=True)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        # SQLite stores any bytes as text, and one such row must not fail the batch that it is in.
        connection.text_factory = lambda data: data.decode(errors="replace")
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA foreign_keys = ON")

    return engine
