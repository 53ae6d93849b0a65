"""Refuses what a database would run without complaint, but not as its writer meant."""

import re
from collections.abc import Sequence

from wakegate.routine.errors import Invalid
from wakegate.watch.screen.pieces import EDGE, Piece
from wakegate.watch.screen.vocabulary import CLOCK_WORDS, Vocabulary

_CHARACTER_CLASS = re.compile(r"\[(?:\^[^\]]+|(?:[A-Za-z0-9]-[A-Za-z0-9])+|[%_\[])\]")


def check_habits(pieces: Sequence[Piece], words: Vocabulary) -> None:
    for before, piece, after in zip([EDGE, *pieces], pieces, [*pieces[1:], EDGE], strict=False):
        if piece.sql == "LIKE" and after.kind == "string" and (found := _CHARACTER_CLASS.search(after.sql)):
            raise Invalid(
                f"LIKE on {words.title} does not read {found[0]} as a set of characters; "
                "use several LIKEs, or ESCAPE for a plain % or _"
            )
        elif piece.sql == "IN" and after.sql != "(":
            raise Invalid("IN needs a list or a subquery in brackets")
        elif piece.sql in ("+", "-") and words.title != "PostgreSQL" and after.sql != "INTERVAL":
            _check_sum(before, piece.sql, after, words)


def _check_sum(left: Piece, sign: str, right: Piece, words: Vocabulary) -> None:
    """SQLite and MySQL turn text and times into numbers here, where PostgreSQL complains."""
    if left.sql in CLOCK_WORDS or left.is_time_column:
        raise Invalid(f"on {words.title}, {sign} does not count in days; write it as in {words.an_hour_ago}")
    if sign == "+" and any(p.kind == "string" or p.is_text_column for p in (left, right)):
        raise Invalid(f"on {words.title}, + does not join text; write {words.joined}")
