"""Splitting a routine's changes among its keys, and the deltas that a key's check sees.

A cursor is a high-water mark, so keys cannot share one. A split therefore copies each change past the
routine's cursors into the log of its key, and moves those cursors, in one commit.
"""

import heapq
import json
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched, groupby
from operator import attrgetter
from typing import Any

from wakegate.changes.deltas import CHARS_A_BATCH, Fold, Reading, in_order
from wakegate.changes.entity import Entity, from_json
from wakegate.changes.scan import masked_changes
from wakegate.changes.source import Scan, Sources, persistently
from wakegate.changes.spool import Spool, SpoolFile
from wakegate.changes.subscriptions import may_show, spec_of
from wakegate.model.delta import Doubt
from wakegate.model.key import Key, KeySpace
from wakegate.model.routine import Routine
from wakegate.settings.root import Settings
from wakegate.store import changes, keys, subscriptions
from wakegate.store.changes import Change, Entry, NetChange, VersionRange, doubts_of, net
from wakegate.store.database import Store, Tx
from wakegate.store.keys import KeyChange, KeyEntry
from wakegate.store.subscriptions import Subscription
from wakegate.store.watches import Watch

ROWS_AT_ONCE = 2000
_BYTES_A_ROW = 400


@dataclass
class Split:
    """All that a split will write."""

    space: KeySpace
    changes: Spool[KeyChange] = field(default_factory=lambda: Spool(SpoolFile()))
    count: int = 0
    cursors: dict[str, list[list[int]]] = field(default_factory=dict)
    is_grouped: bool = False
    """`by` is not the entity's key, so the store has to remember the key of each row."""
    moves: Spool[tuple[str, Key | None]] = field(default_factory=lambda: Spool(SpoolFile()))
    """The ids of rows, each with the key that it has now."""
    listing: tuple[str, bool] | None = None
    """Where `moves` ends with all rows: what they were listed for, and whether the older ones are void."""

    def add(self, found: KeyChange) -> None:
        self.count += 1
        self.changes.append(found, _BYTES_A_ROW + found.change.size)

    def write(self, tx: Tx, routine_id: str) -> None:
        """With the routine locked. The caller moves its cursors, and asks for the keys' checks."""
        if self.listing:
            keys.start_listing(tx, routine_id, self.listing[0], afresh=self.listing[1])
        for moves in batched(self.moves, ROWS_AT_ONCE, strict=False):
            keys.assign(tx, routine_id, dict(moves))
        version = keys.next_version(tx, routine_id) if self.count else 0
        for some in batched(self.changes, ROWS_AT_ONCE, strict=False):
            keys.ensure(tx, routine_id, (each.key for each in some), version)
            keys.log(tx, version, some)
            if self.is_grouped:
                keys.recount(tx, list({each.key.id for each in some} - {self.space.null.id}))


def split(
    store: Store,
    sources: Sources,
    routine: Routine,
    subscribed: Sequence[Subscription],
    unsaved: Mapping[str, Sequence[Change]] | None = None,
) -> Split:
    """It writes nothing. Raises Invalid or SourceError, since it may have to read rows from their source."""
    found = Split(space := KeySpace(routine.id, routine.config))
    for watched in routine.config.watched_entities:
        spec = spec_of(sources.settings, routine, watched)
        mine = [each for each in subscribed if each.alias == watched.key and may_show(each.watch, spec)]
        positions = [each.position for each in mine if each.state != "new"]
        found.cursors[watched.key] = list(map(list, positions))
        ranges = [part for each in positions for part in each._replace(woken=each.checked).ranges()]
        with store.read() as tx:
            rows = _net_changes(tx, ranges, (unsaved or {}).get(watched.key, ()))
        addressed = partial(KeyChange, alias=watched.key, scope=spec.scope)
        if watched is space.watch and mine:
            _Router(store, sources, routine, mine[-1], found, addressed).route(
                rows, is_dry=unsaved is not None
            )
        else:
            for change in rows:
                found.add(addressed(space.null, change=change))
    return found


