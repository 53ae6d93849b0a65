"""The editor, in two views: the builder, and JSON. Whatever goes wrong, it answers with what was typed."""

from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, get_args

from fastapi import APIRouter, Response

from wakegate.changes.source import SourceError
from wakegate.model.errors import Conflict, Invalid, NotFound
from wakegate.model.routine import NotifyCondition, TargetType
from wakegate.model.schedule import Mode
from wakegate.operations import editing, paid_dry_run
from wakegate.operations.definition import STATE, Definition, Status, digest
from wakegate.operations.detail import RoutineDetail, schedule_in_words, show
from wakegate.operations.explain import Explanation, explain_draft
from wakegate.operations.history import Difference, differences
from wakegate.operations.mistakes import Mistake, review
from wakegate.store.database import STORE_DOWN
from wakegate.web.api.problems import explained
from wakegate.web.console import builder, conditions, login, schedule_phrases
from wakegate.web.console.builder import Fields, Preview
from wakegate.web.console.context import Drafting, RequestContext, SignedIn
from wakegate.web.console.wording import pretty, stateless

router = APIRouter()

_JSON = ("starting_payload", "wake_configuration")
_OPTIONS = {
    "status": get_args(Status),
    "schedule_mode": get_args(Mode),
    "target_type": get_args(TargetType),
    "notify_condition": get_args(NotifyCondition),
}
_BLANK = Definition.model_construct(name="", target_id="", status="Active")
_FIRST_SCHEDULE = "every 5 minutes"
_FAULTS = (Invalid, SourceError, *STORE_DOWN)
_REVISITABLE = {
    # Else Back, onto the answer to a button, is the browser's error page. Another session gets no copy.
    "Cache-Control": "private, no-cache",
    "Vary": "Cookie",
}


@dataclass(frozen=True, slots=True)
class Clash:
    """What was saved while the draft was open, and saving the draft would undo."""

    changes: list[Difference] | None
    """None if nobody has edited the routine."""
    states: tuple[dict[str, Any], dict[str, Any]] | None
    """The stored one and the typed one, if the agent has saved a newer one."""


@dataclass(slots=True)
class Draft:
    """A form, and all that its page says about it."""

    typed: Fields
    """The definition."""
    built: Fields | None = None
    """The builder's own fields, in that view."""
    reference: str | None = None
    version: str = ""
    """The one that it began from."""
    stored: RoutineDetail | None = None
    names: dict[str, list[str]] = field(default_factory=dict)
    status: int = 200
    problem: str = ""
    notice: str = ""
    is_gone: bool = False
    clash: Clash | None = None
    mistakes: list[Mistake] = field(default_factory=list)
    schedule: str = ""
    """In words, once it is known to be valid."""
    warnings: list[str] = field(default_factory=list)
    explanation: Explanation | None = None
    preview: Preview = field(default_factory=Preview)


@router.get("/new")
def new_page(ctx: SignedIn, view: str = "builder") -> Response:
    names = editing.choices(ctx.app)
    start = {
        "cron_expression": schedule_phrases.cron_of(_FIRST_SCHEDULE),
        "target_id": next(iter(names["agents"]), ""),
    }
    draft = Draft(_fields(_BLANK) | start, names=names)
    _show_as(ctx, draft, view)
    if draft.built:
        draft.built["schedule"] = _FIRST_SCHEDULE
    return _page(ctx, draft)


@router.get("/routines/{routine}/edit")
def edit_page(ctx: SignedIn, routine: str, version: str = "", view: str = "") -> Response:
    stored = show(ctx.app, routine, recent=1)
    # Going back restores what was typed, but not a hidden field. The address keeps the version with it,
    # and the id, which outlasts a rename.
    if not version or routine != stored.id:
        return ctx.go(f"routines/{stored.id}/edit", version=version or stored.version, view=view)
    draft = Draft(_fields(stored.definition), None, stored.id, version, stored, editing.choices(ctx.app))
    _show_as(ctx, draft, view)
    return _page(ctx, draft)


def _show_as(ctx: RequestContext, draft: Draft, view: str) -> None:
    if view == "builder" and builder.can_show(draft.typed):
        draft.built = builder.fields_of(draft.typed)
        _review(ctx, draft, "", is_final=False)


@router.post("/new")
@router.post("/routines/{routine}/edit")
def submit(ctx: Drafting) -> Response:
    if not ctx.form_key:
        return login.interrupt(ctx)
    typed = {name: ctx.form.get(name, "") for name in Definition.model_fields}
    draft = Draft(typed, None, ctx.request.path_params.get("routine"), ctx.form.get("version", ""))
    try:
        if ctx.form.get("view") == "builder":
            draft.typed, draft.built = builder.read(ctx.form, typed)
        draft.names = editing.choices(ctx.app)
        _load(ctx, draft)
        if ctx.is_own_form and (saved := _act(ctx, draft, ctx.form.get("do", "save"))):
            return saved
    except _FAULTS as error:
        draft.status, draft.problem = explained(error)
    if not ctx.is_own_form:
        draft.status, draft.notice = (
            403,
            "You have signed in again. Nothing is saved yet: your draft is below.",
        )
    response = _page(ctx, draft)
    response.headers.update(_REVISITABLE)
    return response


def _load(ctx: RequestContext, draft: Draft) -> None:
    try:
        draft.stored = show(ctx.app, draft.reference, recent=1) if draft.reference else None
    except NotFound:
        draft.is_gone, draft.stored = True, None
        raise NotFound("This routine has been deleted. Saving will make it a new routine.") from None


