"""Tier 0's one entrance: what changed in the watches of routines. Any thread may call it, at any time."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from wakegate.routine.errors import Invalid
from wakegate.routine.finding import Finding
from wakegate.routine.routine import Owner, Routine
from wakegate.settings.root import Settings, named
from wakegate.store import subscriptions
from wakegate.store.database import Store, Tx
from wakegate.watch import intake
from wakegate.watch.capture.listener import Listener, listeners
from wakegate.watch.capture.patrol import Patrol
from wakegate.watch.capture.scanner import Capture
from wakegate.watch.capture.upkeep import Upkeep
from wakegate.watch.catalog import Catalog
from wakegate.watch.entity import Entity
from wakegate.watch.examination import examine
from wakegate.watch.housekeeping import Housekeeper
from wakegate.watch.look import Failure
from wakegate.watch.looks import Looks
from wakegate.watch.plan import plan
from wakegate.watch.polling import Poller
from wakegate.watch.preview import preview
from wakegate.watch.reading import Reading, read
from wakegate.watch.scanner import Scanner
from wakegate.watch.scanning import Scan, Scanning
from wakegate.watch.watermark.scanner import Watermark

__all__ = ["Reading", "Scan", "Tracker"]


class Tracker:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings, self._store = settings, store
        self._catalog = Catalog(settings, store.url.render_as_string(hide_password=False))
        watermark = Watermark(store)
        self._capture = Capture(watermark)
        self._scanners: dict[str, Scanner] = {"watermark": watermark, "capture": self._capture}
        self._scanning = Scanning(store, Looks(self._catalog), self._scanners)
        self._poller = Poller(self._scanning)
        self._patrol = Patrol(self._catalog, self._capture)
        self._upkeep = Upkeep(self._catalog, self._scanning, self._capture)
        self._listeners: list[Listener] = []
        self._housekeeper = Housekeeper(store, settings.retention.days)

    def close(self) -> None:
        for listener in self._listeners:
            listener.close()
        self._catalog.close()

    def verify(self, routine: Routine) -> None:
        """Raise Invalid for what the settings alone show to be wrong."""
        role = routine.owner and routine.owner.db_role
        for watch in routine.config.watched_entities:
            name, entity = named("entity", self._settings.entities, watch.entity_name)
            dialect = self._catalog.source(name).dialect
            if role and not dialect.enforces_roles:
                raise Invalid(f'entity "{name}": only PostgreSQL can enforce the owner\'s db_role "{role}"')
            if entity.capture and not dialect.can_capture:
                raise Invalid(f'entity "{name}": capture needs PostgreSQL or SQLite; set `capture = false`')
            if (watch.include_record_changes or watch.ignore_actors) and not entity.capture:
                key = "includeRecordChanges" if watch.include_record_changes else "ignoreActors"
                raise Invalid(f'{key} needs `capture = true` on entity "{name}" in the settings')

    def screen(self, routine: Routine) -> None:
        """Verify, and try the filters and columns against the source. Raises Invalid or SourceError."""
        self.verify(routine)
        for failure in self.screen_all([routine]).values():
            raise failure

    def screen_all(self, routines: Sequence[Routine]) -> dict[str, Failure]:
        """Of routines that are verified: the failure of each that has one."""
        return intake.screen(self._scanning.looks, {each.id: plan(each, []) for each in routines})

    def subscribe(self, routines: Sequence[Routine]) -> dict[str, Failure]:
        """Take in new, edited or held routines, and take the baselines of new watches.

        Invalid holds a routine, and its unread changes are kept. Busy asks for another try. With any other
        SourceError the routine is accepted, and a later scan takes the baseline.
        """
        refused: dict[str, Failure] = {}
        for routine in routines:
            try:
                self.verify(routine)
            except Invalid as error:
                refused[routine.id] = error
        return refused | intake.subscribe(
            self._scanning, [each for each in routines if each.id not in refused]
        )

    def scan(self, routine_ids: Collection[str]) -> Scan:
        """Bring these routines' watches up to date, with a look that begins after the call did."""
        scan = self._scanning.run(partial(subscriptions.standings, routine_ids=routine_ids))
        self._poller.note(routine_ids, scan)
        return scan

    def poll(self, entity_name: str) -> bool:
        """Scan an entity's watches that have `onChange`. True if it asked for any check."""
        watch_ids = self._patrol.concerned(entity_name)
        return watch_ids != set() and self._poller.poll(entity_name, watch_ids)

    def just_found(self, entity_name: str) -> Collection[str]:
        """The routines for which a poll found changes a moment ago."""
        return self._poller.just_found(entity_name)

    def read(self, tx: Tx, routines: Sequence[Routine]) -> dict[str, Reading]:
        """The net changes that scans have found since each routine's last verdict."""
        return read(tx, self._catalog, routines, subscriptions.of(tx, [each.id for each in routines]))

    def preview(self, routine: Routine) -> Reading:
        """What `scan` and `read` would give now, for a draft too. Raises Invalid or SourceError."""
        self.screen(routine)
        return preview(self._scanning, self._catalog, routine)

    def listen(self, callback: Callable[[str], None]) -> None:
        """Call back with the name of a captured entity soon after it is written, until `close`."""
        self._listeners += listeners(self._catalog, callback)

    def keep_house(self) -> None:
        """One bounded step of removing what no routine needs any more."""
        self._housekeeper.step()
        self._upkeep.keep_house()

    def describe(self, entity_name: str, owner: Owner | None = None) -> Entity:
        """An entity as this owner's routines see it: its `name`, `columns` and `key`."""
        with self._catalog.open(entity_name, owner.db_role if owner else None) as (_, entity):
            return entity

    def examine(self) -> list[Finding]:
        return examine(self._catalog, self._store) + self._upkeep.examine()
