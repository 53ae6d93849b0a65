"""Agents' tokens, and what tells an agent's doing from an operator's."""

import sqlalchemy as sa
from alembic import op

from wakegate.store.migrations.ddl import flag, index, on_postgres, reference, run, stamp, uuid_key

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "agent_token",
        uuid_key(),
        sa.Column("digest", sa.Text, nullable=False, unique=True),
        sa.Column("agent", sa.Text, nullable=False),
        reference("user_id", "app_user", nullable=True),
        sa.Column("description", sa.Text),
        stamp("created_at"),
    )
    op.add_column("user_routine", sa.Column("scheduled_by", sa.Text))
    op.add_column("user_routine", flag("is_finished"))
    index(
        "user_routine_scheduled_by", "user_routine", "scheduled_by, user_id", where="scheduled_by IS NOT NULL"
    )
    # A trigger, so that a status set in plain SQL counts too. Revisions tell the same, but are pruned.
    finishes = "OLD.status = 'Active' AND NEW.status = 'Disabled' AND coalesce({}, '') LIKE 'agent:%'"
    event = "UPDATE OF status ON user_routine FOR EACH ROW WHEN (OLD.status <> NEW.status)"
    if on_postgres():
        finishes = finishes.format("current_setting('wakegate.actor', true)")
        run(
            "CREATE FUNCTION note_finish() RETURNS trigger LANGUAGE plpgsql "
            f"AS $$ BEGIN NEW.is_finished := {finishes}; RETURN NEW; END $$",
            f"CREATE TRIGGER note_finish BEFORE {event} EXECUTE FUNCTION note_finish()",
        )
    else:
        finishes = finishes.format("(SELECT name FROM current_actor)")
        run(
            f"CREATE TRIGGER note_finish AFTER {event} "
            f"BEGIN UPDATE user_routine SET is_finished = ({finishes}) WHERE id = NEW.id; END"
        )
