"""A draft's condition, tried on one recent change at a time. It changes nothing, and calls no model."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from wakegate.changes.entity import from_json
from wakegate.changes.subscriptions import may_show, spec_of
from wakegate.engine.app import App
from wakegate.model.check import Context
from wakegate.model.config import WakeGate
from wakegate.model.delta import Delta
from wakegate.model.routine import Routine
from wakegate.store import changes, watches
from wakegate.store.changes import ChangeKind, Entry

MOST_CHANGES = 10
_MOST_WATCHES, _CHANGES_A_WATCH = 10, 100


class RowChange(NamedTuple):
    key: Any
    kind: ChangeKind
    row: dict[str, Any] | None
    found_at: datetime | None = None
    diffs: tuple[dict[str, Any], ...] = ()


class Tried(NamedTuple):
    change: RowChange
    answer: Literal["yes", "no", "unread", "error"]
    detail: str


class Trial(NamedTuple):
    tried: list[Tried]
    is_recorded: bool
    """False where no change is on record, and rows as they are now stand in as added ones."""


def try_condition(app: App, draft: Routine, total: int) -> Trial:
    """Its tier 1, on its first watch, which has `total` rows. Raises Invalid or SourceError."""
    gate = WakeGate().model_copy(update={"tier1_expression": draft.config.wake_gate.tier1_expression})
    draft = replace(draft, config=draft.config.model_copy(update={"wake_gate": gate}))
    recorded = _recorded(app, draft)
    return Trial(
        [_tried(app, draft, each, total) for each in recorded or _present(app, draft)], bool(recorded)
    )


def _recorded(app: App, draft: Routine) -> list[RowChange]:
    """What any routine's watch of the entity found. Of another filter: the rows that meet this one now."""
    watched = draft.config.watched_entities[0]
    spec = spec_of(app.settings, draft, watched)
    with app.store.read() as tx:
        usable = [
            each
            for each in watches.of_entity(tx, spec.entity)
            if each.changed_version and may_show(each, spec) and each.spec.diffs >= spec.diffs
        ]
        usable.sort(key=lambda each: (each.spec.filter != spec.filter, -each.total))
        logged = [
            (found_at, entry, watch.spec.filter == spec.filter)
            for watch in usable[:_MOST_WATCHES]
            for found_at, entry in changes.latest(tx, watch.id, _CHANGES_A_WATCH)
        ]
    unsure = list({entry.key for _, entry, is_alike in logged if entry.sample and not is_alike})
    inside = app.tracker.rows_under(draft, watched, [spec.filter], unsure)[0] if unsure else {}
    found: dict[tuple[str, str | None], RowChange] = {}
    for found_at, entry, is_alike in sorted(logged, key=lambda each: each[0], reverse=True):
        is_readable = entry.sample or entry.after is None
        if is_readable and (is_alike or (entry.sample and entry.key in inside)):
            # Each watch of a row logs the same change.
            found.setdefault((entry.key, entry.sample), _change(app, spec.entity, spec.role, found_at, entry))
        if len(found) == MOST_CHANGES:
            break
    return list(found.values())


def _change(app: App, entity: str, role: str | None, found_at: datetime, entry: Entry) -> RowChange:
    row = app.tracker.shown(entity, role, entry.sample) if entry.sample else None
    diffs = tuple(from_json(entry.diffs)) if entry.diffs else ()
    return RowChange(from_json(entry.key), changes.net(entry, entry) or "updated", row, found_at, diffs)


def _present(app: App, draft: Routine) -> list[RowChange]:
    entity, rows = app.tracker.first_rows(draft, MOST_CHANGES)
    keys = ([row.get(column.name) for column in entity.key] for row in rows)
    return [RowChange(key if key[1:] else key[0], "added", row) for key, row in zip(keys, rows, strict=True)]


def _tried(app: App, draft: Routine, change: RowChange, total: int) -> Tried:
    """As if it were all that a check found."""
    deltas = {each.key: Delta(each.entity_name) for each in draft.config.watched_entities}
    watched, is_removed = draft.config.watched_entities[0], change.kind == "removed"
    deltas[watched.key] = Delta(
        watched.entity_name,
        added_count=int(change.kind == "added"),
        updated_count=int(change.kind == "updated"),
        removed_count=int(is_removed),
        total_matching_count=total,
        sample_records=[] if change.row is None else [change.row],
        sample_keys=[] if is_removed else [change.key],
        removed_keys=[change.key] if is_removed else [],
        record_change_count=len(change.diffs),
        record_changes=change.diffs,
        pending_count=1,
        pending_keys=[change.key],
    )
    steps = app.gate.start(Context(routine=draft, now=datetime.now(UTC), deltas=deltas)).steps
    return Tried(change, steps[-1].answer, steps[-1].detail) if steps else Tried(change, "yes", "")
