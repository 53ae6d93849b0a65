"""The loop that delivers runs: claim as many as can start now, call their targets, record the results."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

import structlog

from wakegate.engine import keys, replies, telemetry
from wakegate.engine.finish import finish, report, with_callback
from wakegate.engine.loops import Batcher
from wakegate.engine.replica import Replica
from wakegate.model.errors import Invalid
from wakegate.model.reply import ReadReply
from wakegate.model.routine import PROMPTS, RoutineRow, parse, target_key
from wakegate.model.run import REQUEUED, Accepted, Attempt, Failed, Refit, Run, fit_envelope
from wakegate.settings.root import Settings
from wakegate.store import runs
from wakegate.store.database import Tx
from wakegate.store.keys import rows_of
from wakegate.store.leases import LeaseKey
from wakegate.targets.protocol import Wake

log = structlog.get_logger()


@dataclass(slots=True)
class _Queue:
    """The runs of a target's routines, or those of one routine's keys."""

    name: str
    target: str
    most: int


class Dispatcher:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._calls: dict[LeaseKey, tuple[Run, asyncio.Task[None]]] = {}
        self._finishing = Batcher(
            replica.supervisor, "finish", self._finish, self._give_up, size=1000, pause=0.03
        )

    async def step(self, ready_by: datetime | None = None) -> int:
        """Start the attempts that there is room for. Returns how many."""
        replica = self._replica
        if replica.is_stopping or len(self._calls) >= replica.settings.max_concurrent_wakes:
            return 0
        busy = Counter(run.target for run, _ in self._calls.values())
        now, started = await replica.store.write(self._claim, busy, ready_by)
        since = time.monotonic()
        for run, envelope, row in started:
            replica.runs.take([run.lease_key])
            if replica.is_stopping:
                self._finishing.add([Attempt(run, REQUEUED)])
            else:
                self._calls[run.lease_key] = (
                    run,
                    replica.supervisor.start(self._call(run, envelope, row, now, since)),
                )
        return len(started)

    async def deliver_ready(self) -> None:
        """Make one attempt of each run that is ready now."""
        ready_by = await self._replica.store.fetch(lambda tx: tx.now)
        while await self.step(ready_by):
            while self._calls:
                await self._replica.wakeups.deliver.wait()
                await self.step(ready_by)
            # A run whose envelope had to be cut is ready again once that is stored.
            await self._replica.supervisor.wait_idle()

    def _claim(
        self, tx: Tx, busy: Counter[str], ready_by: datetime | None
    ) -> tuple[datetime, list[tuple[Run, str, RoutineRow]]]:
        settings, claimed = self._replica.settings, []
        # The least busy go first, and each of those that are ready gets a share before any gets more.
        targets = known_targets(settings)
        ready = [
            _Queue(each, each, settings.max_concurrent_wakes) for each in runs.targets_with_work(tx, targets)
        ]
        ready += (
            _Queue(row.id, target_key(row.target_type, row.target_id), most)
            for row, most in (keys.queues(tx) if self._replica.has_keys else ())
        )
        ready = sorted((each for each in ready if each.target in targets), key=lambda each: busy[each.target])
        for sharing in (True, False):
            for place, queue in enumerate(turn := list(ready)):
                free = settings.max_concurrent_wakes - busy.total()
                share = -(-free // (len(turn) - place)) if sharing else free
                if (room := min(_room(settings, busy[queue.target], free), share, queue.most)) > 0:
                    lease = self._replica.new_lease()
                    got = runs.claim_ready(
                        tx, queue.name, queue.target, lease, settings.lease_seconds, room, ready_by or tx.now
                    )
                    claimed += got
                    busy[queue.target] += len(got)
                    queue.most -= len(got)
                    if len(got) < room:
                        ready.remove(queue)
        rows = rows_of(tx, (run for run, _ in claimed))
        return tx.now, [
            (run, envelope, rows[run.state_id]) for run, envelope in claimed if run.state_id in rows
        ]

    async def _call(
        self, run: Run, envelope: str, row: RoutineRow, claimed_at: datetime, since: float
    ) -> None:
        try:
            outcome = await self._deliver(run, envelope.encode(), row, claimed_at, since)
        except Invalid as error:
            # Edited since the claim. The intake is about to hold the routine, and the run waits with it.
            outcome = Failed(str(error), retry_after=1, uses_attempt=False)
        except Exception as error:
            self._replica.supervisor.log_error("deliver", error)
            outcome = Failed(f"wakegate failed in this attempt ({type(error).__name__}); see its log")
        telemetry.WAKE_DURATION.observe(time.monotonic() - since)
        del self._calls[run.lease_key]
        self._finishing.add([Attempt(run, outcome)])
        # More slots may be free in a moment, and one claim can then fill them all.
        self._replica.wakeups.deliver.set(0.02 if self._calls else 0)

    async def _deliver(
        self, run: Run, body: bytes, row: RoutineRow, claimed_at: datetime, since: float
    ) -> ReadReply | Failed | Accepted | Refit:
        app = self._replica.app
        own = app.targets.settings_of(row.target_type, row.target_id)
        if own.max_envelope_bytes and (refit := _refit(body, own.max_envelope_bytes)):
            return refit
        sent = with_callback(app.settings, run.id, body) if own.completion == "callback" else body
        result = await app.targets.deliver(Wake(run.id, sent, parse(row), run.attempt))
        if isinstance(result, Failed):
            return (result.too_large and _refit(body, len(body) // 2)) or result
        if isinstance(result, Accepted):
            return Accepted(own.timeout_seconds)
        reply = replies.read_for(row, result.body, claimed_at + timedelta(seconds=time.monotonic() - since))
        if result.faults or result.usage:
            reply = reply.model_copy(
                update={"faults": (*reply.faults, *result.faults), "usage": result.usage or reply.usage}
            )
        if replies.needs_vetting(reply):
            return await self._replica.in_thread(replies.vet, self._replica.app, row, reply)
        return reply

    async def _finish(self, attempts: list[Attempt]) -> Sequence[Attempt]:
        replica = self._replica
        with replica.supervisor.timed("finish"):
            done, locked, lost = await replica.store.write(finish, replica.settings, attempts)
        waiting = {each.run.lease_key for each in locked}
        replica.runs.drop(each.run.lease_key for each in attempts if each.run.lease_key not in waiting)
        for each in lost:
            if not isinstance(each.outcome, Accepted):
                telemetry.LEASES_LOST.inc()
                log.warning("lease_lost", run=each.run.id)
        report(replica.app.notifier, done)
        if any(each.run.key_id for each in done):
            replica.wakeups.deliver.set()
        replica.wakeups.find_due.set(0.02)
        return locked

    def _give_up(self, attempt: Attempt, error: Exception) -> bool:
        if not (isinstance(reply := attempt.outcome, ReadReply) and (reply.summary or reply.config)):
            return False
        # The work is done, and must not be done again for the sake of its reply.
        bare = ReadReply(faults=(f"the reply could not be stored ({type(error).__name__})",))
        self._finishing.add([Attempt(attempt.run, bare)])
        return True

    async def rescue(self) -> None:
        """Take back the runs whose leases ran out, and fail the attempts whose callbacks never came."""
        replica, most = self._replica, self._replica.settings.retry.rescues
        if rescued := await replica.store.write(runs.rescue_expired, most):
            telemetry.RESCUES.inc(rescued)
            log.warning("runs_rescued", count=rescued)
            replica.wakeups.deliver.set()
        unanswered = Failed("no callback came within timeout_seconds")
        fatal = Failed(
            f"{most + 1} daemons in turn died or stalled with this run (retry.rescues)", retry=False
        )
        if late := await replica.store.fetch(runs.overdue, most):
            await self._finish([Attempt(run, fatal if run.lease else unanswered) for run in late])

    def abandon(self, lost: Iterable[LeaseKey]) -> None:
        """Stop the attempts of runs that were cancelled or taken over."""
        for held in lost:
            if call := self._calls.pop(held, None):
                call[1].cancel()
                self._replica.runs.drop([held])
                self._replica.wakeups.deliver.set()
                telemetry.LEASES_LOST.inc()
                log.warning("lease_lost", run=held[0])

    async def drain(self, seconds: float) -> None:
        """Give the attempts under way some time, and requeue the rest."""
        if self._calls:
            await asyncio.wait([task for _, task in self._calls.values()], timeout=seconds)
        calls, self._calls = self._calls.values(), {}
        for _, task in calls:
            task.cancel()
        await asyncio.gather(*(task for _, task in calls), return_exceptions=True)
        self._finishing.add(Attempt(run, REQUEUED) for run, _ in calls)


def _refit(body: bytes, most_bytes: int) -> Refit | None:
    """Nothing if the envelope fits, or cannot be made smaller."""
    if len(body) <= most_bytes:
        return None
    smaller, signal_ids = fit_envelope(body, most_bytes)
    return Refit(smaller.decode(), signal_ids) if len(smaller) < len(body) else None


def known_targets(settings: Settings) -> list[str]:
    named = [name for name in settings.names if name.startswith(("agent:", "action:"))]
    return [*named, PROMPTS] if settings.models else named


def _room(settings: Settings, taken: int, free: int) -> int:
    """How many more slots a target may take: of those that the others leave, it leaves a quarter free."""
    if len(known_targets(settings)) == 1 or free + taken == 1:
        return free
    return free - max(1, (free + taken) // 4)
