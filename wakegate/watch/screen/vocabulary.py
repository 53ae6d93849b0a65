"""Every word and sign that a filter may use, in each dialect. What is not listed is refused."""

from collections.abc import Mapping
from dataclasses import dataclass


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


@dataclass(frozen=True, slots=True)
class Vocabulary:
    title: str
    quote: str
    keywords: frozenset[str]
    operators: frozenset[str]
    functions: frozenset[str]
    """They depend on their arguments alone, once the session's zone and formats are pinned."""
    clocks: frozenset[str]
    """Functions that read the time."""
    types: frozenset[str]
    typed_literals: frozenset[str]
    """Types that may stand before a string. Elsewhere that spelling is a column and its alias."""
    units: frozenset[str]
    an_hour_ago: str
    joined: str

    def quoted(self, name: str) -> str:
        return self.quote + name.replace(self.quote, self.quote * 2) + self.quote

    def mend_for(self, function: str) -> str:
        """What to write in place of one of SQL Server's functions, or of another dialect's."""
        if function in ("DATEADD", "DATEDIFF", "DATE_SUB", "DATE_ADD", "DATETIME", "GETUTCDATE"):
            return f"compare with a time, as in {self.an_hour_ago}"
        return _MENDS.get(function, "")


_MENDS = {
    "LEN": "write LENGTH(RTRIM(x))",
    "CHARINDEX": "use LIKE",
    "CONVERT": "write CAST(x AS type)",
    "TRY_CAST": "write CAST(x AS type)",
    "IIF": "write CASE WHEN ... THEN ... ELSE ... END",
    **dict.fromkeys(("DATEPART", "YEAR", "MONTH", "DAY"), "compare with the period's first and last dates"),
}

CLOCK_WORDS = _set("CURRENT_TIMESTAMP CURRENT_DATE CURRENT_TIME LOCALTIMESTAMP LOCALTIME")
CLOCK_SYNONYMS = _set("GETDATE SYSDATETIME SYSDATETIMEOFFSET NOW")
"""Written with `()`, they all mean CURRENT_TIMESTAMP."""
AGGREGATES = _set("COUNT SUM AVG MIN MAX BOOL_AND BOOL_OR")
TAKES_A_UNIT = _set("EXTRACT TIMESTAMPDIFF TIMESTAMPADD")

_KEYWORDS = """AND OR NOT IS NULL TRUE FALSE IN BETWEEN LIKE ESCAPE CASE WHEN THEN ELSE END AS EXISTS
    SELECT DISTINCT FROM WHERE JOIN INNER LEFT RIGHT OUTER CROSS ON GROUP ORDER BY HAVING ASC DESC LIMIT
    OFFSET COLLATE CURRENT_TIMESTAMP CURRENT_DATE CURRENT_TIME """
_OPERATORS = "( ) , = <> != < <= > >= + - * / % & | << >> ~ -> ->> "
_FUNCTIONS = """CAST COALESCE NULLIF LOWER UPPER LENGTH TRIM LTRIM RTRIM SUBSTR SUBSTRING REPLACE ABS ROUND
    CEIL CEILING FLOOR SIGN MOD POWER SQRT LN EXP COUNT SUM AVG MIN MAX """
_SERVER_KEYWORDS = "ANY SOME ALL INTERVAL FOR BOTH LEADING TRAILING LOCALTIME LOCALTIMESTAMP "
_SERVER_FUNCTIONS = """GREATEST LEAST CONCAT CONCAT_WS LEFT RIGHT POSITION CHAR_LENGTH CHARACTER_LENGTH
    OCTET_LENGTH REVERSE MD5 ASCII EXTRACT """
_UNITS = "MICROSECOND SECOND MINUTE HOUR DAY WEEK MONTH QUARTER YEAR "
_POSTGRES_TYPES = _set("""TEXT VARCHAR CHAR CHARACTER VARYING CITEXT SMALLINT INT INTEGER BIGINT INT2 INT4
    INT8 NUMERIC DECIMAL REAL FLOAT FLOAT4 FLOAT8 DOUBLE PRECISION BOOL BOOLEAN DATE TIME TIMETZ TIMESTAMP
    TIMESTAMPTZ WITH WITHOUT ZONE INTERVAL UUID JSON JSONB BYTEA INET CIDR""")

