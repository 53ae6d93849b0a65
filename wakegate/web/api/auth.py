"""Who is calling the API or the MCP server, and which routes they may use."""

import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import Depends, Query
from pydantic import AfterValidator, BaseModel
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wakegate.engine import finish
from wakegate.engine.app import App
from wakegate.engine.service import Daemon
from wakegate.model.reply import MAX_REPLY_BYTES
from wakegate.operations import tokens
from wakegate.store import routines
from wakegate.web.api import problems
from wakegate.web.wrong_tokens import WrongTokens

_OPEN_TO_A_RUN = re.compile(r"/v1/runs/([\w-]+)/(?:callback|callback/checkpoint|keys|rows)", re.ASCII)


@dataclass(frozen=True, slots=True)
class Caller:
    """The administrator, unless it is an agent or a run."""

    app: App
    """As of this request, so that the token and the rights come from the same settings."""
    scope: routines.Scope | None = None
    run_id: str | None = None
    actor: str = "api"
    """Who `routine_revision` says made an edit."""

    def acting_for(self, agent: str | None, owner: str | None) -> routines.Scope:
        """An agent's token says for whom it acts. The administrator has to."""
        if self.scope:
            if agent is not None or owner is not None:
                raise HTTPException(403, "this token is bound to its agent and owner: leave both out")
            return self.scope
        if not agent:
            raise HTTPException(
                422, "with api_token, add ?agent=NAME to the URL, and &owner=NAME for an owner"
            )
        return tokens.scope_named(self.app.settings, self.app.store, agent, owner)


class Authentication:
    """Middleware. A request whose path begins with a name in `guarded` goes there, and any other to `app`."""

    def __init__(self, app: ASGIApp, daemon: Daemon, guarded: Mapping[str, ASGIApp]) -> None:
        self._open, self._daemon, self._guarded = app, daemon, guarded
        self._wrong_tokens = WrongTokens()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (app := self._guarded.get(scope.get("path", "")[1:].partition("/")[0])):
            return await self._open(scope, receive, send)
        try:
            await self._pass_on(app, scope, receive, send)
        except ClientDisconnect:
            return
        except Exception as error:
            await problems.response(error)(scope, receive, send)

    async def _pass_on(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        # Routes see the path still quoted, so that a name may hold a slash.
        scope = {**scope, "path": scope["raw_path"].decode("latin-1")}
        request = Request(scope, receive)
        scope["auth"] = await _caller(self._daemon.app, request, self._wrong_tokens)
        unread: list[Message] = [{"type": "http.request", "body": await read_body(request, MAX_REPLY_BYTES)}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        # `curl -d` calls everything a form. No cookie is a credential here, so no page can abuse this.
        others = (header for header in scope["headers"] if header[0] != b"content-type")
        scope["headers"] = [*others, (b"content-type", b"application/json")]
        await app(scope, replay, send)


async def _caller(app: App, request: Request, wrong_tokens: WrongTokens) -> Caller:
    settings = app.settings
    if not settings.api_token:
        raise HTTPException(404, "the API is off: the settings have no api_token")
    scheme, _, text = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not (token := text.encode("latin-1").strip()):
        raise HTTPException(401, 'send a token in the header "Authorization: Bearer TOKEN"')
    if hmac.compare_digest(token, settings.api_token.get_secret_value().strip().encode()):
        return Caller(app)
    run = _OPEN_TO_A_RUN.fullmatch(request.scope["path"])
    if run and hmac.compare_digest(token, finish.callback_token(settings, run[1]).encode()):
        return Caller(app, run_id=run[1])
    if bound := await run_in_threadpool(tokens.recognise, settings, app.store, token):
        return Caller(app, bound)
    if operator := await run_in_threadpool(tokens.recognise_operator, app.store, token):
        return Caller(app, actor=f"api:{operator.name}")
    cause = "the token is wrong, revoked or for another run, or its owner is inactive"
    if wait := wrong_tokens.count(token):
        raise HTTPException(429, f"too many tokens were refused; {cause}", {"Retry-After": str(wait)})
    raise HTTPException(401, cause)


async def read_body(request: Request, most: int) -> bytes:
    too_large = HTTPException(413, f"the body is larger than the limit of {most // 2**20} MiB")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > most:
            raise too_large
    return bytes(body)


class Problem(BaseModel):
    error: str
    message: str


PROBLEMS: dict[int | str, dict[str, Any]] = {
    status: {"model": Problem, "description": meaning}
    for status, meaning in {
        400: "The body is not JSON.",
        401: "The token is missing or does not work.",
        403: "This token may not do that.",
        404: "There is no such thing, or this token may not see it.",
        409: "It cannot be done in the present state.",
        413: "The body is larger than 1 MiB.",
        422: "The request is invalid.",
        429: "The token does not work, and too many such were sent.",
        503: "The store or a source does not answer, or a row is locked. Try again.",
    }.items()
}


Segment = Annotated[str, AfterValidator(unquote)]
"""A part of the path, which reaches the routes still quoted."""
Cursor = Annotated[str | None, Query(description="The `next` of the page before.")]
Key = Annotated[str | None, Query(description="With forEach: a value, or a JSON array.")]
Limit = Annotated[int, Query(ge=1, le=1000)]


async def _anyone(request: Request) -> Caller:
    caller: Caller = request.auth
    return caller


Anyone = Annotated[Caller, Depends(_anyone)]


async def _administrator(caller: Anyone) -> Caller:
    if caller.scope or caller.run_id:
        raise HTTPException(
            403,
            "this needs api_token or an operator's token; an agent changes its routines through /v1/wakes",
        )
    return caller


async def _the_run(caller: Anyone) -> Caller:
    if not caller.run_id:
        raise HTTPException(403, "this needs the run's own token: callback.token in its envelope")
    return caller


AsAgent = Annotated[str | None, Query(description="With api_token: the agent to act as.")]
AsOwner = Annotated[str | None, Query(description="With api_token: its owner's name or id.")]


def _acting_for(caller: Anyone, agent: AsAgent = None, owner: AsOwner = None) -> routines.Scope:
    return caller.acting_for(agent, owner)


Administrator = Annotated[Caller, Depends(_administrator)]
TheRun = Annotated[Caller, Depends(_the_run)]
ActingFor = Annotated[routines.Scope, Depends(_acting_for)]
