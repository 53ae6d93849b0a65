"""PgQueuer doing the same work: `gate|cron DATABASE SINK JOBS`. Prints the seconds that it took.

The gate's jobs are queued before the clock starts, so its cron firing is not even timed.
"""

import asyncio
import sys
import time
from datetime import timedelta

import aiohttp
import asyncpg
import uvloop
from pgqueuer.db import AsyncpgPoolDriver
from pgqueuer.qm import QueueManager
from pgqueuer.queries import Queries
from pgqueuer.sm import SchedulerManager

BATCH = 500


class Countdown:
    def __init__(self, count):
        self.left, self.done = count, asyncio.Event()

    def tick(self):
        self.left -= 1
        if not self.left:
            self.done.set()


async def gate(pool, queries, post, jobs):
    manager, countdown = QueueManager(queries), Countdown(jobs)

    @manager.entrypoint("gate")
    async def check(job):
        owner = int(job.payload)
        async with pool.acquire() as connection:
            seen = await connection.fetchval("SELECT seen FROM cursors WHERE owner_id = $1", owner)
            changed, now = await connection.fetchrow(
                "SELECT count(*), now() FROM tasks "
                "WHERE owner_id = $1 AND status <> 'Done' AND updated_at > $2",
                owner,
                seen,
            )
            await connection.execute("UPDATE cursors SET seen = $2 WHERE owner_id = $1", owner, now)
        if changed:
            await post(owner)
        countdown.tick()

    await queries.enqueue(["gate"] * jobs, [str(owner).encode() for owner in range(jobs)], [0] * jobs)
    await pool.execute("VACUUM ANALYZE pgqueuer")
    started = time.monotonic()
    running = asyncio.create_task(manager.run(timedelta(seconds=1), BATCH, max_concurrent_tasks=4 * BATCH))
    await countdown.done.wait()
    seconds = time.monotonic() - started
    manager.shutdown.set()
    await running
    return seconds


async def cron(pool, queries, post, jobs):
    manager, countdown = SchedulerManager(queries), Countdown(jobs)
    for owner in range(jobs):

        @manager.schedule(f"job {owner}", "0 0 1 1 *")
        async def fire(schedule):
            await post(int(schedule.entrypoint.split()[1]))
            countdown.tick()

    await queries.insert_schedule({key: timedelta(seconds=-1) for key in manager.registry})
    await pool.execute("VACUUM ANALYZE pgqueuer_schedules")
    fetch, started = queries.fetch_schedule, []

    async def timed_fetch(wanted):
        """The clock starts at the first poll, after the start-up."""
        started.append(time.monotonic())
        return await fetch(wanted)

    queries.fetch_schedule = timed_fetch
    running = asyncio.create_task(manager.run())
    await countdown.done.wait()
    while await pool.fetchval("SELECT EXISTS (SELECT FROM pgqueuer_schedules WHERE status = 'picked')"):
        await asyncio.sleep(0.02)
    seconds = time.monotonic() - started[0]
    manager.shutdown.set()
    await running
    return seconds


async def keep_as_is(connection):
    """The pool's default reset would add a round trip to each job."""


async def main(work, database, sink, jobs):
    async with (
        asyncpg.create_pool(database, min_size=12, max_size=12, reset=keep_as_is) as pool,
        aiohttp.ClientSession() as session,
    ):

        async def post(owner):
            async with session.post(sink, json={"routine": {"name": str(owner)}}) as response:
                await response.read()

        queries = Queries(AsyncpgPoolDriver(pool))
        await queries.install()
        print(await {"gate": gate, "cron": cron}[work](pool, queries, post, int(jobs)))
        await queries.uninstall()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
