"""PostgreSQL, primary or read replica, direct or behind PgBouncer."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any
from uuid import UUID

import psycopg
import sqlalchemy as sa

from wakegate.changes.entity import MAX_TEXT, Column, nested
from wakegate.changes.source import QueryError, Reason
from wakegate.model.errors import Invalid, did_you_mean
from wakegate.sources.sql.dialect import (
    ALIAS,
    ANSWER_SECONDS,
    LOCK_SECONDS,
    QUERY_SECONDS,
    ReadTransaction,
    Rows,
    Table,
)
from wakegate.sources.sql.server import Server
from wakegate.sources.sql.vocabulary import (
    FUNCTIONS,
    KEYWORDS,
    OPERATORS,
    SERVER_FUNCTIONS,
    SERVER_KEYWORDS,
    UNITS,
    SqlServer,
    Vocabulary,
    plain_string,
    word_set,
)
from wakegate.store.database import connect_options

# A row's text, and so its hash, must not depend on the server's or the user's settings.
_BEGIN = f"""BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY;
SET LOCAL TimeZone = 'UTC'; SET LOCAL DateStyle = 'ISO, YMD'; SET LOCAL IntervalStyle = 'iso_8601';
SET LOCAL extra_float_digits = 1; SET LOCAL bytea_output = 'hex'; SET LOCAL lc_monetary = 'C';
SET LOCAL standard_conforming_strings = on; SET LOCAL row_security = on; SET LOCAL jit = off;
SET LOCAL work_mem = '32MB'; SET LOCAL idle_in_transaction_session_timeout = '10min';
SET LOCAL max_parallel_workers_per_gather = 0;
SET LOCAL lock_timeout = '{LOCK_SECONDS}s'; SET LOCAL statement_timeout = '{QUERY_SECONDS}s';"""

# After a failover or a restore, other writes get the places and transaction ids of those that were lost.
_STARTED = """(SELECT CASE WHEN pg_is_in_recovery() THEN 0
    ELSE extract(epoch FROM pg_postmaster_start_time()) * 1e6 END::int8)"""

_STREAMED_AT_ONCE = 50 if psycopg.capabilities.has_stream_chunked() else 1

_REWRITTEN = """
SELECT 1 FROM pg_class WHERE relfilenode NOT IN (0, pg_relation_filenode(oid))
    AND oid = ANY(ARRAY(SELECT relation FROM pg_locks WHERE pid = pg_backend_pid()))
"""

# pg_blocking_pids() would miss a standby's recovery. CREATE INDEX CONCURRENTLY waits on a virtualxid.
_WAITED_ON = """
WITH locks AS MATERIALIZED (SELECT * FROM pg_locks WHERE pid IN ({}) OR NOT granted)
SELECT DISTINCT ours.pid FROM locks ours JOIN locks theirs ON ours.granted AND NOT theirs.granted
    AND (theirs.virtualxid = ours.virtualxid OR theirs.mode = 'AccessExclusiveLock'
        AND (theirs.locktype, theirs.database, theirs.relation) = ('relation', ours.database, ours.relation))
"""

_NAMES = """
SELECT n.nspname, c.relname, pg_table_is_visible(c.oid)
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'
"""

# It runs in every scan, and subqueries are planned several times faster than joins.
_DESCRIBE = """
SELECT c.relkind, has_table_privilege(c.oid, 'SELECT'),
    c.relhassubclass AND EXISTS (SELECT FROM pg_foreign_table),
    (SELECT conkey FROM pg_constraint WHERE conrelid = c.oid AND contype = 'p'),
    ARRAY(SELECT ARRAY[attnum::text, attname::text, format_type(atttypid, atttypmod),
                       (SELECT typcategory::text FROM pg_type WHERE oid = atttypid),
                       has_column_privilege(c.oid, attnum, 'SELECT')::text]
          FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)
FROM pg_class c WHERE c.oid = to_regclass({})
"""

# A session reports its counts up to ten seconds late, and before version 15 not at all while it is idle.
# A standby counts nothing that it replays.
_WRITE_HINT = """
WITH RECURSIVE tree (oid) AS (
    SELECT to_regclass({})::oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid)
SELECT sum(pg_stat_get_tuples_inserted(oid) + pg_stat_get_tuples_updated(oid)),
    sum(pg_stat_get_tuples_deleted(oid)), sum(relfilenode::int8 + relnatts), pg_last_wal_replay_lsn()::text
