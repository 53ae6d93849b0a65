"""Distinct watches. Routines that ask for the same rows with the same rights share one."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from hashlib import blake2b
from typing import Any, NamedTuple, Self

import sqlalchemy as sa
from pydantic_core import from_json

from wakegate.store.database import Tx
from wakegate.store.dialect import Dialect, columns_of
from wakegate.store.tables import BOOLEAN, INTEGER, TEXT, table

watch = table(
    "watch",
    {
        INTEGER: "id version scanned_version changed_version total",
        TEXT: "digest entity role spec mode state max_updated_at",
        BOOLEAN: "is_invalid",
    },
)
w = watch.c


@dataclass(frozen=True, slots=True)
class Spec:
    """All that makes one watch differ from another."""

    entity: str
    """Its name, case-folded."""
    filter: str = ""
    columns: Sequence[str] = ()
    ignore_actors: Sequence[str] = ()
    diffs: bool = False
    role: str | None = None
    user_id: str | None = None
    """The owner, where there is a role or the entity has other rows for each owner."""
    routine_id: str | None = None
    """Where the entity leaves a routine's own rows out."""

    @property
    def text(self) -> str:
        parts = (
            self.entity,
            self.filter,
            self.columns,
            self.ignore_actors,
            self.diffs,
            self.role,
            self.user_id,
            *filter(None, [self.routine_id]),
        )
        return json.dumps(parts, separators=(",", ":"))

    @property
    def scope(self) -> str:
        """Its entity, and the rights with which that is read. The keys' log stores it."""
        return json.dumps([self.entity, self.role, self.user_id])

    @classmethod
    def from_text(cls, text: str) -> Self:
        entity, condition, columns, actors, *rest = from_json(text)
        return cls(entity, condition, tuple(columns), tuple(actors), *rest)


class Watch(NamedTuple):
    id: int
    entity: str
    role: str | None
    spec_text: str
    version: int = 0
    """How many scans have been saved."""
    changed_version: int = 0
    """The last of them that found a change."""
    mode: str | None = None
    """The form of its state, such as watermark or capture."""
    state: str | None = None
    total: int = 0
    max_updated_at_text: str = "null"
    is_invalid: bool = False

    @property
    def spec(self) -> Spec:
        """Parsed on each use, since a quiet scan has no need of it."""
        return Spec.from_text(self.spec_text)

    @property
    def max_updated_at(self) -> Any:
        return from_json(self.max_updated_at_text)


COLUMNS = (
    *(w.id, w.entity, w.role, w.spec, w.version, w.changed_version),
    *(w.mode, w.state, w.total, w.max_updated_at, w.is_invalid),
)
_SAVED = ("id", "version", "changed_version", "mode", "state", "total", "max_updated_at")


def ensure(tx: Tx, wanted: Collection[Watch]) -> dict[str, int]:
    """The ids of these watches by their `spec_text`. They cannot be retired until the transaction ends."""
    # In one order, so that two replicas that make the same watches cannot deadlock.
    rows = sorted({(_digest(each.spec_text), each.entity, each.role, each.spec_text) for each in wanted})
    ids: dict[str, int] = {}
    # A watch that is retired between the two statements is made anew.
    while rows := [row for row in rows if row[3] not in ids]:
        tx.run(_create(tx.dialect), rows=rows)
        found = sa.select(w.spec, w.id).where(tx.dialect.among(w.digest))
        for text, watch_id in tx.run(
            found.with_for_update(read=True, key_share=True), ids=[r[0] for r in rows]
        ):
            ids[text] = watch_id
    return ids


def _digest(spec_text: str) -> str:
    return blake2b(spec_text.encode(), digest_size=16).hexdigest()


@cache
def _create(dialect: Dialect) -> sa.Executable:
    names = ("digest", "entity", "role", "spec")
    given = sa.select(dialect.batch(columns_of(watch, *names))).where(sa.true())
    return dialect.insert(watch).from_select(names, given).on_conflict_do_nothing()


def advance(tx: Tx, scanned: Sequence[Watch]) -> set[int]:
    """Save the watches that are still at the version before the given one, and return their ids."""
    if tx.dialect.is_server and len(scanned) > 1:
        tx.run(_lock(tx.dialect), ids=[each.id for each in scanned])
    rows = [
        (e.id, e.version, e.changed_version, e.mode, e.state, e.total, e.max_updated_at_text) for e in scanned
    ]
    return set(tx.run(_advance(tx.dialect), rows=rows).scalars())


@cache
def _lock(dialect: Dialect) -> sa.Executable:
    # In one order, so that two scans of overlapping watches cannot deadlock.
    return sa.select(w.id).where(dialect.among(w.id)).order_by(w.id).with_for_update(key_share=True)


@cache
def _advance(dialect: Dialect) -> sa.Executable:
    given = dialect.batch(columns_of(watch, *_SAVED))
    unmoved = (w.id == given.c.id) & (w.version == given.c.version - 1) & w.digest.is_not(None)
    update = sa.update(watch).where(unmoved).values({name: given.c[name] for name in _SAVED[1:]})
    # The store refuses a scan without this, as one by an older release.
    return update.values(scanned_version=given.c.version).returning(w.id)


def mark_invalid(tx: Tx, watch_ids: Collection[int], is_invalid: bool) -> None:
    if watch_ids:
        free = sa.select(w.id).where(tx.dialect.among(w.id)).with_for_update(key_share=True, skip_locked=True)
        tx.run(sa.update(watch).where(w.id.in_(free)).values(is_invalid=is_invalid), ids=watch_ids)


def load(tx: Tx, ids: Collection[int]) -> dict[int, Watch]:
    return {row[0]: Watch(*row) for row in tx.run(sa.select(*COLUMNS).where(tx.dialect.among(w.id)), ids=ids)}


def of_entity(tx: Tx, entity: str) -> list[Watch]:
    """Every watch of an entity that is still scanned."""
    live = (w.entity == entity.casefold()) & w.digest.is_not(None)
    return [Watch(*row) for row in tx.run(sa.select(*COLUMNS).where(live))]
