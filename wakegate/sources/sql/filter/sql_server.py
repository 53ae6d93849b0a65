"""SQL Server's functions and bits, with the meaning that they have there.

The result is screened like any other filter. sqlglot's transpiler would not do: its DATEDIFF counts elapsed
time where SQL Server counts boundaries, its LEN keeps trailing spaces, and SQLite cannot run its dates.
"""

import re
from collections.abc import Sequence

from sqlglot.tokenizer_core import Token as RawToken
from sqlglot.tokenizer_core import TokenType as T

from wakegate.model.errors import Invalid
from wakegate.sources.sql.filter.tokens import Token
from wakegate.sources.sql.vocabulary import Vocabulary

MAX_CHARACTERS = 20_000
_ARGUMENTS = {"LEN": 1, "IIF": 3, "YEAR": 1, "MONTH": 1, "DAY": 1, "DATEPART": 2, "DATEADD": 3, "DATEDIFF": 3}
_MENTIONED = re.compile(rf"\b(?:{'|'.join(_ARGUMENTS)}|(?:GET|SYS)\w*DATE\w*)\s*\(", re.IGNORECASE)
_UNITS = {
    spelling: spellings.split()[0]
    for spellings in (
        *("YEAR YYYY YY", "QUARTER QQ Q", "MONTH MM M", "WEEK WK WW"),
        *("DAY DD D", "HOUR HH", "MINUTE MI N", "SECOND SS S"),
    )
    for spelling in spellings.split()
}
_MONTHS = {"YEAR": 12, "QUARTER": 3, "MONTH": 1}
_SECONDS = {"WEEK": 604800, "DAY": 86400, "HOUR": 3600, "MINUTE": 60, "SECOND": 1}
_PARTS = {"YEAR": "%Y", "MONTH": "%m", "DAY": "%d", "HOUR": "%H", "MINUTE": "%M"}
_ISO = re.compile(r"'\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?'")
_OPERAND_ENDS = (T.AND, T.OR, T.NOT, T.WHEN, T.THEN, T.ELSE, T.END, T.WHERE, T.ON, T.COMMA)
_COMPARISONS = (T.EQ, T.NEQ, T.LT, T.LTE, T.GT, T.GTE, T.BETWEEN)


def is_translated(text: str) -> bool:
    return bool(_MENTIONED.search(text))


def in_own_dialect(text: str, raw_tokens: Sequence[RawToken], words: Vocabulary) -> str:
    if not is_translated(text):
        return text
    return text[: raw_tokens[0].start] + _rewritten(text, raw_tokens, words)


def _rewritten(text: str, tokens: Sequence[RawToken], words: Vocabulary) -> str:
    """The text that these tokens span."""
    pieces, index, compared = [], 0, _compared_with_times(tokens) if words.sql_server.comparable else {}
    while index < len(tokens):
        first, name = index, _call_at(tokens, index)
        piece = text[tokens[index].start : tokens[index].end + 1]
        if index in compared:
            index = compared[index]
            written = text[tokens[first].start : tokens[index].end + 1]
            piece = words.sql_server.comparable.format(written)
        elif name:
            arguments, closing = _arguments(tokens, index + 1)
            is_own = name in words.functions and name != "DATEDIFF"
            if len(arguments) == _ARGUMENTS[name] and all(arguments) and not is_own:
                piece = _call(name, [_rewritten(text, each, words) for each in arguments], words)
                index = closing
        index += 1
        pieces += [
            piece,
            text[tokens[index - 1].end + 1 : tokens[index].start] if index < len(tokens) else "",
        ]
    if len(whole := "".join(pieces)) > MAX_CHARACTERS:
        raise Invalid("its date functions are nested too deeply; write it more plainly")
    return whole


def _call_at(tokens: Sequence[RawToken], index: int) -> str | None:
    name, following = tokens[index].text.upper(), tokens[index + 1 : index + 2]
    is_call = following and following[0].token_type is T.L_PAREN
    is_word = tokens[index].token_type not in (T.STRING, T.IDENTIFIER)
    return name if is_call and is_word and name in _ARGUMENTS else None


def _arguments(tokens: Sequence[RawToken], opening: int) -> tuple[list[Sequence[RawToken]], int]:
    """And where the closing bracket is."""
    found, start, depth = [], opening + 1, 0
    for index in range(opening, len(tokens)):
        kind = tokens[index].token_type
        depth += (kind is T.L_PAREN) - (kind is T.R_PAREN)
        if depth == 0 or (depth == 1 and kind is T.COMMA):
            found.append(tokens[start:index])
            start = index + 1
        if depth == 0:
            break
    return found, start - 1


