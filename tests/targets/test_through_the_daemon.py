"""A real daemon process, real targets."""

import asyncio
import threading

from tests.support.model_server import HANG, Chat, ModelServer
from tests.support.waiting import eventually
from tests.targets.counterparts import Script
from tests.targets.test_http import endless
from tests.targets.wakes import alive

TICKETS = {"Tickets": {"table": "tickets"}}


def ended(install, count):
    def runs():
        found = [run for run in install.runs() if run["completed_at"]]
        return len(found) >= count and found

    return eventually(runs, timeout=150, interval=0.1)


def wake_and_wait(install, name="routine"):
    count = len(install.runs())
    install.make_due(name)
    return ended(install, count + 1)[-1]


async def test_one_wake_through_each_kind(sqlite_install, a2a_server, mcp_server, temporal, temporal_client):
    install = sqlite_install
    install.receiver.reply = lambda envelope: "posted"
    agents = {
        "http": {"kind": "http", "url": install.receiver.url},
        "command": {"kind": "command", "argv": ["echo", "ran"]},
        "a2a": {"kind": "a2a", "url": a2a_server.url},
        "temporal": {
            "kind": "temporal",
            "address": temporal.address,
            "workflow": "Triage",
            "task_queue": "desk",
        },
    }
    count = {"kind": "mcp", "tool": "count", "arguments": {"seen": 1}}
    actions = {
        "mcp-http": count | {"url": f"{mcp_server.url}/mcp?key=hush-hush"},
        "mcp-stdio": count | {"argv": Script("mcp_server.py").argv},
    }
    install.configure(agents=agents, actions=actions)
    kinds = dict.fromkeys(agents, "Agent") | dict.fromkeys(actions, "Action")
    names = {install.add(name, target_type=kind, target_id=name): name for name, kind in kinds.items()}
    install.make_due()
    daemon = await asyncio.to_thread(install.start, WAKEGATE_LOG_LEVEL="debug")
    runs = {names[run["routine_id"]]: run for run in await asyncio.to_thread(ended, install, 6)}
    assert {name: run["result_summary"] for name, run in runs.items()} == {
        "http": "posted",
        "command": "ran",
        "a2a": "filed",
        "temporal": runs["temporal"]["id"],
        "mcp-http": "counted",
        "mcp-stdio": "counted",
    }
    assert install.routine("mcp-stdio")["wake_configuration"]["resumeState"] == {"seen": 2}
    assert daemon.stop() == 0 and "hush-hush" not in daemon.log and "Traceback" not in daemon.log


def test_d4_changes_come_again_after_every_attempt_has_failed(install):
    install.sql("CREATE TABLE tickets (id integer PRIMARY KEY)")
    install.sql("INSERT INTO tickets VALUES (7)")
    install.configure(entities=TICKETS, retry={"attempts": 2, "first_delay_seconds": 0.05})
    watch = {"entityName": "Tickets", "includeExisting": True}
    install.add(config={"watchedEntities": [watch], "wakeGate": {"skipIfUnchanged": True}})
    install.receiver.reply = lambda envelope: (503, "down")
    install.start()
    failed = wake_and_wait(install)
    assert (failed["status"], failed["attempt"], failed["error_message"]) == ("Failed", 2, "HTTP 503: down")
    install.receiver.reply = lambda envelope: "up"
    assert wake_and_wait(install)["status"] == "Success"
    first, second, third = install.receiver.requests
    assert first.body == second.body and third.envelope["wakeId"] != failed["id"]
    for request in (first, third):
        assert request.envelope["deltas"]["Tickets"]["sampleRecords"] == [{"id": 7}]


