"""The builder: a view of the editor's draft, with a field for each choice that most routines need.

The whole definition travels with its form. A field changes only its own key, so no other is lost.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from wakegate.changes.source import SourceError
from wakegate.engine.app import App
from wakegate.model.config import storable_json
from wakegate.model.errors import Invalid
from wakegate.model.routine import Owner, RoutineRow
from wakegate.model.zones import zone_named
from wakegate.operations.backtest import Backtest, backtest
from wakegate.operations.definition import json_in
from wakegate.operations.detail import next_checks, schedule_in_words
from wakegate.operations.entities import Peeked, count_rows, peek
from wakegate.operations.mistakes import CONFIG, Mistake, Review
from wakegate.operations.trial import Trial, try_condition
from wakegate.web.console.conditions import row_test, with_test
from wakegate.web.console.schedule_phrases import cron_of, is_in_words
from wakegate.web.console.wording import pretty

Fields = dict[str, str]

ROWS_SHOWN, ROWS_READ, BACKTEST_DAYS = 5, 1000, 7
SHARED = ("name", "description", "timezone", "initial_message")
"""The fields of a definition that it shows as they are."""
_OWN = {"cron_expression": "schedule", "target_type": "target", "target_id": "target"}
_PLACES = {
    "watchedEntities[0]": "entity",
    "watchedEntities[0].entityName": "entity",
    "watchedEntities[0].extraFilter": "filter",
    "wakeGate.tier1Expression": "condition",
}
_SWITCHES = {"on_change": ("trigger", "onChange"), "skip_unchanged": ("wakeGate", "skipIfUnchanged")}


# From a definition to the builder's fields, and back


def can_show(typed: Fields) -> bool:
    with suppress(Invalid):
        _config(typed)
        return True
    return False


def fields_of(typed: Fields) -> Fields:
    config = _config(typed)
    watch = _watch(config)
    return {
        "entity": watch.get("entityName") or "",
        "filter": watch.get(_filter_key(watch)) or "",
        "schedule": typed["cron_expression"],
        "condition": _part(config, "wakeGate").get("tier1Expression") or "",
        "target": typed["target_id"] and f"{typed['target_type']}:{typed['target_id']}",
    } | {
        name: "on" if _part(config, part).get(key) is True else "" for name, (part, key) in _SWITCHES.items()
    }


def read(form: Mapping[str, str], typed: Fields) -> tuple[Fields, Fields]:
    """The definition with the builder's fields written into it, and those fields as they now stand."""
    config, before = _config(typed), fields_of(typed)
    own = {name: form.get(name, "") for name in before}
    if bool(own["entity"]) != bool(before["entity"]):
        # With no watch nothing ever changes, so these would keep it asleep.
        is_watching = bool(own["entity"] or config["watchedEntities"][1:])
        own |= {"skip_unchanged": "on" if is_watching else "", "on_change": is_watching * own["on_change"]}
    if (own["entity"], own["filter"]) != (before["entity"], before["filter"]):
        _set_watch(config, own["entity"], own["filter"])
    if (column := form.get("column")) and _watch(config):
        test = row_test(column, form.get("comparison", ""), form.get("value", ""))
        own["condition"] = with_test(own["condition"], _alias(config), test)
    if own["condition"] != before["condition"]:
        _set(config, "wakeGate", "tier1Expression", own["condition"].strip())
    for name, (part, key) in _SWITCHES.items():
        if own[name] != before[name]:
            _set(config, part, key, bool(own[name]))
    kind, _, name = own["target"].partition(":")
    written = {"cron_expression": cron_of(own["schedule"]), "target_type": kind or "Agent", "target_id": name}
    if config != _config(typed):
        written[CONFIG] = pretty(config) if config else ""
    if not own["entity"] and _watch(config):
        # The second watch has become the first.
        own = fields_of(typed | written) | {"schedule": own["schedule"]}
    if _watch(config) and not column:
        own |= {name: form.get(name, "") for name in ("comparison", "value")}
    return typed | written, own


def unfinished(own: Fields) -> list[Mistake]:
    """A value that has no column yet is in no condition, and saving would drop it."""
    if not own.get("value", "").strip():
        return []
    return [Mistake(CONFIG, "choose a column for the value above, or clear it", "wakeGate.tier1Expression")]


def described(mistake: Mistake, own: Fields) -> tuple[str | None, str]:
    """Its field, if the builder has one for it, and its cause."""
    name = _field_of(mistake)
    if name == "schedule" and is_in_words(own["schedule"]):
        return name, f'"{own["schedule"]}" is not understood: say it as in one of the examples'
    return name, mistake.cause if name else f"{mistake.field}: {mistake}"


def _field_of(mistake: Mistake) -> str | None:
    if mistake.field == CONFIG:
        return _PLACES.get(mistake.place)
    return mistake.field if mistake.field in SHARED else _OWN.get(mistake.field)


