"""Bring watches up to date, and save what was found.

A scan holds no lease. It loads a watch, then reads its source, and saves only if the watch is still at the
version that it loaded, so the saved scans of a watch are in the order of their readings on any replica.
"""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import prometheus_client
import structlog
from pydantic_core import to_json

from wakegate.changes.entity import Entity, View
from wakegate.changes.source import (
    LAST_LANE,
    Busy,
    Changes,
    Failure,
    GaveWay,
    QueryError,
    Scan,
    Slow,
    SourceError,
    Sources,
    WatchUpdate,
    tries,
)
from wakegate.model.delta import Doubt
from wakegate.model.errors import Invalid
from wakegate.store import buckets, changes, check_requests, subscriptions, watches
from wakegate.store.changes import Change
from wakegate.store.database import STORE_ERRORS, Store, Tx, cause_of, is_contention
from wakegate.store.subscriptions import Subscriber, Subscription
from wakegate.store.watches import Watch

log = structlog.get_logger()


START_OVERS = prometheus_client.Counter(
    "wakegate_watch_start_overs_total", "Watches that lost track, and reported all their rows."
)

_ATTEMPTS = 6
_WATCHES_AT_ONCE, _BUCKETS_AT_ONCE = 1000, 500


@dataclass(frozen=True, slots=True)
class ScanResult:
    unread: set[str] = field(default_factory=set)
    """The routines that may have changes which no check has used up."""
    failed: dict[str, Failure] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)
    """Those in whose watches this very scan found changes."""


@dataclass(frozen=True)
class Scanner:
    """Scans the watches that `load` gives, until each is saved, is found quiet or has failed."""

    store: Store
    sources: Sources

    def run(self, load: Callable[[Tx], list[Subscriber]], lane: int = LAST_LANE) -> ScanResult:
        """In an early lane, routines with slow filters fail with Slow."""
        result, gave_way = ScanResult(), set[str]()

        def load_again(tx: Tx) -> list[Subscriber]:
            return [each for each in load(tx) if each.routine_id in gave_way]

        for _ in tries():
            for routine_id in gave_way:
                del result.failed[routine_id]
            self._run(load_again if gave_way else load, lane, result)
            if not (
                gave_way := {each for each, error in result.failed.items() if isinstance(error, GaveWay)}
            ):
                break
        return result

    def _run(self, load: Callable[[Tx], list[Subscriber]], lane: int, result: ScanResult) -> None:
        for attempt in range(_ATTEMPTS):
            with self.store.read() as tx:
                subscribers = load(tx)
                unsettled = {each.routine_id for each in subscribers if each.state in ("new", "closing")}
                edited = subscriptions.of(tx, unsettled) if unsettled else {}
            result.unread.update(each.routine_id for each in subscribers if each.is_unread)
            # Whoever beat the second attempt began after the first was lost, so their scan is late enough.
            # Only the start of a subscription must be our own.
            due = (each for each in subscribers if attempt < 2 or each.routine_id in unsettled)
            scanned = [each for each in due if each.state != "closed"]
            lost = self._attempt(scanned, edited, lane, result, tx.server)
            if not lost:
                return
            load = partial(subscriptions.subscribers, routine_ids=lost)
        result.failed.update(dict.fromkeys(lost, Busy("other scans of the same watches kept coming first")))

    def _attempt(
        self,
        subscribers: list[Subscriber],
        edited: dict[str, list[Subscription]],
        lane: int,
        result: ScanResult,
        server: object,
    ) -> set[str]:
        """Returns the routines for which another scan came first."""
        groups, lost = defaultdict(list), set()
        for each in subscribers:
            groups[each.watch.entity, each.watch.role].append(each)
        for (entity, role), group in groups.items():
            loaded = {each.watch.id: each.watch for each in group}
            writer = _Writer(self.store, server, dict(loaded))
            mine = [s for each in {each.routine_id for each in group} & edited.keys() for s in edited[each]]
            try:
                with self.sources.scan(entity, role, lane) as scan:
                    writer.failed = scan.failed
                    writer.save(scan.compare(list(loaded.values())), scan)
                    result.changed.update(
                        writer.start_subscriptions(scan, [each for each in mine if each.watch.id in loaded])
                    )
            except (Invalid, SourceError) as error:
                writer.failed = dict.fromkeys(loaded, error) | writer.failed
            writer.note_invalid(loaded.values())
            if writer.changed or writer.failed or writer.lost:
                for routine_id, state, _, watch in group:
                    if watch.id in writer.changed and state != "new":
                        result.changed.add(routine_id)
                    if watch.id in writer.lost:
                        lost.add(routine_id)
                    # An old filter that no longer works is often why it was edited.
                    if watch.id in writer.failed and (state != "closing" or writer.will_retry(watch.id)):
                        result.failed.setdefault(routine_id, writer.failed[watch.id])
        result.unread.update(result.changed)
        return lost - result.failed.keys()


