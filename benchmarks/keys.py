"""Routines with forEach: many keys that change at once, and one change among many that sleep."""

import time
from collections import defaultdict
from statistics import median

from benchmarks.figures import Figure
from benchmarks.overheads import megabytes
from benchmarks.rig import Data

KEYS = 10_000
CONFIG = {
    "watchedEntities": [{"entityName": "Tasks", "alias": "tasks"}],
    "forEach": {"maxConcurrent": 64},
    "wakeGate": {"skipIfUnchanged": True, "tier1Expression": "deltas.tasks.changedCount > 0"},
    "trigger": {"onChange": True},
    "limits": {"maxWakesPerHour": 1_000_000},
}
# Copies of a key that has really run. Their ids are no row's, so they stay asleep.
SLEEPERS = """
INSERT INTO routine_key (id, routine_id, key, state, total, last_woken_at, last_run_at, last_run_status)
SELECT gen_random_uuid(), routine_id, (-n)::text, '{{"resumeState": {{"n": 1}}}}', total, last_woken_at,
       last_run_at, last_run_status
FROM (SELECT * FROM routine_key LIMIT 1) real, generate_series(2, {count}) n
"""


def change(rig, site, count):
    """The seconds from the commit until the last wake has come, and until it is recorded."""
    site.sql(f"UPDATE tasks SET priority = priority + 1 WHERE id <= {count}")
    started = time.time()
    wakes = rig.sink.take(count)
    recorded = site.until_none("SELECT 1 FROM routine_key WHERE live_run_id IS NOT NULL")
    assert len(wakes) == count
    return wakes[-1][0] - started, recorded - started


def _begin(site):
    site.add("each", CONFIG)
    daemon = site.start()
    site.taken_in()
    return daemon


def keys(rig):
    data, rates = Data(rows=KEYS), defaultdict(list)
    with rig.wakegate(data, capture=True) as keyed, rig.wakegate(data) as plain:
        daemon = _begin(keyed)
        plain.add_many(range(KEYS), lambda k: {})
        plain.start()
        plain.taken_in()
        for _ in range(1 + rig.rounds):
            rates["keyed"].append(KEYS / change(rig, keyed, KEYS)[1])
            keyed.vacuum()
            rates["plain"].append(KEYS / plain.sweep(range(KEYS), until_delivered=True))
        memory = megabytes(daemon, "VmHWM")
    name = f"forEach, {KEYS:,} keys change at once"
    yield Figure(name, "wakes/s", rates["keyed"][1:], 0.8, rates["plain"][1:], "routines by cron")
    yield Figure(f"{name}, peak memory", "MB", [memory], 500, at_most=True)
    yield from _sleeping(rig, data)


def _sleeping(rig, data):
    times = defaultdict(list)
    with rig.wakegate(data, capture=True) as few, rig.wakegate(data, capture=True) as many:
        for site, count in ((few, 100), (many, 1_000_000)):
            daemon = _begin(site)
            change(rig, site, 1)
            site.sql(SLEEPERS.format(count=count))
            site.vacuum()
            site.sql("CHECKPOINT")
        for _ in range(rig.rounds):
            for site in (few, many):
                times[site].append(
                    median(time.sleep(0.1) or 1000 * change(rig, site, 1)[0] for _ in range(15))
                )
        memory = megabytes(daemon, "VmHWM")
    name = "forEach, one change among 1,000,000 keys"
    yield Figure(f"{name}, commit to receipt", "ms", times[many], 1.5, times[few], "among 100", at_most=True)
    yield Figure(f"{name}, peak memory", "MB", [memory], 500, at_most=True)
