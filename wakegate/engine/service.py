"""One daemon: its loops, from start to stop."""

import asyncio
import math
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial

import structlog
from apscheduler.schedulers.asyncio import AsyncIOScheduler
lazy import psycopg

from wakegate.engine import telemetry
from wakegate.engine.app import AgentTools, App
from wakegate.engine.checker import BATCH, Checker
from wakegate.engine.dispatcher import Dispatcher, known_targets
from wakegate.engine.intake import Intake
from wakegate.engine.loops import Supervisor, Wakeup
from wakegate.engine.poller import Poller
from wakegate.engine.replica import LASTING_SECONDS, Replica
from wakegate.gate.learned import REFRESH_SECONDS, Learner
from wakegate.model.errors import Invalid, Unavailable
from wakegate.settings.root import Settings
from wakegate.store import (
    clock,
    conversations,
    entities,
    keys,
    leases,
    model_calls,
    replicas,
    retention,
    routines,
    runs,
    status,
)
from wakegate.store.database import STORE_DOWN, Store, Tx, cause_of, connect_options
from wakegate.store.dialect import CHANNEL
from wakegate.store.tables import STATE_TABLES, user_routine

log = structlog.get_logger()


MAINTENANCE_SECONDS = 15
ONCE_PATIENCE_SECONDS = 3
"""How long `once` waits for a row that is locked."""
CLOCK_SECONDS = 60
_FIXED = ("database_url", "listen", "hooks_listen", "max_connections")
_ESSENTIAL = ("intake", "take in", "poll", "check", "record", "hold", "deliver", "finish", "renew")
"""A replica is not ready while one of these tasks keeps failing."""


