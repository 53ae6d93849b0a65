"""From an `extraFilter` to SQL that is safe to run. None of a filter reaches a database in any other way."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

from sqlglot import Dialect, ParseError, exp
from sqlglot.tokenizer_core import Token as RawToken

from wakegate.model.errors import Invalid
from wakegate.sources.sql.catalog import TableEntity
from wakegate.sources.sql.filter.lint import check_growth, check_pitfalls, is_stable
from wakegate.sources.sql.filter.names import Lookup, Resolver
from wakegate.sources.sql.filter.sql_server import in_own_dialect, is_translated, with_booleans
from wakegate.sources.sql.filter.tokens import (
    LEAD,
    Token,
    check_calls,
    free_names,
    own_types,
    sql_of,
    tokenize,
    tokens_of,
)

Tokens = Sequence[Token]
_DEPTH = {"(": 1, "[": 1, "CASE": 1, ")": -1, "]": -1, "END": -1}


@dataclass(frozen=True, slots=True)
class EqualityKey:
    """The filter is true exactly when `column IN (literals) AND (rest)` is. It routes rows to filters."""

    column: str
    literals: tuple[str, ...]
    """As SQL."""
    rest: str
    """Filters that differ only in these literals share it."""


def equalities_of(tokens: Tokens) -> list[EqualityKey]:
    parts = _conjuncts(tokens)
    found = []
    for index, part in enumerate(parts):
        for column, literals, is_all in _implied(part):
            others = parts[:index] + parts[index + 1 :] if is_all else parts
            rest = " AND ".join(f"({sql_of(other)})" for other in others)
            found.append(EqualityKey(column, tuple(dict.fromkeys(literals)), sys.intern(rest or "1 = 1")))
    return found


def _conjuncts(tokens: Tokens) -> list[Tokens]:
    tokens = _bare(tokens)
    parts = _split(tokens, "AND")
    if len(parts) == 1 or len(_split(tokens, "OR")) > 1:
        return [tokens]
    return [each for part in parts for each in _conjuncts(part)]


def _implied(part: Tokens) -> list[tuple[str, tuple[str, ...], bool]]:
    """Each column that the part pins to literals, and whether the part says nothing else."""
    if found := _equality(part):
        return [(*found, True)]
    branches = _split(part, "OR")
    if len(branches) == 1:
        return []
    pinned = [{equality.column: equality for equality in equalities_of(branch)} for branch in branches]
    shared = ([each[column] for each in pinned] for column in pinned[0] if all(column in p for p in pinned))
    return [
        (
            alike[0].column,
            tuple(literal for equality in alike for literal in equality.literals),
            all(equality.rest == "1 = 1" for equality in alike),
        )
        for alike in shared
    ]


def _equality(part: Tokens) -> tuple[str, tuple[str, ...]] | None:
    if len(part) == 3 and part[1].sql in ("=", "=="):
        subject, values = (part[0], part[2:]) if part[0].column else (part[2], part[:1])
    elif len(part) > 4 and (part[1].sql, part[-1].sql) == ("IN", ")"):
        subject, values = part[0], part[3:-1:2]
        if any(comma.sql != "," for comma in part[4:-1:2]):
            return None
    else:
        return None
    if subject.column and all(value.kind in ("string", "number") for value in values):
        return subject.column.name, tuple(value.sql for value in values)
    return None


def _bare(tokens: Tokens) -> Tokens:
    """Without the brackets around the whole, unless they hold a subquery."""
    while len(tokens) > 2 and tokens[0].sql == "(" and tokens[1].sql != "SELECT":
        depth = 0
        for token in tokens[:-1]:
            depth += _DEPTH.get(token.sql, 0)
            if depth == 0:
                return tokens
        tokens = tokens[1:-1]
    return tokens


def _split(tokens: Tokens, word: str) -> list[Tokens]:
    parts, start, depth, betweens = [], 0, 0, 0
    for index, (_, sql, _) in enumerate(tokens):
        depth += _DEPTH.get(sql, 0)
        if depth:
            continue
        if sql == "BETWEEN":
            betweens += 1
        elif sql == "AND" and betweens:
            betweens -= 1
        elif sql == word and not betweens:
            parts.append(tokens[start:index])
            start = index + 1
    return [*parts, tokens[start:]]


MAX_CHARACTERS = 4000


@dataclass(frozen=True, slots=True)
class Filter:
    sql: str = "1 = 1"
    """For the entity's table under `ALIAS`. Send it without parameters: % and : in it are plain text."""
    is_stable: bool = True
    """A row's own values settle it: it reads no clock and no other table."""
    columns: frozenset[str] = frozenset()
    """Those of the watched entity that it reads."""
    equalities: tuple[EqualityKey, ...] = ()
    tables: tuple[TableEntity, ...] = ()
    """What its subqueries read."""

    @property
    def equality(self) -> EqualityKey | None:
        """The likeliest to single out few rows: an id rather than a status."""
        return max(
            self.equalities, key=lambda equality: sum(map(str.isdigit, equality.literals[0])), default=None
        )


