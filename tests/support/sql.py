"""Plain SQL, as an operator would type it."""

import re
from contextlib import contextmanager
from functools import lru_cache

from sqlalchemy import Engine, NullPool, create_engine, event, text

_POSTGRES = {"options": "-c search_path=public,wakegate", "connect_timeout": 10}
_kept = {}


@lru_cache(maxsize=32)
def _engine(url):
    arguments = (
        _POSTGRES if url.startswith("postgres") else {"timeout": 30} if url.startswith("sqlite") else {}
    )
    return create_engine(url, poolclass=NullPool, connect_args=arguments)


@contextmanager
def keeping_connections(url):
    """Inside, `sql` reuses its connections to this PostgreSQL database, which are slow to open."""
    options = {"pool_pre_ping": True, "max_overflow": -1, "isolation_level": "AUTOCOMMIT"}
    _kept[url] = create_engine(url, connect_args=_POSTGRES | {"prepare_threshold": None}, **options)
    try:
        yield url
    finally:
        _kept.pop(url).dispose()


def _run(connection, statement, params):
    if params:
        result = connection.execute(text(statement), params)
    else:
        result = connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
    return [dict(row) for row in result.mappings()] if result.returns_rows else []


def sql(url, statement, /, **params):
    """Run and commit a statement. With `params`, `:name` is a parameter; without, the text is sent as is.

    On PostgreSQL the search path is `public, wakegate`: new tables go to `public`.
    """
    # What leaves something behind in its session gets one of its own.
    is_plain = url in _kept and not re.search(
        r"(?i)(^|;)\s*(SET|BEGIN|LISTEN)\b|set_config|advisory|TEMP", statement
    )
    with (
        (_kept[url] if is_plain else _engine(url))
        .connect()
        .execution_options(isolation_level="AUTOCOMMIT") as connection
    ):
        return _run(connection, statement, params)


@contextmanager
def transaction(url):
    """Yield a function like `sql` whose statements share one transaction, committed when the block ends."""
    with _engine(url).begin() as connection:
        yield lambda statement, /, **params: _run(connection, statement, params)


class _Compiled(dict):
    """SQLAlchemy's keys begin with an engine's own dialect object. These begin with its name."""

    def get(self, key):
        return super().get((key[0].name, *key[1:]))

    def __setitem__(self, key, compiled):
        super().__setitem__((key[0].name, *key[1:]), compiled)


def share_compiled_statements():
    """Each test has engines of its own, and compiling statements anew would take a fifth of its time."""
    shared = _Compiled()
    event.listen(Engine, "engine_connect", lambda opened: opened.execution_options(compiled_cache=shared))
