"""The SQL that puts capture on a PostgreSQL table, brings it up to date, or takes it off."""

import json
from collections.abc import Collection
from hashlib import md5
from typing import NamedTuple

from wakegate.routine.errors import Invalid
from wakegate.store.database import SCHEMA
from wakegate.watch.capture.log import logged_columns
from wakegate.watch.capture.naming import CHANNEL, bell, literal, quoted, slug
from wakegate.watch.entity import Entity
from wakegate.watch.sources.source import Snapshot

OWNER = "wakegate_capture"
# While a statement waits for a table's lock, the application's writes queue up behind it.
BEGIN = f"""BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '5s';
SELECT pg_advisory_xact_lock({bell(OWNER)}); SAVEPOINT start"""

TREE = """RECURSIVE tree (oid, joined) AS (
    SELECT {table}::regclass::oid, NULL::text
    UNION SELECT inhrelid, i.xmin::text FROM pg_inherits i JOIN tree ON inhparent = tree.oid)"""

# The same value must always give the same JSON, whatever the writer's session has set.
_PINNED = """SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' SET DateStyle = 'ISO, YMD'
SET IntervalStyle = 'iso_8601' SET extra_float_digits = 1 SET bytea_output = 'hex'"""

_LOG = """CREATE TABLE {log} (
    id bigint GENERATED ALWAYS AS IDENTITY,
    txid xid8 NOT NULL DEFAULT pg_current_xact_id(),
    written_at timestamptz NOT NULL DEFAULT now(),
    actor text DEFAULT coalesce(nullif(current_setting('wakegate.actor', true), ''), session_user),
    old_row jsonb,
    new_row jsonb
)"""

# No column is named in code, so the application can add, rename and drop them. Equal jsonb can differ as
# text (1 and 1.0), and readers pair a row's versions by their text.
_ON_WRITE = """
DECLARE
    was jsonb;
    became jsonb;
BEGIN
    BEGIN
        was := to_jsonb(OLD);
        became := to_jsonb(NEW);
    EXCEPTION WHEN data_exception THEN
        was := {log}_json(OLD);
        became := {log}_json(NEW);
    END;{declared_only}
    IF was IS DISTINCT FROM became OR was::text <> became::text THEN
        INSERT INTO {log} (old_row, new_row) VALUES (was, became);{ring}
    END IF;
    RETURN NULL;
END
"""

_DECLARED_ONLY = """
    DECLARE
        hidden text[] := ARRAY(SELECT jsonb_object_keys(coalesce(became, was) - {columns}));
    BEGIN
        was := was - hidden;
        became := became - hidden;
    END;"""

# NOTIFY makes commits queue up, so it is sent only while a listener sleeps on this lock.
_RING = """
        IF NOT pg_try_advisory_xact_lock_shared({bell}) THEN
            PERFORM pg_notify('{channel}', '{name}');
        END IF;"""

# A json column can hold what jsonb cannot, such as \u0000. Such a row is logged with that column as text.
_AS_JSON = """
DECLARE
    result jsonb;
BEGIN
    RETURN to_jsonb(given);
EXCEPTION WHEN data_exception THEN
    EXECUTE 'SELECT ' || (
        SELECT string_agg(format('jsonb_build_object(%L, ($1).%I%s)', attname, attname,
            CASE WHEN typcategory IN ('U', 'A', 'C') AND typname <> 'jsonb' THEN '::text' END), ' || ')
        FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid
        WHERE attrelid = (SELECT typrelid FROM pg_type WHERE oid = pg_typeof(given))
            AND attnum > 0 AND NOT attisdropped
    ) INTO result USING given;
    RETURN result;
END
"""

# It runs as whoever truncates, since the owner of the other function may read nothing. Where it may not
# log the rows, readers still see the table's new file, and count what is missing.
_ON_TRUNCATE = """
DECLARE
    part regclass;
BEGIN
    IF NOT has_schema_privilege('{schema}', 'USAGE') THEN
        RETURN NULL;
    END IF;
    FOR part IN
        SELECT c.oid FROM pg_class c
        WHERE c.oid IN (SELECT TG_RELID UNION SELECT relid FROM pg_partition_tree(TG_RELID) WHERE
                EXISTS (SELECT FROM pg_trigger WHERE tgrelid = TG_RELID AND tgname = '{on_write}'
                    AND tgparentid = 0)
                AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = relid AND tgname = TG_NAME))
            AND EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgname = '{on_write}')
            AND c.relkind = 'r' AND has_table_privilege(c.oid, 'SELECT') AND NOT row_security_active(c.oid)
            AND has_column_privilege('{log}', 'old_row', 'INSERT')
    LOOP
        EXECUTE format($rows$INSERT INTO {log} (old_row)
            SELECT %s FROM (SELECT {log}_json(t.*) AS was FROM ONLY %s t OFFSET 0) found$rows$,
            {was}, part);{ring}
    END LOOP;
    RETURN NULL;
END
"""


