"""SQLite files, the store's own among them.

With a rollback journal no write can commit while anyone reads. There, short reads take turns on the file,
and long ones work on a private copy.
"""

import marshal
import math
import os
import re
import sqlite3
import tempfile
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from wakegate.changes.entity import MAX_TEXT, Column, ColumnKind
from wakegate.changes.source import Reason, SourceError
from wakegate.model.errors import Invalid
from wakegate.sources.sql.dialect import LOCK_SECONDS, Dialect, ReadTransaction, Rows, Table
from wakegate.sources.sql.vocabulary import (
    FUNCTIONS,
    KEYWORDS,
    OPERATORS,
    SqlServer,
    Vocabulary,
    word_set,
)

BEGIN = "PRAGMA query_only = ON; BEGIN; SELECT 1 FROM sqlite_master LIMIT 1"

_COMPARE_SECONDS, _TURN_SECONDS = 0.5, 10
_ATTEMPTS, _COPIES_KEPT = 4, 2
_CHUNK, _BLOCK, _MOST_PATCHED = 8 << 20, 64 << 10, 64 << 20

Stamp = tuple[bytes, int, int]
"""The header, which counts the commits, the size and the time of the last write."""


class Copy:
    def __init__(self, connect: Callable[[str], sqlite3.Connection]) -> None:
        self.descriptor, name = tempfile.mkstemp(prefix="wakegate-")
        weakref.finalize(self, os.close, self.descriptor)
        try:
            self.connection = connect(f"{Path(name).as_uri()}?mode=ro&nolock=1")
        finally:
            # Without a name, the application's data cannot outlive this process.
            os.unlink(name)
        weakref.finalize(self, self.connection.close)
        self.stamp: Stamp | None = None

    def patch(self, blocks: Iterator[tuple[int, bytes]]) -> None:
        for offset, block in blocks:
            if os.pwrite(self.descriptor, block, offset) < len(block):
                raise OSError("the disk is full")


class File:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._turn = threading.Lock()
        self._rests_until = 0.0
        self._descriptor: int | None = None
        self._copying = threading.Lock()

    @contextmanager
    def locked(self, connection: sqlite3.Connection, patience: float) -> Iterator[None]:
        """Inside, the connection has the read lock."""
        # A process has one lock on a file, so reads that overlapped would never let a writer in.
        if not self._turn.acquire(timeout=_TURN_SECONDS):
            raise SourceError("database is locked", reason="locked")
        try:
            time.sleep(max(0, self._rests_until - time.monotonic()))
            _begin(connection, patience)
            began = time.monotonic()
            try:
                yield
            finally:
                # Writers that queued up get as long as they were kept waiting.
                self._rests_until = time.monotonic() + min(time.monotonic() - began, _COMPARE_SECONDS)
                connection.rollback()
        finally:
            self._turn.release()

    def refresh(self, copy: Copy, connection: sqlite3.Connection, patience: float) -> None:
        """Make the copy what the file was at one moment during this call.

        SQLite's own backup starts again after each write, or else keeps the lock throughout. Here the bulk is
        copied with no lock, and the lock is kept only to find what was written meanwhile.
        """
        with self._copying:
            with self.locked(connection, patience):
                stamp = self.stamp()
            if stamp == copy.stamp:
                return
            copy.stamp = None
            for _ in range(_ATTEMPTS):
                copy.patch(self._differences(copy, stamp[1]))
                with self.locked(connection, patience):
                    before, stamp = stamp, self.stamp()
                    blocks = [] if stamp == before else self._few_differences(copy, stamp[1])
                if blocks is not None:
                    copy.patch(iter(blocks))
                    os.ftruncate(copy.descriptor, stamp[1])
                    copy.stamp = stamp
                    return
        raise SourceError(
            "the file is too large and too busy to be read without holding up its writers; "
            "have the application set `PRAGMA journal_mode = WAL`"
        )

    def stamp(self) -> Stamp:
        """Call it with the lock."""
        # Closing any descriptor of a file drops all of this process's locks on it, so this one stays open.
        try:
            if self._descriptor is None or not os.path.samestat(
                os.fstat(self._descriptor), self._path.stat()
            ):
                replaced, self._descriptor = self._descriptor, os.open(self._path, os.O_RDONLY)
                if replaced is not None:
                    os.close(replaced)
        except OSError as error:
            raise SourceError(f"unable to open database file: {error.strerror}") from None
        status = os.fstat(self._descriptor)
        return os.pread(self._descriptor, 100, 0), status.st_size, status.st_mtime_ns

    def _few_differences(self, copy: Copy, size: int) -> list[tuple[int, bytes]] | None:
        blocks = []
        try:
            for each in self._differences(copy, size, time.monotonic() + _COMPARE_SECONDS):
                blocks.append(each)
                if len(blocks) * _BLOCK > _MOST_PATCHED:
                    return None
        except TimeoutError:
            return None
        return blocks

    def _differences(self, copy: Copy, size: int, deadline: float = math.inf) -> Iterator[tuple[int, bytes]]:
        assert self._descriptor is not None
        theirs, ours = memoryview(bytearray(min(size, _CHUNK))), bytearray(min(size, _CHUNK))
        for start in range(0, size, _CHUNK):
            if time.monotonic() > deadline:
                raise TimeoutError
            length = os.preadv(self._descriptor, [theirs], start)
            copied = os.preadv(copy.descriptor, [ours], start)
            for offset in range(0, length, _BLOCK):
                block = theirs[offset : min(offset + _BLOCK, length)]
                if not ours.startswith(block, offset, copied):
                    yield start + offset, bytes(block)