@dataclass
class _Writer:
    """What one scan writes."""

    store: Store
    server: object
    """The store's, when the watches were loaded."""
    watches: dict[int, Watch]
    """As of the scan, apart from those that were lost or failed."""
    changed: set[int] = field(default_factory=set)
    lost: set[int] = field(default_factory=set)
    failed: dict[int, Failure] = field(default_factory=dict)

    def save(self, updates: Iterator[WatchUpdate], scan: Scan) -> None:
        while some := list(islice(updates, _WATCHES_AT_ONCE)):
            scanned = {each.watch.id: advanced(each, scan.mode) for each in some}
            with self._writing() as tx:
                won = watches.advance(tx, list(scanned.values()))
                changed = _write(tx, scan.entity, [each for each in some if each.watch.id in won])
            self.watches.update((each, scanned[each]) for each in won)
            self.changed |= changed
            self.lost |= scanned.keys() - won
            _report_start_overs(scan, (each.changes for each in some if each.watch.id in changed))

    def start_subscriptions(self, scan: Scan, given: Sequence[Subscription]) -> set[str]:
        """Start new subscriptions and close those that they replace. Returns who begins with rows."""
        given = [each._replace(watch=self.watches[each.watch.id]) for each in given]
        behind = {
            _place(each) for each in given if each.watch.id in self.lost or self.will_retry(each.watch.id)
        }
        new = [
            e for e in given if e.state == "new" and _place(e) not in behind and e.watch.id not in self.failed
        ]
        begun = {_place(each) for each in given if each.state == "open"} - behind
        if not (new or any(each.state == "closing" and _place(each) in begun for each in given)):
            return set()
        rows = {new[place].id: found for place, found in scan.first_changes(new).items()}
        started = [
            e.opened(e.watch.version, has_rows=e.id in rows) for e in new if e.watch.id not in self.failed
        ]
        with self._writing() as tx:
            won = subscriptions.start(tx, started)
            places = begun | {_place(each) for each in started if each.id in won}
            replaced = (each for each in given if each.state == "closing" and _place(each) in places)
            subscriptions.close(
                tx, (e._replace(state="closed", last_version=e.position.last) for e in replaced)
            )
            filled = [each for each in started if each.id in won and each.id in rows]
            changes.append(
                tx,
                (
                    (-e.id, e.first_version, change)
                    for e in filled
                    for change in masked_changes(rows[e.id], scan.entity)
                ),
            )
            unread = {
                e.routine_id for e in given if e.state == "closing" and e.checked_version < e.position.last
            }
            unread |= {each.routine_id for each in filled}
            eager = {each.routine_id for each in given if each.on_change and _place(each) in places}
            check_requests.ask(tx, eager & unread, "change")
        _report_start_overs(scan, (rows[each.id] for each in filled))
        return {each.routine_id for each in started if each.id in rows}

    def will_retry(self, watch_id: int) -> bool:
        """Whether its scan was only put off, so that an edit must still wait for its last changes."""
        error = self.failed.get(watch_id)
        return isinstance(error, GaveWay) or (isinstance(error, Slow) and error.lane < LAST_LANE)

    def note_invalid(self, loaded: Collection[Watch]) -> None:
        """Remember which watches hold their routines, so that intake need try only those again."""
        invalid = {each for each, error in self.failed.items() if isinstance(error, Invalid)}
        flagged = {each.id for each in loaded if each.is_invalid}
        if invalid - flagged or flagged - self.failed.keys():
            with self.store.begin() as tx:
                watches.mark_invalid(tx, invalid - flagged, True)
                watches.mark_invalid(tx, flagged - self.failed.keys(), False)

    @contextmanager
    def _writing(self) -> Iterator[Tx]:
        try:
            with self.store.begin() as tx:
                if tx.server != self.server:
                    raise Busy("the store restarted during the scan")
                yield tx
        except STORE_ERRORS as error:
            kind = Busy if is_contention(error) else SourceError
            raise kind(f"the store did not take the scan: {cause_of(error)}") from None


def advanced(update: WatchUpdate, mode: str) -> Watch:
    """The watch as it is once the update has been saved."""
    watch = update.watch
    return watch._replace(
        version=watch.version + 1,
        changed_version=watch.version + 1 if update.changes else watch.changed_version,
        mode=mode,
        state=update.state,
        total=update.total,
        max_updated_at_text=to_json(update.max_updated_at).decode(),
    )


def masked_changes(found: Changes, entity: Entity) -> Iterator[Change]:
    """A scan's changes as the store may hold them: without the values of masked columns."""
    # They count only if the settings have unmasked the column by the time that the change is read.
    masks = (
        Doubt("valueUnread", f'"{name}" was masked when a row was read', column=name)
        for name in entity.masked
    )
    view = View(entity.name, (), entity)
    for change in found.logged(*masks):
        if entity.masked and change.sample:
            change = change._replace(sample=to_json(view.row(json.loads(change.sample))).decode())
        if entity.masked and change.diffs:
            change = change._replace(diffs=json.dumps(list(map(view.diff, json.loads(change.diffs)))))
        yield change


