"""Triggers that turn edits in plain SQL into work for the daemon, and into revisions.

An edit raises the routine's revision and voids its lease, so a check of the old definition cannot settle.
"""

from wakegate.store.dialect import SQLITE_TIME
from wakegate.store.migrations.ddl import on_postgres, run

revision = "0002"
down_revision = "0001"

SCHEDULE = ("schedule_mode", "cron_expression", "timezone", "start_at", "end_at")
PLAIN = (
    *("name", "description", "user_id", "status", "routine_type", *SCHEDULE, "target_type", "target_id"),
    *("initial_message", "notify_condition", "notify_channels"),
)
JSON = ("starting_payload", "wake_configuration")
DEFINITION = (*PLAIN, *JSON)
OWNER = ("name", "email", "timezone", "is_active", "db_role")
TIMES = ("start_at", "end_at", "next_run_at", "wake_at", "check_at")


def upgrade() -> None:
    if on_postgres():
        _postgres()
    else:
        _sqlite()


def _differ(columns: tuple[str, ...]) -> str:
    def differs(name: str) -> str:
        if on_postgres():
            return f"OLD.{name} IS DISTINCT FROM NEW.{name}"
        value = SQLITE_TIME if name in TIMES else "{}"
        return f"{value.format(f'OLD.{name}')} IS NOT {value.format(f'NEW.{name}')}"

    return "(" + " OR ".join(map(differs, columns)) + ")"


def _function(name: str, body: str) -> str:
    # As definer, so that the right to write one table is enough.
    return f"""
        CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql
        SECURITY DEFINER SET search_path = wakegate, pg_temp AS $$ {body} $$;
        REVOKE ALL ON FUNCTION {name}() FROM PUBLIC
    """


def _postgres() -> None:
    def definition(row: str) -> str:
        return "jsonb_build_object(" + ", ".join(f"'{name}', {row}.{name}" for name in DEFINITION) + ")"

    notify = (
        "IF current_setting('wakegate.notify', true) IS DISTINCT FROM 'off' THEN NOTIFY wakegate; END IF;"
    )
    state = "- 'resumeState' - 'wakeReason'"
    edit = f"""BEGIN
        NEW.revision := OLD.revision + 1;
        NEW.updated_at := clock_timestamp();
        IF OLD.accepted_revision = OLD.revision THEN NEW.saved_at := NEW.updated_at; END IF;
        NEW.lease := NULL; NEW.leased_until := NULL; NEW.hold := NULL;
        IF {_differ(SCHEDULE)} THEN
            NEW.has_ended := false; NEW.idle_checks := 0;
            IF NOT {_differ(("next_run_at",))} THEN NEW.next_run_at := NULL; END IF;
        END IF;
        RETURN NEW;
    END"""
    record = f"""DECLARE
        actor text := coalesce(nullif(current_setting('wakegate.actor', true), ''), session_user);
    BEGIN
        IF TG_OP = 'UPDATE' AND actor LIKE 'agent:%' AND NOT {_differ((*PLAIN, "starting_payload"))}
           AND coalesce(nullif(OLD.wake_configuration, 'null'), '{{}}') {state}
               = NEW.wake_configuration {state} THEN
            RETURN NULL;
        END IF;
        INSERT INTO routine_revision (routine_id, changed_by, old_definition, new_definition)
        VALUES (coalesce(NEW.id, OLD.id), actor, CASE WHEN TG_OP <> 'INSERT' THEN {definition("OLD")} END,
                CASE WHEN TG_OP <> 'DELETE' THEN {definition("NEW")} END);
        {notify}
        RETURN NULL;
    END"""
    owner = """BEGIN
        UPDATE user_routine SET revision = revision + 1, lease = NULL, leased_until = NULL, hold = NULL,
            saved_at = CASE WHEN accepted_revision = revision THEN clock_timestamp() ELSE saved_at END
        WHERE user_id = NEW.id;
        RETURN NULL;
    END"""
    # Making the insert itself, with ON CONFLICT, would hide the row from the caller's RETURNING. The lock
    # makes the second of two concurrent senders wait and find the first one's row, where it would fail.
    dedupe = """BEGIN
        PERFORM pg_advisory_xact_lock(hashtext(NEW.routine_id::text), hashtext(NEW.dedupe_key) & 255);
        PERFORM FROM signal WHERE routine_id = NEW.routine_id AND dedupe_key = NEW.dedupe_key;
        IF FOUND THEN RETURN NULL; END IF;
        RETURN NEW;
    END"""
    nudge = f"""BEGIN
        INSERT INTO nudge (routine_id, cause) SELECT DISTINCT routine_id, 'signal' FROM arrived;
        {notify}
        RETURN NULL;
    END"""
    edited = f"UPDATE OF {', '.join(DEFINITION)} ON user_routine FOR EACH ROW WHEN {_differ(DEFINITION)}"
    run(
        _function("note_edit", edit),
        _function("record_revision", record),
        _function("note_owner_edit", owner),
        _function("drop_repeated_signal", dedupe),
        _function("nudge_for_signals", nudge),
        _function("announce", f"BEGIN {notify} RETURN NULL; END"),
        "CREATE TRIGGER announce AFTER UPDATE OF next_run_at ON user_routine FOR EACH STATEMENT "
        "WHEN (current_setting('wakegate.own', true) IS DISTINCT FROM 'on') EXECUTE FUNCTION announce()",
        f"CREATE TRIGGER note_edit BEFORE {edited} EXECUTE FUNCTION note_edit()",
        f"CREATE TRIGGER record_edit AFTER {edited} EXECUTE FUNCTION record_revision()",
        "CREATE TRIGGER record_life AFTER INSERT OR DELETE ON user_routine FOR EACH ROW "
        "EXECUTE FUNCTION record_revision()",
        f"CREATE TRIGGER note_edit AFTER UPDATE ON app_user FOR EACH ROW WHEN {_differ(OWNER)} "
        "EXECUTE FUNCTION note_owner_edit()",
        "CREATE TRIGGER drop_repeated BEFORE INSERT ON signal FOR EACH ROW WHEN (NEW.dedupe_key IS NOT NULL) "
        "EXECUTE FUNCTION drop_repeated_signal()",
        "CREATE TRIGGER nudge AFTER INSERT ON signal REFERENCING NEW TABLE AS arrived FOR EACH STATEMENT "
        "EXECUTE FUNCTION nudge_for_signals()",
    )