@cache
def file_at(path: Path) -> File:
    """One for the whole process, as its locks are."""
    return File(path)


class Copies:
    """Each is used by one snapshot at a time, and kept so that the next need write only what has changed."""

    def __init__(self, connect: Callable[[str], sqlite3.Connection]) -> None:
        self._connect = connect
        self._idle: list[Copy] = []
        self._lock = threading.Lock()

    @contextmanager
    def of(self, file: File, connection: sqlite3.Connection, patience: float) -> Iterator[Copy]:
        with self._lock:
            copy = self._idle.pop() if self._idle else None
        with ExitStack() as stack:
            try:
                copy = copy or Copy(self._connect)
                stack.callback(self._keep, copy)
                file.refresh(copy, connection, patience)
            except OSError as error:
                raise SourceError(
                    f"the file could not be copied for a long scan: {error.strerror or error}; "
                    "point TMPDIR at a folder with room for it"
                ) from None
            copy.connection.execute("PRAGMA shrink_memory")
            yield copy

    def clear(self) -> None:
        with self._lock:
            self._idle.clear()

    def _keep(self, copy: Copy) -> None:
        copy.connection.set_progress_handler(None, 0)
        copy.connection.rollback()
        with self._lock:
            self._idle = [*self._idle, copy][-_COPIES_KEPT:]


def _begin(connection: sqlite3.Connection, patience: float) -> None:
    """SQLite's own waiting backs off, and so can miss every gap between steady writes."""
    deadline = time.monotonic() + patience
    connection.executescript("PRAGMA busy_timeout = 0")
    while True:
        try:
            connection.executescript(BEGIN)
            return
        except sqlite3.OperationalError as error:
            connection.rollback()
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.001)


_MAX_ARGUMENTS = 100
_LITERAL = re.compile(
    r"[-+]?(?:[\d.]+(?:e[-+]?\d+)?|0x[\da-f]+)|x?'(?:[^']|'')*'|true|false|null", re.IGNORECASE
)
_SHORT_SECONDS = 0.25
"""How long a snapshot may keep a file with a rollback journal locked."""
_REMEMBERED_SECONDS = 60
_TOO_LONG = "the scan gave way to the application's writes"


_VOCABULARY = Vocabulary(
    title="SQLite",
    quote='"',
    keywords=word_set(KEYWORDS + "GLOB ISNULL NOTNULL"),
    operators=word_set(OPERATORS + "== ||"),
    functions=word_set(
        FUNCTIONS
        + """IFNULL IIF INSTR TYPEOF UNICODE HEX DATE TIME DATETIME JULIANDAY UNIXEPOCH STRFTIME
        JSON_EXTRACT JSON_TYPE JSON_VALID JSON_ARRAY_LENGTH"""
    ),
    clocks=frozenset(),
    # No DATE: SQLite takes any unknown type for a number, so the cast would give the year.
    types=word_set("TEXT VARCHAR NVARCHAR CHAR INT INTEGER BIGINT REAL FLOAT DOUBLE NUMERIC DECIMAL BLOB"),
    typed_literals=frozenset(),
    units=frozenset(),
    an_hour_ago="datetime(created_at) < datetime('now', '-1 hour')",
    joined="a || b",
    # No months: SQLite takes 31 January and one month to 3 March.
    sql_server=SqlServer(
        part="CAST(STRFTIME('{code}', {time}, 'auto') AS INT)",
        seconds="UNIXEPOCH({}, 'auto') + 62135078400",
        add_seconds="DATETIME({time}, 'auto', (CAST({count} AS INT) * {size}) || ' seconds')",
        comparable="DATETIME({}, 'auto')",
    ),
    times_default_to_now=word_set("DATE TIME DATETIME JULIANDAY UNIXEPOCH STRFTIME"),
)


