"""The rows that SQLite's REPLACE would delete to make room for NEW."""

from collections.abc import Collection
from functools import lru_cache
from itertools import groupby

import sqlglot
from sqlglot.tokenizer_core import TokenType

from wakegate.watch.capture.naming import literal, quoted
from wakegate.watch.entity import Entity
from wakegate.watch.sources.source import Snapshot
from wakegate.watch.sources.table import ALIAS


def conflicts(snapshot: Snapshot, entity: Entity) -> list[str]:
    """A condition for each unique index, written so that the index serves it."""
    parts = snapshot.rows(f"""SELECT i.name, i.origin, i.partial, m.sql, part.name, part.coll
        FROM pragma_index_list({literal(entity.table.name)}) i JOIN pragma_index_xinfo(i.name) part
            LEFT JOIN sqlite_master m ON m.name = i.name
        WHERE i."unique" AND part.key ORDER BY i.name, part.seqno""")
    columns = frozenset(column.name.casefold() for column in entity.table.columns)
    found = []
    if not any(part[1] == "pk" for part in parts):  # an INTEGER PRIMARY KEY has no index
        found += [f"{ALIAS}.{quoted(name)} = NEW.{quoted(name)}" for name in entity.table.primary_key]
    for (_, _, is_partial, sql), group in groupby(parts, lambda part: part[:4]):
        terms = []
        for number, (*_, name, collation) in enumerate(group):
            own, new = (
                f"{row}.{quoted(name)}" if name else f"({_clauses(sql, row, columns)[number]})"
                for row in (ALIAS, "NEW")
            )
            terms.append(f"{own} = {new} COLLATE {quoted(collation)}")
        if is_partial:
            terms.append(f"({_clauses(sql, ALIAS, columns)[-1]})")
        found.append(" AND ".join(terms))
    return found


@lru_cache(maxsize=256)
def _clauses(create_index: str, row: str, columns: Collection[str]) -> list[str]:
    """Each indexed expression and then the WHERE condition, with their columns taken from `row`."""
    tokens = sqlglot.tokenize(create_index, "sqlite")
    kinds = [token.token_type for token in tokens]
    clauses: list[list[str]] = [[]]
    depth, is_listing = 1, True
    for index in range(kinds.index(TokenType.L_PAREN) + 1, len(tokens)):
        token, kind, following = tokens[index], kinds[index], kinds[index + 1 : index + 2]
        depth += (kind is TokenType.L_PAREN) - (kind is TokenType.R_PAREN)
        if is_listing and (depth == 0 or (depth == 1 and kind is TokenType.COMMA)):
            is_listing = depth == 1
            clauses.append([])
        elif kind in (TokenType.WHERE, TokenType.ASC, TokenType.DESC) or TokenType.DOT in (kind, *following):
            continue
        elif token.text.casefold() in columns and kind is not TokenType.STRING and following != _CALL:
            clauses[-1].append(f"{row}.{quoted(token.text)}")
        else:
            clauses[-1].append(create_index[token.start : token.end + 1])
    return [" ".join(words) for words in clauses]


_CALL = [TokenType.L_PAREN]
