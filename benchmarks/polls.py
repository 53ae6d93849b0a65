"""A large table without capture, and a routine with `onChange`: how often it is read, and how soon."""

import time

from benchmarks.figures import Figure
from benchmarks.reaction import CHANGE, milliseconds
from benchmarks.rig import Data

QUIET_SECONDS = 60
PAUSES = {"after 12 quiet seconds": (10, 14), "3 seconds after the last": (2, 4)}
_ROWS_READ = "SELECT seq_tup_read + idx_tup_fetch AS n FROM pg_stat_user_tables WHERE relname = 'tasks'"


def polls(rig):
    data, config = Data(), {"watchedEntities": [{"entityName": "Tasks"}], "trigger": {"onChange": True}}
    with rig.wakegate(data) as site:
        site.add("all", config | {"wakeGate": {"skipIfUnchanged": True}})
        site.warm_up()
        time.sleep(12)  # until the passes so far have been counted
        [before] = site.sql(_ROWS_READ)
        time.sleep(QUIET_SECONDS)
        [after] = site.sql(_ROWS_READ)
        delays = {
            name: milliseconds(rig, site.url, data, CHANGE, 3 * rig.rounds, pause, woken="all")
            for name, pause in PAUSES.items()
        }
    passes = (after["n"] - before["n"]) / data.rows * 60 / QUIET_SECONDS
    yield Figure("a quiet table of 1,000,000 rows", "passes a minute", [passes], 2, at_most=True)
    for name, samples in delays.items():
        seconds = [each / 1000 for each in samples]
        yield Figure(f"a change in it {name}, commit to receipt", "s", seconds, 2, at_most=True)
