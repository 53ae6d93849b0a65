"""A filter as a row of pieces, each made here from a listed word, a resolved name or a literal.

The pieces keep the user's order and nothing is regrouped, so the database's own grammar decides
what the filter means. sqlglot's generator would not do: it rewrites casts, formats and negations.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from sqlglot.tokenizer_core import Token, TokenType

from wakegate.routine.errors import Invalid, did_you_mean
from wakegate.watch.screen.vocabulary import CLOCK_WORDS, TAKES_A_UNIT, Vocabulary
from wakegate.watch.sources.table import Column

Kind = Literal["column", "table", "string", "number", "keyword", "function", "type", "unit", "sign"]


class Piece(NamedTuple):
    kind: Kind
    sql: str
    column: Column | None = None

    @property
    def is_text_column(self) -> bool:
        return bool(self.column and (self.column.kind == "text" or self.column.type.endswith("text")))

    @property
    def is_time_column(self) -> bool:
        return bool(self.column and self.column.type.lower().startswith(("date", "time")))


Names = Mapping[int, tuple[int, Piece]]
"""From where a name starts in the text, to where it ends and what it stands for."""

EDGE = Piece("sign", "")
_NUMBER = re.compile(r"[0-9]+\.?[0-9]*(?:[eE][-+]?[0-9]+)?")
_COLLATION = re.compile(r"[A-Za-z][\w.-]*", re.ASCII)
_PHRASE = re.compile(r"[A-Za-z_][\w ]*", re.ASCII)
_CLOSERS = frozenset((")", "]", "END", "NULL", *CLOCK_WORDS))


def pieces_of(text: str, tokens: Sequence[Token], names: Names, words: Vocabulary) -> list[Piece]:
    pieces, done = [EDGE, EDGE], -1
    for index, token in enumerate(tokens):
        if token.start <= done:
            continue
        after = tokens[index + 1] if index + 1 < len(tokens) else None
        done, kind, last = token.end, token.token_type, pieces[-1]
        if token.start in names:
            done, piece = names[token.start]
            pieces.append(piece)
        elif kind is TokenType.STRING:
            if last.kind == "string":
                raise Invalid(f"two texts stand side by side; join them as in {words.joined}")
            pieces.append(Piece("string", _string(text, token, words)))
        elif kind is TokenType.NUMBER and _NUMBER.fullmatch(token.text):
            pieces.append(Piece("number", token.text))
        elif last.sql == "COLLATE" and _COLLATION.fullmatch(token.text):
            name = token.text if kind is TokenType.IDENTIFIER else token.text.lower()
            pieces.append(Piece("type", words.quoted(name)))
        elif kind is not TokenType.IDENTIFIER and _PHRASE.fullmatch(text, token.start, token.start + 1):
            for word in token.text.upper().split():
                pieces.append(Piece(_kind_of(word, pieces, after, words), word))
        elif kind is TokenType.DOT and after and after.start == done + 1 and after.text[:1].isdigit():
            if not _NUMBER.fullmatch("0." + after.text):
                raise Invalid(f'".{after.text}" is not a number')
            done = after.end
            pieces.append(Piece("number", "0." + after.text))
        else:
            # sqlglot splits some operators in two, such as !~ and <<.
            if after and text[token.start : after.end + 1] in words.operators:
                done = after.end
            pieces.append(_sign(text[token.start : done + 1], pieces, after, words))
    return pieces[2:]


def sql_of(pieces: Sequence[Piece]) -> str:
    # Spaces keep `- -1` from becoming a comment. MySQL wants none between a function and its bracket.
    return "".join(piece.sql if piece.kind == "function" else piece.sql + " " for piece in pieces).rstrip()


def _string(text: str, token: Token, words: Vocabulary) -> str:
    if words.title == "MySQL":
        # Other escapes stay as written. With no \' left, the text ends here under any sql_mode.
        body = text[token.start + 1 : token.end]
        return "'" + re.sub(r"\\(.)", lambda m: "''" if m[1] == "'" else m[0], body, flags=re.DOTALL) + "'"
    quoted = "'" + token.text.replace("'", "''") + "'"
    if words.title == "PostgreSQL" and "\\" in quoted:
        return "E" + quoted.replace("\\", "\\\\")  # the same under any standard_conforming_strings
    return quoted


def _kind_of(word: str, before: Sequence[Piece], after: Token | None, words: Vocabulary) -> Kind:
    """Types and units are not reserved, so they pass only where no database reads a column's name."""
    last, following = before[-1], after.token_type if after else None
    follows_a_value = last.kind in ("column", "string", "number", "type", "unit") or last.sql in _CLOSERS
    if word in words.types and (last.sql in ("::", "AS") or last.kind == "type" or _in_zone(word, before)):
        return "type"
    if word == "AT" and follows_a_value and "ZONE" in words.types:
        return "keyword"
    if following is TokenType.L_PAREN and (word in words.functions or word in words.clocks):
        return "function"
    if word in words.keywords or (word == "UNKNOWN" and "IS" in (last.sql, before[-2].sql)):
        return "keyword"
    if word in words.typed_literals and following in (TokenType.STRING, TokenType.WITH):
        return "type"
    if word in words.units and (follows_a_value or (last.sql == "(" and before[-2].sql in TAKES_A_UNIT)):
        return "unit"
    if last.sql in ("::", "AS"):
        raise Invalid(f"a cast to {word.lower()} is not allowed{did_you_mean(word, words.types)}")
    raise Invalid(f'"{word}" is not allowed here in a filter on {words.title}')


def _in_zone(word: str, before: Sequence[Piece]) -> bool:
    return word == "TIME" and before[-1].sql == "AT"


def _sign(sign: str, before: Sequence[Piece], after: Token | None, words: Vocabulary) -> Piece:
    if sign not in words.operators:
        mend = f"; write OR, or {words.joined} to join text" if sign == "||" else ""
        raise Invalid(f'"{sign[:40]}" is not allowed in a filter on {words.title}{mend}')
    if sign == "*" and after and after.token_type in (TokenType.FROM, TokenType.COMMA):
        if [piece.sql for piece in before[-3:]] != ["EXISTS", "(", "SELECT"]:
            raise Invalid("* would read columns that are not declared; name the column")
        return Piece("number", "1")
    return Piece("sign", sign)


def check_calls(tokens: Sequence[Token], words: Vocabulary) -> None:
    """Refuse an unlisted function first, since its name says more than what its arguments get wrong."""
    known = words.functions | words.clocks
    for index, token in enumerate(tokens[:-1]):
        if tokens[index + 1].token_type is not TokenType.L_PAREN or not token.text[:1].isidentifier():
            continue
        word = token.text.upper()
        is_cast = index and tokens[index - 1].token_type in (TokenType.DCOLON, TokenType.ALIAS)
        if token.token_type is TokenType.STRING or is_cast or word in known:
            continue
        if word.split()[-1] not in words.keywords and word not in words.types - {"DATE", "DATETIME"}:
            mend = words.mend_for(word)
            hint = f": {mend}" if mend else did_you_mean(word, (each.lower() for each in known))
            raise Invalid(f"the function {token.text}() is not allowed in a filter on {words.title}{hint}")
