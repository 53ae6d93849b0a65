"""The editor. Whatever goes wrong, it answers with the form as it was typed."""

from datetime import datetime
from typing import Any, get_args

from fastapi import APIRouter, Response
from pydantic import JsonValue

from wakegate.operations import editing
from wakegate.operations.choices import choices
from wakegate.operations.definition import Definition, Status
from wakegate.operations.detail import RoutineDetail, schedule_in_words, show
from wakegate.operations.explaining import explain_draft
from wakegate.operations.history import Difference, differences
from wakegate.routine.errors import Conflict, Invalid, NotFound
from wakegate.routine.routine import NotifyCondition, TargetType
from wakegate.routine.schedule import Mode
from wakegate.store.database import STORE_DOWN
from wakegate.watch.errors import SourceError
from wakegate.web.api.problems import explained
from wakegate.web.console.visit import ACTOR, SignedIn, Visit
from wakegate.web.console.wording import pretty, stateless

router = APIRouter()

_JSON = ("starting_payload", "wake_configuration")
_OPTIONS = {
    "status": get_args(Status),
    "schedule_mode": get_args(Mode),
    "target_type": get_args(TargetType),
    "notify_condition": get_args(NotifyCondition),
}


@router.get("/new")
def new_page(visit: SignedIn) -> Response:
    names = choices(visit.parts)
    watches: list[JsonValue] = [{"entityName": name, "alias": "rows"} for name in names["entities"][:1]]
    start = Definition.model_construct(
        name="",
        cron_expression="*/5 * * * *",
        target_id=next(iter(names["agents"]), ""),
        wake_configuration={"watchedEntities": watches, "wakeGate": {"skipIfUnchanged": True}}
        if watches
        else None,
    )
    return _editor(visit, _fields(start), names=names)


@router.get("/routines/{routine}/edit")
def edit_page(visit: SignedIn, routine: str) -> Response:
    stored = show(visit.parts, routine, recent=1)
    return _editor(
        visit, _fields(stored.definition), stored, names=choices(visit.parts), version=stored.version
    )


@router.post("/new")
@router.post("/routines/{routine}/edit")
def submit(visit: SignedIn) -> Response:
    typed = {name: visit.form.get(name, "") for name in Definition.model_fields}
    reference, stored, status = visit.request.path_params.get("routine"), None, 200
    shown: dict[str, Any] = {"version": visit.form.get("version", "")}
    try:
        shown["names"] = choices(visit.parts)
        stored = show(visit.parts, reference, recent=1) if reference else None
        definition = Definition.read(typed)
        if visit.form.get("do") in ("check", "try", "ask"):
            shown |= _examined(visit, definition, reference)
        else:
            return _saved(visit, definition, reference)
    except (Invalid, SourceError, *STORE_DOWN) as error:
        status, shown["problem"] = explained(error)
        shown["is_gone"] = isinstance(error, NotFound) and reference and not stored
        if isinstance(error, Conflict) and stored and stored.version != shown["version"]:
            shown["overwritten"] = _changes(stored.definition, definition)
    return _editor(visit, typed, stored, status, **shown)


def _saved(visit: Visit, definition: Definition, reference: str | None) -> Response:
    # The button that overwrites carries the version that was shown beside it.
    version = visit.form.get("overwrite") or visit.form.get("version")
    if reference and not version:
        raise Invalid("the form does not say which version it began from: open the editor again")
    saved = editing.save(visit.parts, definition, actor=ACTOR, reference=reference, version=version)
    return visit.go(f"routines/{saved.id}", done="unchecked" if saved.warnings else "saved")


def _examined(visit: Visit, definition: Definition, reference: str | None) -> dict[str, Any]:
    found: dict[str, Any] = {
        "warnings": editing.check_draft(visit.parts, definition, reference=reference),
        "schedule": schedule_in_words(
            definition.schedule_mode, definition.cron_expression, definition.timezone
        ),
    }
    if (wanted := visit.form["do"]) != "check":
        found["explanation"] = explain_draft(
            visit.parts, definition, reference=reference, models=wanted == "ask"
        )
    return found


def _editor(
    visit: Visit, typed: dict[str, str], stored: RoutineDetail | None = None, status: int = 200, **shown: Any
) -> Response:
    return visit.page("editor", status, typed=typed, stored=stored, options=_OPTIONS, **shown)


def _values(definition: Definition) -> dict[str, Any]:
    """Without the agent's state, which changes with each run and which a save that omits it keeps."""
    return dict(definition) | {"wake_configuration": stateless(definition.wake_configuration)}


def _changes(stored: Definition, typed: Definition) -> list[Difference]:
    return list(differences(_values(stored), _values(typed)))


def _fields(definition: Definition) -> dict[str, str]:
    def text(name: str, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        if isinstance(value, datetime):
            return value.isoformat()
        return pretty(value) if name in _JSON else ", ".join(value)

    return {name: text(name, value) for name, value in _values(definition).items()}