def compile_filter(text: str, entity: TableEntity, lookup: Lookup) -> Filter:
    """Raises `Invalid` with the cause. A blank text lets every row in."""
    if not text.strip():
        return Filter()
    try:
        return _compile(text, entity, lookup)
    except Invalid as error:
        raise Invalid(f"extraFilter: {error}") from None
    except RecursionError:
        raise Invalid("extraFilter: it is nested too deeply; take out some brackets") from None


def _compile(text: str, entity: TableEntity, lookup: Lookup) -> Filter:
    if len(text) > MAX_CHARACTERS:
        raise Invalid(f"it is longer than {MAX_CHARACTERS:,} characters")
    words, read = entity.dialect.vocabulary, _read_by_shape(text, entity, lookup)
    tokens = read.tokens if words.sql_server.has_bits else with_booleans(read.tokens)
    check_pitfalls(tokens, words)
    check_growth(tokens)
    return Filter(
        sql_of(tokens), is_stable(tokens, words), read.columns, tuple(equalities_of(tokens)), read.tables
    )


class _Read(NamedTuple):
    tokens: list[Token]
    columns: frozenset[str]
    tables: tuple[TableEntity, ...]


# Whole numbers, and text that every database reads as it is written.
_LITERAL = re.compile(r"""((?<![\w.'])(?:[0-9]+|'[\w -]*')(?![\w.']))""", re.ASCII)
_QUOTING = re.compile(r"""['"`\[\\$#\0]|--|/\*""")
_SHAPES: WeakKeyDictionary[TableEntity, dict[str, _Read]] = WeakKeyDictionary()
_MOST_SHAPES = 1000
_LITERALS = ("number", "string")


def _read_by_shape(text: str, entity: TableEntity, lookup: Lookup) -> _Read:
    """Thousands of filters differ in a literal alone, and are parsed once."""
    pieces, known = _LITERAL.split(text), _SHAPES.setdefault(entity, {})
    literals = pieces[1::2]
    pieces[1::2] = ("'" if each[0] == "'" else "0" for each in literals)
    # Only where nothing else is quoted or a comment is each match sure to be a token.
    if any(map(_QUOTING.search, pieces[::2])):
        return _read(text, entity, lookup)
    if read := known.get(shape := "\0".join(pieces)):
        given = iter(literals)
        tokens = [Token(each.kind, next(given)) if each.kind in _LITERALS else each for each in read.tokens]
        return _Read(tokens, read.columns, ())
    read = _read(text, entity, lookup)
    is_plain = [each.sql for each in read.tokens if each.kind in _LITERALS] == literals
    if is_plain and not (read.tables or is_translated(text)) and len(known) < _MOST_SHAPES:
        known[shape] = read
    return read


def _read(text: str, entity: TableEntity, lookup: Lookup) -> _Read:
    dialect, words = _dialect(entity.dialect.name), entity.dialect.vocabulary
    text = LEAD + text
    raw_tokens = tokenize(text, dialect, words)
    if (own := in_own_dialect(text, raw_tokens, words)) != text:
        text, raw_tokens = own, tokenize(own, dialect, words)
    free_names(raw_tokens, entity, words)
    check_calls(raw_tokens, words)
    resolver = Resolver(entity, lookup, words, own_types(raw_tokens, entity, words))
    resolver.resolve(_parse(text, raw_tokens, dialect))
    tokens = tokens_of(text, raw_tokens, resolver.names, words)
    return _Read(tokens, shared(frozenset(resolver.columns)), tuple(resolver.tables))


def _parse(text: str, raw_tokens: list[RawToken], dialect: Dialect) -> exp.Expr:
    if text[raw_tokens[0].start : raw_tokens[0].end + 1].upper() in ("WHERE", "SELECT", "AND", "OR"):
        raise Invalid(f"it must be one condition, with no {raw_tokens[0].text.upper()} before it")
    # sqlglot backtracks, and without a bound date(date(date(...))) would take it hours.
    parser = dialect.parser(max_nodes=8 * len(raw_tokens) + 200)
    try:
        [condition] = parser.parse_into(exp.Condition, list(raw_tokens), text)
    except ParseError as error:
        near = error.errors[0].get("highlight") if error.errors else None
        hint = f': look near "{near[:40]}"' if near else ""
        if "number of AST nodes" in str(error.errors):
            raise Invalid("it is nested too deeply to be read; write it more plainly") from None
        raise Invalid(f"it is not one SQL condition{hint}") from None
    except ValueError, TypeError, LookupError, AttributeError:
        # sqlglot's builders take for granted that a function has the right arguments.
        raise Invalid("it is not one SQL condition: look at the arguments of its functions") from None
    if condition is None:
        raise Invalid("it is not one SQL condition")
    return condition


@lru_cache(maxsize=4096)
def shared(names: frozenset[str]) -> frozenset[str]:
    """One copy for the thousands of watches that have the same."""
    return names


@cache
def _dialect(name: str) -> Dialect:
    return Dialect.get_or_raise(name)
