"""What the loops of one daemon share."""

import asyncio
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import structlog

from wakegate.engine.app import App
from wakegate.engine.loops import Supervisor, Wakeup
from wakegate.settings.root import Settings
from wakegate.store import leases, replicas
from wakegate.store.database import Tx
from wakegate.store.leases import LeaseKey
from wakegate.store.tables import STATE_TABLES, user_routine_run

log = structlog.get_logger()


LONGEST_CHECK_SECONDS = 1800
LEAVE_SECONDS = 10
LASTING_SECONDS = 3
"""A task that has failed for this long shows in `doctor`."""


@dataclass(frozen=True, slots=True)
class Wakeups:
    find_due: Wakeup = field(default_factory=Wakeup)
    intake: Wakeup = field(default_factory=Wakeup)
    revalidate: Wakeup = field(default_factory=Wakeup)
    check: Wakeup = field(default_factory=Wakeup)
    deliver: Wakeup = field(default_factory=Wakeup)
    rescue: Wakeup = field(default_factory=Wakeup)
    renew: Wakeup = field(default_factory=Wakeup)
    watch: Wakeup = field(default_factory=Wakeup)


class Leases:
    """The leases that this replica is working under, each with the time it was taken."""

    def __init__(self) -> None:
        self._since: dict[LeaseKey, float] = {}
        self._kept: set[LeaseKey] = set()

    def __len__(self) -> int:
        return len(self._since)

    def take(self, held: Iterable[LeaseKey]) -> None:
        self._since.update(dict.fromkeys(held, time.monotonic()))

    def drop(self, held: Iterable[LeaseKey]) -> None:
        for each in held:
            self._since.pop(each, None)

    @contextmanager
    def kept(self, held: LeaseKey) -> Iterator[None]:
        """Inside, a lease is never too old."""
        self._kept.add(held)
        try:
            yield
        finally:
            self._kept.discard(held)
            self.take([held])

    def aged(self, least: float = 0, most: float = float("inf")) -> list[LeaseKey]:
        now = time.monotonic()
        return [
            each for each, since in self._since.items() if least <= now - since < most or each in self._kept
        ]


class Replica:
    def __init__(self, app: App) -> None:
        self.id = str(uuid.uuid4())
        self.app = app
        self.store = app.store
        self.supervisor = Supervisor()
        self.wakeups = Wakeups()
        self.routines = Leases()
        self.runs = Leases()
        self.is_stopping = False
        self.has_keys = True
        """False while no routine is known to have any, which spares each claim a statement."""
        self._left: dict[str, float] = {}
        self._threads = ThreadPoolExecutor(64, "task")
        self._readers: dict[frozenset[str], ThreadPoolExecutor] = {}
        self._slow: dict[frozenset[str], asyncio.Semaphore] = {}
        self._turns = defaultdict[tuple[frozenset[str], int], asyncio.Lock](asyncio.Lock)

    @property
    def settings(self) -> Settings:
        return self.app.settings

    @staticmethod
    def new_lease() -> str:
        # The store refuses a lease without this beginning, as one of an older release.
        return f"0008{uuid.uuid4().hex[:14]}"

    async def in_thread[T](self, work: Callable[..., T], *args: Any) -> T:
        """For work that may wait on a source, and so must not take the store's threads."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)

    async def reading[T](
        self, entities: Iterable[str], work: Callable[..., T], *args: Any, lane: int = 0
    ) -> T:
        """For work on these entities. Each source has its own threads, so one that hangs delays no other."""
        wanted, settings = set(map(str.casefold, entities)), self.settings
        sources = frozenset(
            each.threads(name) for name, each in settings.entities.items() if name.casefold() in wanted
        )
        if sources not in self._readers:
            # One connection is the monitor's, and slow filters may take only some of the others.
            self._readers[sources] = ThreadPoolExecutor(settings.pool_size - 1, "source")
            self._slow[sources] = asyncio.Semaphore(max(1, settings.pool_size // 3))
        # Each slow filter keeps one of the source's processors busy, so a lane runs one at a time.
        async with (
            self._turns[sources, lane] if lane else nullcontext(),
            self._slow[sources] if lane else nullcontext(),
        ):
            return await asyncio.get_running_loop().run_in_executor(self._readers[sources], work, *args)

    def leave_to_others(self, routine_ids: Iterable[str]) -> None:
        self._left.update(dict.fromkeys(routine_ids, time.monotonic() + LEAVE_SECONDS))

    def left_to_others(self) -> list[str]:
        self._left = {each: until for each, until in self._left.items() if until > time.monotonic()}
        return list(self._left)

    def forget_what_was_left(self) -> None:
        self._left.clear()

    async def renew(self) -> list[LeaseKey]:
        """Extend the leases, and return those on runs that turn out to be lost."""
        young = self.settings.lease_seconds / 6
        checks, faults = (
            self.routines.aged(young, LONGEST_CHECK_SECONDS),
            self.supervisor.failing(LASTING_SECONDS),
        )
        return await self.store.write(self._renew, checks, self.runs.aged(young), faults)

    def _renew(
        self, tx: Tx, routines: Sequence[LeaseKey], runs: Sequence[LeaseKey], faults: dict[str, str]
    ) -> list[LeaseKey]:
        seconds = self.settings.lease_seconds
        replicas.report(tx, self.id, self.settings.names, faults, seconds)
        for table in STATE_TABLES:
            leases.renew(tx, table, routines, seconds)
        leases.renew(tx, user_routine_run, runs, seconds)
        kept = leases.still_held(tx, user_routine_run, runs)
        return [each for each in runs if each not in kept]

    def close(self) -> None:
        for threads in (self._threads, *self._readers.values()):
            threads.shutdown(wait=False, cancel_futures=True)
