"""Writing checks to the store. A verdict, its history, its run and what it uses up commit together.

A "no" moves the checked cursor here. A wake moves no cursor: that waits for its run to succeed, in `finish`.
"""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from pydantic_core import to_json

from wakegate.gate.gate import HOUR, counted_window
from wakegate.model.check import Check, CheckRequest, Verdict
from wakegate.model.key import Key
from wakegate.model.routine import target_key
from wakegate.model.run import RunSnapshot, digests, envelope
from wakegate.model.schedule import Checked, earliest, next_check
from wakegate.settings.root import Settings
from wakegate.store import check_requests, examples, keys, leases, routines, runs, signals, subscriptions
from wakegate.store import checks as history
from wakegate.store.database import Tx
from wakegate.store.dialect import storable
from wakegate.store.leases import CheckUpdate, LeaseKey, Written
from wakegate.store.tables import by_table


def record(tx: Tx, settings: Settings, checks: Sequence[Check]) -> Written[Check]:
    """It ends their leases. Of a check whose lease is lost, nothing is written."""
    if outdated := _outdated(tx, checks):
        # Their requests stay unanswered and their times due, so they are claimed again.
        for table, some in by_table(list(outdated)):
            leases.release(tx, table, [each.lease_key for each in some])
        checks = [each for each in checks if each not in outdated]
    _cap_error_wakes(tx, settings, checks)
    updates = {each: _update(settings, each, each.verdict) for each in checks if each.verdict}
    ids, locked = set[str](), set[LeaseKey]()
    for table, some in by_table(checks):
        ids |= leases.release(tx, table, [each.lease_key for each in some if not each.verdict])
        ids |= leases.record_checks(tx, table, [updates[each] for each in some if each.verdict])
        locked |= leases.still_held(tx, table, [each.lease_key for each in some if each.id not in ids])
    done, rest = [each for each in checks if each.id in ids], [each for each in checks if each.id not in ids]
    if decided := [each for each in done if not each.is_quiet]:
        _follow_up(tx, settings, decided, updates)
    lost = [*outdated, *(each for each in rest if each.lease_key not in locked)]
    return Written(done, [each for each in rest if each.lease_key in locked], lost)


def _outdated(tx: Tx, checks: Sequence[Check]) -> set[Check]:
    """Those that began before the store restarted, and keys whose routine has been edited since."""
    parents = {each.parent_id for each in checks if each.parent_id}
    revisions = routines.revisions(tx, parents) if parents else {}
    return {
        each
        for each in checks
        if each.server != tx.server or (each.parent_id and revisions.get(each.parent_id) != each.revision)
    }


def _update(settings: Settings, check: Check, verdict: Verdict) -> CheckUpdate:
    """What the check writes to its routine."""
    now, next_run_at, idle = check.claimed_at, check.next_run_at, check.idle_checks
    if check.on_schedule:
        retry_at = _retry_at(settings, check) if verdict.outcome in ("deferred", "error") else None
        # Asking a source again costs nothing, so after its error the cron goes on as well.
        event = Checked(now, retry_at, not verdict.retry_at, bool(check.parent_id))
        next_run_at, idle = next_check(check, event), min(idle + 1, 10)
    elif check.parent_id:
        next_run_at = earliest(next_run_at, next_check(check, Checked(now, is_key=True)))
    said = verdict.outcome, verdict.tier, verdict.reason
    update = CheckUpdate(check.id, check.lease, check.next_run_at, next_run_at, now, *said, idle)
    if check.is_quiet:
        return update
    failed, woken = verdict.outcome == "error", verdict.outcome == "wake"
    was_gated = verdict.tier != "None" or check.cause != "schedule"
    error = verdict.reason if failed else verdict.error
    memo = verdict.memo or (check.memo if verdict.retry_at or failed else None)
    return update._replace(
        last_reason=storable(verdict.reason),
        idle_checks=0 if woken and was_gated else idle,
        failed_checks=check.failed_checks + 1 if failed else 0,
        check_error=error and storable(error),
        hold="gate" if verdict.hold else None,
        gate_memo=to_json(memo).decode() if memo and not woken else None,
        live_run_id=str(uuid.uuid4()) if woken else None,
    )