def _act(ctx: RequestContext, draft: Draft, button: str) -> Response | None:
    """Returns the way onward, once the draft is saved."""
    if button in ("builder", "json"):
        draft.built = (draft.built or builder.fields_of(draft.typed)) if button == "builder" else None
    if button not in ("save", "check", "try", "ask"):
        _review(ctx, draft, button, is_final=False)
        return None
    if button == "save":
        try:
            return _save(ctx, draft)
        except Invalid:
            _review(ctx, draft, button)
            if not (draft.mistakes or draft.clash):
                raise
            return None
    _review(ctx, draft, button)
    if not draft.mistakes:
        _examine(ctx, draft, button)
    return None


def _review(ctx: RequestContext, draft: Draft, button: str, *, is_final: bool = True) -> None:
    found = review(ctx.app, draft.typed, reference=draft.reference)
    # While it is being written, a field that is still empty is no mistake.
    draft.mistakes = [each for each in found.mistakes if is_final or draft.typed[each.field].strip()]
    draft.mistakes += builder.unfinished(draft.built or {})
    if is_final and draft.mistakes and not draft.clash:
        draft.status = 422
    if draft.built:
        draft.preview = builder.preview(ctx.app, draft.typed, found, draft.reference, button)


def _examine(ctx: RequestContext, draft: Draft, button: str) -> None:
    definition = Definition.read(draft.typed)
    draft.warnings = editing.check_draft(ctx.app, definition, reference=draft.reference)
    dry_run = partial(explain_draft, ctx.app, definition, reference=draft.reference)
    if button == "ask":
        form, ticket = digest(dict(ctx.form)), ctx.form.get("nonce", "")
        paid_dry_run.ask_once(ctx.app, form, ticket, partial(dry_run, models=True))
        if isinstance(answer := paid_dry_run.answer_to(ctx.app, form, ticket), Explanation):
            draft.explanation = answer
        else:
            draft.notice = (
                "The models have been asked, and have not answered yet. Reload to see their answer."
            )
    if button != "check":
        draft.explanation = draft.explanation or dry_run()
    draft.schedule = schedule_in_words(
        definition.schedule_mode, definition.cron_expression, definition.timezone
    )


def _save(ctx: RequestContext, draft: Draft) -> Response:
    # A button that settles a clash carries the version that was shown beside it.
    version = ctx.form.get("overwrite") or ctx.form.get("keep_state") or draft.version
    if draft.reference and not version:
        raise Invalid("the form does not say which version it began from: open the editor again")
    for mistake in builder.unfinished(draft.built or {}):
        raise Invalid(mistake.cause)
    definition = Definition.read(draft.typed)
    if ctx.form.get("keep_state"):
        definition = definition.model_copy(
            update={"wake_configuration": stateless(definition.wake_configuration)}
        )
    try:
        if _clash(draft.stored, definition, version):
            raise Conflict("the routine was changed after you opened it")
        saved = editing.save(ctx.app, definition, actor=ctx.actor, reference=draft.reference, version=version)
    except Conflict:
        if same := editing.stored_as(ctx.app, definition, draft.reference):
            return ctx.go(f"routines/{same}", done="saved")
        _load(ctx, draft)
        draft.status, draft.clash = 409, _clash(draft.stored, definition, version)
        raise
    return ctx.go(f"routines/{saved.id}", done="unchecked" if saved.warnings else "saved")


def _clash(stored: RoutineDetail | None, typed: Definition, version: str) -> Clash | None:
    if not stored:
        return None
    (began, _, began_state), (now, _, now_state) = version.partition("."), stored.version.partition(".")
    theirs, mine = _state(stored.definition), _state(typed)
    changes = list(differences(_values(stored.definition), _values(typed))) if began != now else None
    is_overtaken = mine and began_state != now_state
    return Clash(changes, (theirs, mine) if is_overtaken else None) if is_overtaken or began != now else None


def _page(ctx: RequestContext, draft: Draft) -> Response:
    at_fields: dict[str | None, list[str]] = {}
    for each in draft.mistakes:
        name, said = builder.described(each, draft.built) if draft.built else (each.field, str(each))
        at_fields.setdefault(name, []).append(said)
    shown: dict[str, Any] = {"mistakes": at_fields, "options": _OPTIONS, "nonce": paid_dry_run.new_ticket()}
    if draft.built:
        shown |= {
            "shared": builder.SHARED,
            "unshown": builder.unshown(draft.typed, _fields(_BLANK)),
            "entities": ctx.app.settings.entities,
            "comparisons": conditions.COMPARISONS,
            "phrases": schedule_phrases.EXAMPLES,
        }
    return ctx.page(f"editor/{'builder' if draft.built else 'json'}", draft.status, draft=draft, **shown)


def _state(definition: Definition) -> dict[str, Any]:
    config = definition.wake_configuration
    return {key: config[key] for key in STATE if key in config} if isinstance(config, dict) else {}


def _values(definition: Definition) -> dict[str, Any]:
    """Without the agent's state, which changes with each run and which a save that omits it keeps."""
    return dict(definition) | {"wake_configuration": stateless(definition.wake_configuration)}


def _fields(definition: Definition) -> Fields:
    def text(name: str, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        if isinstance(value, datetime):
            return value.isoformat()
        return pretty(value) if name in _JSON else ", ".join(value)

    return {name: text(name, value) for name, value in _values(definition).items()}
