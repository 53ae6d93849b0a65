"""The console, put together: its pages, its stylesheet, and what it says when a request fails."""

from http import HTTPStatus
from urllib.parse import unquote

from fastapi import Depends, FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from wakegate.changes.source import SourceError
from wakegate.engine.service import Daemon
from wakegate.model.errors import Invalid
from wakegate.store.database import STORE_DOWN
from wakegate.web.api.problems import explained
from wakegate.web.console import editor, entities, keys, login, overview, revisions, routines, runs, why
from wakegate.web.console.context import served, visit_of
from wakegate.web.wrong_tokens import WrongTokens

_TITLES = {409: "That cannot be done now", 422: "That is not valid"}
_IN_PLACE_OF = {
    HTTPStatus.UNAUTHORIZED.phrase: "Your session has ended, so nothing was changed.",
    HTTPStatus.NOT_FOUND.phrase: "The console has no such page.",
    HTTPStatus.METHOD_NOT_ALLOWED.phrase: "This address belongs to a button, and has no page of its own.",
}


def create_console(daemon: Daemon) -> FastAPI:
    console = FastAPI(openapi_url=None, redirect_slashes=False, dependencies=[Depends(_unquote)])
    console.add_middleware(_StillQuoted)
    console.state.daemon = daemon
    console.state.wrong_tokens = WrongTokens()
    for pages in (login, overview, editor, routines, why, keys, revisions, runs, entities):
        console.include_router(pages.router)
    console.mount("/static", StaticFiles(packages=[("wakegate.web.console", "static")]))
    for kind in (HTTPException, Invalid, SourceError, *STORE_DOWN, Exception):
        console.add_exception_handler(kind, _refuse)
    return console


class _StillQuoted:
    """Routes are matched before the path is unquoted, so that a name may hold a slash."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app({**scope, "path": scope["raw_path"].decode("latin-1")}, receive, send)


async def _unquote(request: Request) -> None:
    request.path_params.update({name: unquote(value) for name, value in request.path_params.items()})


async def _refuse(request: Request, error: Exception) -> Response:
    ctx, (status, cause) = visit_of(request), explained(error)
    if status == 404 and ctx.path.startswith("routines/"):
        try:
            # An address that matched no page has not met the check of its session yet.
            ctx = await served(request)
            if not ctx.form_key:
                status, cause = 401, HTTPStatus.UNAUTHORIZED.phrase
            elif found := await run_in_threadpool(revisions.in_place_of_missing, ctx):
                return found
        except (HTTPException, *STORE_DOWN) as refusal:
            status, cause = explained(refusal)
    if status == 401 and request.method == "GET":
        return ctx.go("login", then=ctx.path + (request.url.query and f"?{request.url.query}"))
    # A button posts to an address below that of its page.
    back = "/".join(ctx.path.split("/")[:-1][:2]) if request.method == "POST" and status != 404 else ""
    title, cause = _TITLES.get(status, HTTPStatus(status).phrase), _IN_PLACE_OF.get(cause, cause)
    return ctx.page("refusal", status, title=title, status=status, cause=cause, back=back)
