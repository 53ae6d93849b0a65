"""The list of routines, and the main pages and buttons of one."""

from typing import Any, get_args

from fastapi import APIRouter, Response

from wakegate.model.errors import Invalid
from wakegate.operations import control, history, revisions
from wakegate.operations.detail import show
from wakegate.operations.listing import State, list_routines
from wakegate.operations.row_search import is_searchable
from wakegate.web.console.context import RequestContext, SignedIn

PAGE = 50
HISTORY_PAGE = 25

router = APIRouter(prefix="/routines")


@router.get("")
def list_page(ctx: SignedIn, q: str = "", state: str = "", page: str = "1", id: str = "") -> Response:
    """`id` is that of a routine which was just deleted."""
    if not (page.isdecimal() and len(page) < 8 and int(page)):
        raise Invalid("page: it is a number, from 1")
    found = list_routines(ctx.app, search=q.strip(), state=state, offset=(int(page) - 1) * PAGE, limit=PAGE)
    gone = revisions.whereabouts(ctx.app, id) if id else None
    return ctx.page(
        "routines",
        found=found,
        q=q,
        state=state,
        page=int(page),
        states=get_args(State),
        gone=gone if isinstance(gone, revisions.Deletion) else None,
    )


@router.get("/{routine}")
def timeline_page(
    ctx: SignedIn, routine: str, key: str | None = None, cursor: str = "", done: str = ""
) -> Response:
    checks = history.list_checks(ctx.app, routine, key=key, cursor=cursor, limit=HISTORY_PAGE)
    return tab(
        ctx,
        routine,
        "timeline",
        key=key,
        checks=checks,
        runs=history.runs_of(ctx.app, checks.items),
        cursor=cursor,
        live=not cursor,
        is_wake_waiting=done == "wake" and control.is_wake_waiting(ctx.app, routine, key=key),
    )


@router.get("/{routine}/runs")
def runs_page(ctx: SignedIn, routine: str, key: str | None = None, cursor: str = "") -> Response:
    runs = history.list_runs(ctx.app, routine, key=key, cursor=cursor, limit=HISTORY_PAGE)
    return tab(ctx, routine, "runs", key=key, runs=runs, cursor=cursor)


@router.get("/{routine}/state")
def state_page(ctx: SignedIn, routine: str, key: str | None = None) -> Response:
    return tab(ctx, routine, "state", key=key)


@router.post("/{routine}/wake")
def wake(ctx: SignedIn, routine: str) -> Response:
    key = ctx.form.get("key") or None
    return ctx.go(f"routines/{control.wake(ctx.app, routine, key=key).routine.id}", key=key, done="wake")


@router.post("/{routine}/pause")
def pause(ctx: SignedIn, routine: str) -> Response:
    control.pause(ctx.app, routine, actor=ctx.actor)
    return ctx.go(ctx.path.removesuffix("/pause"), done="pause")


@router.post("/{routine}/resume")
def resume(ctx: SignedIn, routine: str) -> Response:
    control.resume(ctx.app, routine, actor=ctx.actor)
    return ctx.go(ctx.path.removesuffix("/resume"), done="resume")


def tab(
    ctx: RequestContext,
    reference: str,
    name: str,
    status: int = 200,
    *,
    key: str | None = None,
    **values: Any,
) -> Response:
    """One of a routine's pages, in the frame that they share. With `key`, it is about that key alone."""
    routine = show(ctx.app, reference, key=key, recent=1)
    frame = {"routine": routine, "home": f"routines/{routine.id}", "tab": name, "key": key, "row": ""}
    frame["is_searchable"] = any(is_searchable(ctx.app, each) for each in routine.watches)
    return ctx.page(f"routine/{name}", status, **frame | values)