FROM tree JOIN pg_class USING (oid)
HAVING current_setting('track_counts')::bool AND current_setting('server_version_num')::int >= 150000
    AND sum(greatest(relpages * 8192::int8, pg_stat_get_live_tuples(oid) * 100)) >= {}
"""

# In a policy's tree, any other node or function may read another table, the clock or a setting.
_POLICIES = r"""
SELECT row_security_active({table}), string_agg(polpermissive || tree, '' ORDER BY oid), coalesce(bool_and(
        tree !~ '\{{(?!(OPEXPR|BOOLEXPR|VAR|CONST|FUNCEXPR|COERCEVIAIO|RELABELTYPE|NULLTEST|NULLIFEXPR) )'
        AND tree !~ ':resulttype (?!(20|23|25|1043|2950) )'
        AND pg_get_expr(polqual, polrelid) !~ 'current_setting\((?!''wakegate\.user_id''::text[,)])'
        AND NOT EXISTS (SELECT FROM regexp_matches(tree, 'funcid (\d+)', 'g') found
            JOIN pg_proc p ON p.oid = found[1]::oid WHERE pronamespace <> 'pg_catalog'::regnamespace
                OR provolatile <> 'i' AND proname <> 'current_setting')), true)
FROM pg_policy, LATERAL (SELECT polqual::text AS tree) t
WHERE polrelid = {table}::regclass AND polcmd IN ('r', '*')
    AND EXISTS (SELECT FROM unnest(polroles) r WHERE r = 0 OR pg_has_role(nullif(r, 0), 'USAGE'))
