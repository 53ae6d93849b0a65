"""Work that is under way when the store fails over to a standby that lacks its last commits."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.changes.conftest import open_bench  # noqa: F401
from tests.conftest import migrated
from tests.engine.conftest import Site
from tests.support.failover import fail_over
from tests.support.postgres import Postgres
from tests.support.sql import sql
from wakegate.engine import checker
from wakegate.engine.app import App
from wakegate.engine.replica import Replica
from wakegate.settings.load import load_settings


@pytest.fixture
def server():
    with Postgres() as own:
        yield own


def use_up_an_id(standby):
    sql(standby.url(), "SELECT pg_current_xact_id()")


def test_a_scan_that_compared_with_lost_hashes_is_not_saved(server, open_bench, tmp_path, monkeypatch):  # noqa: F811
    bench = open_bench(migrated(server.create_database()), f"sqlite:///{tmp_path}/app.db").with_tickets()
    routine, turn = bench.watch(), threading.Barrier(2, timeout=60)
    read = bench.store.read

    class Paused:
        """The late scan's reading of the stored hashes, with a stop before it and after it."""

        def __enter__(self):
            turn.wait()
            turn.wait()
            self.reading = read()
            return self.reading.__enter__()

        def __exit__(self, *error):
            self.reading.__exit__(*error)
            turn.wait()
            turn.wait()

    def lose():
        assert bench.tracker.scan([routine.id]).changed == {routine.id}
        turn.wait()
        turn.wait()

    def late_read():
        is_late = threading.current_thread() is not threading.main_thread()
        return Paused() if is_late and next(reads) == 1 else read()

    reads = iter(range(100))
    monkeypatch.setattr(bench.store, "read", late_read)
    bench.sql("DELETE FROM tickets WHERE id = 1")
    with ThreadPoolExecutor() as pool:
        late = pool.submit(bench.tracker.scan, [routine.id])
        turn.wait()
        fail_over(server, lose, use_up_an_id)
        bench.store.engine.dispose()
        turn.wait()
        late.result()
    assert bench.changed(routine) == ([], [1])


async def test_a_check_that_read_lost_changes_is_made_again(server, tmp_path, receiver):
    source = f"sqlite:///{tmp_path}/app.db"
    sql(source, "CREATE TABLE tickets (id integer PRIMARY KEY)")
    with closing(Site(tmp_path, migrated(server.create_database()), receiver)) as site:
        site.configure(
            sources={"app": {"url": source}}, entities={"Tickets": {"table": "tickets", "source": "app"}}
        )
        await site.watch({"tier1Expression": "deltas.t.sampleKeys.includes(2)"})
        site.make_due()
        replica = Replica(app := App(load_settings(site.file), site.store))
        with site.store.begin() as tx:
            [check], _ = checker.Checker(replica, None)._claim(tx, 1, [], None)

        def lose():
            sql(source, "INSERT INTO tickets VALUES (1)")
            app.tracker.scan([check.id])
            check.outline = checker._validate_all(app, [check])[0][check.id][1]
            checker._decide_all(app, [check])
            assert check.verdict.outcome == "skip"

        fail_over(server, lose, use_up_an_id)
        site.store.engine.dispose()
        sql(source, "INSERT INTO tickets VALUES (2)")
        app.tracker.scan([check.id])
        with site.store.begin() as tx:
            checker.record(tx, app.settings, [check])
        await app.close()
        assert [wake["deltas"]["t"]["sampleKeys"] for wake in await site.check()] == [[2, 1]]
