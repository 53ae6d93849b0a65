"""From a commit to the target's receipt, with 10,000 routines standing by."""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median, quantiles

import psycopg

from benchmarks.figures import Figure
from benchmarks.installation import watching
from benchmarks.rig import PEERS, Data

CHANGE = """
    UPDATE tasks SET priority = priority + 1, updated_at = clock_timestamp() WHERE id = %s RETURNING owner_id
"""
SIGNAL = """
    WITH task AS (SELECT owner_id FROM tasks WHERE id = %s),
         sent AS (INSERT INTO wakegate.signal (routine_id)
                  SELECT r.id FROM wakegate.user_routine r, task WHERE r.name = owner_id::text)
    SELECT owner_id FROM task
"""


def milliseconds(rig, url, data, statement, count, pause, woken=None):
    delays = []
    with psycopg.connect(url) as connection:
        for _ in range(count):
            time.sleep(rig.dice.uniform(*pause))
            [owner] = connection.execute(statement, (4 * rig.dice.randrange(data.rows // 4) + 4,)).fetchone()
            committing = time.time()
            connection.commit()
            [(received, name)] = rig.sink.take(1)
            assert name == (woken or str(owner))
            delays.append(1000 * (received - committing))
    return delays


@contextmanager
def _dagster(rig, url):
    with tempfile.TemporaryDirectory() as home:
        Path(home, "dagster.yaml").write_text("telemetry:\n  enabled: false\n")
        daemon = subprocess.Popen(
            [Path(rig.peers_python).with_name("dagster-daemon"), "run", "-f", PEERS / "on_dagster.py"],
            env=os.environ | {"DAGSTER_HOME": home, "DATABASE": url, "SINK": rig.sink.url},
            cwd=home,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            rig.sink.expect(["started"])
            yield
        finally:
            daemon.send_signal(signal.SIGINT)
            daemon.wait()


def reaction(rig):
    data, ours, theirs = Data(), {"change": [], "signal": []}, []
    gate = {"skipIfUnchanged": True, "tier1Expression": "totalChangedCount > 0"}
    with rig.wakegate(data, capture=True) as site, rig.database(data) as url:
        site.add_many(range(data.owners), lambda k: watching(k, trigger={"onChange": True}, wakeGate=gate))
        site.warm_up()
        for _ in range(rig.rounds):
            for kind, statement in (("change", CHANGE), ("signal", SIGNAL)):
                ours[kind].append(milliseconds(rig, site.url, data, statement, 100, (0.05, 0.15)))
            with _dagster(rig, url):
                theirs += milliseconds(rig, url, data, CHANGE, 3, (0, 5))
    for kind, rounds in ours.items():
        yield Figure(f"reaction to a {kind}, p50", "ms", [median(each) for each in rounds], 15, at_most=True)
        slowest = quantiles([delay for each in rounds for delay in each], n=100)[-1]
        yield Figure(f"reaction to a {kind}, p99", "ms", [slowest], 100, at_most=True)
    medians = [median(each) for each in ours["change"]]
    yield Figure("reaction beside Dagster", "ms", medians, 1 / 20, theirs, "Dagster", at_most=True)
