"""Watches, their members and their changes.

None has a foreign key, so that no scan waits for a routine that an operator holds locked.
"""

import sqlalchemy as sa
from alembic import op
from sqlalchemy import BigInteger, Column, Text

from wakegate.store.dialect import ID, TIME
from wakegate.store.migrations.ddl import counter, flag, index, on_postgres, one_of, run, serial_key, stamp

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "watch",
        serial_key(),
        Column("digest", Text, unique=True),
        *(Column(name, Text, nullable=False) for name in ("entity", "spec")),
        *(Column(name, Text) for name in ("role", "mode", "state")),
        *(counter(name) for name in ("version", "changed_version", "total")),
        Column("max_updated_at", Text, nullable=False, server_default="null"),
        flag("is_invalid"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "watch_bucket",
        *(Column(name, BigInteger, nullable=False) for name in ("watch_id", "number")),
        *(Column(name, Text, nullable=False) for name in ("digest", "members")),
        sa.PrimaryKeyConstraint("watch_id", "number"),
    )
    op.create_table(
        "watch_change",
        *(Column(name, BigInteger, nullable=False) for name in ("stream", "version")),
        Column("row_key", Text, nullable=False),
        *(Column(name, Text) for name in ("old_hash", "new_hash", "sample", "diffs")),
        flag("is_cut"),
        counter("diff_count"),
        Column("found_at", TIME, nullable=False),
    )
    index("watch_change_stream", "watch_change", "stream, version")
    index("watch_change_found", "watch_change", "found_at")
    op.create_table(
        "subscription",
        serial_key(),
        Column("routine_id", ID, nullable=False),
        Column("alias", Text, nullable=False),
        Column("watch_id", BigInteger, nullable=False),
        one_of("state", "new", "open", "closing", "closed"),
        *(flag(name) for name in ("on_change", "include_existing")),
        stamp("saved_at"),
        *(
            counter(name)
            for name in ("first_version", "checked_version", "woken_version", "forgotten_version")
        ),
        Column("last_version", BigInteger),
        sqlite_autoincrement=True,
    )
    index("subscription_routine", "subscription", "routine_id")
    index("subscription_watch", "subscription", "watch_id")
    index("subscription_polled", "subscription", "watch_id", where="on_change")
    if on_postgres():
        # Hashes do not compress, and trying to is most of the cost of writing them.
        run("ALTER TABLE watch_bucket ALTER members SET STORAGE EXTERNAL")
        run(*(f"ALTER TABLE {name} SET (fillfactor = 70)" for name in ("watch", "subscription")))