def _compared_with_times(tokens: Sequence[RawToken]) -> dict[int, int]:
    """The first and last token of each column or literal that is compared with the clock or a DATEADD."""
    found, operands, start, in_between = dict[int, int](), list[range](), 0, False

    def is_time(span: range) -> bool:
        return (
            tokens[span.start].token_type is T.CURRENT_TIMESTAMP or _call_at(tokens, span.start) == "DATEADD"
        )

    index = 0
    while index <= len(tokens):
        kind = tokens[index].token_type if index < len(tokens) else T.COMMA
        following = tokens[index + 1].token_type if index + 1 < len(tokens) else None
        if kind is T.L_PAREN:
            closing = _arguments(tokens, index)[1]
            inner = _compared_with_times(tokens[index + 1 : closing])
            found |= {first + index + 1: last + index + 1 for first, last in inner.items()}
            index = closing
        elif kind in _COMPARISONS or kind in _OPERAND_ENDS:
            operands += [range(start, index)] if start < index else []
            start = index + 1
            goes_on = kind in _COMPARISONS or following is T.BETWEEN or (kind is T.AND and in_between)
            in_between = kind is T.BETWEEN
            if not goes_on:
                if any(map(is_time, operands)):
                    found |= {each.start: each[-1] for each in operands if _is_plain(tokens, each)}
                operands = []
        index += 1
    return found


def _is_plain(tokens: Sequence[RawToken], span: range) -> bool:
    is_qualified = len(span) == 3 and tokens[span[1]].token_type is T.DOT
    return is_qualified or (len(span) == 1 and tokens[span.start].token_type is not T.CURRENT_TIMESTAMP)


def _call(name: str, given: list[str], words: Vocabulary) -> str:
    own = words.sql_server
    if name == "LEN":
        return f"{own.length}(RTRIM({given[0]}))"
    if name == "IIF":
        return "CASE WHEN {} THEN {} ELSE {} END".format(*given)
    if name in _PARTS:
        return _part(name, _time(given[0], words), words)
    unit, last = _UNITS.get(given[0].upper(), ""), _time(given[-1], words)
    if name == "DATEPART" and unit in _PARTS:
        return _part(unit, last, words)
    if name == "DATEDIFF" and unit:
        return f"({_periods(unit, last, words)} - {_periods(unit, _time(given[1], words), words)})"
    if name == "DATEADD" and unit in _SECONDS:
        return own.add_seconds.format(time=last, count=given[1], size=_SECONDS[unit])
    if name == "DATEADD" and unit and own.add_months:
        return own.add_months.format(time=last, count=given[1], size=_MONTHS[unit])
    raise Invalid(
        f"{name} by {given[0][:20]} would not mean on {words.title} what it does on SQL Server: "
        f"count in days, or compare with a time, as in {words.an_hour_ago}"
    )


def _time(given: str, words: Vocabulary) -> str:
    given = "'1900-01-01'" if given == "0" else given
    if _ISO.fullmatch(given):
        return words.sql_server.time.format(given)
    if re.fullmatch(r"'[^']*'|-?[\d.]+", given):
        raise Invalid(f"write the time {given[:40]} as in '2030-01-31 09:00:00'")
    return given


def _part(unit: str, time: str, words: Vocabulary) -> str:
    return words.sql_server.part.format(time=time, unit=unit, code=_PARTS[unit])


def _periods(unit: str, time: str, words: Vocabulary) -> str:
    """How many of the unit's boundaries lie before the time."""
    own = words.sql_server
    if unit in _SECONDS:
        return f"(({own.seconds.format(time)}) {own.divided} {_SECONDS[unit]})"
    months = f"{_part('YEAR', time, words)} * 12 + {_part('MONTH', time, words)} - 1"
    return f"(({months}) {own.divided} {_MONTHS[unit]})"


_BEFORE_A_BIT = frozenset(("=", "<>", "!=", "NOT", "IN", "(", ",", ")", "0", "1"))


def with_booleans(tokens: list[Token]) -> list[Token]:
    """A 0 or 1 that meets a boolean column is quoted, and PostgreSQL then reads it as either kind."""
    bits = set()
    for index, token in enumerate(tokens):
        if token.column and token.column.type == "boolean":
            if index > 1 and tokens[index - 1].sql in ("=", "<>", "!="):
                bits.add(index - 2)
            while (index := index + 1) < len(tokens) and tokens[index].sql in _BEFORE_A_BIT:
                bits.add(index)
    return [
        Token("string", f"'{token.sql}'") if index in bits and token.sql in ("0", "1") else token
        for index, token in enumerate(tokens)
    ]
