"""Serving the web front on the daemon's event loop."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn

from wakegate.daemon.service import Daemon
from wakegate.routine.errors import Invalid
from wakegate.settings.root import Settings
from wakegate.web.app import create_app


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.is_ready, self.is_done = asyncio.Event(), asyncio.Event()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The daemon handles them, and serves callbacks until it has drained."""
        yield

    async def main_loop(self) -> None:
        """Uvicorn's own wakes ten times a second, which would be much of an idle daemon's work."""
        self.is_ready.set()
        await self.is_done.wait()


def bind(settings: Settings) -> socket.socket:
    host, port = settings.address
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise Invalid(f'listen = "{settings.listen}": {error.strerror}') from None


@asynccontextmanager
async def serving(daemon: Daemon, listener: socket.socket) -> AsyncIterator[None]:
    config = uvicorn.Config(
        create_app(daemon), log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=2
    )
    server = _Server(config)
    task, ready = asyncio.create_task(server.serve([listener])), asyncio.create_task(server.is_ready.wait())
    await asyncio.wait([task, ready], return_when=asyncio.FIRST_COMPLETED)
    try:
        if task.done():
            raise RuntimeError("the web server did not start") from task.exception()
        yield
    finally:
        server.is_done.set()
        await task