"""


class _Connection(psycopg.Connection[Any]):
    """Keepalives do not notice a server that is suspended, or a proxy that passes nothing on."""

    patience: float | None = ANSWER_SECONDS
    is_direct = False
    """Whether it is known to lead to one server process for good, with no pooler between."""

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        if timeout is not None or self.patience is None:
            return super().wait(gen, interval, timeout)
        try:
            return super().wait(gen, interval, self.patience)
        except psycopg.errors._WaitTimeout:
            self.pgconn.finish()
            raise psycopg.OperationalError(f"the source gave no answer for {self.patience:.0f} s") from None


_TYPES = word_set("""TEXT VARCHAR CHAR CHARACTER VARYING CITEXT SMALLINT INT INTEGER BIGINT INT2 INT4
    INT8 NUMERIC DECIMAL REAL FLOAT FLOAT4 FLOAT8 DOUBLE PRECISION BOOL BOOLEAN DATE TIME TIMETZ TIMESTAMP
    TIMESTAMPTZ WITH WITHOUT ZONE INTERVAL UUID JSON JSONB BYTEA INET CIDR""")


def _string(written: str, text: str) -> str:
    quoted = plain_string(written, text)
    # The same under any standard_conforming_strings.
    return "E" + quoted.replace("\\", "\\\\") if "\\" in quoted else quoted


_VOCABULARY = Vocabulary(
    title="PostgreSQL",
    quote='"',
    keywords=word_set(KEYWORDS + SERVER_KEYWORDS + "ILIKE SIMILAR TO SYMMETRIC ISNULL NOTNULL ARRAY"),
    operators=word_set(OPERATORS + "[ ] :: || ^ ~* !~ !~* #> #>> @> <@ && ? ?| ?& @@ =>"),
    functions=word_set(
        FUNCTIONS
        + SERVER_FUNCTIONS
        + """BTRIM INITCAP STRPOS SPLIT_PART STARTS_WITH TRANSLATE REGEXP_LIKE REGEXP_REPLACE TRUNC DATE
        DATE_TRUNC DATE_PART TO_CHAR TO_DATE TO_TIMESTAMP MAKE_DATE MAKE_INTERVAL TIMEZONE ISFINITE
        CARDINALITY ARRAY_LENGTH ARRAY_POSITION ARRAY_TO_STRING STRING_TO_ARRAY JSON_TYPEOF JSONB_TYPEOF
        JSON_ARRAY_LENGTH JSONB_ARRAY_LENGTH JSON_EXTRACT_PATH_TEXT JSONB_EXTRACT_PATH_TEXT JSONB_EXISTS
        NUM_NULLS NUM_NONNULLS BOOL_AND BOOL_OR TO_TSVECTOR TO_TSQUERY PLAINTO_TSQUERY
        WEBSEARCH_TO_TSQUERY"""
    ),
    clocks=word_set("AGE CLOCK_TIMESTAMP STATEMENT_TIMESTAMP TRANSACTION_TIMESTAMP"),
    types=_TYPES,
    typed_literals=_TYPES,
    units=word_set(UNITS + "EPOCH DOW ISODOW DOY ISOYEAR MILLISECOND"),
    an_hour_ago="created_at < now() - interval '1 hour'",
    joined="a || b",
    sql_server=SqlServer(
        part="CAST(EXTRACT({unit} FROM {time}) AS INT)",
        seconds="CAST(FLOOR(EXTRACT(EPOCH FROM {})) AS BIGINT) + 62135078400",
        add_seconds="(({time}) + TRUNC({count}) * {size} * INTERVAL '1 second')",
        add_months="(({time}) + TRUNC({count}) * {size} * INTERVAL '1 month')",
        time="CAST({} AS TIMESTAMP)",
        has_bits=False,
    ),
    argument_names=word_set("YEARS MONTHS WEEKS DAYS HOURS MINS SECS"),
    string=_string,
    checks_sums=True,
    casts_read_clock=True,
)


class Postgres(Server):
    name = "postgres"
    vocabulary = _VOCABULARY
    logs_json = True
    row_as_json = "to_json({})::text"
    enforces_roles = True
    can_capture = True
    initial_limit = QUERY_SECONDS

    def pool(self, url: sa.URL, size: int) -> sa.Engine:
        known = [each.keyword.decode() for each in psycopg.pq.Conninfo.get_defaults()]
        for key in url.query.keys() - {*known, "prepare_threshold"}:
            hint = "; write sslmode=require" if key in ("ssl", "tls") else did_you_mean(key, known)
            raise Invalid(f"a database URL has the option {key!r} that its driver does not take{hint}")
        engine = sa.create_engine(
            url,
            connect_args=connect_options(url) | {"autocommit": True},
            pool_size=(kept := min(size, 4)),
            max_overflow=size - kept,
            pool_timeout=5,
            pool_use_lifo=True,
            pool_pre_ping=True,
        )

        @sa.event.listens_for(engine, "do_connect")
        def connect(_: Any, __: Any, args: Any, named: Any) -> _Connection:
            return _Connection.connect(*args, **named)

        # Installing triggers and listening take as long as they take. The pool's ping does not.
        @sa.event.listens_for(engine, "checkout")
        def lend(connection: _Connection, *_: Any) -> None:
            connection.patience = None

        @sa.event.listens_for(engine, "checkin")
        def take_back(connection: _Connection | None, _: Any) -> None:
            if connection:
                connection.patience = ANSWER_SECONDS

        return engine

    def identify(self, connection: Any) -> Any:
        connection.patience = QUERY_SECONDS + ANSWER_SECONDS
        if connection.is_direct:
            return connection.info.backend_pid
        # A pooler keeps us on this process until we are idle, which `begin` does not let happen.
        [(process,)] = connection.execute("BEGIN; SELECT pg_backend_pid()").set_result(-1)
        connection.is_direct = process == connection.info.backend_pid
        return process

    def waited_on(self, connection: Any, transactions: list[ReadTransaction]) -> Collection[ReadTransaction]:
        connection.patience = ANSWER_SECONDS
        try:
            found = connection.execute(
                _WAITED_ON.format(", ".join(str(each.session) for each in transactions))
            )
        except (psycopg.ProgrammingError, psycopg.NotSupportedError) as error:
            raise QueryError(self.explain(error, discreet=False), reason=self.reason(error)) from None
        processes = {process for (process,) in found}
        return [each for each in transactions if each.session in processes]

    def cancel(self, transaction: ReadTransaction) -> None:
        transaction.connection.cancel_safe(timeout=LOCK_SECONDS)

    def begin(self, connection: Any, role: str | None, table: Table | None) -> None:
        is_idle = connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
        anew = "" if is_idle else "ROLLBACK;"
        if role == "none":
            raise Invalid('db_role: PostgreSQL reads "none" as no role at all; name a real one')
        # Planning reads the setting where a policy does, so it must be a uuid from the start.
        become = (
            f"SET LOCAL ROLE {self.quote(role)}; SET LOCAL wakegate.user_id = '{UUID(int=0)}';"
            if role
            else ""
        )
        try:
            # To a snapshot that is older than a TRUNCATE or a rewrite the table looks empty. LOCK comes
            # before the snapshot is taken; where it is not allowed, such a snapshot is taken again.
            if table is None or table.is_lockable:
                lock = f"LOCK {self.table(table)} IN ACCESS SHARE MODE;" if table else ""
                connection.execute(f"{anew} {_BEGIN} {become} {lock} SAVEPOINT start")
                return
            start = f"{_BEGIN} {become} SELECT FROM {self.table(table)} LIMIT 0; SAVEPOINT start"
            connection.execute(f"{anew} {start}")
            while connection.execute(_REWRITTEN).fetchone():
                connection.execute(f"ROLLBACK; {start}")
        except psycopg.Error as error:
            if role and f'role "{role}"' in str(error):
                raise Invalid(
                    f"db_role: {self.explain(error, discreet=False)}; "
                    "create the role and grant it to the user that wakegate connects as"
                ) from None
            raise

    def limit(self, connection: Any, seconds: float) -> float | None:
        connection.execute(f"SET LOCAL statement_timeout = {int(seconds * 1000)}")
        connection.patience = seconds + ANSWER_SECONDS
        return seconds

    def recover(self, connection: Any, error: Exception) -> bool:
        if connection.closed:
            return False
        connection.execute("ROLLBACK TO start")
        return not isinstance(error, psycopg.errors.LockNotAvailable | psycopg.errors.SerializationFailure)

    def outside_role(self, rows: Rows, table: Table, role: str, sql: str) -> tuple[Any, ...] | None:
        name = self.literal(self.table(table))
        [(*policies, are_plain)] = rows(_POLICIES.format(table=name))
        if not (are_plain and table.has_row_versions):
            return None
        # After an error the snapshot goes back to its savepoint, and so to the role.
        sees_all = f"has_table_privilege({name}, 'SELECT') AND NOT row_security_active({name})"
        rows("SELECT set_config('role', 'none', true)")
        found = rows(sql) if rows(f"SELECT 1 WHERE {sees_all}") else []
        rows(f"SELECT set_config('role', {self.literal(role)}, true)")
        return (*found[0], *policies) if found else None

    def write_hint(self, connection: Any, table: Table, least_bytes: int) -> object:
        if not table.has_row_versions:
            return None
        connection.patience = ANSWER_SECONDS
        return connection.execute(_WRITE_HINT.format(self.literal(self.table(table)), least_bytes)).fetchone()

    def space_for(self, rows: Rows, sql: str) -> float:
        # Only a superuser may set temp_file_limit.
        [([explained],)] = rows(f"EXPLAIN (FORMAT JSON, VERBOSE) {sql}")
        return _space(explained["Plan"])

    def act_for(self, connection: Any, user_id: str) -> None:
        connection.execute(f"SET LOCAL wakegate.user_id = {self.literal(user_id)}")

    def stream(self, connection: Any, sql: str) -> Iterator[Any]:
        yield from connection.cursor().stream(sql, size=_STREAMED_AT_ONCE)

    def explain(self, error: Exception, *, discreet: bool) -> str:
        # A filter can be run on rows that a view hides, and such errors quote the value at fault.
        state = getattr(error, "sqlstate", None)
        if discreet and state and state[:2] not in ("08", "40", "42", "53", "55", "57"):
            return f"{type(error).__name__} (SQLSTATE {state})"
        return super().explain(error, discreet=discreet)

    def reason(self, error: Exception) -> Reason:
        # Insufficient privilege, and a read-only transaction.
        return "denied" if getattr(error, "sqlstate", None) in ("42501", "25006") else None

    def names(self, rows: Rows) -> list[tuple[str, str, bool]]:
        return rows(_NAMES)

    def describe(self, rows: Rows, schema: str, name: str) -> Table | None:
        found = rows(_DESCRIBE.format(self.literal(f"{self.quote(schema)}.{self.quote(name)}")))
        if not found:
            return None
        kind, may_select, may_be_foreign, key, columns = found[0]
        names = {int(each[0]): each[1] for each in columns}
        return Table(
            schema,
            name,
            tuple(_column(*each[1:4]) for each in columns if each[4] == "true"),
            tuple(names[number] for number in key or ()),
            is_view=kind not in "rp",
            has_row_versions=kind in "rp" and may_select and not may_be_foreign,
            is_lockable=kind in "rp" and may_select,
        )

    def key(self, columns: Sequence[Column]) -> str:
        listed = ", ".join(map(self.column, columns))
        if len(columns) > 1:
            return f"jsonb_build_array({listed})::text"
        text = listed if columns[0].kind == "integer" else f"to_jsonb({listed})"
        return f"""coalesce({text}::text, 'null') COLLATE "C\""""

    def hash(self, columns: Sequence[Column]) -> str:
        return f"""hashtextextended(ROW({", ".join(map(self.column, columns))})::text COLLATE "C", 0)"""

    def spread(self, key: str) -> str:
        return f'hashtext({key} COLLATE "C")'

    def row_version(self, table: Table, columns: Sequence[Column]) -> str:
        if not table.has_row_versions:
            return self.hash(columns)
        written = f"hash_array_extended(ARRAY[{ALIAS}.xmin], {ALIAS}.tableoid::int8 + {_STARTED})"
        return f"hashtidextended({ALIAS}.ctid, {written})"

    def written_by(self, horizon: int, others: Sequence[int], own: int) -> str:
        # A row written under a savepoint bears an id that no snapshot lists, later than its transaction's.
        listed = ",".join(map(str, (horizon, *others)))
        oldest = f"""SELECT max(age(xid(id))) FROM unnest('{{{listed}}}'::xid8[]) id
            WHERE id >= '{horizon}' OR pg_visible_in_snapshot(id, pg_current_snapshot())"""
        return f"(age({ALIAS}.xmin) BETWEEN 0 AND ({oldest}) AND {ALIAS}.xmin <> '{own % 2**32}')"

    def is_filled(self, rows: Rows, table: Table, column: Column) -> str:
        # A partitioned table keeps no rows, so only its partitions know the value.
        parent, name = f"{self.literal(self.table(table))}::regclass", self.literal(column.name)
        [(given, added_by)] = rows(f"""SELECT min(array_to_string(attmissingval, '')),
                string_agg(xmin::text, ',') FILTER (WHERE atthasdef OR attidentity <> '')
            FROM pg_attribute WHERE attname = {name}
                AND attrelid IN (SELECT {parent} UNION SELECT relid FROM pg_partition_tree({parent}))""")
        value = self.column(column)
        if given is not None:
            return f"({value} IS NULL OR concat({value}) <> {self.literal(given)})"
        if added_by and table.has_row_versions:
            # A default such as random() gave each row a value of its own, in that transaction.
            return f"({value} IS NOT NULL AND {ALIAS}.xmin <> ALL ('{{{added_by}}}'::xid[]))"
        return f"{value} IS NOT NULL"

    def members(self, row_hash: str, key: str) -> str:
        return f"string_agg(to_hex({row_hash}) || ' ' || {key}, chr(10))"

    def value(self, sql: str, column: Column) -> str:
        if column.kind == "integer" or column.holds_times:
            return f"to_json({sql})::text"
        start = f"to_json(left({sql}::text, {MAX_TEXT + 1}))"
        return f"(CASE WHEN length({sql}::text) > {MAX_TEXT} THEN {start} ELSE to_json({sql}) END)::text"

    def decode(self, value: Any, column: Column) -> Any:
        return None if value is None else nested(value)

    def lookup(self, table: Table, column: Column, pairs: Sequence[tuple[int, str]]) -> str:
        listed = ", ".join(f"({number}, {literal})" for number, literal in pairs)
        typed = f"(0, (SELECT {self.column(column)} FROM {self.table(table)} {ALIAS} LIMIT 0))"
        return f"SELECT DISTINCT n, v FROM (VALUES {typed}, {listed}) listed (n, v)"


