"""Three replicas under writes and signals, put through faults at random: `make chaos ARGS="--faults 500"`."""

import argparse
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from pathlib import Path

from tests.faults.audit import Audit
from tests.faults.workload import Workload
from tests.support.daemon import Install
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import Postgres
from tests.support.receiver import Receiver
from tests.support.waiting import eventually

LEASE_SECONDS = 2
# One round, repeated and shuffled.
FAULTS = ("kill", "kill", "suspend", "suspend", "cut", "cut_pooler", "restart_database", "crash_database")


class Chaos:
    def __init__(self, postgres, pooler, workload, seed, environment):
        self.postgres, self.pooler, self.workload = postgres, pooler, workload
        self.install, self.random, self.done, self.timers = (
            workload.install,
            random.Random(seed),
            Counter(),
            [],
        )
        self.install.configure(lease_seconds=LEASE_SECONDS, retention={"runs_per_routine": 1_000_000})
        pooled = {"WAKEGATE_DATABASE_URL": pooler.url(self.install.url)}
        self.environments = [environment, environment, environment | pooled]
        starting = [self.install.start(wait=False, **each) for each in self.environments]
        self.replicas = [each.ready() for each in starting]

    def run(self, faults):
        plan = [FAULTS[index % len(FAULTS)] for index in range(faults)]
        self.random.shuffle(plan)
        with self.workload:
            for fault in plan:
                time.sleep(self.random.uniform(0.3, 1.5))
                getattr(self, fault)()
                self.done[fault] += 1
        return self.verdict()

    def verdict(self):
        """The broken promises, once the replicas have had the time to catch up."""
        for timer in self.timers:
            timer.join()
        with suppress(AssertionError):
            eventually(lambda: not Audit(self.workload).everything(), timeout=60, interval=1)
        return Audit(self.workload).everything()

    def _pick(self):
        for replica in self.replicas:
            assert replica.poll() is None, f"a replica ended by itself:\n{replica.log[-3000:]}"
        return self.random.randrange(len(self.replicas))

    def kill(self):
        index = self._pick()
        self.replicas[index].kill()
        self.replicas[index].wait()
        eventually(self._pooler_answers)
        self.replicas[index] = self.install.start(**self.environments[index])

    def _pooler_answers(self):
        """A daemon does not start without its database."""
        return self.postgres.answers(self.pooler.url(self.install.url))

    def suspend(self):
        """Until past its lease. Other faults go on meanwhile."""
        replica = self.replicas[self._pick()]
        replica.send_signal(signal.SIGSTOP)
        seconds = LEASE_SECONDS * self.random.uniform(1.5, 3)
        self.timers.append(timer := threading.Timer(seconds, replica.send_signal, [signal.SIGCONT]))
        timer.start()

    def cut(self):
        self.install.sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name LIKE 'wakegate%'"
        )

    def cut_pooler(self):
        """Its replica cannot know whether the commits that were under way took effect."""
        self.pooler.restart()

    def restart_database(self):
        self.postgres.restart()

    def crash_database(self):
        self.postgres.crash()
        self.postgres.start()


@contextmanager
def chaos(folder, seed, **environment):
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres())
        pooler = stack.enter_context(PgBouncer(postgres))
        receiver = stack.enter_context(Receiver())
        install = stack.enter_context(closing(Install(folder, postgres.create_database(), receiver)))
        yield Chaos(postgres, pooler, Workload(install, seed=seed), seed, environment)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000))
    arguments, folder, started = parser.parse_args(), Path(tempfile.mkdtemp("-chaos")), time.monotonic()
    print(f"seed {arguments.seed}; logs in {folder}", flush=True)
    with (
        (folder / "tails.log").open("w") as tails,
        redirect_stdout(tails),
        chaos(folder, arguments.seed) as rig,
    ):
        broken, audit = rig.run(arguments.faults), Audit(rig.workload)
    print(f"{rig.done.total()} faults in {time.monotonic() - started:.0f} s: {dict(rig.done)}")
    print(f"{next(rig.workload.writes)} writes and {len(rig.workload.signals)} signals")
    print(f"{len(audit.wakes)} wakes in {len(rig.install.receiver.requests)} deliveries")
    print(*broken or ["nothing missed, repeated, stale or stuck"], sep="\n")
    sys.exit(bool(broken))


if __name__ == "__main__":
    main()
