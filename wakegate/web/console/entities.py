"""The entities of the settings, and how each is doing."""

from fastapi import APIRouter, Response

from wakegate.operations.entity_health import entity_health
from wakegate.web.console.context import SignedIn

router = APIRouter()


@router.get("/entities")
def entities_page(ctx: SignedIn) -> Response:
    return ctx.page("entities", entities=entity_health(ctx.app), live=True)
