"""Alembic's entry point; `schema.migrate` hands it a connection that is inside a transaction."""

from alembic import context

from wakegate.store.database import SCHEMA
from wakegate.store.dialect import is_postgres
from wakegate.store.schema import VERSION_TABLE

connection = context.config.attributes["connection"]
context.configure(
    connection, version_table=VERSION_TABLE, version_table_schema=SCHEMA if is_postgres(connection) else None
)
context.run_migrations()
