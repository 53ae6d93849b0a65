"""The web front, put together."""

from fastapi import FastAPI

from wakegate.daemon.service import Daemon
from wakegate.web import health


def create_app(daemon: Daemon) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from other hosts.
    app = FastAPI(title="wakegate", docs_url=None, redoc_url=None, openapi_url=None)
    app.include_router(health.routes(daemon))
    return app
