"""What a request to `schedule_wake` makes of a routine. Nothing here reads or writes."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from pydantic_core import to_json

from wakegate.daemon.replies import GUARDED, storable_json
from wakegate.gate.precedence import DEFAULT_WAKES_PER_HOUR
from wakegate.routine.config import read_object
from wakegate.routine.context import iso
from wakegate.routine.cron import next_tick, zone_named
from wakegate.routine.errors import Conflict, Invalid
from wakegate.routine.reply import CONFIG_KEYS, read_reply
from wakegate.routine.schedule import Mode, earliest
from wakegate.routine.wake_request import WakeRequest
from wakegate.settings.targets import TargetSettings
from wakegate.store.routines import Row
from wakegate.store.workstreams import Workstream

_TIMES = ("wakeAt", "wakeInMinutes", "checkAt", "checkInMinutes")
_AS_IN_A_REPLY = ("workstreamKey", "resumeState", "wakeReason", *_TIMES)
_TICKS_TRIED = 130
"""Enough to see every gap within a minute or an hour, and the one into the next."""


@dataclass(frozen=True, slots=True)
class Draft:
    row: Row
    notes: tuple[str, ...]
    """Where the result is not quite what was asked for."""


def draft(found: Workstream, request: WakeRequest, own: TargetSettings, now: datetime) -> Draft:
    """A new routine comes as one that is finished and has no configuration."""
    row, given = found.row, request.given()
    if row.status == "Disabled":
        if not found.is_finished:
            raise Conflict(f'an operator disabled "{request.workstream_key}", and only one can resume it')
        row = row._replace(status="Active", next_run_at=None, wake_at=None, check_at=None)
    config = read_object("wake_configuration", row.wake_configuration)
    if not config:
        config = {"workstreamKey": request.workstream_key, "limits": _limits(own)}
    config |= {key: given[key] for key in (*CONFIG_KEYS, "trigger") if key in given}
    if found.is_own:
        row = _reshaped(row, config, request, own, now)
    else:
        _require_rights(request, own)
    row, notes = _timed(row._replace(wake_configuration=storable_json(config)), request, own, now)
    if found.is_own and (found.is_finished or request.clear or row.schedule_mode != found.row.schedule_mode):
        _require_an_occasion(row, config, now)
    if row.status == "Paused":
        notes.append("an operator has paused this routine: it is saved, but sleeps until they resume it")
    if row.end_at and row.end_at < max(filter(None, (now, row.wake_at, row.check_at))):
        notes.append(
            f"an operator has set this routine to end at {iso(row.end_at)}: no wake comes after that"
        )
    return Draft(row, tuple(notes))


def _limits(own: TargetSettings) -> dict[str, int]:
    """Written out, since only then does the hourly limit count wakes by cron."""
    seconds = max(own.min_interval_seconds, 3600 / DEFAULT_WAKES_PER_HOUR)
    daily = {"maxWakesPerDay": max(1, int(86_400 / seconds))} if seconds > 3600 else {}
    return {"maxWakesPerHour": max(1, int(3600 / seconds))} | daily


def _require_rights(request: WakeRequest, own: TargetSettings) -> None:
    """On an operator's routine, an agent may change what its reply could."""
    asked = (request.given().keys() - {"clear"}) | set(request.clear)
    if refused := sorted(asked - {*_AS_IN_A_REPLY, *own.may_set}):
        why = ", which may_set does not list" if set(refused) <= set(GUARDED) else ""
        raise Invalid(
            f'an operator made "{request.workstream_key}", so you cannot change its {", ".join(refused)}{why}'
            ": leave that out, or use another workstreamKey"
        )


