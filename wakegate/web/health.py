"""What probes and Prometheus ask. It needs no token."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from wakegate.daemon.service import Daemon


def routes(daemon: Daemon) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get("/healthz")
    async def healthz() -> Response:
        """Fails only where a restart would help, so not while the store is down."""
        stalled = daemon.stalled()
        return (
            PlainTextResponse(f"stalled: {', '.join(stalled)}\n", 503)
            if stalled
            else PlainTextResponse("ok\n")
        )

    @router.get("/readyz")
    async def readyz() -> Response:
        cause = daemon.unreadiness()
        return PlainTextResponse(f"{cause or 'ok'}\n", 503 if cause else 200)

    @router.get("/metrics")
    async def metrics() -> Response:
        await daemon.refresh_gauges()
        return Response(generate_latest(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
