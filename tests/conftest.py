"""Databases for every test. Each pytest process starts its own servers, when a test first asks."""

import gc
import shutil
from contextlib import closing

import pytest

from tests.support.daemon import Install
from tests.support.mariadb import MariaDB
from tests.support.mysql import MySQL
from tests.support.postgres import Postgres
from tests.support.receiver import Receiver
from tests.support.sql import keeping_connections, share_compiled_statements
from tests.support.tools import SERVER_KIND
from tests.versions import selection


def pytest_configure(config):
    config.pluginmanager.register(selection)
    gc.set_threshold(100_000, 20, 20)
    share_compiled_statements()


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session")
def postgres():
    """Shared by many tests: a test that stops a server starts a `Postgres()` of its own."""
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def mariadb():
    """MySQL stands in when WG_SERVER names it."""
    with MySQL() if SERVER_KIND == "mysql" else MariaDB() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """An empty database."""
    url = postgres.create_database()
    with keeping_connections(url):
        yield url
    postgres.drop_database(url)


@pytest.fixture
def mariadb_url(mariadb):
    """An empty database."""
    return mariadb.create_database()


def migrated(url):
    from wakegate.store.database import Store
    from wakegate.store.schema import migrate

    with closing(Store(url)) as store:
        migrate(store)
    return url


@pytest.fixture(scope="session")
def pg_template(postgres):
    return migrated(postgres.create_database())


@pytest.fixture(scope="session")
def sqlite_template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "wakegate.db"
    migrated(f"sqlite:///{path}")
    return path


@pytest.fixture
def pg_store_url(postgres, pg_template):
    url = postgres.create_database(template=pg_template)
    with keeping_connections(url):
        yield url
    postgres.drop_database(url)


@pytest.fixture
def sqlite_store_url(sqlite_template, tmp_path):
    return f"sqlite:///{shutil.copy(sqlite_template, tmp_path / 'wakegate.db')}"


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request):
    """A migrated store with no rows, once of each kind."""
    return request.getfixturevalue("sqlite_store_url" if request.param == "sqlite" else "pg_store_url")


@pytest.fixture
def store(store_url):
    from wakegate.store.database import Store

    with closing(Store(store_url)) as opened:
        yield opened


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


@pytest.fixture
def install(tmp_path, store_url, receiver):
    """A settings file and an empty store, once of each kind. Daemons that it starts end with the test."""
    with closing(Install(tmp_path, store_url, receiver)) as installed:
        yield installed


@pytest.fixture
def pg_install(tmp_path, pg_store_url, receiver):
    with closing(Install(tmp_path, pg_store_url, receiver)) as installed:
        yield installed


@pytest.fixture
def sqlite_install(tmp_path, sqlite_store_url, receiver):
    with closing(Install(tmp_path, sqlite_store_url, receiver)) as installed:
        yield installed
