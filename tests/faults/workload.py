"""Writers, signals and a stateful agent, to keep daemons busy while something else is done to them."""

import itertools
import json
import random
import threading
import time
import uuid
from contextlib import suppress

from sqlalchemy.exc import DBAPIError

from tests.conftest import migrated
from tests.support.sql import transaction
from wakegate.settings.load import load_settings
from wakegate.watch.capture.install import install as install_capture

TABLES = ("polled", "captured")
LANES = 4
ROWS = 400
UNLIMITED = {"maxWakesPerHour": 1_000_000}


class Workload:
    """One routine for each table and lane. `with workload:` writes until the block ends.

    Every write gives its row a version that no other has had, so a change can be known wherever it shows.
    """

    def __init__(self, install, *, seed, writes_per_second=20, trigger=None, limits=UNLIMITED):
        self.install, self.random, self.pause = install, random.Random(seed), 3 / writes_per_second
        self.routines, self.signals, self.writes = {}, set(), itertools.count()
        install.receiver.reply = self._agent
        install.sql("CREATE SEQUENCE version")
        for table in TABLES:
            install.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, lane int, version bigint NOT NULL)")
        install.configure(
            entities={table: {"table": table, "capture": table == "captured"} for table in TABLES},
            max_gate_rows=ROWS,
            # A run that failed for good would rightly give its changes to another wake.
            retry={"attempts": 1000, "first_delay_seconds": 0.05},
        )
        migrated(install.url)
        install_capture(load_settings(install.file))
        for table, lane in itertools.product(TABLES, range(LANES)):
            watch = {"entityName": table, "alias": "items", "extraFilter": f"lane = {lane}"}
            config = {
                "watchedEntities": [watch | {"includeExisting": True}],
                "wakeGate": {"skipIfUnchanged": True},
                "trigger": {"onChange": lane % 2 == 0} | (trigger or {}),
                "limits": limits,
            }
            self.routines[install.add(f"{table} {lane}", config, cron_expression="*/2 * * * * *")] = (
                table,
                lane,
            )

    def __enter__(self):
        self._done = threading.Event()
        steps = (self._write, self._write, self._write, self._write_slowly, self._signal)
        self._threads = [threading.Thread(target=self._repeat, args=(step,), daemon=True) for step in steps]
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()

    def _agent(self, envelope):
        """It counts its wakes in its state, and marks each reply, so that two replies to one wake differ."""
        time.sleep(self.random.uniform(0, 0.4))
        if self.random.random() < 0.03:
            return 503, "busy"
        mark, count = uuid.uuid4().hex, (envelope["resumeState"] or {}).get("count", 0)
        return {"summary": mark, "resumeState": {"count": count + 1, "mark": mark}}

    def _repeat(self, step):
        while not self._done.wait(self.pause):
            with suppress(DBAPIError):
                step()

    def _change(self):
        table, row = self.random.choice(TABLES), self.random.randrange(ROWS)
        if self.random.random() < 0.15:
            return f"DELETE FROM {table} WHERE id = {row}"
        # One lane more than is watched, so that rows also leave every filter.
        return f"""INSERT INTO {table} VALUES ({row}, {self.random.randrange(LANES + 1)}, nextval('version'))
                   ON CONFLICT (id) DO UPDATE SET lane = excluded.lane, version = excluded.version"""

    def _write(self):
        self.install.sql(self._change())
        next(self.writes)

    def _write_slowly(self):
        """Commit after later writes have been seen."""
        with transaction(self.install.url) as run:
            run(self._change())
            self._done.wait(self.random.uniform(0.5, 3))
        next(self.writes)

    def _signal(self):
        """Send until sure that it arrived, as a real sender does."""
        routine, key = self.random.choice(list(self.routines)), uuid.uuid4().hex
        insert = "INSERT INTO signal (routine_id, dedupe_key, payload) VALUES (:routine, :key, :payload)"
        while (routine, key) not in self.signals:
            with suppress(DBAPIError):
                self.install.sql(insert, routine=routine, key=key, payload=json.dumps({"key": key}))
                self.signals.add((routine, key))
            time.sleep(0.2)
