"""Tables and views of SQL databases, as a source."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from itertools import chain

from wakegate.changes.entity import Entity
from wakegate.changes.source import (
    LAST_LANE,
    NOTHING,
    CatchUp,
    Changes,
    Failure,
    GaveWay,
    QueryError,
    Scan,
    Source,
    SourceError,
    WatchUpdate,
)
from wakegate.model.check import iso
from wakegate.model.config import WatchedEntity
from wakegate.model.delta import started_over
from wakegate.model.errors import Finding, Invalid
from wakegate.settings.root import named
from wakegate.sources.sql.batches import Match, attempt, batches, matches, rows_sql
from wakegate.sources.sql.capture.affected import AffectedWatches
from wakegate.sources.sql.capture.listener import Listener, listeners
from wakegate.sources.sql.capture.maintenance import LogMaintenance
from wakegate.sources.sql.capture.method import Capture
from wakegate.sources.sql.catalog import Catalog, TableEntity
from wakegate.sources.sql.dialect import ALIAS, split_name
from wakegate.sources.sql.filter.compile import Filter, compile_filter
from wakegate.sources.sql.hints import WriteHints
from wakegate.sources.sql.rows import column_values, existing, start_over, still_there
from wakegate.sources.sql.scan import KnownLanes, Lane, Method, TableScan
from wakegate.sources.sql.watermark import Watermark
from wakegate.store import changes, watches
from wakegate.store.changes import doubts_of
from wakegate.store.database import Store
from wakegate.store.subscriptions import Subscription
from wakegate.store.watches import Spec, Watch

_MAX_FILTERS = 25_000
_LARGE = 1_000_000
_RECENT = timedelta(days=7)


class SqlSource(Source):
    def __init__(self, catalog: Catalog, store: Store) -> None:
        self._catalog, self._store = catalog, store
        watermark = Watermark(store)
        capture = Capture(watermark)
        self._methods: dict[str, Method] = {"watermark": watermark, "capture": capture}
        self._affected = AffectedWatches(self._catalog, capture)
        self._hints = WriteHints(self._catalog, watermark.unsettled)
        self._logs = LogMaintenance(self._catalog, store, capture)
        self._filters: dict[tuple[TableEntity, str], Filter] = {}
        self._lanes: KnownLanes = {}
        self._listeners: list[Listener] = []

    def describe(self, name: str, role: str | None) -> Entity:
        with self._catalog.open(name, role) as (_, entity):
            return entity

    def last_described(self, name: str, role: str | None) -> Entity | None:
        return self._catalog.known(name, role)

    def validate(self, name: str, watched: WatchedEntity, role: str | None) -> None:
        name, own = named("entity", self._catalog.tables, name)
        dialect = self._catalog.database(name).dialect
        if role and not dialect.enforces_roles:
            raise Invalid(f'entity "{name}": only PostgreSQL can enforce the owner\'s db_role "{role}"')
        if own.capture and not dialect.can_capture:
            raise Invalid(f'entity "{name}": capture needs PostgreSQL or SQLite; set `capture = false`')
        if (watched.include_record_changes or watched.ignore_actors) and not own.capture:
            key = "includeRecordChanges" if watched.include_record_changes else "ignoreActors"
            raise Invalid(f'{key} needs `capture = true` on entity "{name}" in the settings')

    def try_watches(self, name: str, role: str | None, watches: Sequence[Watch]) -> dict[int, Failure]:
        with self._open(name, role, LAST_LANE) as scan:
            return plan_filters(scan, watches)

    @contextmanager
    def scan(self, name: str, role: str | None, lane: int) -> Iterator[Scan]:
        with self._open(name, role, lane) as table:
            mode = "capture" if table.entity.settings.capture else "watermark"
            yield SqlScan(table.entity, mode, table.failed, table, self._methods)

    def examine(self) -> list[Finding]:
        found = (_examine(self._catalog, self._store, name) for name in self._catalog.tables)
        return [*chain.from_iterable(found), *self._logs.examine()]

    def affected_watches(self, name: str) -> set[int] | None:
        is_captured = named("entity", self._catalog.tables, name)[1].capture
        return (self._affected if is_captured else self._hints).affected(name)

    def listen(self, callback: Callable[[str], None]) -> None:
        self._listeners += listeners(self._catalog, callback)

    def maintain(self, catch_up: CatchUp) -> None:
        self._logs.maintain(catch_up)

    def close(self) -> None:
        for listener in self._listeners:
            listener.close()
        self._catalog.close()

    @contextmanager
    def _open(self, name: str, role: str | None, lane: int) -> Iterator[TableScan]:
        with self._catalog.open(name, role) as (snapshot, entity):

            @cache
            def lookup(written: str) -> TableEntity | None:
                other = self._declared(written, entity)
                return self._catalog.entity(snapshot, other) if other else None

            def compiled(spec: Spec) -> Filter:
                text = spec.filter
                known = self._filters.get((entity, text))
                if known and all(lookup(each.name) is each for each in known.tables):
                    return known
                if len(self._filters) >= _MAX_FILTERS:
                    self._filters.clear()
                found = self._filters[entity, text] = compile_filter(text, entity, lookup)
                return found

            if len(self._lanes) >= _MAX_FILTERS:
                self._lanes.clear()
            scan = TableScan(snapshot, entity, compiled, lane=Lane(lane, (entity.name, role), self._lanes))
            yield scan
            scan.lane.close()

    def _declared(self, written: str, beside: TableEntity) -> str | None:
        """The entity of the same source that a subquery names, by the entity's name or by its table's."""
        tables, wanted = self._catalog.tables, written.casefold()
        source = (beside.settings.source or "").casefold()
        near = [name for name, each in tables.items() if (each.source or "").casefold() == source]
        for name in sorted(near, key=lambda each: (each.casefold() != wanted, each != beside.name)):
            schema, table = split_name(tables[name].table.casefold())
            qualified = f"{schema or beside.table.schema.casefold()}.{table}"
            if wanted in (name.casefold(), table, qualified):
                return name
        return None


def plan_filters(scan: TableScan, watches: Sequence[Watch]) -> dict[int, Failure]:
    """Have the database plan each filter. It reads no row."""

    def plan(batch: Sequence[Match], seconds: float) -> list[None]:
        return scan.snapshot.rows(rows_sql(scan.entity, batch, "1", "1 = 0"), seconds)

    list(attempt(scan, batches(matches(scan, watches)), plan, reads_rows=False))
    return {
        place: Invalid(f"extraFilter: {error}") if isinstance(error, QueryError) else error
        for place, error in scan.failed.items()
    }


@dataclass(frozen=True)
class SqlScan:
    """Gives each watch to the method by which it was last scanned."""

    entity: Entity
    mode: str
    failed: dict[int, Failure]
    table: TableScan
    methods: Mapping[str, Method]

    def compare(self, watches: Sequence[Watch]) -> Iterator[WatchUpdate]:
        method, by_mode = self.methods[self.mode], defaultdict(list)
        for watch in watches:
            by_mode[watch.mode or self.mode].append(watch)
        for old_mode, alike in by_mode.items():
            if old_mode == self.mode:
                yield from method.compare(self.table, alike)
            else:
                yield from _switch(self.methods[old_mode], method, self.table, alike)

    def first_changes(self, new: Sequence[Subscription]) -> dict[int, Changes]:
        whole = {place: (e.watch, "") for place, e in enumerate(new) if e.include_existing and e.watch.total}
        found = existing(self.table, whole)
        if others := {place: each for place, each in enumerate(new) if not each.include_existing}:
            found |= self.methods[self.mode].since_saving(self.table, others)
        return {place: each for place, each in found.items() if each}

    def current_rows(self, watch: Watch, keys: Iterable[str]) -> Changes:
        return still_there(self.table, watch, keys)

    def values_of(self, watch: Watch, columns: Sequence[str]) -> Iterable[tuple[str, str]]:
        return column_values(self.table, watch, columns)

    def first_rows(self, watch: Watch, most: int) -> list[str]:
        table = self.table

        def read(batch: Sequence[Match], seconds: float) -> Iterator[str]:
            rows = table.snapshot.rows(
                f"{rows_sql(table.entity, batch, table.row_sql)} LIMIT {most}", seconds
            )
            return (table.sample(row[1:])[0] for row in rows)

        return list(attempt(table, batches(matches(table, [watch])), read))


def _switch(old: Method, new: Method, scan: TableScan, watches: Sequence[Watch]) -> Iterator[WatchUpdate]:
    """Take the new method's baselines and the old one's last changes, in one snapshot."""
    baselines = list(new.compare(scan, [watch._replace(state=None) for watch in watches]))
    # Only a true failure of the old way may start a watch over, so it gets all the time.
    last_scan, watches = (
        replace(scan, failed={}, lane=Lane()),
        [e for e in watches if e.id not in scan.failed],
    )
    try:
        changes = {each.watch.id: each.changes for each in old.compare(last_scan, watches)}
    except GaveWay:
        raise
    except (Invalid, SourceError) as error:
        changes = {}
        last_scan.fail(watches, error)
    switched = [
        replace(each, changes=changes.get(each.watch.id, NOTHING), replaces_buckets=True)
        for each in baselines
        if each.watch.id not in scan.failed
    ]
    yield from (each for each in switched if each.watch.id not in last_scan.failed)
    doubts = dict.fromkeys(
        last_scan.failed, started_over("`capture` was switched while the old way did not work")
    )
    yield from start_over(scan, (each for each in switched if each.watch.id in doubts), doubts)


def _examine(catalog: Catalog, store: Store, name: str) -> Iterator[Finding]:
    subject = f'entity "{name}"'
    try:
        with catalog.open(name) as (snapshot, entity):
            snapshot.rows(
                f"SELECT {entity.dialect.hash(entity.watched(()))} FROM {entity.sql} {ALIAS} LIMIT 1"
            )
    except (Invalid, SourceError) as error:
        mend = "check its source's url, its table and wakegate's right to SELECT it"
        yield Finding(subject, "problem", error.within(subject), mend)
        return
    mode, key = "capture" if entity.settings.capture else "watermark", ", ".join(c.name for c in entity.key)
    yield Finding(subject, "ok", f"{entity.sql} by {mode}, key {key}, {len(entity.columns)} visible columns")
    with store.read() as tx:
        largest = max((each.total for each in watches.of_entity(tx, name)), default=0)
        restarts = [
            each for each in changes.start_overs(tx, tx.now - _RECENT) if each.entity == name.casefold()
        ]
    for each in restarts:
        [cause] = (doubt.detail for doubt in doubts_of(each.doubts) if doubt.kind == "startedOver")
        detail = f"{cause} ({each.watches:,} of its watches, last at {iso(each.latest)})"
        yield Finding(subject, "warning", detail, "nothing, if you expected it: every row was reported once")
    if largest > _LARGE and not entity.settings.capture:
        detail = f"a watch has {largest:,} rows, and each check reads them all"
        yield Finding(subject, "warning", detail, "narrow its extraFilter, or set `capture = true`")
