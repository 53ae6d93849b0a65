"""A filter's text as sqlglot's tokens, with SQL Server's spellings respelt and doubtful ones refused."""

import re
from itertools import pairwise

from sqlglot import Dialect, TokenError
from sqlglot.tokenizer_core import Token, TokenType

from wakegate.routine.errors import Invalid
from wakegate.watch.entity import Entity
from wakegate.watch.screen.vocabulary import CLOCK_SYNONYMS, Vocabulary

T = TokenType
MAX_DEPTH = 24
LEAD = ", "
"""Put before a filter, or sqlglot would take a first column named `release` or `show` for a command."""

# Only comments that every database ends in the same place. MySQL runs what is inside /*! */.
_BLANK = re.compile(r"(?:\s|--[^\r\n]*+|/\*(?![!+]|M!)(?:(?!/\*|\*/).)*+\*/)*+", re.DOTALL)
_SUBSCRIPTED = frozenset((T.VAR, T.IDENTIFIER, T.R_PAREN, T.R_BRACKET))
_VALUES = frozenset((T.VAR, T.IDENTIFIER, T.STRING, T.NUMBER, T.HEX_STRING, T.BIT_STRING))
_ODD_STRINGS = frozenset((T.BYTE_STRING, T.UNICODE_STRING, T.HEREDOC_STRING, T.RAW_STRING))


def tokens_of(text: str, dialect: Dialect, name: str) -> list[Token]:
    """`text` begins with `LEAD`."""
    if "\0" in text:
        raise Invalid("it holds a NUL character")
    try:
        lead, *tokens = dialect.tokenize(text)
    except TokenError:
        raise Invalid("a quote or a comment is not closed; inside text, write ' as ''") from None
    if not tokens:
        raise Invalid("it holds no condition; leave it empty to watch every row")
    if lead.comments or any(token.comments for token in tokens):
        _check_comments(text, [lead, *tokens])
    if "[" in text:
        tokens = _bracketed_names(text, tokens)
    _check_nesting(tokens)
    for token in tokens:
        kind = token.token_type
        if kind is T.NATIONAL_STRING:
            token.token_type, token.start = T.STRING, token.start + 1
        elif kind is T.ARROW or kind is T.DARROW:
            # To sqlglot, `data -> 'a'` as an argument is a lambda. Any plain operator keeps `data` a column.
            token.token_type = T.PIPE
        elif kind in _ODD_STRINGS:
            raise Invalid(f"write {text[token.start : token.end + 1][:40]} as plain 'quoted text'")
        elif kind is T.SEMICOLON:
            raise Invalid('it must be one condition, with no ";"')
        if token.token_type is T.STRING and text[token.start] == '"':
            raise Invalid(f"\"{token.text[:40]}\" could be a name or text: write `name` or 'text'")
    return _respelt_calls(tokens, name) if "(" in text else tokens


def free_names(tokens: list[Token], entity: Entity, words: Vocabulary) -> None:
    """A word that only sqlglot reserves, for some other database's sake, may be a column."""
    for token in tokens:
        if token.token_type in _VALUES or not token.text[:1].isalpha():
            continue
        word = token.text.upper()
        is_listed = word in words.keywords or word in words.types or word in words.functions
        if not is_listed and any(column.name.upper() == word for column in entity.columns):
            token.token_type = T.VAR


def _check_comments(text: str, tokens: list[Token]) -> None:
    edges = [-1, *(edge for token in tokens for edge in (token.start, token.end)), len(text)]
    for end, start in zip(edges[::2], edges[1::2], strict=True):
        if not _BLANK.fullmatch(text, end + 1, start):
            raise Invalid("only plain comments are allowed: -- to the line's end, or /* */ without nesting")


def _check_nesting(tokens: list[Token]) -> None:
    depth = 0
    for token in tokens:
        depth += (token.token_type is T.L_PAREN) - (token.token_type is T.R_PAREN)
        if depth > MAX_DEPTH:
            raise Invalid(f"it is nested too deeply: the limit is {MAX_DEPTH} levels of brackets")
        if depth < 0:
            raise Invalid('it must be one condition, and a ")" has no "(" before it')
    if depth:
        raise Invalid('a "(" is not closed')


def _bracketed_names(text: str, tokens: list[Token]) -> list[Token]:
    """`[Due Date]` is a name, unless it follows ARRAY or touches what it is a subscript of."""
    kept: list[Token] = []
    for token in tokens:
        last = kept[-1] if kept else None
        if last and token.start <= last.end:
            continue
        touches = last and last.end + 1 == token.start and last.token_type in _SUBSCRIPTED
        if token.token_type is T.L_BRACKET and not touches and not (last and last.token_type is T.ARRAY):
            end = text.find("]", token.start)
            if end > token.start + 1:
                token = Token(T.IDENTIFIER, text[token.start + 1 : end], start=token.start, end=end)
        kept.append(token)
    return kept


def _respelt_calls(tokens: list[Token], dialect: str) -> list[Token]:
    dropped = set()
    for index, (token, following) in enumerate(pairwise(tokens)):
        if following.token_type is not T.L_PAREN or token.token_type in (T.STRING, T.IDENTIFIER):
            continue
        word = token.text.upper()
        if word in CLOCK_SYNONYMS and tokens[index + 2].token_type is T.R_PAREN:
            token.token_type, token.text = T.CURRENT_TIMESTAMP, "CURRENT_TIMESTAMP"
            dropped |= {index + 1, index + 2}
        elif word == "ISNULL" and (dialect != "mysql" or _has_two_arguments(tokens[index + 1 :])):
            token.token_type, token.text = T.VAR, "COALESCE"
    return [token for index, token in enumerate(tokens) if index not in dropped]


def _has_two_arguments(tokens: list[Token]) -> bool:
    depth = 0
    for token in tokens:
        depth += (token.token_type is T.L_PAREN) - (token.token_type is T.R_PAREN)
        if depth == 0 or (depth == 1 and token.token_type is T.COMMA):
            break
    return depth == 1
