"""Plain SQL, as an operator would type it."""

from contextlib import contextmanager
from functools import lru_cache

from sqlalchemy import NullPool, create_engine, text


@lru_cache(maxsize=32)
def _engine(url):
    if url.startswith("postgres"):
        arguments = {"options": "-c search_path=public,wakegate", "connect_timeout": 10}
    else:
        arguments = {"timeout": 30} if url.startswith("sqlite") else {}
    return create_engine(url, poolclass=NullPool, connect_args=arguments)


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
    with _engine(url).connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        return _run(connection, statement, params)


@contextmanager
def transaction(url):
    """Yield a function like `sql` whose statements share one transaction, committed when the block ends."""
    with _engine(url).begin() as connection:
        yield lambda statement, /, **params: _run(connection, statement, params)
