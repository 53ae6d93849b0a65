"""Polls of a large table that has no capture."""

import pytest

from tests.support.waiting import eventually
from wakegate.sources.sql import hints

ON_CHANGE = {"onChange": True}


@pytest.fixture(params=["sqlite", "postgres"])
def large(request, open_bench, sqlite_store_url, tmp_path, monkeypatch):
    monkeypatch.setattr(hints, "LARGE_BYTES", 0)
    is_server = request.param == "postgres"
    url = request.getfixturevalue("postgres_url") if is_server else f"sqlite:///{tmp_path / 'app.db'}"
    return open_bench(sqlite_store_url, url).with_tickets()


def test_a_write_is_noticed_by_a_poll(large):
    routine = large.watch(trigger=ON_CHANGE)
    large.tracker.poll("Tickets")
    large.sql("UPDATE tickets SET amount = 2 WHERE id = 1")
    eventually(lambda: large.tracker.poll("Tickets"), timeout=15)
    assert large.changed(routine) == ([1], [])


def test_a_hint_that_is_wrong_only_delays_a_poll_and_no_check(large, monkeypatch):
    checked, polled = (large.watch(trigger=ON_CHANGE, extraFilter=f"id = {n}") for n in (1, 2))
    monkeypatch.setattr(type(large.tracker.describe("Tickets").dialect), "write_hint", lambda *_: "stuck")
    large.tracker.poll("Tickets")
    large.sql("UPDATE tickets SET amount = 2")
    assert not large.tracker.poll("Tickets")
    assert large.changed(checked) == ([1], [])
    monkeypatch.setattr(hints, "LONGEST_REST_SECONDS", 0)
    assert large.tracker.poll("Tickets")
    assert large.read([polled])[polled.id].deltas["t"].changed_count == 1


def test_a_filter_that_reads_another_table_is_polled_without_a_write_to_its_own(large, monkeypatch):
    large.sql("CREATE TABLE flags (id integer PRIMARY KEY)")
    large.declare(Tickets={"table": "tickets"}, Flags={"table": "flags"})
    large.watch(trigger=ON_CHANGE, extraFilter="id IN (SELECT id FROM flags)")
    monkeypatch.setattr(type(large.tracker.describe("Tickets").dialect), "write_hint", lambda *_: "stuck")
    large.tracker.poll("Tickets")
    large.sql("INSERT INTO flags VALUES (2)")
    assert large.tracker.poll("Tickets")