def _net_changes(tx: Tx, ranges: Sequence[VersionRange], unsaved: Sequence[Change]) -> Spool[Change]:
    """One for each row. It has the doubts of the scans that found it, which the log keeps only once."""
    of_scans: dict[int, set[Doubt]] = defaultdict(set)
    for version, doubts in (*changes.doubts_in(tx, ranges), *((0, each.doubts) for each in unsaved)):
        of_scans[version].update(each for each in doubts if not each.column)
    found, newer = (
        Spool[Change](SpoolFile()),
        sorted((Entry.unsaved(0, each) for each in unsaved), key=in_order),
    )
    with closing(changes.entries(tx, {0: ranges})) as saved:
        for key, group in groupby(heapq.merge(saved, newer, key=in_order), attrgetter("key")):
            history = list(group)
            if not net(first := history[0], last := history[-1]):
                continue
            # A row that really changed is its key's, also where a start-over has listed it as well.
            real = [each for each in history if not _is_start_over(of_scans[each.version])] or history
            own = (doubt for each in real if each.doubts for doubt in doubts_of(each.doubts))
            doubts = tuple(
                dict.fromkeys((*own, *(doubt for each in real for doubt in of_scans[each.version])))
            )
            diffs = [diff for each in history if each.diffs for diff in json.loads(each.diffs)]
            told = json.dumps(diffs) if diffs else None, sum(each.diff_count for each in history)
            change = Change(key, first.before, last.after, last.sample, doubts, *told)
            found.append(change, _BYTES_A_ROW + change.size)
    return found


def _is_start_over(doubts: Iterable[Doubt]) -> bool:
    return any(each.kind == "startedOver" for each in doubts)


@dataclass
class _Router:
    """Finds the key of each change of the watch that `forEach` names."""

    store: Store
    sources: Sources
    routine: Routine
    subscription: Subscription
    found: Split
    addressed: Callable[..., KeyChange]

    def route(self, rows: Iterable[Change], *, is_dry: bool) -> None:
        found, watch, started_over = self.found, self.subscription.watch, False
        source = self.sources.of(watch.entity)
        entity = source.last_described(watch.entity, watch.role) or source.describe(watch.entity, watch.role)
        by = self.routine.config.for_each.by if self.routine.config.for_each else ()
        found.is_grouped = bool(by) and list(map(str.casefold, by)) != [
            each.name.casefold() for each in entity.key
        ]
        for some in batched(rows, ROWS_AT_ONCE, strict=False):
            sure = []
            for change in some:
                started_over |= (is_unsure := _is_start_over(change.doubts))
                # In place of a key, a row that vanished without a trace has an object.
                if is_unsure or change.key.startswith("{"):
                    found.add(self.addressed(found.space.null, change=change))
                else:
                    sure.append(change)
            if found.is_grouped:
                self._by_columns(self._sampled(sure, entity), by)
            else:
                self._by_row(self._sampled(sure, entity))
        if found.is_grouped and self.subscription.state != "new" and not is_dry:
            self._list_rows(by, started_over)

    def _by_row(self, rows: Iterable[Change]) -> None:
        for change in rows:
            key = self.found.space.key(from_json(change.key))
            self.found.add(self.addressed(key._replace(total=int(change.after is not None)), change=change))

    def _by_columns(self, rows: Sequence[Change], by: Sequence[str]) -> None:
        found, space = self.found, self.found.space
        row_ids = [space.id_of(f"row {each.key}") for each in rows]
        with self.store.read() as tx:
            known = keys.of_rows(tx, row_ids)
        for row_id, change in zip(row_ids, rows, strict=True):
            old, new = known.get(row_id), self._key_in(change.sample, by) if change.sample else None
            if old and new and old.id != new.id and change.before is not None:
                found.add(self.addressed(old, change=Change(change.key, change.before, None)))
                change = change._replace(before=None)
            found.add(self.addressed(key := new or old or space.null, change=change))
            if change.after is None or key != old:
                found.moves.append((row_id, None if change.after is None else key), _BYTES_A_ROW)

    def _list_rows(self, by: Sequence[str], started_over: bool) -> None:
        """The keys of rows that have not changed since the watch began, for the day when they are removed."""
        found, space = self.found, self.found.space
        with self.store.read() as tx:
            before = keys.listed_for(tx, self.routine.id)
        if (listing := f"{space.name} {self.subscription.id}") != before or started_over:
            found.listing = listing, started_over or not before.startswith(space.name)
            for row_key, values in self._read(lambda scan, watch: scan.values_of(watch, by)):
                found.moves.append((space.id_of(f"row {row_key}"), self._key_in(values, by)), _BYTES_A_ROW)

    def _key_in(self, sample: str, by: Sequence[str]) -> Key:
        row = {name.casefold(): value for name, value in from_json(sample).items()}
        values = [row.get(name.casefold()) for name in by]
        return self.found.space.key(values if values[1:] else values[0])

    def _sampled(self, rows: Sequence[Change], entity: Entity) -> list[Change]:
        """A scan keeps only so many rows. Each key needs its own, so the others are read as they are now."""
        if not (unread := [each.key for each in rows if each.after is not None and not each.sample]):
            return list(rows)
        current = self._read(
            lambda scan, watch: list(masked_changes(scan.current_rows(watch, unread), entity))
        )
        read = {each.key: each for each in current}
        return [
            each._replace(sample=now.sample, doubts=(*each.doubts, *now.doubts))
            if (now := read.get(each.key))
            else each
            for each in rows
        ]

    def _read[T](self, work: Callable[[Scan, Watch], T]) -> T:
        def attempt() -> T:
            watch = self.subscription.watch
            with self.sources.scan_or_fail(watch.entity, watch.role) as scan:
                return work(scan, watch)

        return persistently(attempt)


