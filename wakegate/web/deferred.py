"""A part of the web front that costs neither time nor memory until it is first asked."""

import asyncio
from collections.abc import Callable

from starlette.types import ASGIApp, Receive, Scope, Send


class Deferred:
    def __init__(self, build: Callable[[], ASGIApp]) -> None:
        self._build = build
        self._app: ASGIApp | None = None
        self._building = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._building:
            # Imports take seconds, which would stall the renewal of leases.
            self._app = self._app or await asyncio.to_thread(self._build)
        await self._app(scope, receive, send)
