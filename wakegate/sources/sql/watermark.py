"""Finding changes by comparing hashes of rows.

There are three steps, each for only the watches that the one before could not show to be quiet: probe the
table for all of them at once, measure each by its own filter, and compare members a bucket at a time.
"""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import groupby
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json, to_json

from wakegate.changes.entity import Column
from wakegate.changes.source import PRESENT, UNKNOWN, Changes, QueryError, WatchUpdate
from wakegate.changes.spool import Spool
from wakegate.model.delta import started_over
from wakegate.model.errors import Invalid
from wakegate.sources.sql.batches import MANY, NUMBER, Match, attempt, batches, matches, rows_sql, time_for
from wakegate.sources.sql.catalog import digest
from wakegate.sources.sql.dialect import ALIAS, Dialect
from wakegate.sources.sql.rows import add_samples, written_since_saving
from wakegate.sources.sql.scan import TableScan
from wakegate.store import buckets
from wakegate.store.buckets import Bucket
from wakegate.store.changes import Change
from wakegate.store.database import Store
from wakegate.store.subscriptions import Subscription
from wakegate.store.watches import Watch

Step = Literal["table", "value", "filter"]


@dataclass
class Costs:
    """Whether a pass over a whole table is worth its time. It never decides what is found.

    Only trying tells a huge table whose filters have indexes from a small one whose filters have none.
    """

    seconds: dict[Step, float] = field(default_factory=dict)
    """What each step took the last time, for one watch."""

    @contextmanager
    def timing(self, step: Step, watches: int = 1) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.seconds[step] = (time.monotonic() - began) / watches

    def favour_table(self, watches: int, *instead_of: Step) -> bool:
        each = max((self.seconds[step] for step in instead_of if step in self.seconds), default=math.inf)
        return watches * each > self.seconds.get("table", 0)


Region = tuple[str, tuple[str, ...]]
"""Rows that hold all of a watch's: those with a column among some literals, or else the whole table."""

WHOLE_TABLE: Region = ("", ())


class Measure(NamedTuple):
    """A token stays the same while a set of rows does: it is their count, and a sum over their versions."""

    token: str = "0:0"
    total: int = 0
    max_updated_at: Any = None


def probe(scan: TableScan, regions: Collection[Region], whole: str | None, costs: Costs) -> dict[Region, str]:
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
                tokens |= _by_value(scan, column, set(alike))
        elif token := whole or (costs.favour_table(len(alike), "filter") and whole_table(scan, costs)):
            tokens[WHOLE_TABLE] = token
    return tokens


def _totals(scan: TableScan) -> str:
    entity = scan.entity
    version = entity.dialect.row_version(entity.table, entity.watched(()))
    return f"count(*) AS c, sum({version}) AS s FROM {entity.sql} {ALIAS}"


def whole_table(scan: TableScan, costs: Costs) -> str | None:
    with costs.timing("table"), suppress(QueryError):
        entity, sql = scan.entity, f"SELECT {_totals(scan)}"
        if entity.role:
            found = entity.dialect.outside_role(scan.snapshot.rows, entity.table, entity.role, sql)
            return repr(found) if found else None
        [(count, total)] = scan.snapshot.rows(sql)
        return f"{count}:{total}"
    return None


def _by_value(scan: TableScan, name: str, regions: set[Region]) -> dict[Region, str]:
    entity, dialect, column = scan.entity, scan.entity.dialect, scan.entity.column(name)
    literals = list({literal for _, each in regions for literal in each})
    value = dialect.column(column)
    where = f"WHERE {value} IN ({', '.join(literals)})"
    rows = scan.snapshot.rows(
        f"SELECT l.n, g.c, g.s FROM ({dialect.lookup(entity.table, column, list(enumerate(literals)))}) l "
        f"JOIN (SELECT {value} AS v, {_totals(scan)} {where} GROUP BY {value}) g ON g.v = l.v"
    )
    tokens = {literals[number]: f"{count}:{total}" for number, count, total in rows}
    return {region: " ".join([tokens.get(each, "0:0") for each in region[1]]) for region in regions}


