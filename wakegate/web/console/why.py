"""Why a routine did not wake: the story of one row, and a dry run of its next check."""

from functools import partial

from fastapi import APIRouter, Response

from wakegate.changes.source import SourceError
from wakegate.model.errors import Invalid
from wakegate.operations import explain, lookup, paid_dry_run
from wakegate.operations.row_story import row_story
from wakegate.web.api.problems import explained
from wakegate.web.console.context import SignedIn
from wakegate.web.console.routines import tab

router = APIRouter(prefix="/routines/{routine}")


@router.get("/story")
def story_page(ctx: SignedIn, routine: str, row: str = "", watch: str | None = None) -> Response:
    routine_id = lookup.find(ctx.app, routine).id
    try:
        story = row_story(ctx.app, routine_id, row, alias=watch)
    except (Invalid, SourceError) as error:
        status, problem = explained(error)
        return tab(ctx, routine_id, "story", status, row=row, problem=problem)
    return tab(ctx, routine_id, "story", row=row, story=story)


@router.get("/why")
def why_page(ctx: SignedIn, routine: str, key: str | None = None) -> Response:
    found = explain.explain(ctx.app, routine, key=key)
    return tab(ctx, routine, "why", key=key, explanation=found, ticket=paid_dry_run.new_ticket())


@router.post("/why")
def ask_the_models(ctx: SignedIn, routine: str) -> Response:
    """Models cost money, so neither a link nor a reload asks them, and a form does so only once."""
    routine_id, ticket, key = (
        lookup.find(ctx.app, routine).id,
        ctx.form.get("ticket", ""),
        ctx.form.get("key"),
    )
    ask = partial(explain.explain, ctx.app, routine_id, key=key or None, models=True)
    paid_dry_run.ask_once(ctx.app, routine_id, ticket, ask)
    return ctx.go(f"routines/{routine_id}/answer", ticket=ticket, key=key)


@router.get("/answer")
def answer_page(ctx: SignedIn, routine: str, ticket: str = "", key: str | None = None) -> Response:
    answer = paid_dry_run.answer_to(ctx.app, lookup.find(ctx.app, routine).id, ticket)
    return tab(ctx, routine, "answer", key=key, tab="why", answer=answer, live=answer == "waiting")
