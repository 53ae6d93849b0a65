"""The log of what scans found, and the net changes in a range of it."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from datetime import datetime
from functools import cache, lru_cache
from itertools import groupby
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa
from pydantic_core import from_json, to_json

from wakegate.model.delta import Cursors, Doubt
from wakegate.store.database import Tx
from wakegate.store.dialect import NOW, TIME, Dialect, columns_of
from wakegate.store.tables import INTEGER, TEXT, table
from wakegate.store.watches import w, watch

watch_change = table(
    "watch_change",
    {
        INTEGER: "stream version diff_count",
        TEXT: "row_key old_hash new_hash sample diffs doubts",
        TIME: "found_at",
    },
)
"""A stream is a watch's id, or minus a subscription's id for the rows that it alone began with."""
c = watch_change.c

ChangeKind = Literal["added", "updated", "removed"]


class Change(NamedTuple):
    key: str
    """JSON text, as `Entity.key_sql` gives it."""
    before: str | None
    """Any text that is equal when the watched columns are. None: the row was not in the watch."""
    after: str | None
    sample: str | None = None
    """The row after the change, as JSON text."""
    doubts: tuple[Doubt, ...] = ()
    """Of this row, or of all that its scan found."""
    diffs: str | None = None
    """A JSON array of objects with `key`, `type`, `actor` and `changes`."""
    diff_count: int = 0
    """How many diffs there were, kept or not."""

    @property
    def size(self) -> int:
        return len(self.sample or "") + len(self.diffs or "")


class VersionRange(NamedTuple):
    """Part of a stream: the versions past `woken` are pending, and those past `checked` are unread too."""

    stream: int
    woken: int
    checked: int
    last: int


class Cursor(NamedTuple):
    """What a check read of one subscription."""

    subscription_id: int
    watch_id: int
    first: int
    woken: int
    checked: int
    last: int

    def ranges(self) -> Iterator[VersionRange]:
        if self.woken < self.first:
            yield VersionRange(-self.subscription_id, self.woken, self.checked, self.first)
        if self.last > max(self.woken, self.first):
            yield VersionRange(self.watch_id, max(self.woken, self.first), self.checked, self.last)


class Entry(NamedTuple):
    """A logged change, in the order in which it is folded."""

    reader: int
    length: int
    key: str
    is_unread: bool
    before: str | None
    after: str | None
    sample: str | None
    doubts: str | None
    diffs: str | None
    diff_count: int
    version: int = 0

    @classmethod
    def unsaved(cls, reader: int, change: Change) -> Entry:
        return cls(reader, len(change.key), change.key, True, *stored(change)[1:])


class NetChange(NamedTuple):
    key: str
    """JSON text. It is also the `after` of the next page."""
    kind: ChangeKind
    sample: str | None


class StartOver(NamedTuple):
    entity: str
    doubts: str
    watches: int
    latest: datetime


COLUMNS = ("row_key", "old_hash", "new_hash", "sample", "doubts", "diffs", "diff_count")
"""Those of a Change."""
_LOGGED = ("stream", "version", *COLUMNS)
_ROWS_AT_ONCE, _CHARS_AT_ONCE = 10_000, 4_000_000


def append(tx: Tx, found: Iterable[tuple[int, int, Change]]) -> None:
    """Log changes, each given with its stream and version."""
    chunk, chars = [], 0
    for stream, version, change in found:
        chunk.append((stream, version, *stored(change)))
        chars += change.size
        if len(chunk) == _ROWS_AT_ONCE or chars > _CHARS_AT_ONCE:
            tx.run(_append(tx.dialect), rows=chunk)
            chunk, chars = [], 0
    if chunk:
        tx.run(_append(tx.dialect), rows=chunk)


def stored(change: Change) -> tuple[Any, ...]:
    doubts = to_json([each.as_json() for each in change.doubts]).decode() if change.doubts else None
    return (*change[:4], doubts, *change[5:])


@lru_cache(maxsize=256)
def doubts_of(text: str) -> tuple[Doubt, ...]:
    return tuple(map(Doubt.from_json, from_json(text)))


@cache
def _append(dialect: Dialect) -> sa.Executable:
    given = dialect.batch(columns_of(watch_change, *_LOGGED))
    return sa.insert(watch_change).from_select((*_LOGGED, "found_at"), sa.select(given, NOW))


def entries(
    tx: Tx, readers: Mapping[int, Sequence[VersionRange]], after: str = "", *, only_unread_rows: bool = False
) -> Generator[Entry]:
    """The changes in each reader's ranges, by reader, key and age, in bounded memory.

    With `only_unread_rows`, a row's pending changes come only if it also has an unread one.
    """
    rows: list[tuple[int, ...]]
    rows = [(n, part, *each) for n, ranges in readers.items() for part, each in enumerate(ranges)]
    if only_unread_rows:
        # Each range with each of its reader's, since SQLite would pair them again for every change.
        rows = [(*row, e.stream, max(e.woken, e.checked), e.last) for row in rows for e in readers[row[0]]]
    if rows:
        with tx.run(_entries(tx.dialect, only_unread_rows), rows=rows, after=after) as found:
            yield from map(Entry._make, found)


@cache
def _entries(dialect: Dialect, only_unread_rows: bool) -> sa.Executable:
    names, unread = ("reader", "part", *VersionRange._fields), ("new_stream", "new_after", "new_last")
    given = dialect.batch(dict.fromkeys((*names, *unread) if only_unread_rows else names, INTEGER))
    g, after = given.c, sa.bindparam("after", type_=TEXT)
    if only_unread_rows:
        is_new = (c.stream == g.new_stream) & (c.version > g.new_after) & (c.version <= g.new_last)
        new_rows = sa.select(*(g[name] for name in names), c.row_key).join_from(given, watch_change, is_new)
        new = new_rows.distinct().cte("new").prefix_with("MATERIALIZED")
        g = new.c
        # Adding 0 keeps the planner from the index on versions, and so from reading all that is pending.
        inside = (c.stream == g.stream) & (c.version + 0 > g.woken) & (c.version + 0 <= g.last)
        joined = new.join(watch_change, inside & dialect.same_key(c.row_key, g.row_key))
    else:
        inside = (c.stream == g.stream) & (c.version > g.woken) & (c.version <= g.last)
        joined = given.join(watch_change, inside)
    # Shorter keys first puts whole numbers in their natural order.
    length, key = sa.func.length(c.row_key), c.row_key.collate(dialect.binary_collation)
    is_unread = c.version > g.checked
    return (
        sa.select(g.reader, length, c.row_key, is_unread, c.old_hash, c.new_hash)
        .add_columns(
            sa.case((is_unread, c.sample)), c.doubts, sa.case((is_unread, c.diffs)), c.diff_count, c.version
        )
        .select_from(joined)
        .where(sa.tuple_(length, key) > sa.tuple_(sa.func.length(after), after))
        .order_by(g.reader, length, key, g.part, c.version)
        .execution_options(yield_per=1000)
    )


def doubts_in(tx: Tx, ranges: Sequence[VersionRange]) -> Iterator[tuple[int, tuple[Doubt, ...]]]:
    """By version."""
    for each in ranges:
        inside = c.stream == each.stream, c.version > each.woken, c.version <= each.last
        found = tx.run(sa.select(c.version, c.doubts).where(*inside, c.doubts.is_not(None)).distinct())
        yield from ((version, doubts_of(text)) for version, text in found.all())


def net(first: Entry, last: Entry) -> ChangeKind | None:
    """What became of a row, from its first change to its last."""
    if first.before == last.after:
        return None
    return "added" if first.before is None else "removed" if last.after is None else "updated"


def net_changes(
    tx: Tx, cursors: Cursors, alias: str, after: str | None = None, *, pending: bool = False
) -> Generator[NetChange]:
    """All the rows that a check counted as changed in one watch, from the one after a key.

    With `pending`, all since the wake before, those that the gate skipped included.
    """
    positions = (Cursor(*each) for each in cursors.get(alias, ()))
    wanted = (e._replace(checked=e.woken) if pending else e._replace(woken=e.checked) for e in positions)
    unread = [part for each in wanted for part in each.ranges()]
    with closing(entries(tx, {0: unread}, after or "")) as found:
        for key, history in groupby(found, attrgetter("key")):
            row = list(history)
            if kind := net(row[0], row[-1]):
                yield NetChange(key, kind, row[-1].sample)


def latest(tx: Tx, stream: int, most: int) -> list[tuple[datetime, Entry]]:
    """The newest changes that the log still has of one stream, each with the time at which it was found."""
    select = sa.select(c.found_at, *(c[name] for name in COLUMNS)).where(c.stream == stream)
    found = tx.run(select.order_by(c.version.desc()).limit(most))
    return [(found_at, Entry(0, len(key), key, True, *rest)) for found_at, key, *rest in found]


def start_overs(tx: Tx, since: datetime) -> list[StartOver]:
    # Spelt as in the partial index.
    recent = sa.and_(sa.text("doubts LIKE '%startedOver%'"), c.found_at > since)
    counts = sa.select(w.entity, c.doubts, sa.func.count(c.stream.distinct()), sa.func.max(c.found_at))
    own = sa.literal_column("(SELECT watch_id FROM subscription WHERE id = -watch_change.stream)", INTEGER)
    counts = counts.join_from(watch_change, watch, w.id == sa.func.coalesce(own, c.stream)).where(recent)
    return list(map(StartOver._make, tx.run(counts.group_by(w.entity, c.doubts))))
