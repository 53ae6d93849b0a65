"""Where the console joins the web front. Its pages are loaded at the first visit."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from starlette.types import ASGIApp

from wakegate.daemon.service import Daemon
from wakegate.web.deferred import Deferred


def mount_console(app: FastAPI, daemon: Daemon) -> None:
    def build() -> ASGIApp:
        from wakegate.web.console.site import create_console

        return create_console(daemon)

    async def enter(_: Request) -> Response:
        is_served = daemon.parts.settings.api_token
        return RedirectResponse("./console/", 303) if is_served else Response(status_code=404)

    for path in ("/", "/console"):
        app.add_route(path, enter, include_in_schema=False)
    app.mount("/console", Deferred(build))