def unshown(typed: Fields, usual: Fields) -> Fields:
    """By its path, each value that is set and has no field here."""
    config = _config(typed)
    first, *others = config.pop("watchedEntities", None) or [{}]
    shown = {"entityName", "alias", _filter_key(first)}
    found = {f"watchedEntities[0].{key}": value for key, value in first.items() if key not in shown}
    found |= {f"watchedEntities[{number}]": each for number, each in enumerate(others, 1)}
    for part, key in (*_SWITCHES.values(), ("wakeGate", "tier1Expression")):
        _set(config, part, key, None)
    columns = {name: text for name, text in typed.items() if name not in (*SHARED, *_OWN, CONFIG)}
    return {name: text for name, text in columns.items() if text and text != usual[name]} | {
        path: pretty(value, None) for path, value in (found | config).items()
    }


def _config(typed: Fields) -> dict[str, Any]:
    """Raises Invalid unless each key that has a field here is of the shape that the field can hold."""
    config = json_in(typed[CONFIG].strip() or "{}")
    storable_json(config)
    try:
        watch, gate = _watch(config), _part(config, "wakeGate")
        texts = [watch.get(key) for key in ("entityName", "alias", _filter_key(watch))]
        fits = all(isinstance(each, str | None) for each in (*texts, gate.get("tier1Expression")))
        fits &= isinstance(_part(config, "trigger"), dict)
        if fits and (texts[0] or not config.get("watchedEntities")):
            return dict(config)
    except AttributeError, KeyError, TypeError:
        pass
    raise Invalid("the builder cannot show this wake configuration", mend="mend it here first")


def _part(config: dict[str, Any], name: str) -> dict[str, Any]:
    return config.get(name) or {}


def _watch(config: dict[str, Any]) -> dict[str, Any]:
    watches: list[dict[str, Any]] = config.get("watchedEntities") or [{}]
    return watches[0]


def _filter_key(watch: dict[str, Any]) -> str:
    return "filter" if "filter" in watch and "extraFilter" not in watch else "extraFilter"


def _alias(config: dict[str, Any]) -> str:
    watch = _watch(config)
    return str(watch.get("alias") or "").strip() or str(watch["entityName"]).strip()


def _set(config: dict[str, Any], part: str, key: str, value: str | bool | None) -> None:
    """An empty value is an absent key."""
    values = config[part] = _part(config, part) | {key: value}
    if not value:
        del values[key]
    if not values:
        del config[part]


def _set_watch(config: dict[str, Any], entity: str, condition: str) -> None:
    first, *others = config.get("watchedEntities") or [{"entityName": entity, "alias": "rows"}]
    key = _filter_key(first)
    first |= {"entityName": entity, key: condition}
    if not condition.strip():
        del first[key]
    config["watchedEntities"] = [first, *others] if entity else others
    if not config["watchedEntities"]:
        del config["watchedEntities"]


# What the choices come to


@dataclass(slots=True)
class Preview:
    """Each part is absent where a field that it depends on is empty or wrong."""

    rows: Peeked | None = None
    is_filtered: bool = False
    count: int = 0
    is_counted: bool = True
    """False where there are more than `count`."""
    schedule: str = ""
    checks: list[datetime] = field(default_factory=list)
    trial: Trial | None = None
    past: Backtest | None = None
    faults: dict[str, str] = field(default_factory=dict)
    """By field, why its part could not be had."""


def preview(app: App, typed: Fields, found: Review, reference: str | None, step: str) -> Preview:
    """What takes long is done only for the `step` whose button was pressed."""
    shown, own, wrong = Preview(), fields_of(typed), set(map(_field_of, found.mistakes))
    if not wrong & {"schedule", "timezone"}:
        _schedule(shown, found.row)
    if not own["entity"] or "entity" in wrong:
        return shown
    try:
        condition = "" if "filter" in wrong else own["filter"]
        _rows(shown, app, own["entity"], condition, found.owner, count_all=step == "filter")
    except (Invalid, SourceError) as error:
        shown.faults["entity"] = str(error)
        return shown
    if (
        found.sound
        and found.sound.config.watched_entities
        and own["condition"].strip()
        and not wrong & {"filter", "condition"}
    ):
        try:
            shown.trial = try_condition(app, found.sound, shown.count)
        except (Invalid, SourceError) as error:
            shown.faults["condition"] = str(error)
        if reference and step == "condition" and found.sound.config.wake_gate.tier1_expression:
            # It is refused where the saved routine has other watches, and then its past says nothing.
            with suppress(Invalid):
                shown.past = backtest(app, reference, _config(typed)["wakeGate"], days=BACKTEST_DAYS)
    return shown


def _schedule(shown: Preview, row: RoutineRow) -> None:
    schedule = row.schedule
    shown.schedule = schedule_in_words(schedule.mode, schedule.cron, schedule.zone)
    ticks = next_checks(row, None, datetime.now(UTC)) if schedule.cron else []
    shown.checks = [each.astimezone(zone_named(schedule.zone)) for each in ticks[:3]]


def _rows(
    shown: Preview, app: App, entity: str, condition: str, owner: Owner | None, *, count_all: bool
) -> None:
    rows = peek(app, entity, condition, ROWS_READ, owner)
    shown.rows = rows.model_copy(update={"rows": rows.rows[:ROWS_SHOWN]})
    shown.is_filtered, shown.count, shown.is_counted = (
        bool(condition.strip()),
        len(rows.rows),
        not rows.has_more,
    )
    if rows.has_more and count_all:
        with suppress(SourceError):
            shown.count, shown.is_counted = count_rows(app, entity, condition, owner), True
