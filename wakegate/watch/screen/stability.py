"""Whether a row's own values settle a filter. When in doubt the answer is no, which only costs time."""

import re
from collections.abc import Sequence

from wakegate.watch.screen.pieces import EDGE, Piece
from wakegate.watch.screen.vocabulary import CLOCK_WORDS, Vocabulary

_MOVING = re.compile(r"(?i)(?<![a-z])(?:now|today|tomorrow|yesterday|localtime|utc'$|subsec)")
_TIME_TYPES = frozenset(("DATE", "TIME", "TIMETZ", "TIMESTAMP", "TIMESTAMPTZ"))
_SQLITE_TIMES = frozenset(("DATE", "TIME", "DATETIME", "JULIANDAY", "UNIXEPOCH", "STRFTIME"))
_COMPARISONS = frozenset(("=", "==", "<>", "!=", "LIKE", "ILIKE", "NOT", "IN", "(", ","))


def is_stable(pieces: Sequence[Piece], words: Vocabulary) -> bool:
    padded = [EDGE, EDGE, *pieces, EDGE, EDGE, EDGE]
    return not any(_moves(padded, index, words) for index in range(2, len(pieces) + 2))


def _moves(pieces: Sequence[Piece], index: int, words: Vocabulary) -> bool:
    piece = pieces[index]
    if piece.kind == "string":
        return bool(_MOVING.search(piece.sql)) and not _is_plain_text(pieces, index)
    if piece.kind == "type":
        # Text that is put together, or that a row holds, may read 'now'.
        is_cast = piece.sql in _TIME_TYPES and pieces[index - 1].sql in ("::", "AS")
        return is_cast and words.title == "PostgreSQL" and not _is_a_fixed_time(pieces[index - 2])
    if piece.kind == "function" and piece.sql in _SQLITE_TIMES and words.title == "SQLite":
        # With its time left out, each of these means now.
        time = index + (4 if piece.sql == "STRFTIME" else 2)
        given = pieces[time - 1].sql in ("(", ",") and pieces[time].kind in ("column", "string", "number")
        return not (given and pieces[time + 1].sql in (",", ")"))
    return piece.sql in CLOCK_WORDS or piece.sql in words.clocks or piece.kind == "table"


def _is_a_fixed_time(piece: Piece) -> bool:
    return piece.kind == "string" or piece.is_time_column


def _is_plain_text(pieces: Sequence[Piece], index: int) -> bool:
    """As in `label = 'today'` or `label IN ('a', 'today')`, where label is a text column."""
    if pieces[index + 1].sql == "::":
        return False
    while pieces[index].kind == "string" or pieces[index].sql in _COMPARISONS:
        index -= 1
    return pieces[index].is_text_column and pieces[index + 1].sql != ","
