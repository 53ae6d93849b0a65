"""Many filters in one statement, and how to go on when one of them fails."""

import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from wakegate.routine.errors import Invalid
from wakegate.store.watches import Watch
from wakegate.watch.entity import Entity
from wakegate.watch.errors import QueryError, SourceError
from wakegate.watch.look import Look
from wakegate.watch.screen.anchors import Anchor
from wakegate.watch.screen.filter import Filter
from wakegate.watch.sources.dialect import QUERY_SECONDS
from wakegate.watch.sources.table import ALIAS, Column

T = TypeVar("T")

NUMBER = "wakegate_n"
"""The column of `rows_sql` that holds the place, in its batch, of the match that a row belongs to."""

MANY = 8
_JOINED, _UNITED, _SHARING = 2500, 16, 16
_BATCH_SECONDS, _PATIENCE_SECONDS = 5, 120


@dataclass(frozen=True, slots=True, eq=False)
class Match:
    """A watch whose filter and columns have passed the screen."""

    watch: Watch
    filter: Filter
    anchor: Anchor | None
    columns: tuple[Column, ...]
    user_id: str | None
    also: str = ""
    """A further condition."""


def matches(look: Look, watches: Iterable[Watch]) -> list[Match]:
    """Screen the watches. Those that are refused go to `look.fail`."""
    found, columns = [], {}
    for watch in watches:
        spec = watch.spec
        try:
            screened = look.filter(spec.filter)
            if spec.columns not in columns:
                columns[spec.columns] = look.entity.watched(spec.columns)
        except (Invalid, SourceError) as error:
            look.fail([watch], error)
        else:
            found.append(
                Match(watch, screened, _anchor(look.entity, screened), columns[spec.columns], spec.user_id)
            )
    return found


def _anchor(entity: Entity, screened: Filter) -> Anchor | None:
    """The best anchor whose literals mean the same in a list as they do beside the column."""
    best = screened.anchor
    for anchor in (best, *screened.anchors) if best else ():
        kind = entity.column(anchor.column).kind
        if kind == "integer" and all(each.isdecimal() and len(each) < 19 for each in anchor.literals):
            return anchor
        if kind == "text" and all(each.startswith("'") for each in anchor.literals):
            return anchor
    return None


def batches(
    given: Iterable[Match],
    alike: Callable[[Match], Hashable] = lambda _: None,
    share: Callable[[Match], float] = lambda _: 0,
) -> Iterator[list[Match]]:
    """Split into what one statement can hold: matches that are `alike`, and whose `share`s add up to 1."""
    given = list(given)
    uses = Counter((m.anchor.column, each) for m in given if m.anchor for each in m.anchor.literals)
    groups = defaultdict(list)
    for match in given:
        anchor = match.anchor
        # A join on a value that many filters share would multiply the table's rows.
        is_rare = anchor and all(uses[anchor.column, each] <= _SHARING for each in anchor.literals)
        column = anchor.column if anchor and is_rare else None
        groups[column, match.user_id, match.filter.tables, alike(match)].append(match)
    for (column, *_), group in groups.items():
        if column:
            group.sort(key=_rest)
        batch: list[Match] = []
        filled = 0.0
        for match in group:
            size = max(share(match), 1 / (_JOINED if column else _UNITED))
            if batch and filled + size > 1.0001:
                yield batch
                batch, filled = [], 0
            batch.append(match)
            filled += size
        yield batch


def rows_sql(entity: Entity, batch: Sequence[Match], select: str, where: str = "1 = 1") -> str:
    """A query for `NUMBER` and `select`, with a row for each match that each row of the table is in."""
    anchors = [match.anchor for match in batch if match.anchor]
    if len(batch) < MANY or len(anchors) < len(batch) or len({each.column for each in anchors}) > 1:
        return " UNION ALL ".join(
            f"SELECT {number} AS {NUMBER}, {select} FROM {entity.sql} {ALIAS} "
            f"WHERE ({match.filter.sql}) AND {match.also or '1 = 1'} AND {where}"
            for number, match in enumerate(batch)
        )
    # Planning thousands of queries costs far more than one join, which also needs no index.
    column = entity.column(anchors[0].column)
    pairs = [(number, literal) for number, anchor in enumerate(anchors) for literal in anchor.literals]
    rests = list(map(_rest, batch))
    runs = [(number, rest) for number, rest in enumerate(rests) if not number or rest != rests[number - 1]]
    return (
        f"SELECT wakegate_list.n AS {NUMBER}, {select} "
        f"FROM ({entity.dialect.lookup(entity.table, column, pairs)}) wakegate_list "
        f"JOIN {entity.sql} {ALIAS} ON {entity.dialect.column(column)} = wakegate_list.v "
        f"WHERE {_choose(runs)} AND {where}"
    )


def _rest(match: Match) -> str:
    rest = match.anchor.rest if match.anchor else match.filter.sql
    return f"({rest}) AND {match.also}" if match.also else rest


def _choose(runs: Sequence[tuple[int, str]]) -> str:
    """The condition of the run that a row's number falls in, found by halving."""
    if len(runs) == 1:
        return f"({runs[0][1]})"
    half = len(runs) // 2
    lower, upper = _choose(runs[:half]), _choose(runs[half:])
    return f"CASE WHEN wakegate_list.n < {runs[half][0]} THEN {lower} ELSE {upper} END"


def attempt(
    look: Look, given: Iterable[Sequence[Match]], work: Callable[[Sequence[Match], float], Iterable[T]]
) -> Iterator[T]:
    """Work through batches, splitting one that fails until the match at fault is alone, and fails alone."""
    waiting, wasted = list(given)[::-1], 0.0
    while waiting:
        batch, began = waiting.pop(), time.monotonic()
        look.snapshot.user_id = batch[0].user_id
        try:
            done = list(work(batch, QUERY_SECONDS if len(batch) == 1 else _BATCH_SECONDS))
        except QueryError as error:
            wasted += time.monotonic() - began
            if len(batch) == 1 or wasted > _PATIENCE_SECONDS:
                look.fail((match.watch for match in batch), error)
            else:
                size = -(-len(batch) // MANY)
                parts = [batch[start : start + size] for start in range(0, len(batch), size)]
                # In any order, so that the same sound filters are not left over each time patience ends.
                waiting += random.sample(parts, len(parts))
            if wasted > _PATIENCE_SECONDS:
                look.fail((match.watch for left in waiting for match in left), error)
                return
        except SourceError as error:
            # The entity's own table was free when the look began, so only a subquery's can be locked.
            if not batch[0].filter.tables:
                raise
            look.fail((match.watch for match in batch), error)
        else:
            yield from done


def time_for(rows: int) -> float:
    """Seconds, beyond a filter's own limit, in which to read this many rows."""
    return rows // 20_000
