"""Prepared statements, and their plans as a table grows."""

import uuid
from contextlib import closing

import sqlalchemy as sa

from tests.support.pgbouncer import PgBouncer
from tests.support.sql import sql
from wakegate.store import routines
from wakegate.store.database import Store


def prepared_after_some_reads(url):
    with closing(Store(url)) as store, store.read() as tx:
        for _ in range(5):
            routines.names(tx)
        return tx.run(sa.text("SELECT count(*) FROM pg_prepared_statements")).scalar()


def test_statements_are_prepared_but_not_behind_a_pooler(postgres, pg_store_url):
    assert prepared_after_some_reads(pg_store_url) > 0
    with PgBouncer(postgres) as pooler:
        assert prepared_after_some_reads(pooler.url(pg_store_url)) == 0


def test_a_plan_for_an_empty_table_does_not_outlast_a_large_batch(pg_store_url):
    sql(pg_store_url, "ALTER TABLE user_routine SET (autovacuum_enabled = off)")
    sql(pg_store_url, "VACUUM ANALYZE user_routine")
    passes = sa.text("SELECT pg_stat_get_xact_numscans('user_routine'::regclass)")

    def passes_of_a_lookup(tx):
        before = tx.run(passes).scalar()
        routines.load(tx, [str(uuid.uuid4())])
        return tx.run(passes).scalar() - before

    with closing(Store(pg_store_url)) as store, store.read() as tx:
        assert [passes_of_a_lookup(tx) for _ in range(12)][-1] == 1
        many = "INSERT INTO user_routine (name, target_id) SELECT n, 'a' FROM generate_series(1, 3000) n"
        ids = [str(each["id"]) for each in sql(pg_store_url, f"{many} RETURNING id")]
        assert passes_of_a_lookup(tx) == 1
        routines.load(tx, ids)
        assert passes_of_a_lookup(tx) == 0
