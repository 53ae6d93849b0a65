"""The keys of a routine with `forEach`, and the gate that learns from them."""

from fastapi import APIRouter, Response

from wakegate.model.errors import Invalid
from wakegate.operations import learning
from wakegate.operations.listing import list_keys
from wakegate.operations.results import serial
from wakegate.web.console.context import SignedIn
from wakegate.web.console.routines import PAGE, tab

router = APIRouter(prefix="/routines/{routine}")


@router.get("/keys")
def keys_page(ctx: SignedIn, routine: str, state: str = "", q: str = "", cursor: str = "") -> Response:
    found = list_keys(ctx.app, routine, state=state, search=q.strip(), cursor=cursor, limit=PAGE)
    return tab(ctx, routine, "keys", found=found, state=state, q=q, cursor=cursor)


@router.get("/learning")
def learning_page(ctx: SignedIn, routine: str) -> Response:
    return tab(ctx, routine, "learning", judged=learning.judged_rows(ctx.app, routine))


@router.post("/label")
def label(ctx: SignedIn, routine: str) -> Response:
    form = ctx.form
    if form.get("useful") not in ("yes", "no") or not (form.get("key") and form.get("judged")):
        raise Invalid("the form does not say which rows are meant, or whether they were worth a wake")
    useful, judged = form["useful"] == "yes", serial(form["judged"])
    done = learning.label(ctx.app, routine, form["key"], useful=useful, judged=judged)
    return ctx.go(f"routines/{done.routine.id}/learning", done="woken" if done.woken else "labelled")