def _write(tx: Tx, entity: Entity, updates: Sequence[WatchUpdate]) -> set[int]:
    buckets.clear(tx, [each.watch.id for each in updates if each.replaces_buckets and each.watch.version])
    fresh = ((each.watch.id, bucket) for each in updates for bucket in each.buckets)
    while some := list(islice(fresh, _BUCKETS_AT_ONCE)):
        buckets.put(tx, some)
    changed = [each for each in updates if each.changes]
    changes.append(
        tx,
        (
            (e.watch.id, e.watch.version + 1, change)
            for e in changed
            for change in masked_changes(e.changes, entity)
        ),
    )
    ids = {each.watch.id for each in changed}
    if ids:
        check_requests.ask(tx, subscriptions.to_check(tx, ids), "change")
    return ids


def _report_start_overs(scan: Scan, saved: Iterable[Changes]) -> None:
    for doubt, count in Counter(d for each in saved for d in each.doubts if d.kind == "startedOver").items():
        START_OVERS.inc(count)
        log.warning("watches_started_over", entity=scan.entity.name, count=count, cause=doubt.detail)


def _place(subscription: Subscription) -> tuple[str, str]:
    return subscription.routine_id, subscription.alias


_REST_SECONDS, FRESH_SECONDS = 600, 1
REST_FACTOR = 4
"""The rest after a poll is this many times as long, so polls take at most a fifth of the source's time."""


class ChangePoller:
    """Scans on behalf of routines with `onChange`, between their checks."""

    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._failing: dict[str, float] = {}
        """For each routine whose last scan failed, when to poll for it again."""
        self._found: dict[str, tuple[set[str], float]] = {}
        self._demote: dict[tuple[str, int], set[str]] = {}
        """By entity and lane, the routines that wait for a poll there."""
        self._resting: dict[tuple[str, int], float] = {}
        """By entity and lane, when to poll there again."""

    def poll(self, entity_name: str, watch_ids: Collection[int] | None = None, lane: int = LAST_LANE) -> bool:
        """With `watch_ids`, the entity's other watches are left out."""
        if watch_ids is None:
            return self._poll(entity_name, lane, lambda tx: subscriptions.polled(tx, entity_name))
        return self._poll(
            entity_name, lane, lambda tx: subscriptions.of_watches(tx, watch_ids, only_polled=True)
        )

    def lanes_waiting(self, entity_name: str) -> list[int]:
        ready = (each for each in tuple(self._demote) if self._resting.get(each, 0) <= time.monotonic())
        return sorted(lane for name, lane in ready if name == entity_name.casefold())

    def poll_demoted(self, entity_name: str, lane: int) -> bool:
        key, began = (entity_name.casefold(), lane), time.monotonic()
        waiting = self._demote.pop(key, set())

        def select(tx: Tx) -> list[Subscriber]:
            return [each for each in subscriptions.polled(tx, entity_name) if each.routine_id in waiting]

        has_asked, now = self._poll(entity_name, lane, select), time.monotonic()
        # A filter that ran out of time rests alone: the others in its lane must not pay for it.
        if all(self._failing.get(each, 0) <= now for each in waiting):
            self._resting[key] = now + REST_FACTOR * (now - began)
        return has_asked

    def _poll(self, entity_name: str, lane: int, select: Callable[[Tx], list[Subscriber]]) -> bool:
        asked: set[str] = set()

        def load(tx: Tx) -> list[Subscriber]:
            now = time.monotonic()
            due = [each for each in select(tx) if self._failing.get(each.routine_id, 0) <= now]
            asked.update(each.routine_id for each in due)
            return due

        result = self._scanner.run(load, lane)
        for routine_id, error in result.failed.items():
            if isinstance(error, Slow):
                self._demote.setdefault((entity_name.casefold(), error.lane), set()).add(routine_id)
        # Before a failure asks for its check, which must then scan for itself to meet the error.
        if result.changed or result.failed:
            self._found[entity_name.casefold()] = result.changed - result.failed.keys(), time.monotonic()
        failed = {each: error for each, error in result.failed.items() if not isinstance(error, Busy | Slow)}
        # Without a check, a routine that can no longer be polled would look quiet until its next tick.
        if untold := [each for each in failed if each not in self._failing]:
            with self._scanner.store.begin() as tx:
                check_requests.ask(tx, untold, "change")
        for routine_id, error in failed.items():
            # A filter that fails may be slow about it, so it is left to its own routine's checks.
            rest = _REST_SECONDS if isinstance(error, QueryError) else 0
            self._failing[routine_id] = time.monotonic() + rest
        self.note(asked, result)
        return bool(result.changed or untold)

    def just_found(self, entity_name: str) -> Collection[str]:
        routine_ids, at = self._found.get(entity_name.casefold(), ((), 0))
        return routine_ids if time.monotonic() < at + FRESH_SECONDS else ()

    def note(self, routine_ids: Collection[str], result: ScanResult) -> None:
        """Poll again for the routines that a scan found sound."""
        for routine_id in routine_ids if self._failing else ():
            if routine_id not in result.failed:
                self._failing.pop(routine_id, None)