def _reshaped(
    row: Row, config: dict[str, Any], request: WakeRequest, own: TargetSettings, now: datetime
) -> Row:
    """The schedule that fits what the routine now waits for. It fills the defaults into `config`."""
    cron = None if "cron" in request.clear else request.cron or row.cron_expression
    zone, watches = request.timezone or row.timezone, config.get("watchedEntities")
    zone_named(zone)
    if request.cron:
        _require_slow_enough(request.cron, own.min_interval_seconds, now)
    for part, key, given, is_default in (
        ("wakeGate", "skipIfUnchanged", request.wake_gate, request.watched_entities or request.wake_gate),
        ("trigger", "onChange", request.trigger, not cron),
    ):
        stored = config.get(part) or {}
        if watches and is_default:
            config[part] = {key: True} | stored
        elif request.watched_entities == () and not given and key in stored:
            # It goes with the watches, or the routine would wait for changes that cannot come.
            config[part] = {name: value for name, value in stored.items() if name != key}
    mode: Mode = row.schedule_mode
    if request.cron or request.watched_entities is not None or "cron" in request.clear:
        mode = "Recurring" if cron else "Adaptive" if watches else "OneShot"
    message = row.initial_message if request.message is None else request.message or None
    return row._replace(schedule_mode=mode, cron_expression=cron, timezone=zone, initial_message=message)


def _require_slow_enough(cron: str, seconds: float, now: datetime) -> None:
    # In UTC, since a change of the clocks would make a daily cron look an hour too fast.
    tick = next_tick(cron, "UTC", now)
    for _ in range(_TICKS_TRIED):
        previous, tick = tick, next_tick(cron, "UTC", tick)
        if (gap := (tick - previous).total_seconds()) < seconds:
            raise Invalid(
                f'cron "{cron}" fires {gap:g} seconds apart, and you may be woken at most every '
                f"{seconds:g} seconds (min_interval_seconds): use a slower one"
            )
        if tick > now + timedelta(days=4 * 366):
            break


def _timed(row: Row, request: WakeRequest, own: TargetSettings, now: datetime) -> tuple[Row, list[str]]:
    times = {key: value for key, value in request.given().items() if key in _TIMES}
    asked = read_reply(to_json(times), now, zone_named(row.timezone))
    if asked.problems:
        raise Invalid(asked.problems[0].removeprefix("left out of the reply: "))
    woken_at = now if row.live_run_id else row.last_woken_at
    soonest = woken_at and woken_at + timedelta(seconds=own.min_interval_seconds)
    notes = []

    def settled(name: str, wanted: datetime | None, stored: datetime | None) -> datetime | None:
        if not wanted:
            return None if name in request.clear else stored
        if wanted < now - timedelta(minutes=1):
            raise Invalid(f"{name} {iso(wanted)} is in the past: it is now {iso(now)}")
        if soonest and wanted < soonest and wanted != stored:
            gap = f"{own.min_interval_seconds:g} seconds after your last wake (min_interval_seconds)"
            notes.append(f"{name} is put off to {iso(soonest)}, {gap}")
            return soonest
        return wanted

    wake_at = settled("wakeAt", asked.wake_at, row.wake_at)
    check_at = settled("checkAt", asked.check_at, row.check_at)
    if (wake_at, check_at) == (row.wake_at, row.check_at):
        return row, notes
    # The intake finds the next check anew, unless that is a tick of the cron, which must not be lost.
    before = earliest(row.wake_at, row.check_at)
    is_tick = row.cron_expression and row.next_run_at and not (before and before <= row.next_run_at)
    return row._replace(
        wake_at=wake_at, check_at=check_at, next_run_at=row.next_run_at if is_tick else None
    ), notes


def _require_an_occasion(row: Row, config: dict[str, Any], now: datetime) -> None:
    """With nothing to wait for, a OneShot would wake at once."""
    is_answered = row.live_run_id and row.wake_at and row.wake_at < now
    if row.schedule_mode == "OneShot" and not (
        (row.wake_at and not is_answered) or row.check_at or config.get("wakeGate")
    ):
        raise Invalid(
            "say when to wake you: give wakeAt, wakeInMinutes, cron or watchedEntities. "
            "To be woken no more, use cancel_wake"
        )