class Sqlite(Dialect):
    name = "sqlite"
    vocabulary = _VOCABULARY
    can_capture = True

    def engine(self, url: sa.URL, pool_size: int) -> sa.Engine:
        if url.host or url.database in (None, "", ":memory:"):
            raise Invalid("a SQLite source is a file: sqlite:///relative.db or sqlite:////absolute/path.db")
        self._path = Path(url.database or "").absolute()
        self._copies = Copies(open_connection)
        self._is_wal = False
        self._long_until: dict[Table | None, float] = {}
        # "rw" creates no file where one is missing, and still opens one that is write-protected.
        address = self._path.as_uri() + "?mode=rw"
        # A pooled connection would go on reading a file that has since been replaced.
        return sa.create_engine("sqlite://", creator=lambda: open_connection(address), poolclass=sa.NullPool)

    def close(self) -> None:
        self._copies.clear()

    def write_hint(self, connection: Any, table: Table, least_bytes: int) -> object:
        # `data_version` would need a connection that stays open, and so would miss a file that is replaced.
        with suppress(OSError):
            path = self._path.resolve()
            log = path.with_name(f"{path.name}-wal")
            # A reader makes an empty log, which is no write.
            files = [stat for each in (path, log) if each.exists() and (stat := each.stat()).st_size]
            if not table.is_view and sum(each.st_size for each in files) >= least_bytes:
                return [(each.st_ino, each.st_size, each.st_mtime_ns) for each in files]
        return None

    @contextmanager
    def open(self, connection: Any, role: str | None, table: Table | None) -> Iterator[ReadTransaction]:
        if self._is_wal:
            connection.executescript(BEGIN)
            if self._has_wal(connection):
                yield ReadTransaction(connection)
                return
            connection.rollback()
        with ExitStack() as stack:
            yield self._sharing(stack, connection, table)

    def _has_wal(self, connection: Any) -> bool:
        is_wal = self._is_wal = bool(connection.execute("PRAGMA journal_mode").fetchall() == [("wal",)])
        return is_wal

    def _sharing(self, stack: ExitStack, connection: Any, table: Table | None) -> ReadTransaction:
        """Read the file itself for a moment, and a copy of it where that is not enough."""
        file, lock = file_at(self._path.resolve()), stack.enter_context(ExitStack())

        def note_if_long(since: float) -> None:
            if time.monotonic() - since >= _SHORT_SECONDS / 2:
                self._long_until[table] = time.monotonic() + _REMEMBERED_SECONDS

        def copied() -> tuple[ReadTransaction, Stamp | None]:
            copy = stack.enter_context(self._copies.of(file, connection, LOCK_SECONDS))
            copy.connection.executescript(BEGIN)
            stack.callback(note_if_long, time.monotonic())
            return ReadTransaction(copy.connection), copy.stamp

        def resume() -> ReadTransaction | None:
            timer.join()
            note_if_long(transaction.since)
            connection.set_progress_handler(None, 0)
            other, now = copied()
            return other if now == stamp else None

        lock.enter_context(file.locked(connection, LOCK_SECONDS))
        if self._has_wal(connection):
            lock.close()
            connection.executescript(f"PRAGMA busy_timeout = {LOCK_SECONDS * 1000}; {BEGIN}")
            return ReadTransaction(connection)
        if self._long_until.get(table, 0) > time.monotonic():
            lock.close()
            return copied()[0]
        stamp, transaction = file.stamp(), ReadTransaction(connection, release=lock.close)
        transaction.resume = resume
        timer = threading.Timer(_SHORT_SECONDS, transaction.give_way, (_TOO_LONG, connection.interrupt))
        timer.start()
        stack.callback(timer.cancel)
        stack.callback(transaction.close)
        return transaction

    def limit(self, connection: Any, seconds: float) -> float | None:
        deadline = time.monotonic() + seconds
        connection.set_progress_handler(lambda: time.monotonic() > deadline, 100_000)
        return None

    def recover(self, connection: Any, error: Exception) -> bool:
        return bool(connection.in_transaction)

    def explain(self, error: Exception, *, discreet: bool) -> str:
        return "the statement ran past its timeout" if str(error) == "interrupted" else str(error)

    def reason(self, error: Exception) -> Reason:
        name = getattr(error, "sqlite_errorname", "")
        return (
            "locked"
            if name.startswith("SQLITE_BUSY")
            else "denied"
            if name.startswith("SQLITE_READONLY")
            else None
        )

    def names(self, rows: Rows) -> list[tuple[str, str, bool]]:
        wanted = "type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
        return rows(f"SELECT 'main', name, true FROM sqlite_master WHERE {wanted}")

    def describe(self, rows: Rows, schema: str, name: str) -> Table | None:
        kinds = rows(
            f"SELECT type FROM sqlite_master WHERE name = {self.literal(name)} AND type <> 'trigger'"
        )
        if not kinds:
            return None
        found = rows(f"SELECT name, type, pk FROM pragma_table_xinfo({self.literal(name)}) WHERE hidden <> 1")
        columns = tuple(Column(each[0], each[1], _kind(each[1].upper()), holds_times=True) for each in found)
        key = tuple(each[0] for each in sorted(found, key=lambda each: each[2]) if each[2])
        return Table(schema, name, columns, key, is_view=kinds[0][0] == "view")

    def key(self, columns: Sequence[Column]) -> str:
        # JSON holds no bytes, and older versions write an infinity that is no JSON.
        values = (
            f"CASE WHEN typeof({each}) = 'blob' THEN '\\x' || lower(hex({each})) "
            f"WHEN typeof({each}) = 'real' AND abs({each}) = 9e999 THEN CAST({each} AS text) ELSE {each} END"
            for each in map(self.column, columns)
        )
        return f"{'json_array' if len(columns) > 1 else 'json_quote'}({', '.join(values)})"

    def hash(self, columns: Sequence[Column]) -> str:
        # As bytes, since text that is not UTF-8 cannot be passed to a function.
        values = [f"iif(typeof({c}) = 'text', CAST({c} AS blob), {c})" for c in map(self.column, columns)]
        while len(values) > _MAX_ARGUMENTS:
            values[:_MAX_ARGUMENTS] = [f"wakegate_hash({', '.join(values[:_MAX_ARGUMENTS])})"]
        return f"wakegate_hash({', '.join(values)})"

    def spread(self, key: str) -> str:
        return f"wakegate_crc(CAST({key} AS blob))"

    def members(self, row_hash: str, key: str) -> str:
        return f"group_concat({row_hash} || ' ' || {key}, char(10))"

    def value(self, sql: str, column: Column) -> str:
        return f"iif(length({sql}) > {MAX_TEXT}, substr({sql}, 1, {MAX_TEXT + 1}), {sql})"

    def is_filled(self, rows: Rows, table: Table, column: Column) -> str:
        columns = f"pragma_table_xinfo({self.literal(table.name)})"
        [(default,)] = rows(f"SELECT dflt_value FROM {columns} WHERE name = {self.literal(column.name)}")
        given = default if _LITERAL.fullmatch(default or "") else "NULL"
        # A default that is a name is text, and in a query it would be a column.
        if given != default and (name := re.fullmatch(r'(\w+)|"([^"]*)"', default or "")):
            given = self.literal(name[1] or name[2])
        return f"{self.column(column)} COLLATE BINARY IS NOT {given}"

    def later_than(self, column: Column, moment: datetime) -> str:
        value, since_1970 = self.column(column), super().later_than(replace(column, kind="integer"), moment)
        as_days = f"julianday({value}) > julianday('{moment:%Y-%m-%d %H:%M:%S.%f}')"
        return f"iif(typeof({value}) = 'text' OR {value} < 1e7, {as_days}, {since_1970})"


def open_connection(address: str) -> sqlite3.Connection:
    connection = sqlite3.connect(
        address, timeout=LOCK_SECONDS, isolation_level=None, check_same_thread=False, uri=True
    )
    connection.text_factory = lambda data: data.decode(errors="backslashreplace")
    connection.create_function("wakegate_hash", -1, _hash, deterministic=True)
    connection.create_function("wakegate_crc", 1, zlib.crc32, deterministic=True)
    return connection


def _hash(*values: Any) -> int:
    # Version 2 of marshal depends on the values alone, and 48 bits leave sum() room before it overflows.
    return int.from_bytes(blake2b(marshal.dumps(values, 2), digest_size=6).digest(), signed=True)


def _kind(declared: str) -> ColumnKind:
    if "INT" in declared:
        return "integer"
    return "text" if any(word in declared for word in ("CHAR", "CLOB", "TEXT")) else "other"
