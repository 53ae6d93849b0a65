"""All that is wrong with a draft, each mistake at its field.

The daemon stops at a routine's first fault. Here each part is put to the same checks apart from the others.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic.alias_generators import to_snake

from wakegate.changes.source import SourceError
from wakegate.engine.app import App
from wakegate.model.config import WakeConfiguration, WakeGate, WatchedEntity, read_object, storable_json
from wakegate.model.errors import Invalid
from wakegate.model.routine import Owner, Routine, RoutineRow, parse
from wakegate.model.schedule import Schedule
from wakegate.model.zones import zone_named
from wakegate.operations.definition import Definition, row_of
from wakegate.operations.editing import TAKEN, duplicates_in
from wakegate.operations.lookup import owner_in, routine_in
from wakegate.settings.root import named
from wakegate.store.database import Tx

CONFIG = "wake_configuration"
_REQUIRED = {"name": "unnamed", "target_id": "nobody"}
"""What stands in for one that is missing, so that the rest can be read."""


class Mistake(NamedTuple):
    field: str
    """Of a Definition, as Python spells it."""
    cause: str
    place: str = ""
    """Within the field's JSON, such as `watchedEntities[0].extraFilter`."""

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}" if self.place else self.cause


@dataclass(slots=True)
class Review:
    mistakes: list[Mistake] = field(default_factory=list)
    row: RoutineRow = field(init=False)
    """Without the fields that could not be read. It is only for trying out."""
    owner: Owner | None = None
    sound: Routine | None = None
    """Likewise, if each of its watches could be read and is of a known entity."""

    def has(self, name: str) -> bool:
        return any(each.field == name for each in self.mistakes)

    def note(self, name: str, cause: str, place: str = "") -> None:
        # Some causes begin with the key that they are about.
        for said in (name, place.rpartition(".")[2]):
            cause = cause.removeprefix(f"{said}: ").removeprefix(f"{said}, ")
        self.mistakes.append(Mistake(name, cause, place))

    @contextmanager
    def at(self, name: str, place: str = "") -> Iterator[None]:
        """A source that does not answer is no mistake of the draft's."""
        try:
            with suppress(SourceError):
                yield
        except Invalid as error:
            self.note(name, str(error), place)


def review(app: App, typed: Mapping[str, str], *, reference: str | None = None) -> Review:
    """Of the fields of a form. A fault that lies only in how they combine is left to `check_draft`."""
    found = Review()
    definition = _definition(found, typed)
    with app.store.read() as tx:
        row = found.row = _row(found, tx, definition, routine_in(tx, reference) if reference else None)
    _schedule(found, row.schedule, tx.now)
    routine = parse(row._replace(wake_configuration=None))
    found.owner = routine.owner
    config, has_all_watches = _configuration(found, row.wake_configuration)
    routine = replace(routine, config=config)
    _target(found, app, routine)
    if has_all_watches and _watches(found, app, routine):
        found.sound = routine
    if has_all_watches:
        _gate(found, app, routine)
    return found


def _faults(error: ValidationError) -> Iterator[tuple[tuple[int | str, ...], str]]:
    for each in error.errors(include_input=False, include_url=False):
        message = each["msg"].removeprefix("Value error, ").replace("Tuple", "List")
        yield each["loc"], "it is required" if each["type"] == "missing" else message


def _definition(found: Review, typed: Mapping[str, str]) -> Definition:
    given = dict(typed)
    with found.at("timezone"):
        zone_named(given.get("timezone", "").strip() or "UTC")
    if found.has("timezone"):
        del given["timezone"]
    try:
        return Definition.model_validate(given)
    except ValidationError as error:
        for place, cause in _faults(error):
            found.note(to_snake(str(place[0])), cause)
    stand_ins = {name: value for name, value in _REQUIRED.items() if found.has(name)}
    return Definition.read({name: value for name, value in given.items() if not found.has(name)} | stand_ins)


