"""The log of what scans found, and the net changes in a stretch of it."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from wakegate.store.database import Tx
from wakegate.store.dialect import NOW, TIME, batch, columns_of
from wakegate.store.tables import BOOLEAN, INTEGER, TEXT, table

watch_change = table(
    "watch_change",
    {
        INTEGER: "stream version diff_count",
        TEXT: "row_key old_hash new_hash sample diffs",
        BOOLEAN: "is_cut",
        TIME: "found_at",
    },
)
"""A stream is a watch's id, or minus a subscription's id for the rows that it alone began with."""
c = watch_change.c

Kind = Literal["added", "updated", "removed"]


class Change(NamedTuple):
    key: str
    """JSON text, as `Entity.key_sql` gives it."""
    before: str | None
    """Any text that is equal when the watched columns are. None: the row was not in the watch."""
    after: str | None
    sample: str | None = None
    """The row after the change, as JSON text."""
    is_cut: bool = False
    diffs: str | None = None
    """A JSON array of objects with `key`, `type`, `actor` and `changes`."""
    diff_count: int = 0
    """How many diffs there were, kept or not."""
