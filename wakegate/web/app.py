"""The web front, put together."""

from fastapi import FastAPI
from starlette.types import ASGIApp

from wakegate.daemon.service import Daemon
from wakegate.routine.errors import Invalid, NotFound
from wakegate.targets.extras import require
from wakegate.web import health
from wakegate.web.api.entrance import Entrance
from wakegate.web.console.door import mount_console
from wakegate.web.deferred import Deferred


def create_app(daemon: Daemon) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from other hosts.
    app = FastAPI(title="wakegate", docs_url=None, redoc_url=None, openapi_url=None)
    app.include_router(health.routes(daemon))
    mount_console(app, daemon)
    app.add_middleware(Entrance, daemon=daemon, guarded={"v1": Deferred(_api), "mcp": Deferred(_mcp)})
    return app


def _api() -> ASGIApp:
    from wakegate.web.api.app import create_api

    return create_api()


def _mcp() -> ASGIApp:
    try:
        require("mcp", "the MCP server")
    except Invalid as error:
        raise NotFound(str(error)) from None
    from wakegate.web.mcp import create_mcp

    return create_mcp()
