"""Signing in and out."""

import re
from datetime import timedelta

import structlog
from fastapi import APIRouter, Response
from starlette.concurrency import run_in_threadpool

from wakegate.operations.tokens import recognise_operator
from wakegate.store.tokens import sign_out
from wakegate.web.console import sessions
from wakegate.web.console.context import Anyone, RequestContext, SignedIn

log = structlog.get_logger()
router = APIRouter()

# It begins with a plain word and has no segment of dots, so it cannot lead out of the console.
_OWN_PAGE = re.compile(r"([a-z]+(/(?!(\.|%2[eE])+([/?]|$))[^/?#\\\0- ]*)*)?(\?[^#\0- ]*)?")
_OWN_FIELDS = ("then", "user", "token", "form_key")


@router.get("/login")
async def login_page(ctx: Anyone, key: str = "", then: str = "") -> Response:
    if key and sessions.is_good_link(ctx.app.settings, key):
        return _admit(ctx, then)
    if ctx.form_key:
        return ctx.go(_own_page(then))
    if key:
        return _refuse(ctx, key, then, "That link has expired. Sign in with the token.")
    return _page(ctx, 200, then)


@router.post("/login")
async def login(ctx: Anyone) -> Response:
    then, token = ctx.form.get("then", ""), ctx.form.get("token", "")
    if sessions.is_the_token(ctx.app.settings, token):
        return _admit(ctx, then)
    if operator := await run_in_threadpool(recognise_operator, ctx.app.store, token.strip().encode()):
        return _admit(ctx, then, operator.id)
    return _refuse(ctx, token, then, "That is not the api_token of this wakegate, nor an operator's token.")


@router.post("/logout")
async def logout(ctx: SignedIn) -> Response:
    assert ctx.form_key
    # Twice a cookie's life, since one from a replica whose clock is ahead lasts longer.
    await ctx.app.store.write(sign_out, ctx.form_key, timedelta(seconds=2 * sessions.SESSION_SECONDS))
    return _with_cookie(ctx, ctx.go("login", done="logout"), "", 0)


def interrupt(ctx: RequestContext) -> Response:
    """The answer to a form whose session has ended: a sign-in page that carries the form along."""
    return _page(ctx, 401, ctx.path)


def _refuse(ctx: RequestContext, given: str, then: str, problem: str) -> Response:
    if wait := ctx.request.app.state.wrong_tokens.count(given.encode()):
        problem += " Too many attempts have failed in the last minute; the right token still works."
        response = _page(ctx, 429, then, problem)
        response.headers["Retry-After"] = str(wait)
        return response
    log.warning("sign_in_refused", client=ctx.request.client and ctx.request.client.host)
    return _page(ctx, 401, then, problem)


def _page(ctx: RequestContext, status: int, then: str, problem: str = "") -> Response:
    draft = {name: value for name, value in ctx.form.items() if name not in _OWN_FIELDS}
    return ctx.page("login", status, then=then, problem=problem, draft=draft)


def _admit(ctx: RequestContext, then: str, token_id: str = "") -> Response:
    session = sessions.new_session(ctx.app.settings, token_id)
    response = ctx.go(_own_page(then))
    if "draft" in ctx.request.query_params and _own_page(then):
        # The browser sends the form on to its page. It has no key of the new session, so it is only shown.
        response.status_code = 307
    return _with_cookie(ctx, response, session, sessions.SESSION_SECONDS)


def _own_page(then: str) -> str:
    return then if _OWN_PAGE.fullmatch(then) else ""


def _with_cookie(ctx: RequestContext, response: Response, value: str, seconds: int) -> Response:
    request = ctx.request
    schemes = (
        request.url.scheme,
        request.headers.get("x-forwarded-proto", ""),
        ctx.app.settings.base_url,
    )
    # With no path, the browser takes the folder of this page: the console's, wherever a proxy put it.
    response.set_cookie(
        sessions.COOKIE,
        value,
        max_age=seconds,
        path=None,
        secure=any(each.lower().startswith("https") for each in schemes),
        httponly=True,
        samesite="lax",
    )
    return response
