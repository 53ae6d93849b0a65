"""What wakegate needs of a kind of database. The defaults are standard SQL."""

import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from wakegate.changes.entity import MAX_TEXT, Column
from wakegate.changes.source import GaveWay, Reason
from wakegate.sources.sql.vocabulary import Vocabulary

ALIAS = "t"
"""What every statement, and every rendered filter, calls the watched table."""


_UPDATED_AT = (
    *("mjupdatedat", "updatedat", "modifiedat", "updatedon", "modifiedon", "lastmodified", "lastmodifiedat"),
    *("lastupdated", "lastupdatedat", "lastupdate", "modifieddate", "datemodified", "updated", "modified"),
)


@dataclass(frozen=True, slots=True)
class Table:
    schema: str
    name: str
    columns: tuple[Column, ...]
    """Those that the reader may select."""
    primary_key: tuple[str, ...] = ()
    is_view: bool = False
    has_row_versions: bool = False
    """Whether the database marks each written row, so that a probe need not read the values."""
    is_lockable: bool = False

    @property
    def updated_at(self) -> Column | None:
        """The column that has one of the usual names."""
        named = {re.sub("[^a-z]", "", each.name.lower()): each for each in self.columns if each.holds_times}
        return next((named[name] for name in _UPDATED_AT if name in named), None)


def split_name(text: str) -> tuple[str | None, str]:
    """The schema and the name in `tickets`, `public.tickets` or `"My Schema"."Open.Tickets"`."""
    parts = []
    for part in re.findall(r'"(?:[^"]|"")*"|`(?:[^`]|``)*`|[^.]+', text.strip()):
        parts.append(part[1:-1].replace(part[0] * 2, part[0]) if part[0] in '"`' else part)
    return (parts[0], ".".join(parts[1:])) if len(parts) > 1 else (None, "".join(parts))


_CANCEL_AGAIN_SECONDS = 0.1