def _sqlite() -> None:
    def definition(row: str) -> str:
        plain = (f"'{name}', CAST({row}.{name} AS text)" for name in PLAIN)
        parsed = (
            f"'{name}', json(iif(json_valid({row}.{name}), {row}.{name}, "
            f"json_quote(CAST({row}.{name} AS text))))"
            for name in JSON
        )
        return f"json_object({', '.join((*plain, *parsed))})"

    def stateless(row: str) -> str:
        column = f"{row}.wake_configuration"
        return f"json_remove(iif(json_valid({column}), {column}, '{{}}'), '$.resumeState', '$.wakeReason')"

    def record(row: str, old: str, new: str, unless: str = "false") -> str:
        return f"""INSERT INTO routine_revision (routine_id, changed_by, old_definition, new_definition)
            SELECT {row}.id, {actor}, {old}, {new} WHERE NOT ({unless});"""

    actor, now = "coalesce((SELECT name FROM current_actor), 'sql')", SQLITE_TIME.format("'now'")
    only_state = (
        f"{actor} LIKE 'agent:%' AND NOT {_differ((*PLAIN, 'starting_payload'))} "
        f"AND {stateless('OLD')} = {stateless('NEW')}"
    )
    run(
        "CREATE TABLE current_actor (id integer PRIMARY KEY, name text NOT NULL)",
        f"""CREATE TRIGGER note_edit AFTER UPDATE OF {", ".join(DEFINITION)} ON user_routine
        WHEN {_differ(DEFINITION)} BEGIN
            UPDATE user_routine SET revision = revision + 1, updated_at = {now},
                saved_at = iif(accepted_revision = revision, {now}, saved_at),
                lease = NULL, leased_until = NULL, hold = NULL,
                has_ended = has_ended AND NOT {_differ(SCHEDULE)},
                idle_checks = iif({_differ(SCHEDULE)}, 0, idle_checks),
                next_run_at = iif({_differ(SCHEDULE)} AND NOT {_differ(("next_run_at",))}, NULL, next_run_at)
            WHERE id = NEW.id;
            {record("NEW", definition("OLD"), definition("NEW"), only_state)}
        END""",
        f"CREATE TRIGGER record_insert AFTER INSERT ON user_routine "
        f"BEGIN {record('NEW', 'NULL', definition('NEW'))} END",
        # The sqlite3 shell ignores foreign keys unless asked, so the cascade is repeated here.
        f"""CREATE TRIGGER record_delete AFTER DELETE ON user_routine BEGIN
            {record("OLD", definition("OLD"), "NULL")}
            DELETE FROM user_routine_run WHERE routine_id = OLD.id;
            DELETE FROM routine_check WHERE routine_id = OLD.id;
            DELETE FROM signal WHERE routine_id = OLD.id;
        END""",
        *(
            f"""CREATE TRIGGER note_owner_{event.lower()} AFTER {event} ON app_user BEGIN
                UPDATE user_routine SET revision = revision + 1,
                    lease = NULL, leased_until = NULL, hold = NULL
                WHERE user_id = OLD.id;
            END"""
            for event in ("UPDATE", "DELETE")
        ),
        "CREATE TRIGGER nudge_for_signal AFTER INSERT ON signal BEGIN "
        "INSERT INTO nudge (routine_id, cause) VALUES (NEW.routine_id, 'signal'); END",
    )
    # Times are compared as text, so every spelling that SQLite reads is rewritten to one.
    untidy = " OR ".join(f"NEW.{name} IS NOT {_time(name)}" for name in TIMES)
    unreadable = " OR ".join(
        f"(NEW.{name} IS NOT NULL AND coalesce({_time(name)}, '') < '0100')" for name in TIMES
    )
    for name, event in (("insert", "INSERT"), ("update", f"UPDATE OF {', '.join(TIMES)}")):
        run(f"""CREATE TRIGGER tidy_times_on_{name} AFTER {event} ON user_routine WHEN {untidy} BEGIN
            SELECT RAISE(ABORT, 'write times as 2030-01-31 09:00:00, in UTC or with an offset')
            WHERE {unreadable};
            UPDATE user_routine SET {", ".join(f"{each} = {SQLITE_TIME.format(each)}" for each in TIMES)}
            WHERE id = NEW.id;
        END""")


def _time(name: str) -> str:
    return SQLITE_TIME.format(f"NEW.{name}")
