"""A check of a routine: what its tiers see, and the verdict that they come to."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal, NamedTuple, Self

from pydantic_core import from_json

from wakegate.model.delta import Cursors, Delta, Doubt, doubts_in_words
from wakegate.model.routine import Routine, RoutineRow
from wakegate.model.schedule import Timing

COUNT = (("", "totalChangedCount"),)
"""What tier 0 reads, for `Context.doubts_about`."""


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
    """What tiers 1 to 3 see of a check."""

    routine: Routine
    now: datetime
    deltas: Mapping[str, Delta] = field(default_factory=dict)
    signals: Sequence[Signal] = ()
    """Those that no wake has delivered yet, oldest first."""
    signal_doubts: Sequence[Doubt] = ()
    has_more_signals: bool = False
    """New ones, which follow in the next check."""
    on_schedule: bool = True
    last_woken_at: datetime | None = None
    last_run_at: datetime | None = None
    last_checked_at: datetime | None = None
    was_true: bool = False
    """Tier 1, when it last counted."""

    @property
    def changed_count(self) -> int:
        """Changed rows plus new signals."""
        return sum(d.changed_count for d in self.deltas.values()) + sum(s.is_new for s in self.signals)

    def doubts_about(self, read: Iterable[tuple[str, str]]) -> tuple[Doubt, ...]:
        """Those that bear on these fields of deltas, each given with its alias, or on variables with ""."""
        found: list[Doubt] = []
        for alias, name in read:
            if alias:
                found += (replace(each, watch=alias) for each in self.deltas[alias].doubts_about(name))
            elif name in ("totalChangedCount", "TotalChangedRecords"):
                found += self.doubts_about((each, "changedCount") for each in self.deltas)
                found += self.signal_doubts if self.has_more_signals else ()
            elif name == "signals":
                found += self.signal_doubts
        return tuple(dict.fromkeys(found))

    @property
    def doubts(self) -> tuple[Doubt, ...]:
        """All that the evidence came with."""
        own = (replace(each, watch=alias) for alias, delta in self.deltas.items() for each in delta.doubts)
        return (*own, *self.signal_doubts)

    def listing(self, most: int, first: Mapping[str, Iterable[Any]]) -> Self:
        """With lists of up to `most` items. They begin with the rows whose keys `first` has, by alias."""
        deltas = dict(self.deltas)
        for alias, delta in self.deltas.items():
            if alias in first or delta.is_longer_than(most):
                places = {key: n for n, key in enumerate(dict.fromkeys(map(repr, first.get(alias, ()))))}
                rows = sorted(delta.rows(), key=lambda row: places.get(repr(row.key), math.inf))
                deltas[alias] = delta.listing(rows, most)
        return replace(self, deltas=deltas)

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
            "key": routine.key and routine.key.value,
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
        *("key", "payload", "resumeState", "wakeReason", "workstreamKey"),
        *("routineId", "routineName", "routineType", "scheduleMode"),
    )
)


def iso(moment: datetime) -> str:
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


Outcome = Literal["wake", "skip", "deferred", "error"]
Tier = Literal["None", "Tier0", "Tier1", "Learned", "Tier2", "Tier3"]
Cause = Literal["schedule", "change", "signal", "forced", "manual"]


@dataclass(frozen=True, slots=True)
class Step:
    """What one part of the gate said, for `explain` and the history."""

    name: str
    answer: Literal["yes", "no", "unread", "error"]
    detail: str
    values: tuple[tuple[str, Any], ...] = ()


class Example(NamedTuple):
    """The rows of a check, as a gate that learns keeps them."""

    question: str
    text: str
    chance: float = 1
    """With which they were to be passed on."""
    was_low: bool = False
    was_skipped: bool = False
    model_said: bool | None = None


@dataclass(frozen=True, slots=True)
class Verdict:
    outcome: Outcome
    tier: Tier
    reason: str
    steps: tuple[Step, ...] = ()
    score: float | None = None
    tokens: int = 0
    cost: float = 0
    doubts: tuple[Doubt, ...] = ()
    """Those that kept a "no" from counting."""
    shadow_outcome: Outcome | None = None
    """What a shadow gate would have done."""
    error: str | None = None
    """What went wrong on the way to a wake. An `error` outcome has it in `reason`."""
    by_error: bool = False
    """A wake by `onError`, which counts against the hourly cap on those."""
    hold: bool = False
    """By `onError`: the routine shows as held, and is checked again at `retry_at`."""
    retry_at: datetime | None = None
    """When to check again after an error or a deferral."""
    memo: dict[str, Any] | None = None
    """The gate's own notes (attempts, tiers that have answered), handed back to it at the next check."""
    true_step: str | None = None
    """For `onlyWhenBecomesTrue`, if tier 1 was evaluated: its `step_id` if it was true, else ""."""
    example: Example | None = None

    def naming(self, doubts: Iterable[Doubt]) -> Verdict:
        """With a reason that names these doubts, and those that kept a "no" from counting."""
        said = self.doubts if self.steps and self.steps[-1].answer == "unread" else ()
        # A long value alone is no news to a target, and is in the envelope's `doubts`.
        unsaid = [d for d in dict.fromkeys((*self.doubts, *doubts)) if d not in said and not d.column]
        return replace(self, reason=f"{self.reason} ({doubts_in_words(unsaid)})") if unsaid else self


