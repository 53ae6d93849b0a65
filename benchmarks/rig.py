"""What every workload stands on: one PostgreSQL, the `tasks` table, wakegate, its peers and the sink."""

import json
import random
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psycopg

from benchmarks.sink import Sink
from tests.support.daemon import NEVER, Install
from tests.support.postgres import Postgres
from tests.support.sql import sql

PEERS = Path(__file__).parent / "peers"
FILTER = "owner_id = {k} AND status <> 'Done'"
GATE = {"skipIfUnchanged": True, "tier1Expression": "deltas.tasks.changedCount > 0"}

_TASKS = """
SELECT setseed(0.5);
CREATE TABLE tasks (id bigint, owner_id integer NOT NULL, status text NOT NULL, title text NOT NULL,
                    priority integer NOT NULL, updated_at timestamptz NOT NULL);
INSERT INTO tasks
SELECT n, floor(random() * {owners}), (ARRAY['Open', 'Doing', 'Blocked', 'Done'])[1 + n % 4],
       'Task ' || md5(n::text), n % 5, now() - random() * interval '300 days' - interval '1 hour'
FROM generate_series(1, {rows}) n;
ALTER TABLE tasks ADD PRIMARY KEY (id);
CREATE INDEX tasks_owner ON tasks (owner_id);
CREATE INDEX tasks_updated ON tasks (updated_at);
CREATE TABLE cursors AS SELECT n AS owner_id, now() AS seen FROM generate_series(0, {owners} - 1) n;
ALTER TABLE cursors ADD PRIMARY KEY (owner_id)
"""


@dataclass(frozen=True)
class Data:
    rows: int = 1_000_000
    owners: int = 10_000


class Rig(ExitStack):
    def __init__(self, peers_python, rounds):
        super().__init__()
        self.peers_python, self.rounds, self.dice = peers_python, rounds, random.Random(1)
        self.postgres = self.enter_context(Postgres(durable=True))
        self.sink = self.enter_context(Sink())
        self._templates = {}

    @contextmanager
    def database(self, data):
        """A copy of the data of its own."""
        if data not in self._templates:
            template = self._templates[data] = self.postgres.create_database()
            sql(template, _TASKS.format(rows=data.rows, owners=data.owners))
            sql(template, "VACUUM ANALYZE")
        url = self.postgres.create_database(self._templates[data])
        try:
            yield url
        finally:
            self.postgres.drop_database(url)

    @contextmanager
    def wakegate(self, data, *, capture=False, **settings):
        """A migrated installation with default settings, whose store is in the database of its `tasks`."""
        with self.database(data) as url, tempfile.TemporaryDirectory() as folder:
            with closing(Site(Path(folder), url, self.sink)) as site:
                site.configure(
                    **{"retry": None, "entities": {"Tasks": {"table": "tasks", "capture": capture}}}
                    | settings
                )
                site.command("migrate")
                yield site

    def peer(self, name, work, url, jobs):
        """Jobs a second."""
        command = [self.peers_python, PEERS / f"on_{name.lower()}.py", work, url, self.sink.url, str(jobs)]
        return jobs / float(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)

    def change(self, url, data, count):
        """Update so many scattered open tasks in one commit. Returns their owners."""
        ids = [4 * each + 4 for each in self.dice.sample(range(data.rows // 4), count)]
        update = "UPDATE tasks SET priority = priority + 1, updated_at = now() WHERE id = ANY(:ids) RETURNING owner_id"
        return {row["owner_id"] for row in sql(url, update, ids=ids)}


class Site(Install):
    def add_many(self, count, config, *, first=0):
        """Routines named by number. In `config`, {k} stands for that number."""
        self.sql(
            "INSERT INTO user_routine (name, cron_expression, target_id, wake_configuration) "
            "SELECT k, :cron, 'triage', CAST(replace(:config, '{k}', CAST(k AS text)) AS jsonb) "
            "FROM generate_series(CAST(:first AS integer), :last) k",
            cron=NEVER,
            config=json.dumps(config),
            first=first,
            last=first + count - 1,
        )

    def until_none(self, *selects):
        """The time at which each of the selects, in turn, has no row left."""
        with psycopg.connect(self.url, autocommit=True, options="-c search_path=wakegate") as connection:
            for select in selects:
                started = time.time()
                while connection.execute(f"{select} LIMIT 1").fetchone():
                    assert all(each.poll() is None for each in self.daemons), "a daemon has died"
                    assert time.time() - started < 1200, f"still rows in: {select}"
                    time.sleep(min(0.25, 0.01 + (time.time() - started) / 200))
        return time.time()

    def taken_in(self):
        ended = self.until_none(
            "SELECT 1 FROM user_routine WHERE hold IS NULL AND accepted_revision <> revision ORDER BY saved_at"
        )
        self.require_health()
        return ended

    def require_health(self):
        assert not (
            failed := self.sql("SELECT last_error FROM user_routine WHERE last_error IS NOT NULL LIMIT 1")
        ), failed

    def sweep(self, *, until_delivered=False):
        """Make all routines due at one moment. Returns the seconds from then until the last check is recorded."""
        [routines] = self.sql("SELECT count(*) FROM user_routine")
        due = datetime.now(UTC) + timedelta(seconds=1.5 + routines["count"] / 15_000)
        self.sql("UPDATE user_routine SET next_run_at = :due", due=due)
        # As autovacuum would have between two ticks.
        self.sql("VACUUM ANALYZE user_routine")
        assert (wait := due.timestamp() - time.time()) > 0, "the machine is too busy to benchmark"
        time.sleep(wait)
        unchecked = f"SELECT 1 FROM user_routine WHERE status = 'Active' AND live_run_id IS NULL AND next_run_at <= '{due}'"
        checked = self.until_none(f"{unchecked} ORDER BY next_run_at")
        delivered = self.until_none("SELECT 1 FROM user_routine_run WHERE status IN ('Pending', 'Running')")
        self.require_health()
        return (delivered if until_delivered else checked) - due.timestamp()

    def close(self):
        for daemon in self.daemons:
            daemon.stop()


def watching(where=FILTER, **more):
    return {
        "watchedEntities": [{"entityName": "Tasks", "alias": "tasks", "extraFilter": where}],
        "wakeGate": GATE,
    } | more
