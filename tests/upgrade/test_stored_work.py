"""A store as release 0.1.0 left it, with work at every stage."""

import json
from collections import defaultdict

import httpx2
import pytest

pytestmark = pytest.mark.long

TABLES = ("polled", "captured")
GATES = {
    "steady": "",
    "quiet": "",
    "paused": "",
    "refused": "",
    "batched": "deltas.t.pendingCount >= 3",
    "misspelt": "deltas.t.sampleRecords.some(r => r.priorty === 'urgent')",
}


def create(site, old):
    for table in TABLES:
        site.sql(f"""CREATE TABLE {table} (id integer PRIMARY KEY, team text, priority text,
            amount numeric(10, 2) DEFAULT 1.50, notes json DEFAULT '{{"é": [1]}}',
            updated_at timestamp DEFAULT '2020-01-01 10:00:00')""")
        site.sql(f"INSERT INTO {table} (id, team) VALUES (100, 'a'), (101, 'a'), (102, 'a'), (103, 'b')")
    site.configure(entities={table: {"table": table, "capture": table == "captured"} for table in TABLES})
    site.command("migrate", **old)
    for table in TABLES:
        for name, expression in GATES.items():
            team = "b" if name == "quiet" else "a"
            watch = {"entityName": table, "alias": "t", "extraFilter": f"team = '{team}'"}
            gate = {"skipIfUnchanged": True, "tier1Expression": expression}
            site.add(f"{name} {table}", {"watchedEntities": [watch], "wakeGate": gate})
    site.add("signalled", {"wakeGate": {"tier1Expression": "signals.length >= 2"}})


def write(site, statement):
    for table in TABLES:
        site.sql(statement.format(table))


def signal(site, key):
    site.sql(
        "INSERT INTO signal (routine_id, dedupe_key, payload) "
        f"SELECT id, '{key}', '{json.dumps({'key': key})}' FROM user_routine WHERE name = 'signalled'"
    )


def told(wakes):
    """By routine, what each of its wakes had: the rows that are there, and those that are gone."""
    found = defaultdict(list)
    for wake in wakes:
        if delta := wake["deltas"].get("t"):
            assert not (wake.get("doubts") or delta.get("doubts") or delta["truncated"])
            assert delta["changedCount"] == len(delta["sampleKeys"]) + len(delta["removedKeys"])
            found[wake["routine"]["name"]].append((sorted(delta["sampleKeys"]), delta["removedKeys"]))
    return found


def on_both(**expected):
    return {f"{name} {table}": wakes for name, wakes in expected.items() for table in TABLES}


async def test_all_that_the_last_release_stored_goes_on(site, old):
    receiver = site.receiver

    def agent(envelope):
        return {
            "resumeState": {"wakes": [*(envelope["resumeState"] or {}).get("wakes", ()), envelope["wakeId"]]}
        }

    create(site, old)
    token = site.command("token", "create", "triage", **old).stdout.strip()
    site.command("run", "--once", **old)
    site.sql("UPDATE user_routine SET status = 'Paused' WHERE name LIKE 'paused%'")
    write(site, "INSERT INTO {} (id, team, priority) VALUES (1, 'a', 'low')")
    write(site, "DELETE FROM {} WHERE id = 100")
    signal(site, "waiting")
    receiver.reply = lambda wake: (
        (503, "busy") if wake["routine"]["name"].startswith("refused") else agent(wake)
    )
    site.make_due()
    site.command("run", "--once", **old)
    # No daemon has seen these: they are in the capture log, or only in the table.
    write(site, "INSERT INTO {} (id, team, priority) VALUES (2, 'a', 'urgent')")
    write(site, "UPDATE {} SET amount = 2.25 WHERE id = 101")
    signal(site, "new")

    before = {request.envelope["routine"]["name"]: request for request in receiver.requests}
    assert told(receiver.wakes) == on_both(steady=[([1], [100])], refused=[([1], [100])])
    assert not any("doubts" in wake for wake in receiver.wakes), "that was not the old release"
    assert sorted(run["status"] for run in site.runs()) == ["Pending", "Pending", "Success", "Success"]
    assert [row["state"] for row in site.sql("SELECT state FROM signal ORDER BY id")] == ["waiting", "new"]

    listed = [line for line in site.command("migrate").stdout.splitlines() if "hold" in line]
    assert sorted(line.split('"')[1] for line in listed) == ["misspelt captured", "misspelt polled"]
    assert all('"priorty" (did you mean "priority"?)' in line for line in listed)

    receiver.reply, receiver.requests[:] = agent, []
    await site.check()
    await site.check()
    assert told(receiver.wakes) == on_both(
        steady=[([2, 101], [])], refused=[([1], [100]), ([2, 101], [])], batched=[([2, 101], [])]
    )
    first = {request.envelope["routine"]["name"]: request for request in reversed(receiver.requests)}
    for table in TABLES:
        assert first[f"refused {table}"].body == before[f"refused {table}"].body
        saved = {"wakes": [before[f"steady {table}"].envelope["wakeId"]]}
        assert first[f"steady {table}"].envelope["resumeState"] == saved
        assert sorted(first[f"batched {table}"].envelope["deltas"]["t"]["pendingKeys"]) == [1, 2, 100, 101]
        assert "priorty" in site.status(f"misspelt {table}")["last_error"]

    site.sql("UPDATE user_routine SET status = 'Active' WHERE name LIKE 'paused%'")
    for table in TABLES:
        mended = json.dumps(site.routine(f"misspelt {table}")["wake_configuration"]).replace(
            "priorty", "priority"
        )
        mend = "UPDATE user_routine SET wake_configuration = :mended WHERE name = :name"
        site.sql(mend, mended=mended, name=f"misspelt {table}")
    signal(site, "waiting")
    resumed = await site.once() + await site.check()
    assert told(resumed) == on_both(paused=[([1, 2, 101], [100])], misspelt=[([2, 101], [])])
    assert await site.check() == []
    heard = [each["payload"]["key"] for wake in receiver.wakes for each in wake["signals"]]
    assert heard == ["waiting", "new"]
    assert {run["status"] for run in site.runs()} == {"Success"}

    url = f"{site.start().url}/v1/routines/steady polled"
    for given, status in ((token, 200), (token[:-2], 401)):
        answer = httpx2.get(url, headers={"Authorization": f"Bearer {given}"}, trust_env=False)
        assert answer.status_code == status
