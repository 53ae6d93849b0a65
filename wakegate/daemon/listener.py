"""Hearing of edits and signals at once, on PostgreSQL. It only shortens the wait for the next look."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from wakegate.store.database import CHANNEL, Store, connect_options


async def listen(store: Store, heard: Callable[[], None]) -> None:
    import psycopg

    arguments = {**store.engine.dialect.create_connect_args(store.url)[1], **connect_options(store.url)}
    while True:
        with suppress(psycopg.Error):
            async with await psycopg.AsyncConnection.connect(autocommit=True, **arguments) as connection:
                await connection.execute(f"LISTEN {CHANNEL}")
                async for _ in connection.notifies():
                    heard()
        await asyncio.sleep(1)
