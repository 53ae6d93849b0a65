import signal
from contextlib import closing

import pytest
from sqlalchemy.exc import ProgrammingError

from tests.deploy.programs import DEPLOY, output
from tests.support.daemon import Install
from tests.support.postgres import Postgres, program
from tests.support.sql import sql
from tests.support.waiting import eventually


@pytest.fixture
def server():
    """Of its own, since roles belong to the whole server."""
    with Postgres() as postgres:
        yield postgres


def psql(url, script):
    output(program("psql"), "--no-psqlrc", "--set=ON_ERROR_STOP=1", url, input=script)


def test_the_daemon_does_all_its_work_with_the_shipped_grants_and_can_do_no_more(server, tmp_path, receiver):
    admin, owner, own = (server.url(user=user) for user in ("postgres", "wakegate_owner", "wakegate"))
    psql(admin, (DEPLOY / "postgres/grants.sql").read_text())
    tables = ("polled", "captured")
    for table in tables:
        sql(admin, f"CREATE TABLE {table} (id int PRIMARY KEY); GRANT SELECT ON {table} TO wakegate")
    receiver.reply = lambda envelope: {"resumeState": {"woken": True}, "usage": {"inputTokens": 1}}

    with closing(Install(tmp_path, own, receiver)) as install:
        install.command("migrate", WAKEGATE_DATABASE_URL=owner)
        install.configure(
            entities={table: {"table": table, "capture": table == "captured"} for table in tables},
            retention={"runs_per_routine": 1, "checks_per_routine": 1, "prune_every_seconds": 1},
        )
        psql(admin, install.command("migrate", "--print").stdout)
        # As on each later upgrade.
        install.command("migrate", WAKEGATE_DATABASE_URL=owner)
        watches = [{"entityName": table, "includeExisting": True} for table in tables]
        routine = install.add(config={"watchedEntities": watches}, cron_expression="* * * * * *")
        daemon = install.start()
        receiver.wait_for(1)

        sql(admin, "INSERT INTO polled VALUES (1); INSERT INTO captured VALUES (1)")
        install.sql("INSERT INTO signal (routine_id, dedupe_key) VALUES (:routine, 'a')", routine=routine)
        for table in tables:
            eventually(lambda table=table: any(w["deltas"][table]["addedCount"] for w in receiver.wakes))
        eventually(lambda: any(wake["signals"] and wake["resumeState"] for wake in receiver.wakes))
        first = receiver.wakes[0]["wakeId"]
        eventually(lambda: first not in [run["id"] for run in install.runs()])
        daemon.send_signal(signal.SIGHUP)
        eventually(lambda: "settings_reloaded" in daemon.log)
        assert daemon.metric("wakegate_replicas") == 1
        assert daemon.stop() == 0

    assert "permission denied" not in server.log.read_text()
    for statement in (
        "DELETE FROM polled",
        "CREATE TABLE wakegate.extra ()",
        "TRUNCATE user_routine_run",
        "ALTER TABLE user_routine DISABLE TRIGGER record_edit",
    ):
        with pytest.raises(ProgrammingError, match="permission denied|must be owner"):
            sql(own, statement)
