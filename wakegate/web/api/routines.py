"""Routines. An agent's token reads and signals its own; all else takes api_token."""

import json
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query
from pydantic import Field, JsonValue, StrictBool

from wakegate.model.config import Camel
from wakegate.model.errors import Invalid
from wakegate.operations import control, detail, editing, explain, history, learning, listing, revisions
from wakegate.operations.definition import Definition
from wakegate.operations.results import Named, Page
from wakegate.operations.row_story import RowStory, row_story
from wakegate.web.api.auth import Administrator, Anyone, Cursor, Key, Limit, Segment
from wakegate.web.api.problems import StrictRoute

router = APIRouter(prefix="/v1", tags=["routines"], route_class=StrictRoute)

SkipBacklog = Annotated[bool, Query(alias="skipBacklog", description="Drop what added up meanwhile.")]


class Signal(Camel):
    payload: JsonValue = Field(None, description="At most 64 KiB.")
    dedupe_key: str | None = Field(None, description="A signal whose key the routine has had is dropped.")
    urgent: StrictBool = Field(False, description="Wake without asking the gate.")
    key: JsonValue = Field(None, description="With forEach: the key that it is for.")


class Label(Camel):
    key: JsonValue = Field(description="The key whose latest rows are meant.")
    useful: StrictBool = Field(description="Whether they were worth a wake.")


class DryRun(Camel):
    routine: str | None = Field(None, description="A routine's name or id.")
    definition: Definition | None = Field(None, description="A new routine, or an edit of `routine`.")
    models: StrictBool = Field(False, description="Ask tiers 2 and 3 too, which costs tokens.")


class Many(Camel):
    all: StrictBool = False
    target: str | None = None
    owner: str | None = Field(None, description="A user's name or id.")


@router.get("/routines")
def list_routines(
    caller: Anyone,
    search: Annotated[str | None, Query(description="In names, descriptions and targets.")] = None,
    state: listing.State | None = None,
    target: str | None = None,
    owner: Annotated[str | None, Query(description="With api_token: a user's name or id.")] = None,
    cursor: Cursor = None,
    limit: Limit = 50,
) -> listing.RoutineList:
    """By name."""
    if owner and caller.scope:
        # The answer would tell which users there are.
        raise HTTPException(403, "this token is bound to its owner: leave `owner` out")
    return listing.list_routines(
        caller.app,
        search=search,
        state=state,
        target=target,
        owner=owner,
        cursor=cursor,
        limit=limit,
        scope=caller.scope,
    )


@router.post("/routines", status_code=201)
def create_routine(caller: Administrator, definition: Definition) -> editing.Saved:
    """A definition that would be held is refused."""
    return editing.save(caller.app, definition, actor=caller.actor)


@router.get("/routines/{routine}")
def show_routine(caller: Anyone, routine: Segment, key: Key = None) -> detail.RoutineDetail:
    """By name or id. An agent's token gets no revisions."""
    shown = detail.show(caller.app, routine, key=key, scope=caller.scope)
    return shown.model_copy(update={"revisions": []}) if caller.scope else shown


@router.put("/routines/{routine}")
def replace_routine(
    caller: Administrator,
    routine: Segment,
    definition: Definition,
    version: Annotated[str | None, Query(description="As it was read; 409 if it was edited since.")] = None,
) -> editing.Saved:
    """The status and the agent's saved state stay, unless the definition gives them."""
    return editing.save(caller.app, definition, actor=caller.actor, reference=routine, version=version)


@router.delete("/routines/{routine}")
def delete_routine(caller: Administrator, routine: Segment) -> Named:
    """Its runs, checks and signals go with it. Its revisions stay, and can restore it."""
    return editing.delete(caller.app, routine, actor=caller.actor)


@router.post("/routines/{routine}/signals", status_code=202)
def send_signal(caller: Anyone, routine: Segment, signal: Signal) -> control.Signalled:
    """Make the routine due, and hand the payload to its gate and its next wake."""
    given: dict[str, Any] = dict(signal) | {"key": None if signal.key is None else json.dumps(signal.key)}
    return control.signal(caller.app, routine, **given, scope=caller.scope)


