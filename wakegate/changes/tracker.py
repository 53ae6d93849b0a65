"""What changed in the watches of routines: all that the engine asks of this package."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from typing import Any

from wakegate.changes import deltas, keys
from wakegate.changes.deltas import Reading
from wakegate.changes.entity import Entity, from_json
from wakegate.changes.keys import Split
from wakegate.changes.scan import ChangePoller, Scanner, ScanResult, advanced
from wakegate.changes.source import LAST_LANE, NOTHING, Failure, SourceError, Sources, persistently
from wakegate.changes.subscriptions import plan, spec_of, subscribe, take_baselines, try_watches
from wakegate.expression.program import required_columns
from wakegate.model.check import RequiredColumn
from wakegate.model.config import WatchedEntity
from wakegate.model.errors import Finding, Invalid
from wakegate.model.routine import Owner, Routine
from wakegate.store import retention, subscriptions, watches
from wakegate.store.changes import Change
from wakegate.store.database import Store, Tx
from wakegate.store.keys import KeyChange
from wakegate.store.subscriptions import Subscription
from wakegate.store.watches import Watch

PRUNE_SECONDS = 600


class Tracker:
    """Any thread may call it, at any time."""

    def __init__(self, store: Store, sources: Sources) -> None:
        self._store, self._sources = store, sources
        self._scanner = Scanner(store, sources)
        self.poller = ChangePoller(self._scanner)
        self._after_subscription = self._after_watch = 0
        self._prune_at = 0.0

    def close(self) -> None:
        for source in self._sources:
            source.close()

    # Validating

    def validate(self, routine: Routine) -> None:
        """Raise Invalid for what the settings alone show to be wrong."""
        for watched in routine.config.watched_entities:
            name, role = watched.entity_name, routine.owner.db_role if routine.owner else None
            self._sources.of(name).validate(name, watched, role)

    def try_watches(self, routine: Routine) -> None:
        """Validate, and try the filters and columns against the source. Raises Invalid or SourceError."""
        self.validate(routine)
        for failure in self.try_all([routine]).values():
            raise failure

    def try_all(self, routines: Sequence[Routine]) -> dict[str, Failure]:
        """Like `try_watches`, of routines that are validated: the failure of each that has one."""
        refused = try_watches(
            self._sources, {each.id: plan(self._sources.settings, each, []) for each in routines}
        )
        return self.unknown_columns([each for each in routines if each.id not in refused]) | refused

    def unknown_columns(self, routines: Iterable[Routine], *, ask: bool = True) -> dict[str, Invalid]:
        """The routines whose expressions read a column that their entity lacks, where the source can tell.

        The latest description serves where it has the column. With `ask`, none is refused without a new one.
        """

        @cache
        def described(name: str, role: str | None) -> Entity | None:
            with suppress(Invalid, SourceError):
                return self._sources.of(name).describe(name, role)
            return None

        refused: dict[str, Invalid] = {}
        for routine in routines:
            for wanted in required_columns(routine):
                entities = self._last_described(wanted)
                if ask and not any(each and each.has_column(wanted.column) for each in entities):
                    entities = [described(name, wanted.role) for name in wanted.entities]
                if _all_lack(entities, wanted.column):
                    refused.setdefault(routine.id, _refusal(wanted, list(filter(None, entities))))
        return refused

    def lacks(self, columns: Iterable[RequiredColumn]) -> bool:
        """Whether the latest scan found one of these columns gone. It does no I/O."""
        return any(_all_lack(self._last_described(each), each.column) for each in columns)

    def _last_described(self, wanted: RequiredColumn) -> list[Entity | None]:
        return [self._sources.of(name).last_described(name, wanted.role) for name in wanted.entities]

    # Subscribing

    def subscribe(
        self, routines: Sequence[Routine], to_scan: Collection[str] = (), lane: int = LAST_LANE
    ) -> dict[str, Failure]:
        """Take in new, edited or held routines, and take the baselines of new watches.

        Invalid holds a routine, and its unread changes are kept. Busy asks for another try. With any other
        SourceError the routine is accepted, and a later scan takes the baseline. The routines in `to_scan`
        are scanned in any case, which tells whether their sources work.
        """
        refused: dict[str, Failure] = {}
        for routine in routines:
            try:
                self.validate(routine)
            except Invalid as error:
                refused[routine.id] = error
        valid = [each for each in routines if each.id not in refused]
        # The watches begin even with an unknown column, and lose nothing while the expression is mended.
        failed = subscribe(self._scanner, valid, to_scan, lane)
        return refused | self.unknown_columns(each for each in valid if each.id not in failed) | failed

    def take_baselines(self, draft: Routine) -> dict[int, int]:
        return take_baselines(self._scanner, draft)

    # Scanning

    def scan(self, routine_ids: Collection[str], lane: int = LAST_LANE) -> ScanResult:
        """Bring these routines' watches up to date, with a scan that begins after the call did."""
        result = self._scanner.run(partial(subscriptions.subscribers, routine_ids=routine_ids), lane)
        self.poller.note(routine_ids, result)
        return result

    def poll(self, entity_name: str, lane: int = LAST_LANE) -> bool:
        """Scan an entity's watches that have `onChange`. True if it asked for any check."""
        watch_ids = self._sources.of(entity_name).affected_watches(entity_name)
        return watch_ids != set() and self.poller.poll(entity_name, watch_ids, lane)

    def listen(self, callback: Callable[[str], None]) -> None:
        for source in self._sources:
            source.listen(callback)

    # Reading

    def read(self, tx: Tx, routines: Sequence[Routine]) -> dict[str, Reading]:
        """By `state_id`, the net changes past the checked cursor of each routine or key.

        With very many of them, only the first few routines are read. Ask again for the others.
        """
        plain, keyed = [e for e in routines if not e.key], {e.key.id: e for e in routines if e.key}
        found = (
            deltas.read(tx, self._sources, plain, subscriptions.of(tx, [each.id for each in plain]))
            if plain
            else {}
        )
        return found | keys.read(tx, self._sources, keyed) if keyed else found

    def split(self, routine: Routine) -> Split:
        """The changes past its cursors, each with its key. Raises Invalid or SourceError."""
        with self._store.read() as tx:
            subscribed = subscriptions.of(tx, [routine.id])[routine.id]
        return keys.split(self._store, self._sources, routine, subscribed)

    def preview_split(self, routine: Routine) -> Split:
        """What `scan` and `split` would give now."""
        self.try_watches(routine)
        return keys.split(self._store, self._sources, routine, *persistently(partial(self._unsaved, routine)))

    def preview_key(self, routine: Routine, unsplit: Iterable[KeyChange]) -> Reading:
        with self._store.read() as tx:
            return keys.read(tx, self._sources, {routine.state_id: routine}, unsplit)[routine.state_id]

    def preview(self, routine: Routine) -> Reading:
        """What `scan` and `read` would give now, for a draft too. Raises Invalid or SourceError."""
        self.try_watches(routine)
        planned, unsaved = persistently(partial(self._unsaved, routine))
        with self._store.read() as tx:
            return deltas.read(tx, self._sources, [routine], {routine.id: planned}, unsaved)[routine.id]

    def _unsaved(self, routine: Routine) -> tuple[list[Subscription], dict[str, list[Change]]]:
        with self._store.read() as tx:
            planned = plan(self._sources.settings, routine, subscriptions.of(tx, [routine.id])[routine.id])
        unsaved: dict[str, list[Change]] = defaultdict(list)
        for place, each in enumerate(planned):
            if each.state == "closed":
                continue
            with self._sources.scan(each.watch.entity, each.watch.role) as scan:
                for update in scan.compare([each.watch]):
                    # Only the totals move on: the log ends where it did.
                    scanned = advanced(update, scan.mode)._replace(changed_version=each.watch.changed_version)
                    planned[place] = each._replace(watch=scanned)
                    unsaved[each.alias] += update.changes.logged() if each.state != "new" else ()
                if each.state == "new" and not scan.failed:
                    unsaved[each.alias] += scan.first_changes([planned[place]]).get(0, NOTHING).logged()
            if scan.failed and each.state != "closing":
                raise scan.failed[each.watch.id]
        return planned, unsaved

    def current_rows(self, watch_id: int, row_keys: Iterable[str]) -> dict[str, str]:
        """As JSON text by key, those of the rows that are in the watch now. Raises Invalid or SourceError."""
        with self._store.read() as tx:
            watch = watches.load(tx, [watch_id]).get(watch_id)
        if not watch:
            return {}
        with self._sources.scan_or_fail(watch.entity, watch.role) as scan:
            found = scan.current_rows(watch, row_keys)
        return {each.key: each.sample for each in found if each.sample}

    def rows_under(
        self, routine: Routine, watched: WatchedEntity, conditions: Sequence[str], row_keys: Sequence[str]
    ) -> list[dict[str, dict[str, Any]]]:
        """For each condition in place of the watch's filter, those of the rows that meet it, by key.

        They are read at one moment, with the routine's rights. Raises Invalid or SourceError.
        """
        spec = spec_of(self._sources.settings, routine, watched)
        drafts = [Watch(0, spec.entity, spec.role, replace(spec, filter=each).text) for each in conditions]
        with self._sources.scan_or_fail(spec.entity, spec.role) as scan:
            found = [list(scan.current_rows(each, row_keys)) for each in drafts]
        shown = partial(self.shown, spec.entity, spec.role)
        return [{each.key: shown(each.sample) for each in rows if each.sample} for rows in found]

    def first_rows(self, routine: Routine, most: int) -> tuple[Entity, list[dict[str, Any]]]:
        """Some rows of its first watch, read with its rights. Raises Invalid or SourceError."""
        spec = spec_of(self._sources.settings, routine, routine.config.watched_entities[0])
        with self._sources.scan_or_fail(spec.entity, spec.role) as scan:
            rows = scan.first_rows(Watch(0, spec.entity, spec.role, spec.text), most)
        return scan.entity, [self.shown(spec.entity, spec.role, each) for each in rows]

    def shown(self, entity_name: str, role: str | None, sample: str) -> dict[str, Any]:
        """A logged row, without the columns that are hidden by now."""
        return self._sources.view(entity_name, role).row(from_json(sample))

    def describe(self, entity_name: str, owner: Owner | None = None) -> Entity:
        return self._sources.of(entity_name).describe(entity_name, owner.db_role if owner else None)

    # Maintaining

    def maintain(self) -> None:
        """One bounded step of removing the subscriptions, watches and changes that no routine needs."""
        try:
            self._prune()
        finally:
            for source in self._sources:
                source.maintain(self._catch_up)

    def _catch_up(self, watch_ids: Collection[int]) -> bool:
        return not self._scanner.run(partial(subscriptions.of_watches, watch_ids=watch_ids)).failed

    def _prune(self) -> None:
        with self._store.begin() as tx:
            self._after_subscription = retention.drop_subscriptions(tx, self._after_subscription)
            self._after_watch = retention.retire_watches(tx, self._after_watch)
        if time.monotonic() >= self._prune_at:
            with self._store.begin() as tx:
                before = tx.now - timedelta(days=self._sources.settings.retention.days)
                removed = retention.prune_changes(tx, before) or retention.compact_changes(tx, before)
            self._prune_at = time.monotonic() + (0 if removed else PRUNE_SECONDS)

    def examine(self) -> list[Finding]:
        return [each for source in self._sources for each in source.examine()]


def _all_lack(entities: Iterable[Entity | None], column: str) -> bool:
    return all(each and not each.has_column(column) for each in entities)


def _refusal(wanted: RequiredColumn, entities: Sequence[Entity]) -> Invalid:
    hint = next(filter(None, (each.why_unreadable(wanted.column) for each in entities)), "")
    names = " or ".join(f'"{each.name}"' for each in entities)
    return Invalid(f'{wanted.place}: entity {names} has no visible column named "{wanted.column}"{hint}')