class Names(NamedTuple):
    log: str
    on_write: str
    on_truncate: str

    @classmethod
    def of(cls, name: str) -> "Names":
        return cls(f"{SCHEMA}.capture_{name}", f"wakegate_{name}", f"wakegate_{name}_truncate")


def installed(snapshot: Snapshot) -> list[str]:
    found = snapshot.rows(f"""SELECT substring(proname FROM '^capture_(.*)_write$') FROM pg_proc
        WHERE pronamespace = to_regnamespace('{SCHEMA}') AND proname ~ '^capture_.*_[0-9a-f]{{6}}_write$'""")
    return [row[0] for row in found]


def removal(name: str) -> list[str]:
    log = Names.of(name).log
    functions = ", ".join(f"{log}_{each}" for each in ("write", "truncate", "json"))
    return [f"DROP FUNCTION IF EXISTS {functions} CASCADE", f"DROP TABLE IF EXISTS {log}"]


def installation(snapshot: Snapshot, entity: Entity) -> list[str]:
    """Only what is missing or out of date: a trigger that is made anew makes every watch start over."""
    names = Names.of(slug(entity.name))
    [(has_schema, has_log, reader, owner, is_granted)] = snapshot.rows(f"""
        SELECT to_regnamespace('{SCHEMA}') IS NOT NULL, log.oid IS NOT NULL, current_user::text,
            pg_get_userbyid(c.relowner)::text, has_column_privilege(c.relowner, log.oid, 'old_row', 'INSERT')
        FROM pg_class c LEFT JOIN pg_class log ON log.relnamespace = to_regnamespace('{SCHEMA}')
            AND log.relname = '{names.log.partition(".")[2]}'
        WHERE c.oid = {literal(entity.sql)}::regclass""")
    statements = [] if has_schema else [f"CREATE SCHEMA IF NOT EXISTS {SCHEMA}"]
    if not has_log:
        statements += [
            _LOG.format(log=names.log),
            f"CREATE INDEX ON {names.log} (txid)",
            f"INSERT INTO {names.log} DEFAULT VALUES",
        ]
    statements += _functions(snapshot, entity, names)
    if statements or not is_granted:
        statements += [
            f"GRANT USAGE ON SCHEMA {SCHEMA} TO {OWNER}, {quoted(reader)}, {quoted(owner)}",
            f"GRANT INSERT (old_row, new_row) ON {names.log} TO {OWNER}",
            f"GRANT SELECT, DELETE ON {names.log} TO {quoted(reader)}",
            # The table's owner needs these to truncate it and to give it new partitions.
            f"GRANT INSERT (old_row) ON {names.log} TO {quoted(owner)}",
            f"GRANT EXECUTE ON FUNCTION {names.log}_write TO {quoted(owner)}",
        ]
    return statements + _triggers(snapshot, entity, names)


