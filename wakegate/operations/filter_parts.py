"""A filter, cut into the conditions that all have to hold, each in its author's own spelling."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sqlglot import Dialect, TokenError
from sqlglot.tokenizer_core import Token, TokenType

from wakegate.sources.sql.filter.tokens import LEAD

T = TokenType
_DEPTH = dict.fromkeys((T.L_PAREN, T.L_BRACKET, T.CASE), 1) | dict.fromkeys(
    (T.R_PAREN, T.R_BRACKET, T.END), -1
)


class Part(NamedTuple):
    condition: str
    words: tuple[str, ...]
    """Among them are the columns that it reads."""


def parts_of(condition: str, dialect: str) -> list[Part]:
    if not condition.strip():
        return []
    text = LEAD + condition
    try:
        tokens = Dialect.get_or_raise(dialect).tokenize(text)[1:]
    except TokenError:
        return [Part(condition, ())]
    return [
        Part(
            text[part[0].start : part[-1].end + 1],
            tuple(e.text for e in part if e.token_type is not T.STRING),
        )
        for part in _conjuncts(tokens)
        if part
    ]


def _conjuncts(tokens: Sequence[Token]) -> Iterator[Sequence[Token]]:
    outer = list(_outermost(tokens))
    is_bracketed = len(outer) == 2 and (outer[0][1], outer[1][1]) == (T.L_PAREN, T.R_PAREN)
    if is_bracketed and tokens[1].token_type is not T.SELECT:
        yield from _conjuncts(tokens[1:-1])
        return
    cuts, betweens = [], 0
    for place, kind in outer:
        if kind is T.BETWEEN:
            betweens += 1
        elif kind is T.AND and betweens:
            betweens -= 1
        elif kind is T.AND:
            cuts.append(place)
    if not cuts or any(kind in (T.OR, T.XOR) for _, kind in outer):
        yield tokens
        return
    for after, before in zip([-1, *cuts], [*cuts, len(tokens)], strict=True):
        yield from _conjuncts(tokens[after + 1 : before])


def _outermost(tokens: Sequence[Token]) -> Iterator[tuple[int, TokenType]]:
    """The places and kinds of those that are in no brackets, and of the outermost brackets."""
    depth = 0
    for place, token in enumerate(tokens):
        before, depth = depth, depth + _DEPTH.get(token.token_type, 0)
        if not (before and depth):
            yield place, token.token_type