def _retry_at(settings: Settings, check: Check) -> datetime:
    pause = timedelta(seconds=settings.retry.delay(check.row.failed_checks + 1))
    return (check.verdict and check.verdict.retry_at) or check.context.now + pause


def _follow_up(tx: Tx, settings: Settings, checks: list[Check], updates: Mapping[Check, CheckUpdate]) -> None:
    """All that goes with the routines' own rows, which are locked by now."""
    new_runs, records, refused, learnt = [], [], [], []
    for check in checks:
        if not (verdict := check.verdict):
            continue
        update = updates[check]
        if update.live_run_id:
            new_runs.append(_new_run(update.live_run_id, check, verdict, update))
        # A skip without a tier is that of a routine past its end. Nobody has said no to its changes.
        if verdict.outcome == "skip" and verdict.tier != "None":
            refused.append(check)
        if (verdict.outcome, verdict.tier) != ("skip", "Tier0"):
            records.append(_history(check, verdict, update))
        if verdict.example and verdict.outcome in ("wake", "skip"):
            learnt.append((verdict.example, check.row.id, check.key_id, update.live_run_id, verdict.cost))
    runs.add(tx, new_runs)
    examples.add(tx, learnt)
    for table, some in by_table(checks):
        routines.note_gates(tx, dict(filter(None, map(_gate_fault, some))), table)
    for table, some in by_table(refused):
        steps = {e.id: (e.verdict.true_step,) for e in some if e.verdict and e.verdict.true_step is not None}
        routines.edit(tx, ("true_step",), steps, table)
    history.record(tx, records)
    subscriptions.ack_checked(tx, [check.cursors for check in refused if check.cursors])
    subscriptions.keep_backlogs(tx, {key: text for each in refused for key, text in each.backlogs.items()})
    signals.mark(
        tx, [each.id for check in refused for each in check.context.signals if each.is_new], "waiting"
    )
    check_requests.answer(tx, [request.id for check in checks for request in check.requests])
    check_requests.add(tx, [_request(check, at) for check in checks if (at := _again_at(settings, check))])
    skipped = [(each, each.row.key) for each in refused if each.row.key]
    keys.ack(tx, {key.id: key.changed_version for _, key in skipped}, is_delivered=False)
    keys.compact(tx, [key.id for _, key in skipped if key.checked_version > key.woken_version])
    keys.forget(tx, [key.id for check, key in skipped if _is_gone(check, key)])


def _is_gone(check: Check, key: Key) -> bool:
    """Its last row is removed. If the wake for that has asked for another, the key stays until then."""
    is_awaited = any(each and each > check.claimed_at for each in (check.wake_at, check.check_at))
    return key.total == 0 and (key.changed_version > key.checked_version or not is_awaited)


def _gate_fault(check: Check) -> tuple[str, tuple[str | None, str | None]] | None:
    """A step of the gate that has failed, or has worked again. Until then its fault stays on the routine."""
    gate, steps = check.context.routine.config.wake_gate, check.verdict.steps if check.verdict else ()
    had_changes = bool(check.context.changed_count)
    if steps and steps[-1].answer == "error":
        return check.id, (storable(steps[-1].detail), f"{gate.step_id(steps[-1].name)} {had_changes:d}")
    step_id, _, failed_on_changes = (check.row.failed_step or "").rpartition(" ")
    if step_id and gate.step_id(step_id.split()[0]) != step_id:
        return check.id, (None, None)
    # What failed on a row has not worked again by reading none.
    if (
        step_id
        and (had_changes or failed_on_changes == "0")
        and any(gate.step_id(e.name) == step_id for e in steps)
    ):
        return check.id, (None, None)
    return None


def _again_at(settings: Settings, check: Check) -> datetime | None:
    """When to come back to the changes or signals that asked for this check, if it left them unanswered."""
    verdict, context = check.verdict, check.context
    if not verdict:
        return check.ready_at
    if verdict.outcome in ("deferred", "error"):
        return None if check.on_schedule else _retry_at(settings, check)
    if verdict.outcome == "wake" and check.fault:
        return _retry_at(settings, check) if context.routine.config.trigger.on_change else None
    has_ended = (verdict.outcome, verdict.tier) == ("skip", "None")
    return context.now if context.has_more_signals and not has_ended else None