def _functions(snapshot: Snapshot, entity: Entity, names: Names) -> list[str]:
    name, log = slug(entity.name), names.log
    declared = [column.name for column in logged_columns(entity)] if entity.settings.columns else None
    columns = f"ARRAY[{', '.join(map(literal, declared or ()))}]"
    was = f"was - ARRAY(SELECT jsonb_object_keys(was - {columns}))" if declared else "was"
    parts = {
        **names._asdict(),
        "schema": SCHEMA,
        "declared_only": _DECLARED_ONLY.format(columns=columns) if declared else "",
        "ring": _RING.format(bell=bell(name), channel=CHANNEL, name=name) if entity.settings.notify else "",
        "was": literal(was),
    }
    bodies = [template.format(**parts) for template in (_AS_JSON, _ON_TRUNCATE, _ON_WRITE)]
    seal = json.dumps([_hash(bodies[2]), declared])
    found = snapshot.rows(f"""SELECT prosrc, obj_description(oid, 'pg_proc') FROM pg_proc
        WHERE pronamespace = to_regnamespace('{SCHEMA}') AND proname ^@ 'capture_{name}_' ORDER BY proname""")
    if [row[0] for row in found] == bodies and found[2][1] == seal:
        return []
    heads = (
        "json(given anyelement) RETURNS jsonb LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp",
        f"truncate() RETURNS trigger LANGUAGE plpgsql\n{_PINNED}",
        f"write() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER\n{_PINNED}",
    )
    return [
        f"""DO $$ BEGIN
    IF to_regrole('{OWNER}') IS NULL THEN CREATE ROLE {OWNER} NOLOGIN; END IF;
    IF NOT pg_has_role('{OWNER}', 'USAGE') THEN GRANT {OWNER} TO CURRENT_USER; END IF;
END $$""",
        *(
            f"CREATE OR REPLACE FUNCTION {log}_{head}\nAS $wakegate${body}$wakegate$"
            for head, body in zip(heads, bodies, strict=True)
        ),
        f"COMMENT ON FUNCTION {log}_write IS {literal(seal)}",
        f"REVOKE ALL ON FUNCTION {log}_write FROM PUBLIC",
        f"GRANT CREATE ON SCHEMA {SCHEMA} TO {OWNER}",
        f"ALTER FUNCTION {log}_write OWNER TO {OWNER}",
        f"REVOKE CREATE ON SCHEMA {SCHEMA} FROM {OWNER}",
    ]


def _hash(body: str) -> str:
    return md5(body.encode(), usedforsecurity=False).hexdigest()


def _was_edited(snapshot: Snapshot, names: Names) -> bool:
    return bool(
        snapshot.rows(f"""SELECT 1 FROM pg_proc WHERE pronamespace = to_regnamespace('{SCHEMA}')
            AND '{SCHEMA}.' || proname = '{names.log}_write'
            AND strpos(coalesce(obj_description(oid, 'pg_proc'), ''), md5(prosrc)) = 0""")
    )


def _triggers(snapshot: Snapshot, entity: Entity, names: Names) -> list[str]:
    tree = snapshot.rows(f"""WITH {TREE.format(table=literal(entity.sql))}
        SELECT format('%I.%I', nspname, relname), relkind, relispartition AND joined IS NOT NULL
        FROM tree JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace
        ORDER BY joined IS NOT NULL, 1""")
    found = snapshot.rows(f"""SELECT format('%I.%I', nspname, relname), tgname, tgenabled, tgparentid <> 0
        FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid JOIN pg_namespace n ON n.oid = relnamespace
        WHERE tgname IN ('{names.on_write}', '{names.on_truncate}')""")
    statements = _strays(found, {row[0] for row in tree})
    enabled = {(table, trigger): state for table, trigger, state, _ in found}
    if enabled.get((tree[0][0], names.on_write)) and _was_edited(snapshot, names):
        # Writes may have gone unlogged, and a trigger that has been off tells the readers so.
        statements.append(f"ALTER TABLE {tree[0][0]} DISABLE TRIGGER {names.on_write}")
        enabled = {place: "D" if place[1] == names.on_write else state for place, state in enabled.items()}
    for table, kind, is_partition in tree:
        if kind == "f":
            raise Invalid(f'entity "{entity.name}": no trigger sees writes to the foreign table {table}')
        for trigger, when, each in (
            (names.on_write, "AFTER INSERT OR UPDATE OR DELETE", f"ROW EXECUTE FUNCTION {names.log}_write()"),
            (names.on_truncate, "BEFORE TRUNCATE", f"STATEMENT EXECUTE FUNCTION {names.log}_truncate()"),
        ):
            state = enabled.get((table, trigger))
            if state is None and not (is_partition and trigger == names.on_write):
                statements.append(f"CREATE TRIGGER {trigger} {when} ON {table}\nFOR EACH {each}")
            if state != "A":
                # ALWAYS: also where session_replication_role is replica, as in logical replication.
                statements.append(f"ALTER TABLE {table} ENABLE ALWAYS TRIGGER {trigger}")
    return statements


def _strays(triggers: Collection[tuple[str, str, str, bool]], tables: Collection[str]) -> list[str]:
    """Drop the triggers on a table that the entity no longer names, or on a partition that left it."""
    stray = (each for each in triggers if each[0] not in tables and not each[3])
    return [f"DROP TRIGGER {trigger} ON {table}" for table, trigger, _, _ in stray]