def _row(found: Review, tx: Tx, definition: Definition, stored: RoutineRow | None) -> RoutineRow:
    owner = None
    with found.at("owner"):
        owner = owner_in(tx, definition.owner) if definition.owner else None
        if owner and not owner.is_active:
            raise Invalid(f'"{owner.name}" is inactive')
    for name in ("starting_payload", CONFIG):
        with found.at(name):
            read_object(name, storable_json(getattr(definition, name)))
        if found.has(name):
            definition = definition.model_copy(update={name: None})
    row = row_of(definition, owner, stored, tx.now)
    for taken in duplicates_in(tx, row):
        if taken != "name":
            found.note(CONFIG, TAKEN[taken], taken)
        elif not found.has("name"):
            found.note("name", TAKEN[taken])
    return row


def _schedule(found: Review, schedule: Schedule, now: datetime) -> None:
    with found.at("cron_expression"):
        Schedule(cron=schedule.cron, zone=schedule.zone).validate(now)
    with found.at("end_at"):
        replace(schedule, cron=None).validate(now)


def _configuration(found: Review, text: str | None) -> tuple[WakeConfiguration, bool]:
    """Where some of it is wrong: its watches and expressions alone, and whether that is all its watches."""
    given = read_object(CONFIG, text)
    try:
        return WakeConfiguration.model_validate(given), True
    except ValidationError as error:
        for steps, cause in _faults(error):
            place = "".join(f"[{each}]" if isinstance(each, int) else f".{each}" for each in steps)
            found.note(CONFIG, cause, place.lstrip("."))
    gate: Any = given.get("wakeGate")
    for kept in (("tier1Expression", "alwaysWakeIf") if isinstance(gate, dict) else (), ()):
        with suppress(Invalid):
            parts = {
                "watchedEntities": given.get("watchedEntities"),
                "wakeGate": {k: gate.get(k) for k in kept},
            }
            return WakeConfiguration.read(parts), True
    return WakeConfiguration(), False


def _target(found: Review, app: App, routine: Routine) -> None:
    for channel in routine.notify_channels:
        with found.at("notify_channels"):
            named("channel", app.settings.channels, channel)
    if found.has("target_id") or found.has("target_type"):
        return
    with found.at("target_id"):
        app.targets.settings_of(routine.target_type, routine.target_id)
    # What is left to refuse depends on the payload, so one that could not be read would be blamed twice.
    if not (found.has("target_id") or found.has("starting_payload")):
        with found.at("target_id"):
            app.targets.validate(replace(routine, notify_channels=()))


def _watches(found: Review, app: App, routine: Routine) -> bool:
    """Whether the entity of each one is known and can be watched."""
    are_known = True
    for number, watch in enumerate(routine.config.watched_entities):
        place, before = f"watchedEntities[{number}]", len(found.mistakes)
        with found.at(CONFIG, place):
            app.tracker.validate(_watching(routine, watch))
        if found.mistakes[before:]:
            are_known = False
            continue
        with found.at(CONFIG, f"{place}.extraFilter"):
            app.tracker.try_watches(_watching(routine, watch.model_copy(update={"watch_columns": ()})))
        if watch.watch_columns:
            with found.at(CONFIG, f"{place}.watchColumns"):
                app.tracker.try_watches(_watching(routine, watch.model_copy(update={"extra_filter": ""})))
    return are_known


def _watching(routine: Routine, watch: WatchedEntity) -> Routine:
    return replace(routine, config=WakeConfiguration().model_copy(update={"watched_entities": (watch,)}))


def _gate(found: Review, app: App, routine: Routine) -> None:
    gate = routine.config.wake_gate
    for name in ("always_wake_if", "tier1_expression", "tier2_decision", "tier3_wake_prompt_id"):
        if value := getattr(gate, name):
            alone = {"wake_gate": WakeGate().model_copy(update={name: value}), "for_each": None}
            part = replace(routine, config=routine.config.model_copy(update=alone))
            with found.at(CONFIG, f"wakeGate.{WakeGate.model_fields[name].alias}"):
                app.gate.validate(part)
                for refusal in app.tracker.unknown_columns([part] if found.sound else []).values():
                    raise refusal
