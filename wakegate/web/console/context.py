"""One request to the console: who may make it, its form, and the ways to answer it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Annotated, Any
from urllib.parse import parse_qsl, urlencode

from fastapi import Depends, Request
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.exceptions import HTTPException

from wakegate.engine.app import App
from wakegate.store.tokens import is_signed_out, operator_name
from wakegate.web.console import sessions, wording

ACTOR = "console"
MAX_FORM_BYTES = 4 * 1024 * 1024
"""Room for two JSON objects of 256 KiB, indented and percent-encoded."""
MAX_SIGN_IN_BYTES = 16 * 1024
_MAX_FIELDS = 50

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src 'self'; script-src 'self'; "
    "connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}

_templates = Environment(
    loader=PackageLoader("wakegate.web.console"),
    autoescape=True,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(wording.FILTERS)


@dataclass(frozen=True, slots=True)
class RequestContext:
    request: Request
    app: App
    form_key: str | None
    """None before signing in."""
    operator: str | None = None
    """The name on the token that signed in, unless that was `api_token`."""
    form: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_own_form(self) -> bool:
        """Whether the form was made for the session that sends it."""
        return self.form_key is not None and sessions.is_same(self.form.get("form_key", ""), self.form_key)

    @property
    def path(self) -> str:
        """Below the console's root, as the browser wrote it."""
        return str(self.request.scope["raw_path"].decode("latin-1").removeprefix("/console/"))

    @property
    def actor(self) -> str:
        """Who `routine_revision` says made an edit."""
        return f"{ACTOR}:{self.operator}" if self.operator else ACTOR

    def url(self, path: str = "", **query: Any) -> str:
        """Relative, so that the console works under whatever path a proxy gives it."""
        given = urlencode({name: value for name, value in query.items() if value})
        return ("../" * self.path.count("/") or "./") + path + (given and f"?{given}")

    def page(self, template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
        shared = {"url": self.url, "path": self.path, "form_key": self.form_key, "now": datetime.now(UTC)}
        shared |= {"done": self.request.query_params.get("done"), "operator": self.operator}
        text = _templates.get_template(f"{template}.html").render(shared | values)
        # JSON from outside can hold half of a surrogate pair.
        return HTMLResponse(text.encode(errors="replace"), status, HEADERS)

    def go(self, path: str = "", **query: Any) -> RedirectResponse:
        return RedirectResponse(self.url(path, **query), 303, HEADERS)


def visit_of(request: Request) -> RequestContext:
    app: App = request.app.state.daemon.app
    cookie = app.settings.api_token and request.cookies.get(sessions.COOKIE)
    if getattr(request.state, "is_signed_out", False):
        cookie = None
    key = sessions.form_key(app.settings, cookie) if cookie else None
    return RequestContext(request, app, key, getattr(request.state, "operator", None))


async def served(request: Request) -> RequestContext:
    ctx = visit_of(request)
    # Asked each time, since a reload can add the token or take it away.
    if not ctx.app.settings.api_token:
        raise HTTPException(404, "The console is served only when the settings have an api_token.")
    if request.method == "POST" and request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        raise HTTPException(403, "This form came from another site, so nothing was changed.")
    if "%00" in ctx.path or "%00" in request.url.query:
        raise HTTPException(400, "An address cannot hold a NUL character.")
    if ctx.form_key is None:
        return ctx
    request.state.is_signed_out = await ctx.app.store.fetch(is_signed_out, ctx.form_key)
    if not request.state.is_signed_out and (token_id := sessions.token_id_in(ctx.form_key)):
        request.state.operator = await ctx.app.store.fetch(operator_name, token_id)
        request.state.is_signed_out = request.state.operator is None
    return visit_of(request)


async def _anyone(ctx: Annotated[RequestContext, Depends(served)]) -> RequestContext:
    has_draft = "draft" in ctx.request.query_params
    return await _with_form(ctx, MAX_FORM_BYTES if has_draft else MAX_SIGN_IN_BYTES)


async def _drafting(ctx: Annotated[RequestContext, Depends(served)]) -> RequestContext:
    return await _with_form(ctx, MAX_FORM_BYTES)


async def _signed_in(ctx: Annotated[RequestContext, Depends(served)]) -> RequestContext:
    if not ctx.form_key:
        raise HTTPException(401)
    ctx = await _with_form(ctx, MAX_FORM_BYTES)
    if ctx.request.method == "POST" and not ctx.is_own_form:
        raise HTTPException(403, "This form is not from your present session, so nothing was changed.")
    return ctx


async def _with_form(ctx: RequestContext, most: int) -> RequestContext:
    if ctx.request.method != "POST":
        return ctx
    body = bytearray()
    async for chunk in ctx.request.stream():
        body += chunk
        if len(body) > most:
            raise HTTPException(413, f"The form is larger than the limit of {most // 1024:,} KiB.")
    try:
        fields = parse_qsl(body.decode(), keep_blank_values=True, errors="strict", max_num_fields=_MAX_FIELDS)
    except ValueError:
        raise HTTPException(400, f"A form is UTF-8, with at most {_MAX_FIELDS} fields.") from None
    if any("\0" in value for _, value in fields):
        raise HTTPException(400, "A form cannot hold a NUL character.")
    # Browsers send every line end as CR LF.
    return replace(ctx, form={name: value.replace("\r\n", "\n") for name, value in fields})


Anyone = Annotated[RequestContext, Depends(_anyone)]
SignedIn = Annotated[RequestContext, Depends(_signed_in)]
Drafting = Annotated[RequestContext, Depends(_drafting)]
"""For a form that must outlast its session. The page checks `is_own_form` before it acts on it."""