class Daemon:
    def __init__(self, settings: Settings, store: Store, agent_tools: AgentTools = lambda _: ()) -> None:
        self.replica = replica = Replica(App(settings, store, agent_tools).build_all())
        self.intake = Intake(replica)
        self.checker = Checker(replica, self.intake.refusals)
        self.dispatcher = Dispatcher(replica)
        self.poller = Poller(replica)
        self._loops: list[asyncio.Task[None]] = []
        self._scheduler = AsyncIOScheduler(
            timezone=UTC, job_defaults={"misfire_grace_time": None, "coalesce": True}
        )
        self._answered_at = self._revalidate_after = self._gauges_after = -math.inf
        self._clock_wakeup, self._latest = Wakeup(), datetime.min.replace(tzinfo=UTC)
        self._reloading = asyncio.Lock()
        self._note_settings(succeeded=True)

    @property
    def app(self) -> App:
        """As of the latest reload, so take it anew for each request."""
        return self.replica.app

    def start(self) -> None:
        replica, wakeups, repeat = self.replica, self.replica.wakeups, self.replica.supervisor.repeat
        loops = [
            # SQLite has no NOTIFY, and asking there costs next to nothing.
            repeat(
                "find due", self._find_due, wakeups.find_due, every=1 if replica.store.is_server else 0.25
            ),
            repeat("intake", self.intake.step, wakeups.intake),
            repeat("check", self.checker.step, wakeups.check),
            repeat("deliver", self.dispatcher.step, wakeups.deliver),
            repeat("renew", self._renew, wakeups.renew),
            repeat("rescue", self.dispatcher.rescue, wakeups.rescue),
            repeat("watch", self.poller.step, wakeups.watch, every=MAINTENANCE_SECONDS),
            repeat("clock", self._follow_clock, self._clock_wakeup, every=CLOCK_SECONDS),
            repeat("tally", self.checker.tally.save, Wakeup(), every=MAINTENANCE_SECONDS),
            # It may wait on a source, which is no stall of the daemon.
            Supervisor(replica.supervisor.faults).repeat("revalidate", self._revalidate, wakeups.revalidate),
        ]
        if replica.store.is_server:
            loops.append(listen(replica.store, self._hear, replica.supervisor))
        if seconds := watchdog_seconds():
            loops.append(repeat("watchdog", self._feed_watchdog, Wakeup(), every=seconds / 3))
        self._loops = [asyncio.create_task(each) for each in loops]
        self._schedule_jobs()
        self._scheduler.start()

    async def _renew(self) -> None:
        self.replica.wakeups.renew.set(self.replica.settings.lease_seconds / 3)
        self.dispatcher.abandon(await self.replica.renew())

    async def _follow_clock(self) -> None:
        if await self.replica.store.fetch(clock.was_ahead):
            await self.replica.store.write(clock.set_back)
            log.warning("clock_went_back")
            self.replica.wakeups.find_due.set()

    async def _feed_watchdog(self) -> None:
        if not self.stalled():
            notify_systemd("WATCHDOG=1")

    def _hear(self) -> None:
        self.replica.wakeups.check.set()
        self.replica.wakeups.find_due.set(0.05)

    async def _find_due(self) -> None:
        """Ask the store what is due next, and set the wakeup of each loop for its time."""
        wakeups, started = self.replica.wakeups, time.monotonic()
        seen = await self.replica.store.fetch(status.next_due, known_targets(self.app.settings))
        self._answered_at = time.monotonic()
        if seen.now < self._latest:
            self._clock_wakeup.set()
        self._latest = seen.now
        telemetry.LAST_SWEEP.set_to_current_time()
        self.replica.has_keys = bool(seen.keyed_at)
        keyed = await self.replica.store.fetch(keys.due) if seen.keyed_at else []
        for wakeup, moments in (
            (
                wakeups.check,
                (seen.scheduled_at, seen.next_scheduled_at, seen.requested_at, seen.next_requested_at),
            ),
            (wakeups.check, [each.check_at for each in keyed]),
            (wakeups.deliver, (seen.run_ready_at, *(each.run_at for each in keyed))),
        ):
            for moment in filter(None, moments):
                wakeup.set((moment - seen.now).total_seconds())
        if seen.lease_ends_at and seen.lease_ends_at < seen.now:
            wakeups.rescue.set()
        if seen.edited_at or seen.unscheduled_at:
            wakeups.intake.set()
        if seen.held_at and time.monotonic() > self._revalidate_after:
            wakeups.revalidate.set()
        # Under load every batch asks for this.
        await asyncio.sleep(min(0.2, 10 * (self._answered_at - started)))

    async def _revalidate(self) -> None:
        started, self._revalidate_after = time.monotonic(), math.inf
        try:
            await self.intake.revalidate()
        finally:
            # However many routines are held, trying them again takes at most a twentieth of the time.
            self._revalidate_after = time.monotonic() + max(0.9, 20 * (time.monotonic() - started))

    def _schedule_jobs(self) -> None:
        jobs: dict[str, tuple[Callable[[], None], float]] = {
            "free stranded": (
                lambda: free_stranded(self.app, self.replica.id),
                MAINTENANCE_SECONDS,
            ),
            "load classifiers": (partial(self._learn, Learner.refresh), REFRESH_SECONDS),
            "refit": (partial(self._learn, Learner.refit), REFRESH_SECONDS),
            "prune watches": (lambda: self.app.tracker.maintain(), MAINTENANCE_SECONDS),
            "prune": (
                lambda: prune(self.app, self.replica.id),
                self.app.settings.retention.prune_every_seconds,
            ),
        }
        for name, (job, seconds) in jobs.items():
            self._scheduler.add_job(
                self._do, "interval", (name, job), id=name, seconds=seconds, replace_existing=True
            )

    def _learn(self, step: Callable[[Learner], None]) -> None:
        if self.replica.has_keys:
            step(self.app.gate.learner)

    async def _do(self, name: str, job: Callable[[], None]) -> None:
        try:
            await self.replica.in_thread(job)
            self.replica.supervisor.faults.pop(name, None)
        except Exception as error:
            self.replica.supervisor.fail(name, error)

    def stalled(self) -> list[str]:
        """The loops that are stuck in one step."""
        return self.replica.supervisor.stalled(self.app.settings.stall_seconds)

    def unreadiness(self) -> str | None:
        if self.replica.is_stopping:
            return "stopping"
        if not self._store_answers():
            return "the store does not answer"
        failing = [
            name for name in self.replica.supervisor.failing(LASTING_SECONDS) if name.startswith(_ESSENTIAL)
        ]
        return f"failing: {', '.join(failing)}; see `wakegate doctor`" if failing else None

    def _store_answers(self) -> bool:
        return time.monotonic() - self._answered_at <= 3

    async def refresh_gauges(self) -> None:
        """For a scrape. While the store is down or slow, the last values stand."""
        if (started := time.monotonic()) > self._gauges_after and self._store_answers():
            self._gauges_after = started + 3
            try:
                await asyncio.wait_for(self.replica.store.fetch(telemetry.read_gauges), 3)
                self._gauges_after = started + 10 * (time.monotonic() - started)
            except (TimeoutError, *STORE_DOWN) as error:
                self.replica.supervisor.log_error("gauges", error)

    async def reload(self, load: Callable[[], Settings]) -> None:
        """Invalid settings leave the old in force."""
        async with self._reloading:
            old = self.app
            await self._replace_app(load)
        if self.app is old:
            return
        try:
            self.replica.forget_what_was_left()
            self._schedule_jobs()
            for wakeup in (
                self.replica.wakeups.revalidate,
                self.replica.wakeups.watch,
                self.replica.wakeups.find_due,
            ):
                wakeup.set()
            self.replica.wakeups.renew.set()
            if users := set(self.replica.supervisor.tasks):
                await asyncio.wait(users)
        finally:
            await old.close()

    async def _replace_app(self, load: Callable[[], Settings]) -> None:
        old = self.app
        notify_systemd(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            settings = await asyncio.to_thread(load)
            if any(getattr(settings, name) != getattr(old.settings, name) for name in _FIXED):
                raise Invalid(
                    "database_url, listen, hooks_listen and max_connections change only with a restart"
                )
            self.replica.app = await asyncio.to_thread(App(settings, old.store, old.agent_tools).build_all)
        except Invalid as error:
            log.error("settings_refused", cause=str(error))
            return
        finally:
            self._note_settings(succeeded=self.app is not old)
            notify_systemd("READY=1")
        log.info("settings_reloaded")

    def _note_settings(self, *, succeeded: bool) -> None:
        limit = self.app.settings.max_cost_per_day
        telemetry.COST_LIMIT.set(math.inf if limit is None else limit)
        telemetry.RELOAD_SUCCESS.set(succeeded)

    async def once(self) -> None:
        """Take in edits, check what is due, and wait for the first attempt of each run that is ready."""
        replica = self.replica
        replica.supervisor.patience = ONCE_PATIENCE_SECONDS
        self._loops = [
            asyncio.create_task(replica.supervisor.repeat("renew", self._renew, replica.wakeups.renew))
        ]
        await self._follow_clock()
        await replica.in_thread(free_stranded, self.app, replica.id)
        await self.dispatcher.rescue()
        await self._do("load classifiers", self.app.gate.learner.refresh)
        await self.intake.revalidate()
        await self.take_in_all()
        await asyncio.gather(*map(self.poller.poll, (await self.poller.entities()).values()))
        while await self.checker.step() == BATCH:
            await replica.supervisor.wait_idle()
        await replica.supervisor.wait_idle()
        keys_by = await replica.store.fetch(lambda tx: tx.now)
        while await self.checker.step(keys_by):
            await replica.supervisor.wait_idle()
        await self.dispatcher.deliver_ready()
        await replica.supervisor.wait_idle()
        # A reply may have asked for new watches, whose baselines should not wait for the next time.
        await self.take_in_all()
        await self._do("refit", self.app.gate.learner.refit)
        for job, cause in replica.supervisor.failing().items():
            raise Unavailable(f'the task "{job}" failed, and its work is left for the next time: {cause}')

    async def take_in_all(self) -> None:
        # Two batches at a time, so that one is parsed while the other's source is read.
        while await self.intake.step() + await self.intake.step():
            await self.replica.supervisor.wait_idle()

    async def stop(self) -> None:
        """Finish what can be finished in `drain_seconds`, and requeue the rest."""
        replica = self.replica
        replica.is_stopping = True
        notify_systemd("STOPPING=1")
        deadline = time.monotonic() + replica.settings.drain_seconds
        if self._scheduler.running:
            self._scheduler.shutdown(wait=False)
        self.poller.stop()
        await self.dispatcher.drain(replica.settings.drain_seconds)
        await replica.supervisor.wait_idle(max(1, deadline - time.monotonic()))
        for task in (*self._loops, *replica.supervisor.tasks):
            task.cancel()
        await asyncio.gather(*self._loops, *replica.supervisor.tasks, return_exceptions=True)
        try:
            await asyncio.wait_for(replica.store.write(self._leave), 3)
            await asyncio.wait_for(self.checker.tally.save(), 3)
        except (TimeoutError, *STORE_DOWN) as error:
            replica.supervisor.log_error("leave", error)
        await self.app.close()
        replica.close()

    def _leave(self, tx: Tx) -> None:
        for table in STATE_TABLES:
            leases.release(tx, table, self.replica.routines.aged())
        replicas.leave(tx, self.replica.id)


LONGEST_PRUNE_SECONDS = 30


def free_stranded(app: App, replica_id: str) -> None:
    """Release the routines that wait for a run that will never end."""
    with app.store.begin() as tx:
        routines.edit(tx, ("live_run_id",), dict.fromkeys(runs.left_waiting(tx, user_routine), (None,)))
        keys.free_stranded(tx)
        # No replica has their target any more. The intake holds them, and says so.
        served = {*known_targets(app.settings), *replicas.names_of_others(tx, replica_id)}
        routines.revalidate(tx, runs.routines_waiting_for_others(tx, served))


def prune(app: App, replica_id: str) -> None:
    keep, deadline = app.settings.retention, time.monotonic() + LONGEST_PRUNE_SECONDS
    with app.store.begin() as tx:
        names = app.settings.names | replicas.names_of_others(tx, replica_id)
        served = [name for kind, _, name in (each.partition(":") for each in names) if kind == "entity"]
        entities.prune(tx, served, tx.now - timedelta(days=keep.days))
    more = True
    while more and time.monotonic() < deadline:
        with app.store.begin() as tx:
            calls = model_calls.prune(tx, tx.now - timedelta(days=keep.days), retention.BATCH)
            conversations.prune_orphans(tx)
            more = retention.prune(tx, keep) or calls >= retention.BATCH


async def listen(store: Store, heard: Callable[[], None], supervisor: Supervisor) -> None:
    """Hear of edits and signals at once, on PostgreSQL. It only shortens the wait for `_find_due`."""
    arguments = {**store.engine.dialect.create_connect_args(store.url)[1], **connect_options(store.url)}
    while True:
        try:
            async with await psycopg.AsyncConnection.connect(autocommit=True, **arguments) as connection:
                await connection.execute(f"LISTEN {CHANNEL}")
                supervisor.faults.pop("listen", None)
                async for _ in connection.notifies():
                    heard()
        except psycopg.Error as error:
            supervisor.fail(
                "listen", Unavailable(f"{cause_of(error)}; edits and signals wait up to a second")
            )
        await asyncio.sleep(1)


def notify_systemd(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(
                message.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address
            )


def watchdog_seconds() -> float | None:
    """How often systemd must hear that the daemon is well, if it asks."""
    microseconds = int(os.environ.get("WATCHDOG_USEC") or 0)
    return microseconds / 1e6 or None
