"""Reading the table itself: for a new watch, and where the log may not hold the whole story."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from wakegate.store.changes import Change
from wakegate.store.watches import Watch
from wakegate.watch.capture.log import Log, Position
from wakegate.watch.capture.tally import Shelf
from wakegate.watch.found import Found, add_samples
from wakegate.watch.look import Look
from wakegate.watch.matching import NUMBER, Match, attempt, batches, matches, rows_sql, time_for
from wakegate.watch.scanner import Outcome
from wakegate.watch.sources.table import ALIAS

_UNKNOWN, _PRESENT = "?", "*"
_ROWS_AT_ONCE = 20_000


def counted(look: Look, watches: Iterable[Watch], state: str) -> Iterator[Outcome]:
    """Each watch as it is now, with no changes."""
    entity, column = look.entity, look.entity.shown_updated_at

    def count(batch: Sequence[Match], seconds: float) -> Iterator[Outcome]:
        rows = rows_sql(entity, batch, entity.dialect.column(column) if column else "1 AS one")
        query = f"SELECT {NUMBER}, count(*), {look.newest_sql} FROM ({rows}) {ALIAS} GROUP BY {NUMBER}"
        found = {row[0]: row[1:] for row in look.snapshot.rows(query, seconds)}
        for number, match in enumerate(batch):
            total, newest = found.get(number, (0, None))
            yield Outcome(match.watch, state, total, look.newest(newest))

    return attempt(look, batches(matches(look, watches)), count)


def started_over(look: Look, actual: Iterable[Outcome]) -> Iterator[Outcome]:
    """Changes were lost. Any row may be among them, so every row counts as updated."""
    shelf = Shelf()
    for outcome, rows in _rows(look, {each.watch.id: (each, "") for each in actual}):
        tally = shelf.tally()
        for change in rows:
            tally.add(change._replace(before=_UNKNOWN))
        for change in _vanished(outcome.watch, outcome.watch.total - outcome.total):
            tally.add(change)
        yield replace(outcome, changes=tally)


def checked(look: Look, log: Log, claims: Sequence[tuple[Outcome, Position]]) -> Iterator[Outcome]:
    """Hold what the log says against a count, after a TRUNCATE or a change of partitions or of the schema."""
    claimed = {outcome.watch.id: (outcome, since) for outcome, since in claims}
    arrivals = {since: log.arrivals(since) for since in {since for _, since in claims}}
    settled, unsettled = [], {}
    for actual in counted(look, [outcome.watch for outcome, _ in claims], log.now.text):
        claim, since = claimed[actual.watch.id]
        in_new_partitions, some_went = arrivals[since]
        if in_new_partitions and (some_went or actual.total != claim.total):
            unsettled[actual.watch.id] = (actual, in_new_partitions)
        else:
            settled.append((actual, Found(0)))
    shelf, surplus = Shelf(), []
    for source in (settled, _rows(look, unsettled)):
        for actual, arrived in source:
            claim, tally = claimed[actual.watch.id][0], shelf.tally()
            logged = {change.key for change in claim.changes} if arrived else set()
            unlogged = [change for change in arrived if change.key not in logged]
            missing = claim.total + len(unlogged) - actual.total
            if missing < 0:
                surplus.append(actual)
                continue
            for changes in (claim.changes, unlogged, _vanished(actual.watch, missing)):
                for change in changes:
                    tally.add(change)
            yield replace(actual, changes=tally)
    yield from started_over(look, surplus)


def _vanished(watch: Watch, count: int) -> Iterator[Change]:
    """Rows that left without a trace. Their number is known, and their keys are not."""
    for number in range(count):
        yield Change(json.dumps({"unknown": f"{watch.version}-{number}"}), _UNKNOWN, None, is_cut=True)


def _rows(look: Look, wanted: Mapping[int, tuple[Outcome, str]]) -> Iterator[tuple[Outcome, Found]]:
    """Each watch's rows that meet a further condition, as added."""

    def read(batch: Sequence[Match], seconds: float) -> Iterator[tuple[Outcome, Found]]:
        outcomes, found = [wanted[each.watch.id][0] for each in batch], [Found(look.max_rows) for _ in batch]
        seconds += time_for(outcomes[0].total)
        for number, key in look.snapshot.stream(rows_sql(look.entity, batch, look.entity.key_sql), seconds):
            found[number].add(Change(key, None, _PRESENT))
        add_samples(look, batch, found, seconds)
        return zip(outcomes, found, strict=True)

    screened = matches(look, [outcome.watch for outcome, _ in wanted.values()])
    narrowed = (replace(match, also=wanted[match.watch.id][1]) for match in screened)
    return attempt(look, batches(narrowed, share=lambda m: wanted[m.watch.id][0].total / _ROWS_AT_ONCE), read)
