"""Prompts, model calls and the models' shared back-off."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy import Column, Text

from wakegate.store.dialect import ID, JSON_TEXT, TIME
from wakegate.store.migrations.ddl import counter, flag, index, one_of, serial_key, stamp, uuid_key

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "prompt",
        uuid_key(),
        Column("name", Text, nullable=False, unique=True),
        Column("description", Text),
        Column("template", Text, nullable=False),
        one_of("role", "system", "user"),
        Column("model", Text),
        Column(
            "effort", sa.Integer, sa.CheckConstraint("effort BETWEEN 1 AND 100", name="effort is 1 to 100")
        ),
        *(Column(name, JSON_TEXT) for name in ("parameters", "output_schema", "children")),
        counter("output_retries", 2),
        Column("timeout_seconds", sa.Double),
        flag("include_changes", default=True),
    )
    # No foreign keys: money that a deleted routine spent still counts, and a locked routine delays no call.
    op.create_table(
        "model_call",
        serial_key(),
        stamp("called_at"),
        *(Column(name, ID) for name in ("routine_id", "run_id")),
        *(Column(name, Text, nullable=False) for name in ("use", "result")),
        *(Column(name, Text) for name in ("model", "answered_by", "why", "error")),
        counter("attempt", 1),
        counter("input_tokens"),
        counter("output_tokens"),
        *(Column(name, sa.Double) for name in ("cost_usd", "seconds")),
    )
    index("model_call_by_time", "model_call", "called_at")
    index("model_call_by_routine", "model_call", "routine_id, called_at")
    index("model_call_by_run", "model_call", "run_id", where="run_id IS NOT NULL")
    op.create_table(
        "model_backoff",
        Column("model", Text, primary_key=True),
        Column("until", TIME, nullable=False),
        counter("failures"),
        flag("requested"),
        Column("cause", Text, nullable=False),
    )
