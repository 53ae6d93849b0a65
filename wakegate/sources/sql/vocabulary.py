"""Every word and sign that a filter may use. Each dialect adds its own; what is not listed is refused."""

from collections.abc import Callable
from dataclasses import dataclass


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


def plain_string(written: str, text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


@dataclass(frozen=True, slots=True)
class SqlServer:
    """Format strings from which SQL Server's functions are built."""

    part: str
    """Of `time`, by its `unit` or its strftime `code`, as an integer."""
    seconds: str
    """Whole seconds since the first Sunday of year 1."""
    add_seconds: str
    add_months: str = ""
    """These two add the whole part of `count`, times `size`, to `time`."""
    time: str = "{}"
    """From a literal."""
    comparable: str = ""
    """Where times are stored in several forms: any of them, in the form of CURRENT_TIMESTAMP."""
    length: str = "LENGTH"
    divided: str = "/"
    has_bits: bool = True
    """Its booleans are 0 and 1."""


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
    sql_server: SqlServer
    string: Callable[[str, str], str] = plain_string
    """A string literal, from what stood between its quotes and the text that this means."""
    checks_sums: bool = False
    """It refuses + and - on text and times, which others turn into numbers."""
    casts_read_clock: bool = False
    """Text that is cast to a time may mean now."""
    times_default_to_now: frozenset[str] = frozenset()
    """Functions whose time may be left out."""
    has_unary_isnull: bool = False
    argument_names: frozenset[str] = frozenset()
    """Those that may stand before `=>`."""

    def quoted(self, name: str) -> str:
        return self.quote + name.replace(self.quote, self.quote * 2) + self.quote

    def mend_for(self, function: str) -> str:
        """What to write in place of one of SQL Server's functions, or of another dialect's."""
        if function in ("DATEADD", "DATEDIFF", "DATE_SUB", "DATE_ADD", "DATETIME"):
            return f"compare with a time, as in {self.an_hour_ago}"
        return _MENDS.get(function, "")


_MENDS = {
    "CHARINDEX": "use LIKE",
    "CONVERT": "write CAST(x AS type)",
    "TRY_CAST": "write CAST(x AS type)",
}

CLOCK_WORDS = word_set("CURRENT_TIMESTAMP CURRENT_DATE CURRENT_TIME LOCALTIMESTAMP LOCALTIME")
CLOCK_SYNONYMS = word_set("GETDATE GETUTCDATE SYSDATETIME SYSUTCDATETIME SYSDATETIMEOFFSET NOW")
"""Written with `()`, they all mean CURRENT_TIMESTAMP."""
TAKES_A_UNIT = word_set("EXTRACT TIMESTAMPDIFF TIMESTAMPADD")

KEYWORDS = """AND OR NOT IS NULL TRUE FALSE IN BETWEEN LIKE ESCAPE CASE WHEN THEN ELSE END AS EXISTS
    SELECT DISTINCT FROM WHERE JOIN INNER LEFT RIGHT OUTER CROSS ON GROUP ORDER BY HAVING ASC DESC LIMIT
    OFFSET COLLATE CURRENT_TIMESTAMP CURRENT_DATE CURRENT_TIME """
OPERATORS = "( ) , = <> != < <= > >= + - * / % & | << >> ~ -> ->> "
FUNCTIONS = """CAST COALESCE NULLIF LOWER UPPER LENGTH TRIM LTRIM RTRIM SUBSTR SUBSTRING REPLACE ABS ROUND
    CEIL CEILING FLOOR SIGN MOD POWER SQRT LN EXP COUNT SUM AVG MIN MAX """
SERVER_KEYWORDS = "ANY SOME ALL INTERVAL FOR BOTH LEADING TRAILING LOCALTIME LOCALTIMESTAMP "
SERVER_FUNCTIONS = """GREATEST LEAST CONCAT CONCAT_WS LEFT RIGHT POSITION CHAR_LENGTH CHARACTER_LENGTH
    OCTET_LENGTH REVERSE MD5 ASCII EXTRACT """
UNITS = "MICROSECOND SECOND MINUTE HOUR DAY WEEK MONTH QUARTER YEAR "
