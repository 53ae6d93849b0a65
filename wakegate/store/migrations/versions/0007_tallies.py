"""The tally of checks, and an index for the overview."""

from alembic import op
from sqlalchemy import Column, Text

from wakegate.store.dialect import TIME
from wakegate.store.migrations.ddl import counter, index

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.create_table(
        "check_tally",
        Column("hour", TIME, primary_key=True),
        *(Column(name, Text, primary_key=True) for name in ("tier", "outcome")),
        counter("checks"),
    )
    index("user_routine_run_failed", "user_routine_run", "created_at", where="status = 'Failed'")