def _space(node: dict[str, Any], most_rows: float = math.inf) -> float:
    """The largest step of a plan that keeps its rows."""
    kind, below = node["Node Type"], node.get("Plans", [])
    kept = []
    if kind in ("Sort", "Hash", "Materialize") or node.get("Strategy") == "Hashed":
        kept = [node]
    elif kind == "Aggregate" and "(DISTINCT " in " ".join(node.get("Output", ())) + node.get("Filter", ""):
        kept = [each for each in below if each["Parent Relationship"] == "Outer"]
    own = sum(min(each["Plan Rows"], most_rows) * (each["Plan Width"] + 16) for each in kept)
    # A sort keeps only as many rows as the limit above it reads, which an offset shows in its cost.
    is_top = kind == "Limit" and node["Startup Cost"] <= below[-1]["Startup Cost"] * 1.001
    wanted = node["Plan Rows"] if is_top else most_rows if kind in ("Gather Merge", "Result") else math.inf
    return max([float(own), *(_space(each, wanted) for each in below)])


def _column(name: str, type_name: str, category: str) -> Column:
    if type_name in ("smallint", "integer", "bigint"):
        return Column(name, type_name, "integer")
    if category in "SE" or type_name == "uuid":
        return Column(name, type_name, "text")
    is_time = category == "D" and not type_name.startswith(("time ", "time("))
    return Column(name, type_name, holds_times=is_time)