async def test_d5_a_drip_and_a_hung_command_end_at_their_timeouts(sqlite_install, serve):
    install, pids = sqlite_install, sqlite_install.folder / "pids"
    agents = {
        "drip": {"kind": "http", "url": await serve(endless(b"x", 0.2))},
        "hang": {"kind": "command", "argv": ["sh", "-c", "sleep 600 & echo $$ $! > pids; wait"]},
    }
    install.configure(
        agents={k: v | {"timeout_seconds": 2} for k, v in agents.items()}, retry={"attempts": 1}
    )
    for name in agents:
        install.add(name, target_id=name)
    install.make_due()
    await asyncio.to_thread(install.command, "run", "--once")
    ends = [(run["status"], run["error_message"]) for run in install.runs()]
    assert ends == [("Failed", "timed out after 2 s (timeout_seconds)")] * 2
    eventually(lambda: not any(map(alive, pids.read_text().split())))


def test_notifications_follow_the_condition_and_a_broken_channel_harms_no_run(sqlite_install):
    install, told = sqlite_install, []
    results = iter(["3 open at 09:00:00", "3  open at 09:05:00", "4 open", (400, "no"), (400, "no")])
    install.receiver.reply = lambda body: next(results) if "wakeId" in body else told.append(body) or {}
    channels = {
        "ops": {"url": install.receiver.url.replace("http", "json")},
        "odd": {"url": "nonsense://hush"},
    }
    install.configure(channels=channels)
    install.add(notify_condition="OnChange", notify_channels="odd, ops")
    daemon = install.start()
    assert [wake_and_wait(install)["status"] for _ in range(5)] == ["Success"] * 3 + ["Failed"] * 2
    install.sql("UPDATE user_routine SET cron_expression = 'often'")
    eventually(lambda: told and "is held" in told[-1]["title"])
    assert daemon.stop() == 0
    assert [each["message"] for each in told[:-1]] == ["3 open at 09:00:00", "4 open", "HTTP 400: no"]
    assert "notification_failed" in daemon.log and "hush" not in daemon.log


def test_a_loop_agent_survives_a_kill_and_schedules_itself_for_its_owner(pg_install):
    install, asked = pg_install, threading.Event()
    later = {"workstreamKey": "follow-up", "wakeInMinutes": 600, "resumeState": {"ticket": 7}}
    with ModelServer() as model:
        model.say(
            Chat(tool_calls=[("page", {"team": "ops"})]),
            lambda request: asked.set() or HANG,
            Chat(tool_calls=[("schedule_wake", later | {"owner": "other"}), ("describe_entities", {})]),
            Chat(
                tool_calls=[("schedule_wake", later), ("schedule_wake", later | {"workstreamKey": "spare"})]
            ),
            Chat(tool_calls=[("cancel_wake", {"workstreamKey": "spare"}), ("list_wakes", {})]),
            Chat(tool_calls=[("finish", {"summary": "paged", "resumeState": {"seen": 1}})]),
        )
        install.sql("CREATE TABLE tickets (id integer PRIMARY KEY, subject text)")
        install.configure(
            lease_seconds=3,
            entities=TICKETS,
            models={"default": model.chat_model()},
            agents={"triage": {"kind": "loop", "instructions": "Triage.", "actions": ["page"]}},
            actions={"page": {"kind": "http", "url": install.receiver.url}},
        )
        [owner] = install.sql("INSERT INTO app_user (name) VALUES ('one') RETURNING id")
        install.add(user_id=owner["id"])
        install.make_due()
        first = install.start()
        assert asked.wait(120), first.log
        first.kill()
        install.start()
        [run] = ended(install, 1)
    assert (run["status"], run["result_summary"], run["input_tokens"]) == ("Success", "paged", 500)
    assert len(install.receiver.requests) == 1
    assert install.routine()["wake_configuration"]["resumeState"] == {"seen": 1}
    results = [each["content"] for each in model.requests[-1].json["messages"] if each["role"] == "tool"]
    assert "for an operator to set" in results[1] and "subject" in results[2]
    assert "follow-up" in results[-1] and "spare" not in results[-1]
    made = install.routine("triage/one/follow-up")
    assert (made["user_id"], made["wake_configuration"]["resumeState"]) == (str(owner["id"]), {"ticket": 7})
