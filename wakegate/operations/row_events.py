"""What became of one row's logged changes: which run took them, or which check said no.

A run's snapshot has the versions that it read, so a run is known for certain. A check keeps only some of its
rows, so one that does not list the row is found by its time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import groupby
from typing import Any, Literal, NamedTuple

from pydantic import Field

from wakegate.changes.entity import MASK, from_json
from wakegate.changes.subscriptions import may_show, spec_of
from wakegate.engine.app import App
from wakegate.model.config import WatchedEntity
from wakegate.model.key import Key, KeySpace
from wakegate.model.routine import Routine
from wakegate.model.run import RunSnapshot
from wakegate.operations.evidence import Evidence, columns_named
from wakegate.operations.history import CheckLine, RunLine
from wakegate.operations.results import Result
from wakegate.store import history, keys, row_history, subscriptions
from wakegate.store.changes import ChangeKind, Cursor, doubts_of
from wakegate.store.database import Tx
from wakegate.store.row_history import Log, LoggedChange

MOST_CHANGES = 20
_CHECKS_TRIED = 5
_CLOCK_SLACK = timedelta(minutes=5)

Fate = Literal["waiting", "running", "delivered", "refused", "undone", "unknown"]


class RowEvent(Result):
    """The changes of the row that met the gate together."""

    found_at: datetime | None = Field(description="Null while no scan has saved it.")
    kind: ChangeKind | Literal["changed"]
    fate: Fate
    detail: str
    record: dict[str, Any] | None = Field(None, description="The row after the change, if that was kept.")
    key: Any = Field(None, description="With forEach: the key that it went to.")
    check: CheckLine | None = Field(None, description="The one that said no.")
    values: list[tuple[str, Any]] = Field([], description="What the expression that said no read.")
    run: RunLine | None = Field(None, description="The latest that it went out with.")
    doubts: list[str] = Field([], description="Why the evidence may not have been whole.")


class _Reach(NamedTuple):
    """How far one run read in a log."""

    run_id: str
    status: str
    woken: int
    checked: int
    last: int


class _Ending(NamedTuple):
    fate: Fate
    run_id: str | None = None
    check_id: int | None = None


@dataclass
class RowPast:
    """Of one row in one watch, as far as that was read with the rights that the routine has now."""

    app: App
    tx: Tx
    routine: Routine
    watched: WatchedEntity
    row_keys: Sequence[str]
    _checked: dict[Log, int] = field(default_factory=dict)
    _keys: dict[Log, Key] = field(default_factory=dict)
    _reaches: dict[Log, list[_Reach]] = field(default_factory=dict)
    _evidence: dict[int, Evidence | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._spec = spec_of(self.app.settings, self.routine, self.watched)
        self._subscribed = [
            each
            for each in subscriptions.of(self.tx, [self.routine.id])[self.routine.id]
            if each.alias == self.watched.key and each.state != "new" and may_show(each.watch, self._spec)
        ]

    @property
    def began_at(self) -> datetime | None:
        return self._subscribed[0].saved_at if self._subscribed else None

    @property
    def is_whole(self) -> bool:
        """Whether no change since the watch began can have been pruned."""
        kept_from = self.tx.now - timedelta(days=self.app.settings.retention.days)
        return not any(
            e.saved_at < kept_from or row_history.has_forgotten(self.tx, e) for e in self._subscribed
        )

    def changes(self, record: dict[str, Any] | None) -> list[LoggedChange]:
        """The latest, oldest first. `record` is the row as it is now."""
        found = list[LoggedChange]()
        for each in self._subscribed:
            self._checked[each.id] = each.checked_version
            found += row_history.in_subscription(self.tx, each, self.row_keys, MOST_CHANGES)
        if self.routine.config.for_each:
            unsplit = [each for each in found if each.version > self._checked[each.log]]
            found = [*self._of_keys([record, *(from_json(e.sample) for e in found if e.sample)]), *unsplit]
        # A row that moves leaves one key as it joins another.
        found.sort(key=lambda each: (each.found_at, each.version, each.new_hash is not None))
        return found[-MOST_CHANGES:]

    def _of_keys(self, records: Sequence[dict[str, Any] | None]) -> Iterator[LoggedChange]:
        config, spec = self.routine.config, self._spec
        space, by = KeySpace(self.routine.id, config), config.for_each.by if config.for_each else ()
        likely = [space.null]
        if self.watched is space.watch:
            likely += (space.key(from_json(each)) for each in self.row_keys)
            likely += keys.of_rows(self.tx, [space.id_of(f"row {each}") for each in self.row_keys]).values()
            for record in filter(None, records if by else ()):
                values = [value for name in by for _, value in columns_named(record, [name])]
                likely.append(space.key(values[0] if len(values) == 1 else values))
        self._keys = {each.id: each for each in reversed(likely)}
        ids = [each.id for each in self._keys.values()]
        for key_id, row in keys.load(self.tx, ids).items():
            if row.key:
                self._keys[key_id], self._checked[key_id] = row.key, row.key.checked_version
        for alias, scope, change in row_history.in_keys(self.tx, ids, self.row_keys, MOST_CHANGES):
            is_own = alias == self.watched.key or alias not in config.aliases
            if is_own and scope == spec.scope:
                yield change

    def events(self, changes: Sequence[LoggedChange]) -> list[RowEvent]:
        """Newest first."""
        groups = groupby(changes, lambda each: (each.log, self._ending(each, changes[0].found_at)))
        return [self._event(list(group), ending) for (_, ending), group in groups][::-1]

    def _ending(self, change: LoggedChange, since: datetime) -> _Ending:
        runs = [each for each in self._runs(change.log, since) if each.woken < change.version <= each.last]
        last = runs[-1] if runs else None
        # A key that was forgotten has no cursor, and had nothing unread.
        if change.version > self._checked.get(change.log, change.version):
            is_live = last and last.status in ("Pending", "Running")
            return _Ending("running" if is_live else "waiting", last.run_id if last else None)
        success = next((each for each in runs if each.status == "Success"), None)
        if success and success.checked < change.version:
            return _Ending("delivered", success.run_id)
        check_id = self._refusal(change)
        return _Ending(
            "refused" if check_id or success else "unknown", success.run_id if success else None, check_id
        )

    def _runs(self, log: Log, since: datetime) -> list[_Reach]:
        if log not in self._reaches:
            reaches = self._reaches[log] = []
            found = row_history.snapshots(self.tx, self.routine.id, _key_id(log), since - _CLOCK_SLACK)
            for run_id, status, basis in found:
                snapshot = RunSnapshot.model_validate_json(basis)
                if key := snapshot.key:
                    reaches.append(
                        _Reach(run_id, status, key.woken_version, key.checked_version, key.changed_version)
                    )
                cursors = (Cursor(*each) for read in (snapshot.cursors or {}).values() for each in read)
                reaches += (
                    _Reach(run_id, status, e.woken, e.checked, e.last)
                    for e in cursors
                    if e.subscription_id == log
                )
        return self._reaches[log]

    def _refusal(self, change: LoggedChange) -> int | None:
        tried = row_history.refusals(
            self.tx, self.routine.id, _key_id(change.log), change.found_at, _CHECKS_TRIED
        )
        for check_id in tried:
            if check_id not in self._evidence:
                record = history.one_check(self.tx, check_id)
                self._evidence[check_id] = Evidence(record) if record else None
            if (evidence := self._evidence[check_id]) and self._lists(evidence, change) is not False:
                return check_id
        return None

    def _lists(self, evidence: Evidence, change: LoggedChange) -> bool | None:
        """None where it kept too few of its rows to tell."""
        deltas = evidence.deltas
        renamed = (each for each in deltas.values() if each.entity_name.casefold() == self._spec.entity)
        if not (delta := deltas.get(self.watched.key) or next(renamed, None)):
            return False
        listed = [*delta.sample_keys, *delta.removed_keys]
        if from_json(change.row_key) in listed:
            return True
        return None if len(listed) < delta.changed_count else False

    def _event(self, changes: Sequence[LoggedChange], ending: _Ending) -> RowEvent:
        first, last = changes[0], changes[-1]
        kind = "added" if first.old_hash is None else "removed" if last.new_hash is None else "updated"
        told: dict[str, Any] = {
            "found_at": last.found_at,
            "key": key.value if (key := self._keys.get(last.log)) else None,
        }
        if first.old_hash == last.new_hash:
            return RowEvent(
                kind="changed", fate="undone", detail="The change was undone before a check saw it.", **told
            )
        sample = last.sample if last.new_hash is not None else None
        record = self.app.tracker.shown(self._spec.entity, self._spec.role, sample) if sample else None
        doubts = (doubt for each in changes if each.doubts for doubt in doubts_of(each.doubts))
        shown = {"", *(name for name, value in (record or {}).items() if value != MASK)}
        told["doubts"] = list(dict.fromkeys(each.detail for each in doubts if each.column in shown))
        runs = history.runs_among(self.tx, [ending.run_id]) if ending.run_id else []
        run = RunLine.model_validate(runs[0]) if runs else None
        evidence = self._evidence.get(ending.check_id or 0)
        detail = _in_words(ending.fate, run, evidence.check if evidence else None)
        if evidence:
            told |= {
                "check": evidence.check,
                "values": evidence.read_in(self.watched.key, record) + evidence.values(),
            }
            if not self._lists(evidence, last):
                detail += " That check is known only by its time, as it kept just some of its rows."
        return RowEvent.model_validate(
            told | {"kind": kind, "fate": ending.fate, "detail": detail, "record": record, "run": run}
        )


def _key_id(log: Log) -> str | None:
    return log if isinstance(log, str) else None


def _in_words(fate: Fate, run: RunLine | None, check: CheckLine | None) -> str:
    named = f"Run {run.id[:8]}" if run else "A run"
    match fate:
        case "waiting" if run:
            ended = "was cancelled" if run.status == "Cancelled" else "failed"
            return f"{named} took it but {ended}, so it waits for the next check."
        case "waiting":
            return "It waits for the next check."
        case "running":
            return f"{named} has taken it, and has not ended."
        case "delivered":
            return f"{named} took it, and succeeded."
        case "refused":
            tier = check and check.decided_by_tier.replace("Tier", "Tier ").replace(
                "Learned", "The learned gate"
            )
            said = f"{tier} said no." if tier else "A check said no, but history no longer tells which."
            return f"{said} {named} later listed it as pending." if run else said
    return (
        "History no longer tells what became of it: its check or run was pruned, or the backlog was skipped."
    )
