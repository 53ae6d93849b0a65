"""Operators' tokens, the errors of a run's attempts, restored routines, and what models said in dry runs."""

from alembic import op
from sqlalchemy import Column, Text

from wakegate.store.dialect import ID, JSON_TEXT, SQLITE_TIME
from wakegate.store.migrations.ddl import index, on_postgres, run, stamp, uuid_key

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    # Of the tables that daemons write it locks only one, so it cannot deadlock with them.
    op.create_table(
        "operator_token",
        uuid_key(),
        Column("digest", Text, nullable=False, unique=True),
        Column("name", Text, nullable=False),
        Column("description", Text),
        stamp("created_at"),
    )
    op.create_table(
        "paid_dry_run", Column("id", Text, primary_key=True), stamp("created_at"), Column("answer", Text)
    )
    op.create_table(
        "restored_routine", Column("id", ID, primary_key=True), Column("successor_id", ID, nullable=False)
    )
    index("restored_routine_successor", "restored_routine", "successor_id")
    _errors()


def _errors() -> None:
    """A trigger, since attempts end in several places. One that only waited has given its number back."""
    op.add_column("user_routine_run", Column("errors", JSON_TEXT))
    event = """UPDATE OF status ON user_routine_run FOR EACH ROW WHEN (
        NEW.error_message IS NOT NULL AND NEW.status IN ('Pending', 'Failed', 'Cancelled')
        AND OLD.status IN ('Pending', 'Running') AND NEW.status <> OLD.status
        AND NEW.attempt = OLD.attempt)"""
    if on_postgres():
        entry = """jsonb_build_object('at', clock_timestamp(),
            'wasAttempt', OLD.status = 'Running', 'error', left(NEW.error_message, 2000))"""
        run(
            "CREATE FUNCTION keep_error() RETURNS trigger LANGUAGE plpgsql "
            f"AS $$ BEGIN NEW.errors := coalesce(OLD.errors, '[]') || {entry}; RETURN NEW; END $$",
            f"CREATE TRIGGER keep_error BEFORE {event} EXECUTE FUNCTION keep_error()",
        )
    else:
        entry = f"""json_object('at', {SQLITE_TIME.format("'now'")} || 'Z',
            'wasAttempt', OLD.status = 'Running', 'error', substr(NEW.error_message, 1, 2000))"""
        run(f"""CREATE TRIGGER keep_error AFTER {event} BEGIN
            UPDATE user_routine_run SET errors = json_insert(coalesce(errors, '[]'), '$[#]', {entry})
            WHERE id = NEW.id;
        END""")
