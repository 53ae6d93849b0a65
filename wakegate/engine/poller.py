"""The loops that scan for changes on behalf of routines with `onChange`: one for each entity."""

import asyncio
import time
from functools import partial

from wakegate.changes.scan import REST_FACTOR
from wakegate.changes.source import LAST_LANE
from wakegate.engine.loops import Supervisor, Wakeup
from wakegate.engine.replica import Replica
from wakegate.store import subscriptions


class Poller:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._loops: dict[str, tuple[Wakeup, asyncio.Task[None]]] = {}
        self._slow: dict[tuple[str, int], asyncio.Task[None]] = {}
        self._listening_with: object = None
        # Not the replica's supervisor: a slow source is no stall of the daemon.
        self._supervisor = Supervisor(replica.supervisor.faults)

    async def step(self) -> None:
        """Keep one loop for each entity that is watched in this way."""
        wanted = await self.entities()
        app = self._replica.app
        for name in self._loops.keys() - wanted.keys() if self._listening_with is app else list(self._loops):
            self._loops.pop(name)[1].cancel()
            self._supervisor.faults.pop(f"poll {name}", None)
        for name in wanted.keys() - self._loops.keys():
            wakeup = Wakeup()
            poll = partial(self._poll_politely, wanted[name], wakeup)
            self._loops[name] = (
                wakeup,
                self._supervisor.start(self._supervisor.repeat(f"poll {name}", poll, wakeup)),
            )
        if wanted and self._listening_with is not app:
            self._listening_with = app
            loop = asyncio.get_running_loop()

            def heard(entity: str) -> None:
                loop.call_soon_threadsafe(self.wake, entity)

            app.tracker.listen(heard)

    async def entities(self) -> dict[str, str]:
        entities = self._replica.settings.entities
        always = [name.casefold() for name, each in entities.items() if each.is_always_polled]
        polled = await self._replica.store.fetch(subscriptions.polled_entities, always)
        return {name.casefold(): name for name in entities if name.casefold() in polled}

    async def poll(self, entity: str, lane: int = LAST_LANE) -> None:
        if await self._replica.reading([entity], self._replica.app.tracker.poll, entity, lane):
            self._replica.wakeups.check.set()

    async def _poll_demoted(self, entity: str, lane: int) -> None:
        poller = self._replica.app.tracker.poller
        if await self._replica.reading([entity], poller.poll_demoted, entity, lane, lane=lane):
            self._replica.wakeups.check.set()

    async def _poll_politely(self, entity: str, wakeup: Wakeup) -> None:
        started = time.monotonic()
        await self.poll(entity, 0)
        for lane in self._replica.app.tracker.poller.lanes_waiting(entity):
            if (entity, lane) not in self._slow or self._slow[entity, lane].done():
                self._slow[entity, lane] = self._supervisor.start(self._poll_demoted(entity, lane))
        if own := self._replica.settings.entities.get(entity):
            wakeup.set(max(own.poll_seconds, REST_FACTOR * (time.monotonic() - started)))

    def wake(self, entity: str, after: float = 0) -> None:
        if loop := self._loops.get(entity.casefold()):
            loop[0].set(after)

    def stop(self) -> None:
        for task in (*(task for _, task in self._loops.values()), *self._slow.values()):
            task.cancel()