@dataclass(frozen=True, slots=True)
class CheckRequest:
    """Asks for a check outside the schedule."""

    state_id: str
    cause: Cause
    first_at: datetime
    last_at: datetime
    due_at: datetime
    parent_id: str | None = None
    """Of a key's: the routine."""
    id: int = 0


class RequiredColumn(NamedTuple):
    """A column that an expression can be seen to read."""

    place: str
    """Such as "tier1Expression, column 38"."""
    column: str
    entities: tuple[str, ...]
    """One of these must have it."""
    role: str | None


@dataclass(frozen=True, slots=True)
class Outline:
    """All that a quiet check needs of a routine's definition. Routines with the same one share it."""

    timing: Timing
    entities: frozenset[str]
    skips_when_quiet: bool
    columns: tuple[RequiredColumn, ...]
    is_split: bool = False


Deferral = tuple[str, datetime]
"""Why a check has to wait, and until when."""


@dataclass(slots=True, eq=False)
class Check:
    """One routine or key, from its claim to its verdict. Each step of the checker fills in more of it."""

    # From the claim. With the outline, this is all that a quiet check needs.
    id: str
    lease: str
    revision: int
    next_run_at: datetime | None
    wake_at: datetime | None
    check_at: datetime | None
    silent_since: datetime
    idle_checks: int
    failed_checks: int
    claimed_at: datetime
    on_schedule: bool
    parent_id: str | None = None
    """Where `id` is a key's: the routine's."""
    server: object = None
    """The store's, as `Tx.server` gives it."""
    asked_by: Collection[Cause] = ()
    """Besides the schedule."""
    outline: Outline = field(init=False)

    # From the scan.
    fault: Exception | None = None
    is_quiet: bool = False
    """Then its verdict is known, and nothing else is read."""

    # From the store.
    row: RoutineRow = field(init=False)
    context: Context = field(init=False)
    requests: Sequence[CheckRequest] = ()
    cause: Cause = "schedule"
    limit: Deferral | None = None
    cursors: Cursors | None = None
    """Where the cursors go once its changes are used up."""
    backlogs: Mapping[int, str] = field(init=False)

    # From the gate.
    verdict: Verdict | None = None
    ready_at: datetime | None = None
    """In place of a verdict: it is too soon, as during a debounce."""

    @classmethod
    def dry(cls, row: RoutineRow, now: datetime) -> Self:
        """Without a lease, and as if its tick had come."""
        times = row.next_run_at, row.wake_at, row.check_at, row.silent_since
        counts, parent_id = (row.idle_checks, row.failed_checks), row.id if row.key else None
        return cls(row.state_id, "", row.revision, *times, *counts, now, True, parent_id)

    @property
    def state_id(self) -> str:
        return self.id

    @property
    def key_id(self) -> str | None:
        return self.parent_id and self.id

    @property
    def lease_key(self) -> tuple[str, str]:
        return self.id, self.lease

    @property
    def timing(self) -> Timing:
        return self.outline.timing

    @property
    def source_error(self) -> str | None:
        return str(self.fault) if self.fault else None

    @property
    def is_by_cron(self) -> bool:
        now, row = self.context.now, self.row
        is_asked = any(moment and moment <= now for moment in (row.check_at, row.wake_at))
        return self.on_schedule and bool(self.context.routine.schedule.cron) and not (is_asked or row.key)

    @property
    def memo(self) -> dict[str, Any] | None:
        """That of the routine's previous verdict."""
        return from_json(self.row.gate_memo) if self.row.gate_memo else None
