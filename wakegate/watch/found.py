"""The changes that a scan finds in a batch of watches, of which the first few carry their rows."""

from collections.abc import Iterator, Sequence

from wakegate.store.changes import Change
from wakegate.watch.look import Look
from wakegate.watch.matching import Match, rows_sql
from wakegate.watch.spool import Spool


class Found:
    def __init__(self, max_rows: int) -> None:
        self.sampled: dict[str, Change] = {}
        self._others: Spool[Change] = Spool()
        self._max_rows = max_rows

    def add(self, change: Change) -> None:
        if change.after is not None and len(self.sampled) < self._max_rows:
            self.sampled[change.key] = change
        else:
            self._others.append(change)

    def __len__(self) -> int:
        return len(self.sampled) + len(self._others)

    def __iter__(self) -> Iterator[Change]:
        yield from self.sampled.values()
        yield from self._others


def add_samples(look: Look, batch: Sequence[Match], found: Sequence[Found], seconds: float) -> None:
    """Read the rows of the changes that were found in each match, in the same snapshot."""
    entity, dialect = look.entity, look.entity.dialect
    keys = {key for each in found for key in each.sampled}
    if not keys:
        return
    if entity.key[0].kind == "integer" and all(key.removeprefix("-").isdecimal() for key in keys):
        wanted = f"{dialect.column(entity.key[0])} IN ({', '.join(keys)})"
    else:
        # Comparing text uses no index, but it is exact for every type of key.
        wanted = f"{entity.key_sql} IN ({', '.join(map(dialect.literal, keys))})"
    query = rows_sql(entity, batch, f"{entity.key_sql}, {look.row_sql}", wanted)
    for number, key, *values in look.snapshot.stream(query, seconds):
        if change := found[number].sampled.get(key):
            sample, is_cut = look.sample(values)
            # Of several rows that share a key, only one is shown.
            is_cut = is_cut or change.sample is not None
            found[number].sampled[key] = change._replace(sample=sample, is_cut=is_cut)
