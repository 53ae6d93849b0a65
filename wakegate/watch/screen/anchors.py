"""Finds the `column IN (literals)` that a filter implies, which routes a row to few of many filters."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from wakegate.watch.screen.pieces import Piece, sql_of

Pieces = Sequence[Piece]
_DEPTH = {"(": 1, "[": 1, "CASE": 1, ")": -1, "]": -1, "END": -1}


@dataclass(frozen=True, slots=True)
class Anchor:
    """The filter is true exactly when `column IN (literals) AND (rest)` is."""

    column: str
    literals: tuple[str, ...]
    """As SQL."""
    rest: str
    """Filters that differ only in these literals share it."""


def anchors_of(pieces: Pieces) -> list[Anchor]:
    parts = _conjuncts(pieces)
    found = []
    for index, part in enumerate(parts):
        for column, literals, is_all in _implied(part):
            others = parts[:index] + parts[index + 1 :] if is_all else parts
            rest = " AND ".join(f"({sql_of(other)})" for other in others)
            found.append(Anchor(column, tuple(dict.fromkeys(literals)), sys.intern(rest or "1 = 1")))
    return found


def _conjuncts(pieces: Pieces) -> list[Pieces]:
    pieces = _bare(pieces)
    parts = _split(pieces, "AND")
    if len(parts) == 1 or len(_split(pieces, "OR")) > 1:
        return [pieces]
    return [each for part in parts for each in _conjuncts(part)]


def _implied(part: Pieces) -> list[tuple[str, tuple[str, ...], bool]]:
    """Each column that the part pins to literals, and whether the part says nothing else."""
    if found := _equality(part):
        return [(*found, True)]
    branches = _split(part, "OR")
    if len(branches) == 1:
        return []
    pinned = [{anchor.column: anchor for anchor in anchors_of(branch)} for branch in branches]
    shared = ([each[column] for each in pinned] for column in pinned[0] if all(column in p for p in pinned))
    return [
        (
            alike[0].column,
            tuple(literal for anchor in alike for literal in anchor.literals),
            all(anchor.rest == "1 = 1" for anchor in alike),
        )
        for alike in shared
    ]


def _equality(part: Pieces) -> tuple[str, tuple[str, ...]] | None:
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


def _bare(pieces: Pieces) -> Pieces:
    """Without the brackets around the whole, unless they hold a subquery."""
    while len(pieces) > 2 and pieces[0].sql == "(" and pieces[1].sql != "SELECT":
        depth = 0
        for piece in pieces[:-1]:
            depth += _DEPTH.get(piece.sql, 0)
            if depth == 0:
                return pieces
        pieces = pieces[1:-1]
    return pieces


def _split(pieces: Pieces, word: str) -> list[Pieces]:
    parts, start, depth, betweens = [], 0, 0, 0
    for index, (_, sql, _) in enumerate(pieces):
        depth += _DEPTH.get(sql, 0)
        if depth:
            continue
        if sql == "BETWEEN":
            betweens += 1
        elif sql == "AND" and betweens:
            betweens -= 1
        elif sql == word and not betweens:
            parts.append(pieces[start:index])
            start = index + 1
    return [*parts, pieces[start:]]
