"""What a routine and its agent carry from one wake to the next."""

import sqlalchemy as sa
from alembic import op

from wakegate.store.dialect import ID
from wakegate.store.migrations.ddl import stamp

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    # No foreign key: a save must not wait for a routine that an operator holds locked.
    op.create_table(
        "conversation",
        sa.Column("routine_id", ID, primary_key=True),
        sa.Column("agent", sa.Text, primary_key=True),
        sa.Column("user_id", ID),
        sa.Column("content", sa.Text, nullable=False),
        stamp("updated_at"),
    )
