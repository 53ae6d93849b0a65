"""Tokens that stay the same for as long as a set of rows does: their count, and a sum over their versions."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from wakegate.watch.errors import QueryError
from wakegate.watch.look import Look
from wakegate.watch.matching import MANY, NUMBER, Match, rows_sql
from wakegate.watch.sources.table import ALIAS
from wakegate.watch.watermark.costs import Costs

Region = tuple[str, tuple[str, ...]]
"""Rows that hold all of a watch's: those with a column among some literals, or else the whole table."""

WHOLE_TABLE: Region = ("", ())


class Measure(NamedTuple):
    token: str = "0:0"
    total: int = 0
    max_updated_at: Any = None


def probe(look: Look, regions: Collection[Region], whole: str | None, costs: Costs) -> dict[Region, str]:
    """The tokens of regions, where enough watches share one pass over the table to make it worth while."""
    by_column = defaultdict(list)
    for region in regions:
        by_column[region[0]].append(region)
    tokens: dict[Region, str] = {}
    for column, alike in by_column.items():
        if len(alike) < MANY:
            continue
        if column:
            # Without a token a watch is measured by its own filter, which is slower but as exact.
            with suppress(QueryError), costs.timing("value", len(alike)):
                tokens |= _by_value(look, column, set(alike))
        elif token := whole or (costs.favour_table(len(alike), "filter") and whole_table(look, costs)):
            tokens[WHOLE_TABLE] = token
    return tokens


def _totals(look: Look) -> str:
    entity = look.entity
    version = entity.dialect.row_version(entity.table, entity.watched(()))
    return f"count(*) AS c, sum({version}) AS s FROM {entity.sql} {ALIAS}"


def whole_table(look: Look, costs: Costs) -> str | None:
    with costs.timing("table"), suppress(QueryError):
        [(count, total)] = look.snapshot.rows(f"SELECT {_totals(look)}")
        return f"{count}:{total}"
    return None


def _by_value(look: Look, name: str, regions: set[Region]) -> dict[Region, str]:
    entity, dialect, column = look.entity, look.entity.dialect, look.entity.column(name)
    literals = list({literal for _, each in regions for literal in each})
    value = dialect.column(column)
    where = f"WHERE {value} IN ({', '.join(literals)})"
    rows = look.snapshot.rows(
        f"SELECT l.n, g.c, g.s FROM ({dialect.lookup(entity.table, column, list(enumerate(literals)))}) l "
        f"JOIN (SELECT {value} AS v, {_totals(look)} {where} GROUP BY {value}) g ON g.v = l.v"
    )
    tokens = {literals[number]: f"{count}:{total}" for number, count, total in rows}
    return {region: " ".join([tokens.get(each, "0:0") for each in region[1]]) for region in regions}


def measure(look: Look, batch: Sequence[Match], seconds: float) -> Iterator[tuple[Match, Measure]]:
    """Each watch's own token. The matches have the same columns."""
    entity, dialect, updated_at = look.entity, look.entity.dialect, look.entity.shown_updated_at
    select = f"{dialect.row_version(entity.table, batch[0].columns)} AS wakegate_version"
    if updated_at:
        select += f", {dialect.column(updated_at)}"
    rows = look.snapshot.rows(
        f"SELECT {NUMBER}, count(*), sum(wakegate_version), {look.newest_sql} "
        f"FROM ({rows_sql(entity, batch, select)}) {ALIAS} GROUP BY {NUMBER}",
        seconds,
    )
    found = {n: Measure(f"{count}:{total}", count, look.newest(newest)) for n, count, total, newest in rows}
    return ((match, found.get(number, Measure())) for number, match in enumerate(batch))
