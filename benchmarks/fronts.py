"""Every command, API route and console page, with 100 routines and with 100,000, each with ten runs."""

import re
import time
from collections import defaultdict
from contextlib import contextmanager

import httpx2

from benchmarks import keys
from benchmarks.figures import Figure
from benchmarks.rig import Data
from tests.support.daemon import TOKEN

# Ten of each for every routine, copied from the run and the check of one real wake.
_HISTORY = """
INSERT INTO user_routine_run
    (routine_id, status, attempt, cause, target_type, target, created_at, completed_at,
     envelope, basis, useful)
SELECT r.id, CASE WHEN n = 1 AND r.name LIKE '%7' THEN 'Failed' ELSE 'Success' END,
       1, cause, real.target_type, target, at, at, envelope, '{}', n > 3
FROM user_routine_run real, user_routine r, generate_series(1, 10) n,
     LATERAL (SELECT now() - (n + hashtext(r.name) % 1000 / 2000.0) * interval '2 days' AS at) moment;
INSERT INTO routine_check
    (routine_id, checked_at, outcome, decided_by_tier, cause, reason, run_id, steps, context)
SELECT run.routine_id, created_at, outcome, decided_by_tier, run.cause, reason, run.id, steps, context
FROM routine_check real, user_routine_run run ORDER BY created_at
"""
COMMANDS = """
list; list 999; list --state failing; show 7; explain 7; checks 7; revisions 7; runs; runs 7
runs --status Failed; runs --id {run}; backtest 7; quality; quality 7; signal 8; wake 9; retry {failed}
pause 7; resume 7; export 7 -o one.yaml; validate one.yaml; apply one.yaml; token list; schema; migrate
explain 7 --row {row}; restore 7; peek Tasks; show each; explain each --key 1; wake each --key 1
label each --key 1 --useful
export -o all.yaml; apply all.yaml; validate; doctor; pause --all; resume --all
"""
ROUTES = """
GET routines; GET routines?search=999; GET routines?state=failing; GET routines/7; GET routines/7/explain
GET routines/7/checks; GET routines/7/revisions; GET runs; GET runs?routine=7; GET runs?status=Failed
GET routines/7/story?row={row}; GET routines/each; GET routines/each/explain?key=1; GET runs/{run}/rows
GET runs/{run}; GET runs/{run}/keys; POST routines; PUT routines/new; POST routines/new/restore
POST routines/new/signals
POST routines/new/wake; POST routines/new/pause; POST routines/new/resume; DELETE routines/new
POST wakes?agent=triage; GET wakes?agent=triage; DELETE wakes/mine?agent=triage; GET entities?agent=triage
"""
PAGES = """
; routines; routines?search=999; routines/7; routines/7/runs; routines/7/state; routines/7/revisions
routines/7/why; routines/7/edit; runs; runs?status=Failed; runs/{run}; entities; deleted; new
routines/7/story?row={row}; routines/7/edit?view=builder; routines/7/delete; routines/each/learning
routines/each; routines/each/keys; routines/each/keys?q=99; routines/each/keys?state=failing
"""
_NEW = {"name": "new", "targetId": "triage", "cronExpression": "0 0 29 2 *"}
_BODIES = {
    "POST routines": _NEW,
    "PUT routines/new": _NEW | {"description": "edited"},
    "POST routines/new/signals": {"payload": {}},
    "POST wakes?agent=triage": {"workstreamKey": "mine", "wakeInMinutes": 600},
}


def _each(listed):
    return [each.strip() for each in re.split("[;\n]", listed.strip())]


def fronts(rig):
    small, large = _timed(rig, Data(rows=1_000, owners=100)), _timed(rig, Data(owners=100_000))
    for name, samples in sorted(large.items(), key=lambda each: -min(each[1])):
        yield Figure(name, "ms", samples, None, small[name], "with 100 routines", at_most=True)


def _timed(rig, data):
    times = defaultdict(list)

    @contextmanager
    def timed(name):
        started = time.monotonic()
        yield
        times[name].append(1000 * (time.monotonic() - started))

    with rig.wakegate(data) as site:
        site.add_many(range(data.owners))
        daemon = site.start()
        site.taken_in()
        rig.sink.take(0)  # what the commands of the other size woke
        [changed] = rig.change(site.url, data, 1)
        site.sql(f"UPDATE user_routine SET next_run_at = now() WHERE name = '{changed['owner_id']}'")
        rig.sink.take(1)
        site.until_none("SELECT 1 FROM user_routine WHERE live_run_id IS NOT NULL")
        ids = {"run": site.runs()[0]["id"]}
        ids["row"] = site.sql("SELECT min(id) AS id FROM tasks WHERE owner_id = 7")[0]["id"]
        site.sql(_HISTORY)
        site.sql("UPDATE user_routine SET description = 'edited' WHERE name = '7'")
        watch = {"entityName": "Tasks", "alias": "tasks", "extraFilter": "id <= 100"}
        gate = keys.CONFIG["wakeGate"] | {"learn": {}}
        site.add("each", keys.CONFIG | {"watchedEntities": [watch], "wakeGate": gate})
        site.taken_in()
        keys.change(rig, site, 1)
        site.sql(keys.SLEEPERS.format(count=data.rows))
        site.vacuum()
        failed = "SELECT run.id FROM user_routine_run run JOIN user_routine r ON r.id = routine_id"
        ids["failed"] = site.sql(f"{failed} WHERE name = '17' AND run.status = 'Failed'")[0]["id"]
        with httpx2.Client(base_url=daemon.url, trust_env=False, timeout=600) as client:
            client.post("/console/login", data={"token": TOKEN})
            for _ in range(rig.rounds):
                for page in _each(PAGES):
                    with timed(f"/console/{page}"):
                        client.get(f"/console/{page.format(**ids)}", follow_redirects=True).raise_for_status()
                for route in _each(ROUTES):
                    method, path = route.format(**ids).split()
                    bearer = {"Authorization": f"Bearer {TOKEN}"}
                    with timed(route.replace(" ", " /v1/")):
                        answer = client.request(
                            method, f"/v1/{path}", json=_BODIES.get(route), headers=bearer
                        )
                    assert answer.is_success, (route, answer.text)
                with timed("/metrics"):
                    client.get("/metrics").raise_for_status()
        for command in _each(COMMANDS):
            with timed(f"wakegate {command}"):
                site.command(*command.format(**ids).split())
    return times
