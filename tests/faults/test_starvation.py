"""Work that hangs or piles up in one place keeps no other waiting, and leaves nothing behind."""

import asyncio
import socket
import threading
from contextlib import closing
from dataclasses import replace
from datetime import timedelta

from tests.support.model_server import HANG, ModelServer
from tests.support.sql import sql, transaction
from tests.support.waiting import eventually
from wakegate.engine import checker
from wakegate.engine.service import Daemon
from wakegate.operations.agents import agent_tools
from wakegate.settings.load import load_settings
from wakegate.store import leases
from wakegate.store.database import Store

QUIET = {"wakeGate": {"skipIfUnchanged": True}}


def watching(entity, **more):
    return QUIET | {"watchedEntities": [{"entityName": entity}]} | more


async def until(condition):
    return await asyncio.to_thread(eventually, condition)


async def test_checks_that_wait_for_a_model_keep_no_other_check_waiting(sqlite_install, monkeypatch):
    monkeypatch.setattr(checker, "MOST_UNDER_WAY", 2)
    monkeypatch.setattr(checker, "MOST_AT_MODELS", 3, raising=False)
    install = sqlite_install
    with ModelServer() as model, closing(Store(install.url)) as store:
        model.say(HANG)
        install.configure(models={"default": model.chat_model(max_concurrent_calls=1)}, drain_seconds=0)
        for number in range(4):
            install.add(f"asks {number}", {"wakeGate": {"tier2Decision": {"question": "Now?"}}})
        daemon = Daemon(load_settings(install.file), store, agent_tools)
        daemon.start()
        try:
            install.make_due()
            await until(lambda: install.sql("SELECT 1 FROM routine_status WHERE state = 'deferred'"))
            install.add("plain", next_run_at="2020-01-01 00:00:00")
            assert [
                wake["routine"]["name"] for wake in await asyncio.to_thread(install.receiver.wait_for)
            ] == ["plain"]
        finally:
            await daemon.stop()


def test_a_source_that_hangs_takes_no_thread_from_another(sqlite_install):
    install = sqlite_install
    install.sql("CREATE TABLE sound (id integer PRIMARY KEY)")
    with socket.create_server(("127.0.0.1", 0), backlog=200) as silent:
        url = f"postgresql://app@127.0.0.1:{silent.getsockname()[1]}/app?connect_timeout=600"
        hung = {f"hung {n}": {"table": f"t{n}", "source": "silent"} for n in range(70)}
        install.configure(sources={"silent": {"url": url}}, entities=hung | {"sound": {"table": "sound"}})
        for name in hung:
            install.add(name, watching(name))
        install.start()
        eventually(lambda: install.sql("SELECT count(lease) AS n FROM user_routine")[0]["n"] == 70)
        install.add("sound", watching("sound") | {"wakeGate": {}}, next_run_at="2020-01-01 00:00:00")
        eventually(lambda: install.receiver.wakes, timeout=4)


def test_max_connections_bounds_a_replica_whose_tables_are_all_locked(pg_install):
    install, names = pg_install, [f"t{n}" for n in range(50)]
    install.sql("; ".join(f"CREATE TABLE {name} (id integer PRIMARY KEY)" for name in names))
    install.configure(entities={name: {"table": name} for name in names}, max_connections=12)
    for name in names:
        install.add(name, watching(name, trigger={"onChange": True}))
    daemon = install.start()
    eventually(
        lambda: install.sql("SELECT count(*) AS n FROM subscription WHERE state = 'open'")[0]["n"] == 50
    )
    ours, counts = (
        "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'wakegate'",
        [],
    )

    def some_have_failed():
        counts.append(install.sql(f"SELECT count(*) AS n {ours}")[0]["n"])
        return install.sql(f"SELECT 1 {ours} AND wait_event_type = 'Lock'")[3:] and len(counts) > 25

    with transaction(install.url) as migration:
        migration(f"LOCK {', '.join(names)}")
        install.make_due()
        eventually(some_have_failed)
        assert daemon.get("/readyz")[0] == 200
    assert max(counts) <= 12


async def test_a_listener_that_cannot_connect_shows_and_reloads_leave_only_one(pg_install, postgres):
    install = pg_install
    install.sql("CREATE TABLE tickets (id integer PRIMARY KEY)")
    install.configure(entities={"tickets": {"table": "tickets", "capture": True}}, lease_seconds=1)
    install.command("migrate")
    install.add("routine", watching("tickets", trigger={"onChange": True}))
    database, loads = install.url.rsplit("/", 1)[-1], iter((0, 0.3, 0.6))

    def listeners():
        return sum(thread.name == "listener" for thread in threading.enumerate())

    def load_slowly():
        threading.Event().wait(next(loads))
        return load_settings(install.file)

    await until(lambda: not listeners())
    with closing(Store(install.url)) as store:
        daemon = Daemon(load_settings(install.file), store, agent_tools)
        daemon.start()
        try:
            await until(listeners)
            await asyncio.gather(*(daemon.reload(load_slowly) for _ in range(3)))
            await asyncio.to_thread(eventually, lambda: listeners() == 1, 5)
            listening = "FROM pg_stat_activity WHERE query = 'LISTEN wakegate'"
            await until(lambda: install.sql(f"SELECT 1 {listening} AND datname = current_database()"))
            with transaction(install.url) as run:
                sql(postgres.url(), f"ALTER DATABASE {database} ALLOW_CONNECTIONS false")
                run(f"SELECT pg_terminate_backend(pid) {listening}")
                await until(
                    lambda: run("SELECT 1 FROM replica WHERE faults LIKE '%listen%not currently accepting%'")
                )
        finally:
            sql(postgres.url(), f"ALTER DATABASE {database} ALLOW_CONNECTIONS true")
            await daemon.stop()


async def test_a_check_that_outlasted_its_lease_doubles_no_signal_of_the_next(sqlite_install, monkeypatch):
    install, claim = sqlite_install, leases.claim_due

    def with_the_old_checks(*arguments):
        checks = claim(*arguments)
        old = (replace(e, lease="expired", claimed_at=e.claimed_at - timedelta(minutes=1)) for e in checks)
        return [*old, *checks]

    monkeypatch.setattr(leases, "claim_due", with_the_old_checks)
    install.sql("INSERT INTO signal (routine_id, payload) VALUES (:id, '7')", id=install.add())
    with closing(Store(install.url)) as store:
        daemon = Daemon(load_settings(install.file), store, agent_tools)
        daemon.start()
        try:
            [wake] = await asyncio.to_thread(install.receiver.wait_for)
        finally:
            await daemon.stop()
    assert [each["payload"] for each in wake["signals"]] == [7]