@router.post("/routines/{routine}/wake", status_code=202)
def wake_routine(caller: Administrator, routine: Segment, key: Key = None) -> control.Asked:
    """Wake it now, past the gate and the limits."""
    return control.wake(caller.app, routine, key=key)


@router.post("/routines/{routine}/labels")
def label_rows(caller: Administrator, routine: Segment, label: Label) -> learning.Corrected:
    """Correct a gate that learns. A useful row that was skipped is woken for."""
    return learning.label(caller.app, routine, json.dumps(label.key), useful=label.useful)


@router.get("/routines/{routine}/explain")
def explain_routine(caller: Anyone, routine: Segment, key: Key = None) -> explain.Explanation:
    """What a check would decide now. It changes nothing and asks no model."""
    return explain.explain(caller.app, routine, key=key, scope=caller.scope)


@router.get("/routines/{routine}/story")
def tell_row_story(
    caller: Anyone,
    routine: Segment,
    row: Annotated[str, Query(description="Its key: a value, or several with commas or as a JSON array.")],
    alias: Annotated[str | None, Query(description="Only in this watch.")] = None,
) -> RowStory:
    """Why one row did or did not wake it, read with the owner's rights. It changes nothing."""
    return row_story(caller.app, routine, row, alias=alias, scope=caller.scope)


@router.post("/explain")
def dry_run(caller: Administrator, asked: DryRun) -> explain.Explanation:
    """Explain with models, or explain a definition without saving it."""
    app, models = caller.app, asked.models
    if asked.definition:
        return explain.explain_draft(app, asked.definition, reference=asked.routine, models=models)
    if not asked.routine:
        raise Invalid("give `routine`, `definition` or both")
    return explain.explain(app, asked.routine, models=models)


@router.get("/routines/{routine}/checks")
def list_checks(
    caller: Anyone, routine: Segment, key: Key = None, cursor: Cursor = None, limit: Limit = 50
) -> Page[history.CheckLine]:
    """Newest first. Skips at tier 0 leave no record."""
    return history.list_checks(caller.app, routine, key=key, cursor=cursor, limit=limit, scope=caller.scope)


@router.get("/routines/{routine}/revisions")
def list_revisions(
    caller: Administrator, routine: Segment, cursor: Cursor = None, limit: Limit = 50
) -> Page[revisions.RevisionLine]:
    """Who changed its definition, newest first. A deleted routine still has them."""
    return revisions.list_revisions(caller.app, routine, cursor=cursor, limit=limit)


@router.post("/routines/{routine}/restore")
def restore_routine(
    caller: Administrator,
    routine: Segment,
    revision: Annotated[
        int | None, Query(description="Default: undo its latest edit, or its deletion.")
    ] = None,
) -> editing.Saved:
    """Put it back as a revision left it. A deleted routine comes back under a new id."""
    return revisions.restore(caller.app, routine, revision, actor=caller.actor)


@router.post("/routines/{routine}/pause")
def pause_routine(caller: Administrator, routine: Segment) -> control.Switched:
    """Checks and pending attempts stop; changes and signals add up."""
    return control.pause(caller.app, routine, actor=caller.actor)


@router.post("/routines/{routine}/resume")
def resume_routine(caller: Administrator, routine: Segment, skip: SkipBacklog = False) -> control.Switched:
    """From Paused or Disabled."""
    return control.resume(caller.app, routine, actor=caller.actor, skip_backlog=skip)


@router.post("/pause")
def pause_many(caller: Administrator, which: Many) -> control.Switched:
    """All routines, or those of a target, of an owner, or of both."""
    return control.pause(caller.app, actor=caller.actor, **_chosen(which))


@router.post("/resume")
def resume_many(caller: Administrator, which: Many, skip: SkipBacklog = False) -> control.Switched:
    """Those that are Disabled stay so."""
    return control.resume(caller.app, actor=caller.actor, skip_backlog=skip, **_chosen(which))


def _chosen(which: Many) -> dict[str, Any]:
    if which.all == bool(which.target or which.owner):
        raise Invalid('say which routines: either "all": true, or "target", "owner" or both')
    return {"everything": which.all, "target": which.target, "owner": which.owner}
