"""The daemon as a process: its signals, its port and its exit."""

import asyncio
import ctypes
import gc
import os
import platform
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import structlog
import uvloop

from wakegate.engine import service, telemetry
from wakegate.engine.service import Daemon
from wakegate.operations.agents import agent_tools
from wakegate.settings.load import load_settings
from wakegate.settings.root import Settings
from wakegate.sources.sql.capture.install import install_new
from wakegate.store.database import Store
from wakegate.store.schema import require_current
lazy from wakegate.web.app import serving

log = structlog.get_logger()

_M_ARENA_MAX = -8


def run_daemon(config: Path | None, *, once: bool) -> NoReturn:
    settings = load_settings(config)
    telemetry.configure_logging(settings.log_level)
    url, idle_seconds = settings.database_url.get_secret_value(), max(settings.lease_seconds, 5)
    store = Store(url, idle_seconds=idle_seconds, pool_size=settings.pool_size)
    require_current(store)
    if not store.is_server:
        install_new(settings)
    daemon = Daemon(settings, store, agent_tools)
    # A sweep makes many short-lived objects; the collector need not walk the libraries' each time.
    gc.freeze()
    gc.set_threshold(200_000, 10, 10)
    if platform.libc_ver()[0] == "glibc":
        # Else each thread has a heap of its own, and each heap keeps room for the largest download.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)
    # The event loop should not wait the default 5 ms for a thread that is busy with a batch.
    sys.setswitchinterval(0.001)
    uvloop.run(_once(daemon) if once else serve(daemon, lambda: load_settings(config)))
    sys.stderr.flush()
    # A thread may still wait on a slow source, and Python would wait for it.
    os._exit(0)


async def _once(daemon: Daemon) -> None:
    work, stop = asyncio.create_task(daemon.once()), asyncio.create_task(_stop_signal().wait())
    await asyncio.wait([work, stop], return_when=asyncio.FIRST_COMPLETED)
    await daemon.stop()
    if work.done():
        work.result()


async def serve(daemon: Daemon, load: Callable[[], Settings]) -> None:
    stop, reloads = _stop_signal(), set()

    def reload() -> None:
        reloads.add(task := asyncio.create_task(daemon.reload(load)))
        task.add_done_callback(reloads.discard)

    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload)
    async with serving(daemon):
        daemon.start()
        log.info("started", listen=daemon.app.settings.listen)
        service.notify_systemd("READY=1")
        await stop.wait()
        log.info("stopping")
        await daemon.stop()
    log.info("stopped")


def _stop_signal() -> asyncio.Event:
    stop = asyncio.Event()
    for each in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(each, stop.set)
    return stop