def _request(check: Check, due_at: datetime) -> CheckRequest:
    """It keeps the times of those that it replaces, from which a debounce counts."""
    first_at = min((each.first_at for each in check.requests), default=due_at)
    last_at = max((each.last_at for each in check.requests), default=due_at)
    return CheckRequest(check.id, "change", first_at, last_at, due_at, check.parent_id)


def _new_run(wake_id: str, check: Check, verdict: Verdict, update: CheckUpdate) -> runs.NewRun:
    context, by_cron = check.context, check.is_by_cron
    routine, now = context.routine, context.now
    window = counted_window(routine.config.limits, by_cron=by_cron) or (HOUR if verdict.by_error else None)
    key = routine.key and routine.key._replace(state=None)
    has_changes = (
        key.changed_version > key.checked_version
        if key
        else check.cursors and routine.config.trigger.on_change
    )
    snapshot = RunSnapshot(
        cursors=check.cursors or None,
        key=key,
        true_step=verdict.true_step,
        signal_ids=[signal.id for signal in context.signals],
        on_schedule=check.on_schedule,
        is_asked_for=bool(context.signals or has_changes),
        next_run_at=update.next_run_at,
        wake_at=check.row.wake_at,
        digests=digests(check.row),
    )
    return runs.NewRun(
        id=wake_id,
        routine_id=routine.id,
        cause=check.cause,
        target_type=routine.target_type,
        target=target_key(routine.target_type, routine.target_id),
        created_at=now,
        ready_at=now,
        keep_until=now + window if window else None,
        by_cron=by_cron,
        by_error=verdict.by_error,
        envelope=to_json(envelope(wake_id, check.cause, verdict, context), inf_nan_mode="strings").decode(),
        basis=snapshot.text,
        key_id=check.key_id,
        key=key.text if key else None,
    )


def _history(check: Check, verdict: Verdict, update: CheckUpdate) -> history.CheckRecord:
    context = check.context
    # `watermarks` repeats `deltas`.
    seen = {name: value for name, value in context.variables().items() if name != "watermarks"}
    if not update.live_run_id:
        # Those that wait are in the records of the checks that first saw them.
        seen["signals"] = [each.as_json() for each in context.signals if each.is_new]
    return history.CheckRecord(
        routine_id=context.routine.id,
        key_id=check.key_id,
        key=check.row.key.text if check.row.key else None,
        first_checked_at=context.now,
        checked_at=context.now,
        outcome=verdict.outcome,
        decided_by_tier=verdict.tier,
        cause=check.cause,
        reason=update.last_reason,
        score=verdict.score,
        changed_count=context.changed_count,
        tokens=verdict.tokens,
        cost_usd=verdict.cost,
        run_id=update.live_run_id,
        shadow_outcome=verdict.shadow_outcome,
        steps=to_json(verdict.steps, inf_nan_mode="strings", fallback=str).decode(),
        context=to_json(seen, inf_nan_mode="strings").decode(),
    )


def _cap_error_wakes(tx: Tx, settings: Settings, checks: Sequence[Check]) -> None:
    """A provider's outage must not run up costs: past the hourly cap, wakes by `onError` wait."""
    if not (by_error := [(each, each.verdict) for each in checks if each.verdict and each.verdict.by_error]):
        return
    most = settings.max_error_wakes_per_hour
    room = max(0, most - len(runs.error_wakes_since(tx, tx.now - HOUR)))
    for check, verdict in by_error[room:]:
        # Sooner than the cap has room, since by then the model may well answer again.
        retry_at = tx.now + timedelta(seconds=min(300, settings.retry.delay(settings.retry.attempts)))
        reason = f"the limit max_error_wakes_per_hour of {most} is reached"
        check.verdict = replace(verdict, outcome="deferred", reason=reason, by_error=False, retry_at=retry_at)
