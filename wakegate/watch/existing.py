"""The rows that count as added when a routine begins to follow a watch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from wakegate.store.changes import Change
from wakegate.store.watches import Watch
from wakegate.watch.found import Found, add_samples
from wakegate.watch.look import Look
from wakegate.watch.matching import MANY, Match, attempt, batches, matches, rows_sql, time_for
from wakegate.watch.sources.table import ALIAS

_UNLIKE_ANY_HASH = "*"
_ROWS = 20_000


def existing(look: Look, wanted: Sequence[tuple[Watch, datetime | None]]) -> dict[int, Found]:
    """By place in `wanted`: all the rows of a watch, or those whose updated-at is later than a moment."""
    entity, column = look.entity, look.entity.updated_at

    def later_than(moment: datetime) -> str:
        return entity.dialect.later_than(column, moment.astimezone(UTC)) if column else "1 = 0"

    def read(batch: Sequence[Match], seconds: float) -> Iterator[tuple[int, Found]]:
        found, seconds = [Found(look.max_rows) for _ in batch], seconds + time_for(batch[0].watch.total)
        for number, key in look.snapshot.stream(rows_sql(entity, batch, entity.key_sql), seconds):
            found[number].add(Change(key, None, _UNLIKE_ANY_HASH))
        add_samples(look, batch, found, seconds)
        return ((places[match], rows) for match, rows in zip(batch, found, strict=True) if rows)

    moments = [since for _, since in wanted if since]
    any_later = column is not None
    if any_later and len(moments) >= MANY and not entity.role:
        query = f"SELECT 1 FROM {entity.sql} {ALIAS} WHERE {later_than(min(moments))} LIMIT 1"
        any_later = bool(look.snapshot.rows(query))
    places = {
        replace(match, also=later_than(since) if since else ""): place
        for place, (watch, since) in enumerate(wanted)
        if watch.total and (any_later or not since)
        for match in matches(look, [watch])
    }
    sized = batches(places, share=lambda match: match.watch.total / _ROWS / (10 if match.also else 1))
    return dict(attempt(look, sized, read))
