"""A routine's revisions, deleting it, and restoring it."""

from urllib.parse import unquote

from fastapi import APIRouter, Response

from wakegate.changes.source import SourceError
from wakegate.model.errors import Conflict, Invalid
from wakegate.operations import editing, revisions
from wakegate.web.api.problems import explained
from wakegate.web.console.context import RequestContext, SignedIn
from wakegate.web.console.routines import HISTORY_PAGE, PAGE, tab

router = APIRouter()


@router.get("/routines/{routine}/revisions")
def revisions_page(ctx: SignedIn, routine: str, cursor: str = "") -> Response:
    found = revisions.list_revisions(ctx.app, routine, cursor=cursor, limit=HISTORY_PAGE)
    return tab(ctx, routine, "revisions", revisions=found, cursor=cursor)


@router.get("/routines/{routine}/restore")
def restore_page(ctx: SignedIn, routine: str, revision: str = "", undo: str = "") -> Response:
    return _restoration(ctx, routine, revision, bool(undo))


@router.post("/routines/{routine}/restore")
def restore(ctx: SignedIn, routine: str) -> Response:
    revision, undo = ctx.form.get("revision", ""), bool(ctx.form.get("undo"))
    planned = revisions.restoration(ctx.app, routine, _number(revision), undo=undo)
    # As after a second click.
    if not planned.changes:
        return ctx.go(f"routines/{planned.id}/revisions")
    try:
        if ctx.form.get("version", "").partition(".")[0] != (planned.version or "").partition(".")[0]:
            raise Conflict("the routine has changed since you opened this page. This is what it would do now")
        saved = revisions.restore(
            ctx.app, routine, _number(revision), actor=ctx.actor, undo=undo, version=planned.version
        )
    except (Invalid, SourceError) as error:
        return _restoration(ctx, routine, revision, undo, *explained(error))
    return ctx.go(f"routines/{saved.id}/revisions", done="unchecked" if saved.warnings else "restored")


def _restoration(
    ctx: RequestContext, routine: str, revision: str, undo: bool, status: int = 200, problem: str = ""
) -> Response:
    planned = revisions.restoration(ctx.app, routine, _number(revision), undo=undo)
    return ctx.page("restore", status, planned=planned, undo=undo, problem=problem)


def _number(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 19):
        raise Invalid("revision: choose one on the routine's page of revisions")
    return int(text)


@router.get("/routines/{routine}/delete")
def delete_page(ctx: SignedIn, routine: str) -> Response:
    return ctx.page("delete", losses=revisions.losses(ctx.app, routine), is_news=False)


@router.post("/routines/{routine}/delete")
def delete(ctx: SignedIn, routine: str) -> Response:
    losses = revisions.losses(ctx.app, routine)
    if losses.live_runs and not ctx.form.get("despite_runs"):
        return ctx.page("delete", 409, losses=losses, is_news=True)
    return ctx.go("routines", done="deleted", id=editing.delete(ctx.app, losses.id, actor=ctx.actor).id)


@router.get("/deleted")
def deleted_page(ctx: SignedIn, cursor: str = "") -> Response:
    return ctx.page(
        "deleted", found=revisions.list_deleted(ctx.app, cursor=cursor, limit=PAGE), cursor=cursor
    )


def in_place_of_missing(ctx: RequestContext) -> Response | None:
    """For an address below `routines/` that led nowhere.

    Its routine may be deleted, restored under a new id, or have a slash in its name that was not quoted.
    """
    given = ctx.request.path_params.get("routine")
    whole = unquote(ctx.path.removeprefix("routines/"))
    for reference in filter(None, (given, whole)):
        found = revisions.whereabouts(ctx.app, reference)
        if isinstance(found, revisions.Deletion):
            listed = revisions.list_revisions(ctx.app, found.id, limit=100)
            return ctx.page("gone", 410, gone=found, home=f"routines/{found.id}", revisions=listed)
        if found and given not in (found.id, found.name) and ctx.request.method == "GET":
            return ctx.go(f"routines/{found.id}")
    return None