VOCABULARIES: Mapping[str, Vocabulary] = {
    "postgres": Vocabulary(
        title="PostgreSQL",
        quote='"',
        keywords=_set(_KEYWORDS + _SERVER_KEYWORDS + "ILIKE SIMILAR TO SYMMETRIC ISNULL NOTNULL ARRAY"),
        operators=_set(_OPERATORS + "[ ] :: || ^ ~* !~ !~* #> #>> @> <@ && ? ?| ?& @@"),
        functions=_set(
            _FUNCTIONS
            + _SERVER_FUNCTIONS
            + """BTRIM INITCAP STRPOS SPLIT_PART STARTS_WITH TRANSLATE REGEXP_LIKE REGEXP_REPLACE TRUNC DATE
            DATE_TRUNC DATE_PART TO_CHAR TO_DATE TO_TIMESTAMP MAKE_DATE MAKE_INTERVAL TIMEZONE ISFINITE
            CARDINALITY ARRAY_LENGTH ARRAY_POSITION ARRAY_TO_STRING STRING_TO_ARRAY JSON_TYPEOF JSONB_TYPEOF
            JSON_ARRAY_LENGTH JSONB_ARRAY_LENGTH JSON_EXTRACT_PATH_TEXT JSONB_EXTRACT_PATH_TEXT JSONB_EXISTS
            NUM_NULLS NUM_NONNULLS BOOL_AND BOOL_OR TO_TSVECTOR TO_TSQUERY PLAINTO_TSQUERY
            WEBSEARCH_TO_TSQUERY"""
        ),
        clocks=_set("AGE CLOCK_TIMESTAMP STATEMENT_TIMESTAMP TRANSACTION_TIMESTAMP"),
        types=_POSTGRES_TYPES,
        typed_literals=_POSTGRES_TYPES,
        units=_set(_UNITS + "EPOCH DOW ISODOW DOY ISOYEAR MILLISECOND"),
        an_hour_ago="created_at < now() - interval '1 hour'",
        joined="a || b",
    ),
    "sqlite": Vocabulary(
        title="SQLite",
        quote='"',
        keywords=_set(_KEYWORDS + "GLOB ISNULL NOTNULL"),
        operators=_set(_OPERATORS + "== ||"),
        functions=_set(
            _FUNCTIONS
            + """IFNULL IIF INSTR TYPEOF UNICODE HEX DATE TIME DATETIME JULIANDAY UNIXEPOCH STRFTIME
            JSON_EXTRACT JSON_TYPE JSON_VALID JSON_ARRAY_LENGTH"""
        ),
        clocks=frozenset(),
        # No DATE: SQLite takes any unknown type for a number, so the cast would give the year.
        types=_set("TEXT VARCHAR NVARCHAR CHAR INT INTEGER BIGINT REAL FLOAT DOUBLE NUMERIC DECIMAL BLOB"),
        typed_literals=frozenset(),
        units=frozenset(),
        an_hour_ago="datetime(created_at) < datetime('now', '-1 hour')",
        joined="a || b",
    ),
    "mysql": Vocabulary(
        title="MySQL",
        quote="`",
        keywords=_set(_KEYWORDS + _SERVER_KEYWORDS + "REGEXP RLIKE DIV MOD BINARY"),
        operators=_set(_OPERATORS + "<=> ^"),
        functions=_set(
            _FUNCTIONS
            + _SERVER_FUNCTIONS
            + """IF IFNULL ISNULL INSTR LOCATE SUBSTRING_INDEX FIND_IN_SET FIELD TRUNCATE HEX DATE TIME YEAR
            QUARTER MONTH WEEK DAY DAYOFMONTH DAYOFWEEK DAYOFYEAR WEEKDAY HOUR MINUTE SECOND LAST_DAY DATE_ADD
            DATE_SUB DATEDIFF DATE_FORMAT STR_TO_DATE TIMESTAMPDIFF TIMESTAMPADD FROM_UNIXTIME CONVERT_TZ
            JSON_EXTRACT JSON_UNQUOTE JSON_VALUE JSON_CONTAINS JSON_LENGTH JSON_TYPE JSON_VALID"""
        ),
        clocks=_set("NOW CURDATE CURTIME SYSDATE UTC_DATE UTC_TIME UTC_TIMESTAMP UNIX_TIMESTAMP"),
        types=_set("CHAR BINARY SIGNED UNSIGNED INT INTEGER DECIMAL DOUBLE FLOAT DATE TIME DATETIME"),
        typed_literals=_set("DATE TIME TIMESTAMP"),
        units=_set(_UNITS),
        an_hour_ago="created_at < NOW() - INTERVAL 1 HOUR",
        joined="CONCAT(a, b)",
    ),
}
