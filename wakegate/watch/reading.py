"""Fold logged changes into the net difference that a check sees."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any

from wakegate.routine.context import Delta
from wakegate.routine.routine import Routine
from wakegate.settings.root import named
from wakegate.store import changes
from wakegate.store.changes import Change, Entry, Stretch, net
from wakegate.store.database import Tx
from wakegate.store.subscriptions import Subscription
from wakegate.watch.catalog import Catalog
from wakegate.watch.plan import may_show, spec_of
from wakegate.watch.values import from_json


@dataclass(frozen=True, slots=True)
class Reading:
    deltas: dict[str, Delta] = field(default_factory=dict)
    mark: dict[str, list[list[int]]] = field(default_factory=dict)
    """Plain JSON that names exactly what was read."""


def read(
    tx: Tx,
    catalog: Catalog,
    routines: Sequence[Routine],
    subscribed: Mapping[str, Sequence[Subscription]],
    unsaved: Mapping[str, Sequence[Change]] | None = None,
) -> dict[str, Reading]:
    """`unsaved` holds, by alias, changes that are newer than any in the log."""
    # Routines that have read equally far in the same watch share one fold.
    readers: dict[tuple[tuple[Stretch, ...], str | None], int] = {}
    settings, wanted = catalog.settings, []
    for routine in routines:
        for watch in routine.config.watched_entities:
            spec = spec_of(routine, watch)
            mine = [
                e for e in subscribed.get(routine.id, ()) if e.alias == watch.key and may_show(e.watch, spec)
            ]
            positions = [p for each in mine if each.state != "new" and (p := each.position).last > p.woken]
            stretches = tuple(stretch for each in positions for stretch in each.stretches())
            reader = readers.setdefault((stretches, watch.key if unsaved else None), len(readers))
            wanted.append((routine.id, watch.key, spec, mine, positions, reader))
    logged: Iterable[Entry] = changes.entries(tx, [stretches for stretches, _ in readers])
    if unsaved:
        newer = (
            Entry(n, len(c.key), c.key, True, *c[1:])
            for (_, a), n in readers.items()
            for c in unsaved[a or ""]
        )
        logged = heapq.merge(logged, sorted(newer, key=_order), key=_order)
    folds = {n: _fold(each, settings.max_gate_rows) for n, each in groupby(logged, attrgetter("reader"))}
    readings = {routine.id: Reading() for routine in routines}
    for routine_id, alias, spec, mine, positions, reader in wanted:
        name, _ = named("entity", settings.entities, spec.entity)
        fold, visible = folds.get(reader, _NOTHING), catalog.visible(name, spec.role)
        readings[routine_id].deltas[alias] = fold.delta(name, visible, spec.diffs, mine[-1] if mine else None)
        if positions:
            readings[routine_id].mark[alias] = [list(each) for each in positions]
    return readings


_order = itemgetter(0, 1, 2)


@dataclass
class _Fold:
    counts: Counter[str] = field(default_factory=Counter)
    samples: list[tuple[str, str]] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    pending: list[str] = field(default_factory=list)
    diffs: list[dict[str, Any]] = field(default_factory=list)
    is_cut: bool = False
    lacks_diffs: bool = False
    """A row was updated, and the log does not say how."""

    def delta(
        self, entity_name: str, visible: Sequence[str], wants_diffs: bool, subscription: Subscription | None
    ) -> Delta:
        counts, names = self.counts, {each.casefold() for each in visible}

        def shown(row: dict[str, Any]) -> dict[str, Any]:
            # The settings or a REVOKE may have hidden a column since the row was logged.
            return {name: value for name, value in row.items() if name.casefold() in names} if names else row

        listed = len(self.samples) + len(self.removed) + len(self.diffs)
        is_short = listed < counts.total() - counts["pending"] or (wants_diffs and self.lacks_diffs)
        return Delta(
            entity_name,
            added_count=counts["added"],
            updated_count=counts["updated"],
            removed_count=counts["removed"],
            total_matching_count=subscription.watch.total if subscription else 0,
            max_updated_at=subscription.watch.max_updated_at if subscription else None,
            sample_records=[shown(from_json(row)) for _, row in self.samples],
            sample_keys=[from_json(key) for key, _ in self.samples],
            removed_keys=[from_json(key) for key in self.removed],
            record_change_count=counts["diffs"],
            record_changes=[each | {"changes": shown(each["changes"])} for each in self.diffs],
            truncated=self.is_cut or is_short,
            pending_count=counts["pending"],
            pending_keys=[from_json(key) for key in self.pending],
        )


_NOTHING = _Fold()


def _fold(entries: Iterable[Entry], cap: int) -> _Fold:
    fold = _Fold()
    for key, history in groupby(entries, attrgetter("key")):
        first, first_unread, diff_count = None, None, 0
        diffs: list[dict[str, Any]] = []
        for last in history:
            first = first or last
            if last.is_unread:
                first_unread = first_unread or last
                diff_count += last.diff_count
                if last.diffs and len(fold.diffs) + len(diffs) < cap:
                    diffs += from_json(last.diffs)
                    fold.is_cut |= last.is_cut
        if first and net(first, last):
            fold.counts["pending"] += 1
            if len(fold.pending) < cap:
                fold.pending.append(key)
        if kind := first_unread and net(first_unread, last):
            fold.counts[kind] += 1
            fold.lacks_diffs |= kind == "updated" and not diff_count
            if diff_count:
                fold.counts["diffs"] += diff_count
                fold.diffs += diffs[: cap - len(fold.diffs)]
            if kind == "removed" and len(fold.removed) < cap:
                fold.removed.append(key)
            elif kind != "removed" and last.sample and len(fold.samples) < cap:
                fold.samples.append((key, last.sample))
            fold.is_cut |= last.is_cut
    return fold
