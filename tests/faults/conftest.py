from contextlib import closing

import pytest

from tests.conftest import migrated
from tests.support.daemon import Install
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import Postgres


@pytest.fixture(params=["direct", "pgbouncer"])
def route(request, postgres, pg_install):
    """`pg_install`, whose daemons reach the database directly or through PgBouncer in transaction mode."""
    if request.param == "direct":
        yield pg_install
        return
    with PgBouncer(postgres) as pooler:
        pg_install.configure(database_url=pooler.url(pg_install.url))
        yield pg_install


@pytest.fixture
def own_postgres():
    """A server that the test may stop."""
    with Postgres() as server:
        yield server


@pytest.fixture
def own_install(tmp_path, own_postgres, receiver):
    with closing(Install(tmp_path, migrated(own_postgres.create_database()), receiver)) as install:
        yield install
