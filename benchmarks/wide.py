"""Sweeps that the design was not tuned to: other filters, rights and crons, and other places for the data."""

import sqlite3
import tempfile
import uuid
from contextlib import closing
from zoneinfo import available_timezones

from benchmarks.distance import Distance
from benchmarks.figures import Figure
from benchmarks.installation import FILTER, insert
from benchmarks.rig import Data
from benchmarks.sweeps import CHANGES, MODES, checks_a_second
from tests.support.mariadb import MariaDB
from tests.support.sql import sql

DATA = Data(rows=200_000, owners=2000)
ZONES = sorted(each for each in available_timezones() if "/" in each)


def plain(k):
    return [FILTER.format(k=k)]


SHAPES = {
    "owner_id = k": plain,
    "IN": lambda k: [f"owner_id IN ({k}, {k + 1}, {k + 2})"],
    "LIKE": lambda k: [f"title LIKE 'Task {k:03x}%'"],
    "a range": lambda k: [f"id BETWEEN {100 * k} AND {100 * k + 99}"],
    "OR": lambda k: [f"owner_id = {k} OR id = {4 * k}"],
    "three watches": lambda k: [f"owner_id = {k} AND status = '{s}'" for s in ("Open", "Doing", "Blocked")],
}
_POLICY = """
DO $$ BEGIN CREATE ROLE member; EXCEPTION WHEN duplicate_object THEN END $$;
GRANT SELECT ON tasks TO member;
ALTER TABLE tasks ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON tasks TO member USING (owner_id = right(current_setting('wakegate.user_id'), 12)::int)
"""
_TABLE = """CREATE TABLE tasks (id bigint PRIMARY KEY, owner_id integer NOT NULL, status varchar(20) NOT NULL,
    title varchar(80) NOT NULL, priority integer NOT NULL, updated_at datetime NOT NULL)"""


def _measure(rig, label, site, source, *, filters=plain, columns=lambda k: {}, count=DATA.owners, replicas=1):
    def config(k):
        watches = [
            {"entityName": "Tasks", "alias": f"w{n}", "extraFilter": f} for n, f in enumerate(filters(k))
        ]
        gate = {"skipIfUnchanged": True, "tier1Expression": "totalChangedCount > 0"}
        return {"watchedEntities": watches, "wakeGate": gate}

    site.add_many(range(count), config, columns)
    site.warm_up(replicas)
    for load, changes in CHANGES.items():
        seconds = [
            site.sweep(_concerned(rig.change(source, DATA, changes), filters, count))
            for _ in range(rig.rounds)
        ]
        yield Figure(f"{label}, {load}", "checks/s", [count / each for each in seconds])


def _concerned(changed, filters, count):
    """The routines that should wake, as a database of only the changed rows has it."""
    with closing(sqlite3.connect(":memory:")) as oracle:
        oracle.execute("CREATE TABLE tasks (id, owner_id, status, title)")
        oracle.executemany("INSERT INTO tasks VALUES (:id, :owner_id, :status, :title)", changed)
        select = "SELECT 1 FROM tasks WHERE {}"
        return [
            k for k in range(count) if any(oracle.execute(select.format(f)).fetchone() for f in filters(k))
        ]


def shapes(rig):
    for mode in MODES:
        for label, filters in SHAPES.items():
            with rig.wakegate(DATA, capture=mode == "capture") as site:
                site.sql("CREATE INDEX ON tasks (title)")
                yield from _measure(rig, f"{label}, {mode}", site, site.url, filters=filters)
    with rig.wakegate(DATA) as site:
        yield from _measure(rig, "a cron and a zone each, watermark", site, site.url, columns=_own_schedule)


def policies(rig):
    """After any write to the table, each owner's watch has a query of its own."""
    for mode in MODES:
        with rig.wakegate(DATA, capture=mode == "capture") as site:
            site.sql(_POLICY)
            insert(
                site.url,
                "app_user",
                [{"id": _user(k), "name": k, "db_role": "member"} for k in range(DATA.owners)],
            )
            site.add_many(range(DATA.owners), columns=lambda k: {"user_id": _user(k)})
            site.warm_up()
            rounds = [[checks_a_second(rig, site, DATA, n) for n in (1, 0)] for _ in range(rig.rounds)]
        written, quiet = map(list, zip(*rounds, strict=True))
        yield Figure(
            f"under row-level security, quiet, {mode}", "checks/s", quiet, 5, written, "after a write"
        )


def _user(k):
    return uuid.UUID(f"{k:032d}")


def _own_schedule(k):
    return {"cron_expression": f"{k % 60} {k // 60 % 24} 29 2 *", "timezone": ZONES[k % len(ZONES)]}


def places(rig):
    with rig.database(DATA) as url:
        rows = sql(url, "SELECT id, owner_id, status, title, priority, updated_at::timestamp(0) FROM tasks")
    for mode in MODES:
        entity = {"table": "tasks", "capture": mode == "capture"}
        for label, more in (("10 routines", {"count": 10}), ("two replicas", {"replicas": 2})):
            with rig.wakegate(DATA, capture=mode == "capture") as site:
                yield from _measure(rig, f"{label}, {mode}", site, site.url, **more)
        with rig.database(DATA) as url, Distance(rig.postgres.port, 0.005) as far:
            source = url.replace(f":{rig.postgres.port}/", f":{far.port}/")
            yield from _apart(rig, f"a source 5 ms away, {mode}", source, entity)
        with tempfile.TemporaryDirectory() as folder:
            url = _filled(f"sqlite:///{folder}/all.db", rows)
            with rig.installed(url, entities={"Tasks": entity}) as site:
                yield from _measure(rig, f"SQLite, {mode}", site, url)
    with MariaDB() as mariadb:
        yield from _apart(
            rig, "MariaDB, watermark", _filled(mariadb.create_database(), rows), {"table": "tasks"}
        )


def _apart(rig, label, source, entity):
    settings = {"sources": {"far": {"url": source}}, "entities": {"Tasks": entity | {"source": "far"}}}
    with rig.installed(rig.postgres.create_database(), **settings) as site:
        yield from _measure(rig, label, site, source)


def _filled(url, rows):
    sql(url, _TABLE)
    insert(url, "tasks", rows)
    sql(url, "CREATE INDEX tasks_owner ON tasks (owner_id)")
    return url
