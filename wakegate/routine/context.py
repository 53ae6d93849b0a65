"""What tiers 1 to 3 see of a check."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, Self

from pydantic.alias_generators import to_camel

from wakegate.routine.routine import Routine


@dataclass(frozen=True, slots=True)
class Delta:
    """What changed in one watch since the routine's last verdict. Every value is plain JSON.

    A key is the key column's value, or a list of the values where the key has several columns.
    """

    entity_name: str
    added_count: int = 0
    updated_count: int = 0
    removed_count: int = 0
    total_matching_count: int = 0
    max_updated_at: Any = None
    sample_records: Sequence[dict[str, Any]] = ()
    """The added and updated rows."""
    sample_keys: Sequence[Any] = ()
    """The key of each sample record, in the same order."""
    removed_keys: Sequence[Any] = ()
    record_change_count: int = 0
    record_changes: Sequence[dict[str, Any]] = ()
    """Each has `key`, `type` (Create, Update or Delete), `actor` and `changes`."""
    truncated: bool = False
    """Some changed rows, or part of a row's text, are missing from the lists above."""
    pending_count: int = 0
    pending_keys: Sequence[Any] = ()

    @property
    def changed_count(self) -> int:
        return self.added_count + self.updated_count + self.removed_count

    def as_json(self) -> dict[str, Any]:
        values = ((public, getattr(self, name)) for name, public in _DELTA_NAMES.items())
        return {public: list(value) if isinstance(value, tuple) else value for public, value in values}

    @classmethod
    def from_json(cls, given: Mapping[str, Any]) -> Self:
        names = (each.name for each in fields(cls))
        return cls(**{name: given[_DELTA_NAMES[name]] for name in names if _DELTA_NAMES[name] in given})


_DELTA_NAMES = {name: to_camel(name) for name in ("changed_count", *(each.name for each in fields(Delta)))}
DELTA_FIELDS = frozenset(_DELTA_NAMES.values())


@dataclass(frozen=True, slots=True)
class Signal:
    id: int
    payload: Any
    created_at: datetime
    dedupe_key: str | None = None
    urgent: bool = False
    is_new: bool = True
    """False once a gate has said no to it; it then waits for the next wake."""

    def as_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "payload": self.payload,
            "dedupeKey": self.dedupe_key,
            "urgent": self.urgent,
            "createdAt": iso(self.created_at),
        }


@dataclass(frozen=True, slots=True, kw_only=True)
class Context:
    routine: Routine
    now: datetime
    deltas: Mapping[str, Delta] = field(default_factory=dict)
    signals: Sequence[Signal] = ()
    """Those that no wake has delivered yet, oldest first."""
    on_schedule: bool = True
    last_woken_at: datetime | None = None
    last_run_at: datetime | None = None
    last_checked_at: datetime | None = None

    @property
    def changed_count(self) -> int:
        """Changed rows plus new signals."""
        return sum(d.changed_count for d in self.deltas.values()) + sum(s.is_new for s in self.signals)

    def variables(self) -> dict[str, Any]:
        """The context as plain JSON, under the names that expressions and templates use."""
        routine, config, changed = self.routine, self.routine.config, self.changed_count
        deltas = {alias: delta.as_json() for alias, delta in self.deltas.items()}
        return {
            "deltas": deltas,
            "watermarks": deltas,
            "totalChangedCount": changed,
            "TotalChangedRecords": changed,
            "signals": [signal.as_json() for signal in self.signals],
            "elapsedMinutes": self._minutes_since(self.last_woken_at),
            "minutesSinceLastRun": self._minutes_since(self.last_run_at),
            "minutesSinceLastCheck": self._minutes_since(self.last_checked_at),
            "isScheduledWakeTimeReached": self.on_schedule,
            "payload": routine.payload,
            "resumeState": config.resume_state or {},
            "wakeReason": config.wake_reason,
            "workstreamKey": config.workstream_key,
            "routineId": routine.id,
            "routineName": routine.name,
            "routineType": routine.routine_type,
            "scheduleMode": routine.schedule.mode,
            "nowIso": iso(self.now),
        }

    def _minutes_since(self, moment: datetime | None) -> float:
        # Counting from creation lets `minutesSinceLastRun > 60` come true for a routine that never ran.
        return (self.now - (moment or self.routine.created_at)).total_seconds() / 60


VARIABLES = frozenset(
    (
        *("deltas", "watermarks", "totalChangedCount", "TotalChangedRecords", "signals", "nowIso"),
        *("elapsedMinutes", "minutesSinceLastRun", "minutesSinceLastCheck", "isScheduledWakeTimeReached"),
        *("payload", "resumeState", "wakeReason", "workstreamKey"),
        *("routineId", "routineName", "routineType", "scheduleMode"),
    )
)


def iso(moment: datetime) -> str:
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