def read(
    tx: Tx, sources: Sources, routines: Mapping[str, Routine], unsaved: Iterable[KeyChange] = ()
) -> dict[str, Reading]:
    """By id, the deltas of as many keys as fit in memory together, and of one at least.

    `unsaved` holds changes of these keys that are newer than any in their logs.
    """
    subscribed = subscriptions.of(tx, {each.id for each in routines.values()})
    totals = {(e.routine_id, e.alias): e.watch.total for mine in subscribed.values() for e in mine}
    newer = sorted(
        (KeyEntry(e.key.id, e.alias, e.scope, Entry.unsaved(0, e.change)) for e in unsaved), key=_in_order
    )
    readings, chars = dict[str, Reading](), 0
    with closing(keys.entries(tx, (each.key for each in routines.values() if each.key))) as saved:
        groups = groupby(heapq.merge(saved, newer, key=_in_order), attrgetter("key_id"))
        group = next(groups, None)
        for key_id, routine in sorted(routines.items()):
            if chars > CHARS_A_BATCH:
                break
            config, folds = routine.config, {alias: Fold() for alias in routine.config.aliases}
            if group and group[0] == key_id:
                for alias, history in _by_watch(sources.settings, routine, group[1]):
                    folds[alias].add(history, sources.settings.max_gate_rows)
                group = next(groups, None)
            reading = readings[key_id] = Reading()
            for watched in config.watched_entities:
                spec, fold = spec_of(sources.settings, routine, watched), folds[watched.key]
                own = routine.key.total if routine.key and watched is config.keyed_watch else None
                total = (
                    totals.get((routine.id, watched.key), 0)
                    if watched is not config.keyed_watch
                    else own or 0
                )
                reading.deltas[watched.key] = replace(
                    fold.delta(sources, spec.entity, spec.role, spec.diffs), total_matching_count=total
                )
                chars += fold.chars
    return readings


def net_changes(
    tx: Tx, settings: Settings, routine: Routine, key: Key, alias: str, after: str | None, *, pending: bool
) -> Generator[NetChange]:
    """Like `store.changes.net_changes`, for the run of a key."""
    since = key.woken_version if pending else key.checked_version
    with closing(
        keys.entries(tx, [key._replace(woken_version=since, checked_version=since)], after or "")
    ) as found:
        for name, history in _by_watch(settings, routine, found):
            if name == alias and (kind := net(history[0], history[-1])):
                yield NetChange(history[0].key, kind, history[-1].sample)


def _by_watch(
    settings: Settings, routine: Routine, entries: Iterable[KeyEntry]
) -> Iterator[tuple[str, list[Entry]]]:
    """The history of each row of one key, with the alias that its watch has now.

    As with a routine, changes outlast a new alias, but not a new entity or other rights.
    """
    scopes = {each.key: spec_of(settings, routine, each).scope for each in routine.config.watched_entities}
    heirs = {scope: alias for alias, scope in reversed(scopes.items())}
    for _, row in groupby(entries, attrgetter("entry.key")):
        histories = defaultdict(list)
        for each in row:
            if alias := each.alias if scopes.get(each.alias) == each.scope else heirs.get(each.scope):
                histories[alias].append(each.entry)
        yield from histories.items()


def _in_order(each: KeyEntry) -> tuple[Any, ...]:
    return each.key_id, *in_order(each.entry)