def measure(scan: TableScan, batch: Sequence[Match], seconds: float) -> Iterator[tuple[Match, Measure]]:
    """Each watch's own token. The matches have the same columns."""
    entity, dialect, updated_at = scan.entity, scan.entity.dialect, scan.entity.shown_updated_at
    select = f"{dialect.row_version(entity.table, batch[0].columns)} AS wakegate_version"
    if updated_at:
        select += f", {dialect.column(updated_at)}"
    rows = scan.snapshot.rows(
        f"SELECT {NUMBER}, count(*), sum(wakegate_version), {scan.newest_sql} "
        f"FROM ({rows_sql(entity, batch, select)}) {ALIAS} GROUP BY {NUMBER}",
        seconds,
    )
    found = {n: Measure(f"{count}:{total}", count, scan.newest(newest)) for n, count, total, newest in rows}
    return ((match, found.get(number, Measure())) for number, match in enumerate(batch))


BUCKET_ROWS = 512
_PLACES_AT_ONCE = 500

Place = tuple[int, int]
"""A match's place in its batch, and the number of one of its old buckets."""


def bits_for(total: int, bits: int = 0) -> int:
    """A watch has 2 ** bits buckets. They are split once they are four times too full."""
    return bits if total <= 4 * BUCKET_ROWS << bits else (total // BUCKET_ROWS).bit_length()


@dataclass(frozen=True)
class Reader:
    """Reads the members of a batch of watches. One with several buckets is alone in its batch."""

    store: Store
    scan: TableScan
    batch: Sequence[Match]
    seconds: float
    columns: tuple[Column, ...]
    bits: int

    def all(self) -> list[Spool[Bucket]]:
        fresh = [Spool[Bucket](self.scan.spool_file) for _ in self.batch]
        for (number, _), bucket in self._read(self.bits):
            fresh[number].append(bucket, _size(bucket))
        return fresh

    def compare(self, old_bits: int) -> tuple[list[Changes], list[Spool[Bucket]]]:
        """Each watch's changes, and the buckets to write."""
        found, fresh = (
            [self.scan.found() for _ in self.batch],
            [Spool[Bucket](self.scan.spool_file) for _ in self.batch],
        )
        stale = self._stale() if old_bits == self.bits > 0 else None
        numbers = range(1 << old_bits) if stale is None else stale
        places = [(number, each) for number in range(len(self.batch)) for each in numbers]
        groups = groupby(self._read(old_bits, stale) if places else (), lambda row: row[0])
        group = next(groups, None)
        for place, before in zip(places, self._stored(places), strict=True):
            old, has_rows = _parse(before), False
            if group and group[0] == place:
                for _, bucket in group[1]:
                    fresh[place[0]].append(bucket, _size(bucket))
                    has_rows = has_rows or bucket.number == place[1]
                    _take_changes(old, _parse(bucket.members), found[place[0]])
                group = next(groups, None)
            for key, row_hash in old.items():
                found[place[0]].add(Change(key, row_hash, None))
            if before and not has_rows:
                fresh[place[0]].append(empty := Bucket(place[1], "", ""), _size(empty))
        return found, fresh

    def _rows(self, more: str = "", where: str = "1 = 1") -> str:
        entity = self.scan.entity
        version = entity.dialect.row_version(entity.table, self.columns)
        return rows_sql(entity, self.batch, f"{self._bucket} AS bucket, {version} AS version{more}", where)

    @property
    def _bucket(self) -> str:
        entity = self.scan.entity
        return f"({entity.dialect.spread(entity.key_sql)} & {(1 << self.bits) - 1})" if self.bits else "0"

    def _stale(self) -> list[int]:
        """The buckets of the one watch in which a row was written."""
        query = f"SELECT bucket, count(*), sum(version) FROM ({self._rows()}) r GROUP BY bucket"
        now = {
            number: f"{count}:{total}"
            for number, count, total in self.scan.snapshot.rows(query, self.seconds)
        }
        with self.store.read() as tx:
            before = buckets.digests(tx, self.batch[0].watch.id)
        return sorted({number for number, _ in now.items() ^ before.items()})

    def _read(self, old_bits: int, only: Sequence[int] | None = None) -> Iterator[tuple[Place, Bucket]]:
        """The buckets as they are now, in the order of the old buckets that they are split from."""
        entity, dialect = self.scan.entity, self.scan.entity.dialect
        where = "1 = 1" if only is None else f"{self._bucket} IN ({', '.join(map(str, only))})"
        rows = self._rows(f", {dialect.hash(self.columns)} AS row_hash, {entity.key_sql} AS row_key", where)
        query = (
            f"SELECT {dialect.unmerged_hint} {NUMBER}, bucket & {(1 << old_bits) - 1}, bucket, "
            f"count(*), sum(version), {dialect.members('row_hash', 'row_key')} "
            f"FROM ({rows}) r GROUP BY 1, 2, 3 ORDER BY 1, 2, 3"
        )
        for number, old, bucket, count, total, members in self.scan.snapshot.stream(query, self.seconds):
            if members is None or members.count("\n") + 1 != count:
                raise QueryError(
                    "the source cut a list of keys short; choose a key that is shorter or more distinct"
                )
            yield (number, old), Bucket(bucket, f"{count}:{total}", members)

    def _stored(self, places: Sequence[Place]) -> Iterator[str]:
        for start in range(0, len(places), _PLACES_AT_ONCE):
            wanted = [(self.batch[n].watch.id, each) for n, each in places[start : start + _PLACES_AT_ONCE]]
            with self.store.read() as tx:
                stored = buckets.members(tx, wanted)
            yield from (stored.get(each, "") for each in wanted)


def _size(bucket: Bucket) -> int:
    return 200 + len(bucket.members)


def _take_changes(old: dict[str, str], new: dict[str, str], found: Changes) -> None:
    """Leave in `old` only the keys that `new` lacks."""
    for key, after in new.items():
        before = old.pop(key, None)
        if before != after:
            found.add_unsampled(Change(key, before, after))


def _parse(members: str) -> dict[str, str]:
    lines = [line.partition(" ") for line in members.split("\n")] if members else []
    hashes = {key: row_hash for row_hash, _, key in lines}
    return hashes if len(hashes) == len(lines) else _merge(lines)


def _merge(lines: Iterable[tuple[str, str, str]]) -> dict[str, str]:
    """Rows that share a key, as those of a view can, count as one row that changes when any of them does."""
    merged = {}
    for key, same in groupby(sorted((key, row_hash) for row_hash, _, key in lines), lambda pair: pair[0]):
        hashes = [row_hash for _, row_hash in same]
        merged[key] = hashes[0] if len(hashes) == 1 else digest(" ".join(hashes), 8)
    return merged


MAX_ROWS = 5_000_000
CROWD = 1000
"""From this many watches on, a pass over the whole table comes first, to spare finding the rows of each."""
CROWD_WITH_ROLE = 50
"""These each need a query of their own."""
_BASELINE_ROWS, _COMPARED_ROWS, _MEASURED_ROWS = 200_000, 25_000, 1_000_000


class State(NamedTuple):
    shape: str
    """The entity's fingerprint."""
    region: Region | None
    region_token: str | None
    token: str
    bits: int
    columns: Sequence[str]
    """Those that the stored hashes cover."""
    types: str = ""
    """A digest of their types."""
    width: int = 0
    """How many columns the table had."""

    @classmethod
    def of(cls, text: str) -> State:
        shape, region, *rest = from_json(text)
        return cls(shape, region and (region[0], tuple(region[1])), *rest)


class _Proof(NamedTuple):
    """The states that are right for as long as the whole table has this token. It is only a short cut."""

    shape: str
    token: str | None
    states: dict[int, int]
    """The hash of each watch's state."""


class Watermark:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._proofs: dict[tuple[str, str | None], _Proof] = {}
        self._costs: dict[tuple[str, str | None], Costs] = defaultdict(Costs)
        self._unsettled: dict[str, set[int]] = defaultdict(set)

    def unsettled(self, entity_name: str) -> set[int]:
        """The watches that may change without a write, or whose latest comparison did not come to an end."""
        return self._unsettled[entity_name].copy()

    def compare(self, scan: TableScan, watches: Sequence[Watch]) -> Iterator[WatchUpdate]:
        entity, reader = scan.entity, (scan.entity.name, scan.entity.role)
        costs, is_crowd = self._costs[reader], len(watches) >= (CROWD_WITH_ROLE if entity.role else CROWD)
        is_worth_it = is_crowd and costs.favour_table(len(watches), "value", "filter")
        proof = _Proof(entity.fingerprint, whole_table(scan, costs) if is_worth_it else None, {})
        if proof.token:
            known = self._proofs.get(reader)
            proof = self._proofs[reader] = known if known and known[:2] == proof[:2] else proof
        unproved = [watch for watch in watches if proof.states.get(watch.id) != hash(watch.state)]
        ids, unsettled = {watch.id for watch in unproved}, self._unsettled[entity.name]
        unsettled |= ids
        yield from _Comparison(self._store, scan, proof, costs).run(unproved)
        unsettled -= ids & proof.states.keys() - scan.failed.keys()

    def since_saving(self, scan: TableScan, new: Mapping[int, Subscription]) -> dict[int, Changes]:
        return written_since_saving(scan, new)


@dataclass(frozen=True)
class _Comparison:
    store: Store
    scan: TableScan
    proof: _Proof
    costs: Costs
    states: dict[int, State] = field(default_factory=dict)
    tokens: dict[Region, str] = field(default_factory=dict)
    measures: dict[Match, Measure] = field(default_factory=dict)

    def run(self, watches: Sequence[Watch]) -> Iterator[WatchUpdate]:
        scan, moved = self.scan, []
        unsure = batches(
            self._probe(watches),
            lambda match: match.columns,
            lambda match: match.watch.total / _MEASURED_ROWS,
        )
        for match, now in attempt(scan, unsure, self._measure):
            self.measures[match] = now
            old = self.states.get(match.watch.id)
            if now.total > MAX_ROWS:
                scan.fail([match.watch], _too_many(scan))
            elif not old or (old.shape, old.token) != (scan.entity.fingerprint, now.token):
                moved.append(match)
            elif self._state(match).region_token not in (None, old.region_token):
                yield self._update(match)
            else:
                self._prove(match, match.watch.state)
        yield from attempt(scan, batches(moved, self._layout, self._share), self._compare)

    def _probe(self, watches: Sequence[Watch]) -> list[Match]:
        """The watches that may have changed. No filter is parsed for the others."""
        shape, known, unknown = self.scan.entity.fingerprint, [], []
        for watch in watches:
            state = State.of(watch.state) if watch.state else None
            if state:
                self.states[watch.id] = state
            if state and state.region and state.shape == shape:
                known.append((watch, state.region, state.region_token))
            else:
                unknown.append(watch)
        compiled = matches(self.scan, unknown)
        regions = [each[1] for each in known] + [
            region for each in compiled if (region := self._region(each))
        ]
        self.tokens.update(probe(self.scan, regions, self.proof.token, self.costs))
        moved = []
        for watch, region, token in known:
            if token and self.tokens.get(region) == token:
                self.proof.states[watch.id] = hash(watch.state)
            else:
                moved.append(watch)
        return compiled + matches(self.scan, moved)

    def _region(self, match: Match) -> Region | None:
        """None where rows can come and go without being written."""
        if self.scan.entity.role or not match.filter.is_stable:
            return None
        return (match.equality.column, match.equality.literals) if match.equality else WHOLE_TABLE

    def _measure(self, batch: Sequence[Match], seconds: float) -> list[tuple[Match, Measure]]:
        sizes = {match: match.watch.total for match in batch}
        if len(batch) < MANY:
            sizes |= {match: self._count(match, seconds) for match in batch if not match.watch.state}
        huge = [(match, Measure(total=size)) for match, size in sizes.items() if size > MAX_ROWS]
        if rest := [match for match, size in sizes.items() if size <= MAX_ROWS]:
            is_probed_whole = self.scan.entity.role or self._region(rest[0]) == WHOLE_TABLE
            with self.costs.timing("filter", len(rest)) if is_probed_whole else nullcontext():
                return [*huge, *measure(self.scan, rest, seconds + time_for(sum(sizes.values())))]
        return huge

    def _count(self, match: Match, seconds: float) -> int:
        """It stops at the limit, so that a huge table is refused without reading all of it."""
        rows = f"{rows_sql(self.scan.entity, [match], '1 AS one')} LIMIT {MAX_ROWS + 1}"
        return int(self.scan.snapshot.rows(f"SELECT count(*) FROM ({rows}) r", seconds)[0][0])

    def _layout(self, match: Match) -> Hashable:
        old = self.states.get(match.watch.id)
        return match.columns, old and (tuple(old.columns), old.shape, old.token == self.measures[match].token)

    def _share(self, match: Match) -> float:
        rows = max(self.measures[match].total, match.watch.total)
        return 1 if self._bits(match) else rows / (_COMPARED_ROWS if match.watch.state else _BASELINE_ROWS)

    def _bits(self, match: Match) -> int:
        old = self.states.get(match.watch.id)
        return bits_for(self.measures[match].total, old.bits if old else 0)

    def _compare(self, batch: Sequence[Match], seconds: float) -> Iterator[WatchUpdate]:
        first, now = batch[0], self.measures[batch[0]]
        old = self.states.get(first.watch.id)
        seconds += time_for(max(now.total, first.watch.total))
        reader = Reader(self.store, self.scan, batch, seconds, first.columns, self._bits(first))
        # With the same token, the table was altered but no row was written.
        if not old or old.token == now.token:
            for match, fresh in zip(batch, reader.all(), strict=True):
                yield replace(self._update(match), buckets=fresh, replaces_buckets=True)
            return
        # Compared in the columns that they had, rows do not change by gaining one.
        present = {each.name: each for each in self.scan.entity.table.columns}
        hashed = tuple(present[name] for name in old.columns if name in present) or first.columns
        found, buckets = replace(reader, columns=hashed).compare(old.bits)
        if not present.keys() >= set(old.columns) or old.types not in (
            "",
            _types(self.scan.entity.dialect, hashed),
        ):
            # The old hashes no longer tell which rows were written, so any may count as updated.
            for each in found:
                if any(change.before for change in each):
                    each.doubts += (
                        started_over("a watched column was dropped, renamed or given another type"),
                    )
        elif len(present) > old.width:
            self._add_filled(batch, [each for each in first.columns if each not in hashed], found, seconds)
        add_samples(self.scan, batch, found, seconds)
        is_rehashed = old.shape != self.scan.entity.fingerprint
        for match, changes, fresh in zip(batch, found, reader.all() if is_rehashed else buckets, strict=True):
            yield replace(self._update(match), changes=changes, buckets=fresh, replaces_buckets=is_rehashed)

    def _add_filled(
        self, batch: Sequence[Match], new: Sequence[Column], found: Sequence[Changes], seconds: float
    ) -> None:
        """The rows in which a new column no longer has the value that it was added with."""
        if not new:
            return
        entity, snapshot = self.scan.entity, self.scan.snapshot
        filled = " OR ".join(entity.dialect.is_filled(snapshot.rows, entity.table, each) for each in new)
        known = [{change.key for change in each} for each in found]
        for number, key in snapshot.stream(rows_sql(entity, batch, entity.key_sql, f"({filled})"), seconds):
            if key not in known[number]:
                known[number].add(key)
                found[number].add_unsampled(Change(key, UNKNOWN, PRESENT))

    def _state(self, match: Match) -> State:
        region, names = self._region(match), [each.name for each in match.columns]
        tokens = self.tokens.get(region) if region else None, self.measures[match].token
        entity, types = self.scan.entity, _types(self.scan.entity.dialect, match.columns)
        return State(
            entity.fingerprint, region, *tokens, self._bits(match), names, types, len(entity.table.columns)
        )

    def _update(self, match: Match) -> WatchUpdate:
        now, state = self.measures[match], self._state(match)
        text = to_json(tuple(state)).decode()
        self._prove(match, text)
        return WatchUpdate(match.watch, text, now.total, now.max_updated_at)

    def _prove(self, match: Match, state: str | None) -> None:
        """Note a state that stays right until the table is written."""
        if match.filter.is_stable and (self.proof.token or not self.scan.entity.role):
            self.proof.states[match.watch.id] = hash(state)


@lru_cache(maxsize=256)
def _types(dialect: Dialect, columns: tuple[Column, ...]) -> str:
    return digest(" ".join(each.type for each in columns), 3) if dialect.hashes_by_type else ""


def _too_many(scan: TableScan) -> Invalid:
    return Invalid(
        f'entity "{scan.entity.name}": the watch has more than {MAX_ROWS:,} rows, the limit for a watermark; '
        "narrow its extraFilter, or set `capture = true`"
    )