class ReadTransaction:
    """The transaction of a snapshot, which another thread can end so that its locks are released."""

    def __init__(self, connection: Any, session: Any = None, release: Callable[[], None] | None = None):
        self.connection = connection
        self.session = session
        """What the server knows the connection by."""
        self.tables: tuple[Table, ...] = ()
        """Those that it is known to have locked."""
        self.since = time.monotonic()
        self.cause: str | None = None
        """Why it gave way."""
        self.resume: Callable[[], ReadTransaction | None] = lambda: None
        """After giving way: another transaction on the very same data, where there can be one."""
        self._release = release or connection.rollback
        self._changed = threading.Condition()
        self._is_running = self._is_over = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around each use of the connection. A result that may have been cut short is never let out."""
        with self._changed:
            if self.cause:
                raise GaveWay(self.cause)
            self._is_running = True
        try:
            yield
        except Exception:
            if not self.cause:
                raise
        finally:
            with self._changed:
                self._is_running = False
                self._changed.notify_all()
        if self.cause:
            raise GaveWay(self.cause)

    def give_way(self, cause: str, cancel: Callable[[], None]) -> None:
        with self._changed:
            if self.cause or self._is_over:
                return
            self.cause = cause
            # A cancellation that arrives before its statement is lost, so it is repeated.
            while self._is_running:
                with suppress(Exception):
                    cancel()
                self._changed.wait(_CANCEL_AGAIN_SECONDS)
            if not self._is_over:
                # If this fails the connection is lost, and its locks with it.
                with suppress(Exception):
                    self._release()

    def close(self) -> None:
        """From here on no other thread touches the connection."""
        with self._changed:
            self._is_over = True


LOCK_SECONDS = 2
QUERY_SECONDS = 30
ANSWER_SECONDS = 10
"""How long a server may be silent beyond the limit that it was given, before it counts as out of reach."""

Rows = Callable[[str], list[Any]]


class Dialect(ABC):
    """Connections are the driver's own, and statements take no parameters, so `%` and `:` are plain text."""

    name: str
    """As sqlglot knows it."""
    vocabulary: Vocabulary
    max_text = MAX_TEXT
    hashes_by_type = True
    """A row's hash may differ once a column has another type."""
    row_as_json: str | None = None
    """SQL for a whole row as JSON text, where the driver's own values would not do."""
    enforces_roles = False
    can_capture = False
    logs_json = False
    """Its capture log holds rows as JSON, and has NOTIFY and snapshots to tell what is new."""
    initial_limit: float | None = None
    """The bound on statements that `open` sets."""
    unmerged_hint = ""
    """After SELECT, it has the subquery `r` computed before its rows are sorted."""

    @abstractmethod
    def engine(self, url: sa.URL, pool_size: int) -> sa.Engine: ...

    @abstractmethod
    def open(
        self, connection: Any, role: str | None, table: Table | None
    ) -> AbstractContextManager[ReadTransaction]:
        """A read-only snapshot with its zone and formats pinned. It fails soon if `table` is locked."""

    def close(self) -> None:  # noqa: B027
        """Free what snapshots have left behind."""

    def locking(self, table: Table) -> str | None:
        """A statement that locks a table, where it takes `tables` to see who waits on a snapshot."""
        return None

    @abstractmethod
    def limit(self, connection: Any, seconds: float) -> float | None:
        """Bound the next statement. Return the bound if it also holds for those after it."""

    @abstractmethod
    def recover(self, connection: Any, error: Exception) -> bool:
        """Make the snapshot usable after an error. False where the source, not the statement, is at fault."""

    def is_outdated(self, error: Exception) -> bool:
        """Whether a migration has overtaken the snapshot, so that a new one would work."""
        return False

    def outside_role(self, rows: Rows, table: Table, role: str, sql: str) -> tuple[Any, ...] | None:
        """One row of a query over all of the table, and the rules by which the role sees a part of it.

        None unless all can be read, and the rules depend on nothing but a row and its owner.
        """
        return None

    def write_hint(self, connection: Any, table: Table, least_bytes: int) -> object:
        """A value that soon differs once the table is written. None if it is smaller, or there is none."""
        return None

    def space_for(self, rows: Rows, sql: str) -> float:
        """The bytes that the server expects to sort or hash for a query, where it tells."""
        return 0

    def act_for(self, connection: Any, user_id: str) -> None:
        raise NotImplementedError(f"{self.name} does not enforce roles")

    def stream(self, connection: Any, sql: str) -> Iterator[Any]:
        yield from connection.execute(sql)

    def explain(self, error: Exception, *, discreet: bool) -> str:
        """The cause of an error. A discreet one quotes no value."""
        return (str(error).strip() or type(error).__name__).splitlines()[0]

    def reason(self, error: Exception) -> Reason:
        """Of a driver's error, where capture acts on it."""
        return None

    @abstractmethod
    def names(self, rows: Rows) -> list[tuple[str, str, bool]]:
        """The schema and name of each table and view, and whether the name alone finds it."""

    @abstractmethod
    def describe(self, rows: Rows, schema: str, name: str) -> Table | None: ...

    def quote(self, name: str) -> str:
        return '"' + name.replace('"', '""') + '"'

    def literal(self, text: str) -> str:
        return "'" + text.replace("'", "''") + "'"

    def table(self, table: Table) -> str:
        return f"{self.quote(table.schema)}.{self.quote(table.name)}"

    def column(self, column: Column) -> str:
        return f"{ALIAS}.{self.quote(column.name)}"

    @abstractmethod
    def key(self, columns: Sequence[Column]) -> str:
        """One line of JSON: the column's value, or an array of several."""

    @abstractmethod
    def hash(self, columns: Sequence[Column]) -> str:
        """An integer that differs when any value does, and that can be summed over millions of rows."""

    @abstractmethod
    def spread(self, key: str) -> str:
        """A cheap integer that scatters the texts of keys evenly over buckets."""

    def row_version(self, table: Table, columns: Sequence[Column]) -> str:
        """Like `hash`, but it may also differ after a write that changed nothing."""
        return self.hash(columns)

    @abstractmethod
    def members(self, row_hash: str, key: str) -> str:
        """An aggregate: a line for each row, with its hash, a space and its key."""

    @abstractmethod
    def value(self, sql: str, column: Column) -> str:
        """An expression of this column's type, cut just past `MAX_TEXT`, as `decode` reads it."""

    def decode(self, value: Any, column: Column) -> Any:
        return value

    def row(self, columns: Sequence[Column]) -> str:
        """The select list that `decode_row` reads."""
        return ", ".join(self.value(self.column(each), each) for each in columns) or "NULL"

    def decode_row(self, values: Sequence[Any], columns: Sequence[Column]) -> dict[str, Any]:
        return {each.name: self.decode(value, each) for each, value in zip(columns, values, strict=False)}

    def later_than(self, column: Column, moment: datetime) -> str:
        value, seconds = self.column(column), moment.timestamp()
        if column.kind == "integer":
            # Seconds or milliseconds since 1970, which their sizes tell apart.
            return f"{value} > CASE WHEN {value} < 1e11 THEN {seconds} ELSE {seconds * 1000} END"
        return f"{value} > '{moment:%Y-%m-%d %H:%M:%S.%f}'"

    def written_by(self, horizon: int, others: Sequence[int], own: int) -> str:
        """With row versions: a transaction from `horizon` on, or one of `others`, may have written the row.

        `own` is known not to be among them.
        """
        return "1 = 0"

    @abstractmethod
    def is_filled(self, rows: Rows, table: Table, column: Column) -> str:
        """A condition: the column differs from what the rows got when it was added. It may hold for more."""

    def lookup(self, table: Table, column: Column, pairs: Sequence[tuple[int, str]]) -> str:
        """A query for the distinct numbers `n` and literals `v`, which compare as the column's values do."""
        listed = ", ".join(f"({number}, {literal})" for number, literal in pairs)
        typed = f"SELECT 0 AS n, {self.column(column)} AS v FROM {self.table(table)} {ALIAS} WHERE false"
        return f"{typed} UNION SELECT * FROM (VALUES {listed})"
