"""Routines, their runs and their history."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy import Column, Text

from wakegate.store.dialect import ID, JSON_TEXT, TIME
from wakegate.store.migrations.ddl import (
    counter,
    flag,
    index,
    on_postgres,
    one_of,
    reference,
    run,
    serial_key,
    stamp,
    uuid_key,
)

revision = "0001"
down_revision = None


def upgrade() -> None:
    _routines()
    _runs()
    _requests()
    _history()
    op.create_table(
        "replica",
        uuid_key(),
        Column("names", Text, nullable=False),
        Column("alive_until", TIME, nullable=False),
    )
    run("""
        CREATE VIEW routine_status AS
        SELECT name,
               CASE WHEN status <> 'Active' THEN lower(status)
                    WHEN hold IS NOT NULL THEN 'held'
                    WHEN last_error IS NOT NULL THEN 'failing'
                    WHEN has_ended THEN 'ended'
                    WHEN last_outcome = 'deferred' THEN 'deferred'
                    ELSE 'active' END AS state,
               CASE WHEN status = 'Active' AND coalesce(hold, '') <> 'invalid' THEN coalesce(
                   (SELECT min(due_at) FROM nudge n
                    WHERE n.routine_id = r.id AND (n.due_at < r.next_run_at OR r.next_run_at IS NULL)),
                   next_run_at) END AS next_check_at,
               last_checked_at, last_outcome, last_tier, last_reason, last_run_at, last_run_status,
               last_error, target_type, target_id, user_id, id
        FROM user_routine r
    """)


def _routines() -> None:
    op.create_table(
        "app_user",
        uuid_key(),
        Column("name", Text, nullable=False, unique=True),
        *(Column(name, Text) for name in ("email", "timezone")),
        flag("is_active", default=True),
        Column("db_role", Text),
    )
    # One time that Python cannot hold, such as 'infinity', would fail the whole batch that reads it.
    in_range = (
        sa.CheckConstraint(f"{name} BETWEEN '0100-01-01' AND '9999-12-31'", name=f"{name} is a finite time")
        for name in ("start_at", "end_at", "next_run_at", "wake_at", "check_at")
        if on_postgres()
    )
    op.create_table(
        "user_routine",
        uuid_key(),
        Column("name", Text, nullable=False, unique=True),
        Column("description", Text),
        # Without its owner a routine would read with the daemon's own rights, so the owner cannot go first.
        reference("user_id", "app_user", on_delete="RESTRICT", nullable=True),
        one_of("status", "Active", "Paused", "Disabled"),
        Column("routine_type", Text, nullable=False, server_default="Scheduled"),
        one_of("schedule_mode", "Recurring", "OneShot", "Adaptive"),
        Column("cron_expression", Text),
        Column("timezone", Text, nullable=False, server_default="UTC"),
        *(Column(name, TIME) for name in ("start_at", "end_at")),
        one_of("target_type", "Agent", "Action", "Prompt"),
        Column("target_id", Text, nullable=False),
        Column("initial_message", Text),
        *(Column(name, JSON_TEXT) for name in ("starting_payload", "wake_configuration")),
        one_of("notify_condition", "Never", "Always", "OnSuccess", "OnFailure", "OnChange"),
        Column("notify_channels", Text),
        *(
            Column(name, TIME)
            for name in (
                "next_run_at",
                "wake_at",
                "check_at",
                "last_checked_at",
                "last_run_at",
                "last_woken_at",
            )
        ),
        *(
            Column(name, Text)
            for name in ("last_run_status", "last_error", "last_outcome", "last_tier", "last_reason")
        ),
        *(Column(name, Text) for name in ("hold", "check_error", "run_error", "gate_memo", "lease")),
        Column("leased_until", TIME),
        Column("live_run_id", ID),
        *(stamp(name) for name in ("created_at", "updated_at", "saved_at")),
        counter("revision", 1),
        *(counter(name) for name in ("accepted_revision", "idle_checks", "failed_checks", "failed_runs")),
        flag("has_ended"),
        *in_range,
    )
    index(
        "user_routine_due", "user_routine", "next_run_at", where="status = 'Active' AND live_run_id IS NULL"
    )
    index(
        "user_routine_edited",
        "user_routine",
        "saved_at",
        where="hold IS NULL AND accepted_revision <> revision",
    )
    index(
        "user_routine_unscheduled", "user_routine", "saved_at", where="next_run_at IS NULL AND NOT has_ended"
    )
    index("user_routine_held", "user_routine", "saved_at", where="hold = 'invalid'")
    index("user_routine_running", "user_routine", "live_run_id", where="live_run_id IS NOT NULL")
    index("user_routine_owner", "user_routine", "user_id", where="user_id IS NOT NULL")
    if on_postgres():
        key, owner = "wake_configuration ->> 'workstreamKey'", "user_id::text"
        # Room on each page lets a claim, which changes no indexed column, leave the indexes alone.
        run("ALTER TABLE user_routine SET (fillfactor = 45)")
    else:
        key, owner = (
            "iif(json_valid(wake_configuration), json_extract(wake_configuration, '$.workstreamKey'), NULL)",
            "user_id",
        )
    workstream = f"lower(target_id), coalesce({owner}, ''), lower({key})"
    index(
        "user_routine_workstream",
        "user_routine",
        workstream,
        where=f"target_type = 'Agent' AND {key} IS NOT NULL",
        unique=True,
    )


def _runs() -> None:
    op.create_table(
        "user_routine_run",
        uuid_key(),
        reference("routine_id", "user_routine"),
        one_of("status", "Pending", "Running", "Success", "Failed", "Cancelled"),
        counter("attempt"),
        *(Column(name, Text, nullable=False) for name in ("cause", "target_type", "target")),
        *(stamp(name) for name in ("created_at", "ready_at")),
        *(Column(name, TIME) for name in ("started_at", "completed_at", "leased_until", "keep_until")),
        *(Column(name, Text) for name in ("result_summary", "result_digest", "error_message", "lease")),
        *(counter(name) for name in ("input_tokens", "output_tokens")),
        Column("cost_usd", sa.Double, nullable=False, server_default="0"),
        Column("useful", sa.Boolean),
        *(flag(name) for name in ("by_cron", "by_error")),
        *(Column(name, Text, nullable=False) for name in ("envelope", "basis")),
    )
    live = "status IN ('Pending', 'Running')"
    index("user_routine_run_one_live", "user_routine_run", "routine_id", where=live, unique=True)
    index(
        "user_routine_run_ready",
        "user_routine_run",
        "target, ready_at",
        where="status = 'Pending'",
    )
    index("user_routine_run_leased", "user_routine_run", "leased_until", where="status = 'Running'")
    index("user_routine_run_routine", "user_routine_run", "routine_id, created_at")
    index("user_routine_run_created", "user_routine_run", "created_at")
    index("user_routine_run_by_error", "user_routine_run", "created_at", where="by_error")


def _requests() -> None:
    size = "octet_length(payload::text)" if on_postgres() else "length(CAST(payload AS blob))"
    is_json = "true" if on_postgres() else "payload IS NULL OR json_valid(payload)"
    op.create_table(
        "signal",
        serial_key(),
        reference("routine_id", "user_routine"),
        Column("payload", JSON_TEXT),
        Column("dedupe_key", Text),
        flag("urgent"),
        one_of("state", "new", "waiting", "delivered"),
        stamp("created_at"),
        sa.UniqueConstraint("routine_id", "dedupe_key", sqlite_on_conflict="IGNORE"),
        sa.CheckConstraint(f"{size} <= 65536", name="the payload of a signal is at most 64 KiB"),
        sa.CheckConstraint(is_json, name="the payload of a signal is JSON"),
        sqlite_autoincrement=True,
    )
    index("signal_undelivered", "signal", "routine_id", where="state <> 'delivered'")
    index("signal_delivered", "signal", "created_at", where="state = 'delivered'")
    # No foreign key: asking for a check must not wait for a routine that an operator holds locked.
    op.create_table(
        "nudge",
        serial_key(),
        Column("routine_id", ID, nullable=False),
        one_of("cause", "change", "signal", "manual"),
        *(stamp(name) for name in ("first_at", "last_at", "due_at")),
        sqlite_autoincrement=True,
    )
    index("nudge_routine", "nudge", "routine_id")
    index("nudge_due", "nudge", "due_at")


def _history() -> None:
    op.create_table(
        "routine_check",
        serial_key(),
        reference("routine_id", "user_routine"),
        *(stamp(name) for name in ("first_checked_at", "checked_at")),
        counter("count", 1),
        *(Column(name, Text, nullable=False) for name in ("outcome", "decided_by_tier", "cause", "reason")),
        Column("score", sa.Double),
        *(counter(name) for name in ("changed_count", "tokens")),
        Column("cost_usd", sa.Double, nullable=False, server_default="0"),
        Column("run_id", ID),
        *(Column(name, Text) for name in ("shadow_outcome", "steps", "context")),
    )
    index("routine_check_routine", "routine_check", "routine_id, id")
    index("routine_check_checked", "routine_check", "checked_at")
    # No foreign key: the record of a deletion outlives the routine.
    op.create_table(
        "routine_revision",
        serial_key(),
        Column("routine_id", ID, nullable=False),
        stamp("changed_at"),
        Column("changed_by", Text, nullable=False),
        *(Column(name, JSON_TEXT) for name in ("old_definition", "new_definition")),
    )
    index("routine_revision_routine", "routine_revision", "routine_id, id")
