"""The loop that checks what is due.

Checks go in batches through four steps: claim, scan, decide and record. A quiet check, in which nothing
changed and nothing else asks for a wake, goes from the scan straight to the record. A routine with
`forEach` is split in place of being decided, and its keys, which need no scan, are decided as routines are.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from functools import cache, lru_cache, partial
from operator import attrgetter

import structlog

from wakegate.changes.deltas import Reading
from wakegate.changes.scan import ScanResult
from wakegate.changes.source import Slow
from wakegate.engine import keys, telemetry
from wakegate.engine.app import App
from wakegate.engine.intake import Refusal
from wakegate.engine.loops import Batcher
from wakegate.engine.record import record
from wakegate.engine.replica import Replica
from wakegate.engine.telemetry import Tally
from wakegate.engine.validate import validate_all
from wakegate.expression.program import required_columns
from wakegate.gate import learned
from wakegate.gate.gate import QUIET, GateState, counted_window, skips_when_quiet, wake_limit
from wakegate.model.check import Cause, Check, Context, Outline
from wakegate.model.delta import Delta
from wakegate.model.errors import Invalid
from wakegate.model.routine import Routine, RoutineRow, parse
from wakegate.store import check_requests, leases, model_calls, runs, signals
from wakegate.store.database import Tx, cause_of
from wakegate.store.dialect import storable
from wakegate.store.keys import rows_of
from wakegate.store.leases import Written
from wakegate.store.tables import by_table, routine_key

log = structlog.get_logger()

BATCH = 5000
MOST_UNDER_WAY = 30_000
MOST_AT_MODELS = 20_000
"""Checks that wait for a model have a bound of their own, so that they keep no other check waiting."""
DECIDED_AT_ONCE = 500
RECORDED_AT_ONCE = 1250

_shared_outline = lru_cache(maxsize=4096)(Outline)


class Checker:
    def __init__(self, replica: Replica, refusals: Batcher[Refusal]) -> None:
        self._replica, self._refusals = replica, refusals
        self.tally = Tally(replica.store)
        self._outlines: dict[str, tuple[int, Outline]] = {}
        """By routine, with the revision that each is of."""
        self._outlined_with = replica.app
        self._lanes: dict[tuple[frozenset[str], bool, int], Batcher[Check]] = {}
        step = partial(Batcher[Check], replica.supervisor, on_failure=self._show_fault, workers=2)
        self._deciding = step("decide", self._decide, self._give_up, size=DECIDED_AT_ONCE)
        self._recording = step("record", self._record, size=RECORDED_AT_ONCE)
        self._splitting: dict[frozenset[str], Batcher[Check]] = {}
        self._at_models = 0

    # Claim

    async def step(self, only_keys_by: datetime | None = None) -> int:
        """Claim what is due and set about it. Returns how many routines and keys that was."""
        replica = self._replica
        room = min(BATCH, MOST_UNDER_WAY - len(replica.routines) + self._at_models)
        if room <= 0 or replica.is_stopping:
            return 0
        checks, parents = await replica.store.write(self._claim, room, replica.left_to_others(), only_keys_by)
        telemetry.LAST_SWEEP.set_to_current_time()
        if not checks:
            return 0
        if len(checks) == room:
            replica.wakeups.check.set()
        now = checks[0].claimed_at
        oldest = min((check.next_run_at or now) for check in checks)
        telemetry.CHECK_LAG.observe(max(0, (now - oldest).total_seconds()))
        replica.routines.take(check.lease_key for check in checks)
        outlines: dict[str, Outline] = {}
        try:
            outlines = await self._outline([*(each for each in checks if not each.parent_id), *parents])
        finally:
            replica.routines.drop(
                check.lease_key for check in checks if (check.parent_id or check.id) not in outlines
            )
        # Routines that share their entities are scanned together; those that failed last time, apart.
        groups = defaultdict(list)
        for check in checks:
            if outline := outlines.get(check.id):
                check.outline = outline
                groups[outline.entities, check.failed_checks > 0].append(check)
        self._deciding.add(check for check in checks if check.parent_id in outlines)
        for key, group in groups.items():
            self._lane(*key, 0).add(group)
        return len(checks)

    def _claim(
        self, tx: Tx, room: int, avoid: list[str], only_keys_by: datetime | None
    ) -> tuple[list[Check], list[Check]]:
        """Also a dry check of each routine that the keys are of, by which that is validated."""
        lease, seconds, parents = (
            self._replica.new_lease(),
            self._replica.settings.lease_seconds,
            list[Check](),
        )
        checks = [] if only_keys_by else leases.claim_due(tx, lease, seconds, room, avoid)
        asked = signals.routines_asked(tx, [check.id for check in checks])
        for check in checks if asked else ():
            check.asked_by = asked.get(check.id, ())
        if self._replica.has_keys:
            room, due_by = room - len(checks), only_keys_by or tx.now
            for row, some in keys.claim(tx, lease, seconds, room, avoid, due_by):
                checks += some
                parents.append(Check.dry(row, tx.now))
        for check in checks:
            check.server = tx.server
        return checks, parents

    async def _outline(self, checks: list[Check]) -> dict[str, Outline]:
        """Of the valid ones. A row is read and validated once for each revision, and after a reload."""
        app = self._replica.app
        if self._outlined_with is not app or len(self._outlines) > 500_000:
            self._outlines, self._outlined_with = {}, app
        known = self._outlines
        if unknown := [check for check in checks if known.get(check.id, (0,))[0] != check.revision]:
            for check in unknown:
                known.pop(check.id, None)
            found, refusals = await self._replica.reading((), _validate_all, app, unknown)
            known.update(found)
            self._refusals.add(refusals)
        return {check.id: known[check.id][1] for check in checks if check.id in known}

    # Scan

    def _lane(self, entities: frozenset[str], has_failed: bool, lane: int) -> Batcher[Check]:
        if (key := (entities, has_failed, lane)) not in self._lanes:
            scan, workers = partial(self._scan, entities, lane), 1 if lane else 3
            self._lanes[key] = Batcher(self._replica.supervisor, "scan", scan, self._give_up, workers=workers)
        return self._lanes[key]

    async def _scan(self, entities: frozenset[str], lane: int, checks: list[Check]) -> Sequence[Check]:
        started, tracker, result = time.monotonic(), self._replica.app.tracker, ScanResult()
        # The poll that asked for a check has done its scan.
        polled = tracker.poller.just_found(*entities) if len(entities) == 1 else ()
        unscanned = [check.id for check in checks if not (check.id in polled and _is_by_change(check))]
        if entities and unscanned:
            result = await self._replica.reading(entities, tracker.scan, unscanned, lane, lane=lane)
        quiet, others, lacks = [], [], cache(tracker.lacks)
        for check in checks:
            fault, columns = result.failed.get(check.id), check.outline.columns
            if isinstance(fault, Slow):
                self._lane(entities, check.failed_checks > 0, fault.lane).add([check])
            elif (
                fault or check.id in result.unread or not _may_be_quiet(check) or (columns and lacks(columns))
            ):
                check.fault = fault
                others.append(check)
            else:
                check.is_quiet, check.verdict = True, QUIET
                quiet.append(check)
        self._deciding.add(each for each in others if not each.outline.is_split)
        if split := [each for each in others if each.outline.is_split]:
            self._splitter(entities).add(split)
        self._recording.add(quiet)
        telemetry.SWEEP_DURATION.observe(time.monotonic() - started)
        return ()

    # Split

    def _splitter(self, entities: frozenset[str]) -> Batcher[Check]:
        if entities not in self._splitting:
            work, supervisor = partial(self._split, entities), self._replica.supervisor
            self._splitting[entities] = Batcher(
                supervisor, "split", work, self._give_up, on_failure=self._show_fault, workers=2, size=1
            )
        return self._splitting[entities]

    async def _split(self, entities: frozenset[str], checks: list[Check]) -> Sequence[Check]:
        replica, [check] = self._replica, checks
        with replica.routines.kept(check.lease_key):
            written, refusals = await replica.reading(entities, _split, replica.app, check)
        self._refusals.add(refusals)
        self._recorded(written)
        replica.has_keys = True
        replica.wakeups.check.set()
        return written.locked

    # Decide

    async def _decide(self, checks: list[Check]) -> Sequence[Check]:
        replica, decided = self._replica, []
        states, refusals = await replica.reading((), _decide_all, replica.app, checks)
        self._refusals.add(refusals)
        for check, state in states.items():
            if state and self._at_models < MOST_AT_MODELS:
                self._at_models += 1
                replica.supervisor.start(self._ask_models(check, state))
                continue
            if state:
                until = check.claimed_at + timedelta(seconds=30)
                check.verdict = state.defer("None", "too many checks are waiting for models", until)
            decided.append(check)
        self._recording.add(decided)
        refused = {each.row.lease_key for each in refusals}
        edited = [each for each in checks if each not in states and each.lease_key not in refused]
        # An edit ends the lease on its routine, but not those on the keys.
        if keyed := [each.lease_key for each in edited if each.parent_id]:
            await replica.store.write(leases.release, routine_key, keyed)
        replica.routines.drop(each.lease_key for each in edited)
        return ()

    async def _ask_models(self, check: Check, state: GateState) -> None:
        try:
            with self._replica.routines.kept(check.lease_key):
                check.verdict = await self._replica.app.gate.ask_models(state)
        except Exception:
            # The store is down, most likely. The lease runs out, and the check is made again.
            self._replica.routines.drop([check.lease_key])
            raise
        finally:
            self._at_models -= 1
        check.context = state.context
        self._recording.add([check])

    def _give_up(self, check: Check, error: Exception) -> bool:
        """A bug in one check becomes its error, unless even that cannot be decided."""
        if check.fault:
            return False
        check.fault = RuntimeError(f"wakegate failed in this check ({type(error).__name__}); see its log")
        is_split = not check.parent_id and check.outline.is_split
        (self._splitter(check.outline.entities) if is_split else self._deciding).add([check])
        return True

    # Record

    async def _record(self, checks: list[Check]) -> Sequence[Check]:
        replica = self._replica
        # An edit lets a routine be claimed again while its old check is still on its way here.
        latest = {each.id: each for each in checks}
        later = [each for each in checks if latest[each.id] is not each]
        with replica.supervisor.timed("record"):
            written = await replica.store.write(record, replica.settings, list(latest.values()))
        self._recorded(written)
        return [*written.locked, *later]

    def _recorded(self, written: Written[Check]) -> None:
        replica, (done, _, lost) = self._replica, written
        replica.routines.drop(each.lease_key for each in (*done, *lost))
        telemetry.LEASES_LOST.inc(len(lost))
        verdicts = Counter((verdict.tier, verdict.outcome) for each in done if (verdict := each.verdict))
        for labels, count in verdicts.items():
            telemetry.CHECKS.labels(*labels).inc(count)
        if done:
            self.tally.count(done[0].claimed_at, verdicts)
        for check in done:
            if not check.is_quiet:
                self._report(check)
        if any(outcome == "wake" for _, outcome in verdicts):
            replica.wakeups.deliver.set()
        replica.wakeups.find_due.set(0.02)

    def _report(self, check: Check) -> None:
        routine, verdict = check.context.routine, check.verdict
        if not verdict or (verdict.outcome, verdict.tier) == ("skip", "Tier0"):
            return
        if verdict.example:
            learned.count(verdict.example)
        write = log.warning if verdict.outcome == "error" else log.info
        write(
            "checked", routine=routine.name, outcome=verdict.outcome, tier=verdict.tier, reason=verdict.reason
        )
        if verdict.outcome == "error" and not check.row.failed_checks:
            self._replica.app.notifier.send(
                routine.notify_channels, f'"{routine.name}" is failing', verdict.reason
            )

    async def _show_fault(self, checks: Sequence[Check], error: Exception) -> None:
        cause = storable(f"its check could not be completed: {cause_of(error)}")
        for table, some in by_table(checks):
            await self._replica.store.write(
                leases.note_fault, table, [(*each.lease_key, cause) for each in some]
            )


def _is_by_change(check: Check) -> bool:
    return check.asked_by == {"change"} and not check.on_schedule and not check.failed_checks


def _may_be_quiet(check: Check) -> bool:
    """Whether, with no unread change, the gate can only say QUIET."""
    outline, now = check.outline, check.claimed_at
    return (
        outline.skips_when_quiet
        and check.on_schedule
        and not check.asked_by
        and not (check.wake_at and check.wake_at <= now)
        and not outline.timing.is_overdue(check.silent_since, now)
    )


def _rows_of(tx: Tx, checks: Sequence[Check]) -> dict[Check, RoutineRow]:
    """Without those that were edited, deleted or claimed anew since their claim."""
    # In an outage a check can wait for longer than its lease, and then meet its successor in one batch.
    latest = {each.id: each for each in sorted(checks, key=attrgetter("claimed_at"))}
    rows = rows_of(tx, checks)
    return {
        each: row
        for each in checks
        if latest[each.id] is each and (row := rows.get(each.id)) and row.revision == each.revision
    }


def _validate_all(app: App, checks: list[Check]) -> tuple[dict[str, tuple[int, Outline]], list[Refusal]]:
    with app.store.read() as tx:
        rows = _rows_of(tx, checks)
    valid, faults = validate_all(app, rows.values(), checks[0].claimed_at)
    refusals = [
        Refusal(row._replace(lease=e.lease), faults[e.id]) for e, row in rows.items() if e.id in faults
    ]
    return {routine.id: (routine.revision, _outline_of(routine)) for routine in valid.values()}, refusals


def _outline_of(routine: Routine) -> Outline:
    config = routine.config
    entities = frozenset(watch.entity_name.casefold() for watch in config.watched_entities)
    is_split = routine.is_split
    skips = is_split or skips_when_quiet(config.wake_gate)
    return _shared_outline(routine.timing, entities, skips, required_columns(routine), is_split)


def _split(app: App, check: Check) -> tuple[Written[Check], list[Refusal]]:
    refusals: list[Refusal] = []
    with app.store.read() as tx:
        routine = _load(tx, app, [check], refusals).get(check)
    try:
        if routine:
            return keys.split(app, check, routine), []
    except Invalid as error:
        refusals.append(Refusal(check.row._replace(lease=check.lease), error))
    return Written([], [], [] if refusals else [check]), refusals


def _decide_all(app: App, checks: list[Check]) -> tuple[dict[Check, GateState | None], list[Refusal]]:
    """A few at a time where their changes are many, since a check holds all its rows until it has decided."""
    states: dict[Check, GateState | None] = {}
    refusals: list[Refusal] = []
    size = len(checks)
    while checks:
        with app.store.read() as tx:
            loaded = _load(tx, app, checks[:size], refusals)
            watching = [r for check, r in loaded.items() if r.config.watched_entities and not check.fault]
            readings = app.tracker.read(tx, watching) if watching else {}
            later = {each.state_id for each in watching} - readings.keys()
            ready = {check: routine for check, routine in loaded.items() if check.id not in later}
            gather(tx, app, ready, readings)
        states.update((check, app.gate.decide(check)) for check in ready)
        checks, size = [check for check in loaded if check.id in later] + checks[size:], 2 * len(ready) or 1
    return states, refusals


def _load(tx: Tx, app: App, checks: list[Check], refusals: list[Refusal]) -> dict[Check, Routine]:
    """Give checks their rows and requests. Those that cannot be checked are added to `refusals`."""
    # Requests are read before what they stand for, so that answering them loses nothing.
    requests, rows = check_requests.of(tx, [check.id for check in checks]), _rows_of(tx, checks)
    loaded = {}
    for check, row in rows.items():
        routine, fault = parse(row), check.fault
        if row.key:
            check.outline = _shared_outline(routine.timing, frozenset(), False, ())
        if not fault and check.outline.columns:
            fault = app.tracker.unknown_columns([routine], ask=False).get(row.id)
        if isinstance(fault, Invalid):
            refusals.append(Refusal(row._replace(lease=check.lease), fault))
        else:
            check.row, check.requests, loaded[check] = row, requests.get(check.id, ()), routine
    return loaded


def gather(tx: Tx, app: App, checks: Mapping[Check, Routine], readings: Mapping[str, Reading]) -> None:
    """Give checks that have their rows all else that the gate needs. It writes nothing."""
    arrived = signals.undelivered(tx, [check.id for check in checks])
    for check, routine in checks.items():
        row, signalled, watches = check.row, arrived[check.id], routine.config.watched_entities
        reading = readings.get(check.id) or Reading({each.key: Delta(each.entity_name) for each in watches})
        check.cursors, check.backlogs = reading.cursors, reading.backlogs
        check.context = Context(
            routine=routine,
            now=tx.now,
            deltas=reading.deltas,
            signals=signalled.signals,
            signal_doubts=tuple(signalled.doubts),
            has_more_signals=signalled.has_more_new,
            on_schedule=check.on_schedule,
            last_woken_at=row.last_woken_at,
            last_run_at=row.last_run_at,
            last_checked_at=row.last_checked_at,
            was_true=bool(
                row.true_step and row.true_step == routine.config.wake_gate.step_id("tier1Expression")
            ),
        )
        check.cause = _cause(check)
    # A key is claimed only if the limits have a wake left for it.
    windows = {
        e: counted_window(r.config.limits, by_cron=e.is_by_cron) for e, r in checks.items() if not r.key
    }
    wakes = runs.wakes_since(tx, {each.id: tx.now - window for each, window in windows.items() if window})
    spent = model_calls.over_budget(tx, checks.values(), app.settings.max_cost_per_day)
    for check, routine in checks.items():
        check.limit = spent.get(routine.id)
        if windows.get(check) and not check.limit:
            recent = wakes.get(check.id, ())
            check.limit = wake_limit(routine.config.limits, recent, tx.now, by_cron=check.is_by_cron)


def _cause(check: Check) -> Cause:
    if any(request.cause == "manual" for request in check.requests):
        return "manual"
    if any(signal.is_new for signal in check.context.signals):
        return "signal"
    return "schedule" if check.on_schedule else "change"
