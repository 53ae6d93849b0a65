"""A daemon inside the test's process, driven one round at a time."""

import json
from functools import cached_property

import pytest
from prometheus_client import REGISTRY

from tests.support.daemon import Install
from wakegate.engine.service import Daemon
from wakegate.operations.agents import agent_tools
from wakegate.settings.load import load_settings
from wakegate.store.database import Store

TICKETS = {"entityName": "Tickets", "alias": "t"}


class Site(Install):
    """An installation whose store also has a `tickets` table, declared as the entity Tickets."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.sql("CREATE TABLE tickets (id integer PRIMARY KEY, status text, priority integer)")
        self.configure(entities={"Tickets": {"table": "tickets"}})

    @cached_property
    def store(self):
        """One for all rounds, since connections are slow to open."""
        return Store(self.url)

    def close(self):
        super().close()
        self.store.close()

    async def once(self):
        """What `wakegate run --once` does. Returns the wakes that it delivered."""
        before, faults = len(self.receiver.requests), REGISTRY.get_sample_value("wakegate_duty_errors_total")
        daemon = Daemon(load_settings(self.file), self.store, agent_tools)
        try:
            await daemon.once()
        finally:
            await daemon.stop()
        assert REGISTRY.get_sample_value("wakegate_duty_errors_total") == faults
        return self.receiver.wakes[before:]

    async def check(self, name=None):
        self.make_due(name)
        return await self.once()

    async def watch(self, gate=None, name="routine", config=None, **columns):
        """Add a routine on Tickets, and take its baseline."""
        gate = {"skipIfUnchanged": True} | (gate or {})
        added = self.add(name, {"watchedEntities": [TICKETS], "wakeGate": gate} | (config or {}), **columns)
        assert await self.once() == []
        return added

    def ticket(self, id, status="open", priority=1):
        self.sql(
            "INSERT INTO tickets VALUES (:id, :status, :priority)", id=id, status=status, priority=priority
        )

    def signal(self, payload, key=None, urgent=False):
        text = json.dumps(payload).replace("'", "''")
        values = f"id, '{text}', {f'{key!r}' if key else 'NULL'}, {urgent}"
        self.sql(
            f"INSERT INTO signal (routine_id, payload, dedupe_key, urgent) SELECT {values} FROM user_routine"
        )

    def set(self, table="user_routine", **columns):
        """Set columns of every row; times and JSON are written as text."""
        for name, value in columns.items():
            text = json.dumps(value) if isinstance(value, dict) else value
            literal = "NULL" if value is None else "'" + str(text).replace("'", "''") + "'"
            if name.endswith(("_at", "_until")) and value and self.url.startswith("sqlite"):
                literal = f"strftime('%Y-%m-%d %H:%M:%f', {literal})"
            self.sql(f"UPDATE {table} SET {name} = {literal}")


@pytest.fixture
def site(tmp_path, store_url, receiver):
    site = Site(tmp_path, store_url, receiver)
    yield site
    site.close()


@pytest.fixture
def pg_site(tmp_path, pg_store_url, receiver):
    site = Site(tmp_path, pg_store_url, receiver)
    yield site
    site.close()
