"""Making the store agree with a bundle, all or nothing, or trying a draft from one."""

import unicodedata
import uuid
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from wakegate.engine.app import App
from wakegate.engine.validate import begin_watches
from wakegate.model.config import WakeGate, storable_json
from wakegate.model.errors import Conflict, Invalid, NotFound, did_you_mean
from wakegate.model.routine import RoutineRow
from wakegate.model.zones import zone_named
from wakegate.operations import formats
from wakegate.operations.definition import Definition, canonical, row_of, state_of, with_state
from wakegate.operations.editing import refusing_duplicates
from wakegate.operations.files.bundle import Bundle, read_files
from wakegate.operations.files.export import prompt_record, routine_record, user_record
from wakegate.operations.history import Difference, differences
from wakegate.operations.results import Result
from wakegate.operations.validation import (
    BATCH,
    Problem,
    Progress,
    Validation,
    about,
    cautions,
    faults_of,
    prompt_problems,
    source_problems,
    unwatched,
)
from wakegate.store import owners, prompts, routines
from wakegate.store.database import Tx, acting_as
from wakegate.store.owners import User

Kind = Literal["user", "prompt", "routine"]

_SCHEDULE = ("schedule_mode", "cron_expression", "start_at")


class Change(Result):
    kind: Kind
    name: str
    action: Literal["create", "update", "unchanged", "delete"]
    differences: list[Difference]


@dataclass(slots=True)
class Plan:
    bundle: Bundle
    replace_state: bool
    set_name: str | None = None
    pruned: dict[str, str] = field(default_factory=dict)
    """The names of the routines to delete, by id."""
    users: dict[str, User] = field(default_factory=dict)
    """All that there will be, by name and by id."""
    rows: dict[str, RoutineRow] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)

    def names(self, kind: Kind, *actions: str) -> list[str]:
        return [each.name for each in self.changes if each.kind == kind and each.action in actions]

    def row(self, tx: Tx, definition: Definition, stored: RoutineRow | None) -> RoutineRow:
        """What an agent has saved stays, and so does a pause. Raises Invalid."""
        name, owner = definition.owner, None
        if name and not (owner := self.users.get(name) or self.users.get(name.lower())):
            hint = did_you_mean(name, self.users) or " (add it under `users:`)"
            raise Invalid(f'owner: no user has the name or id "{name}"{hint}')
        row = row_of(definition, owner, stored, tx.now)
        if not stored:
            return row._replace(id=self.bundle.ids.get(("routine", row.name), row.id))
        # A routine that has done its work stays done, unless it is given a new time.
        is_rescheduled = any(getattr(row, each) != getattr(stored, each) for each in _SCHEDULE)
        if definition.status in (None, "Active"):
            row = row._replace(
                status="Active" if stored.status == "Disabled" and is_rescheduled else stored.status
            )
        return row if self.replace_state else with_state(row, state_of(row) | state_of(stored))

    def note(self, kind: Kind, name: str, old: dict[str, Any] | None, new: dict[str, Any]) -> None:
        found = [each for each in differences(old, new) if each.path != "name"]
        # `differences` passes over an empty object that comes or goes.
        is_same = old is not None and not found and canonical(old) == canonical(new)
        action: Any = "create" if old is None else "unchanged" if is_same else "update"
        self.changes.append(Change(kind=kind, name=name, action=action, differences=found))


def assuming_prompts(bundle: Bundle) -> AbstractContextManager[None]:
    """Inside, the bundle's prompts are found as if they were stored."""
    by_id = {own: bundle.prompts[name] for (kind, name), own in bundle.ids.items() if kind == "prompt"}
    return prompts.assuming(bundle.prompts | by_id)


def plan(tx: Tx, bundle: Bundle, *, replace_state: bool) -> Plan:
    planned = Plan(bundle, replace_state, problems=list(bundle.problems), warnings=list(bundle.warnings))
    _users(tx, planned)
    known = prompts.ids(tx)
    for name, prompt in bundle.prompts.items():
        try:
            old = prompt_record(prompts.find(tx, name)) if name in known else None
        except Invalid:
            old = {}
        planned.note("prompt", name, old, prompt_record(prompt))
        if name in known and bundle.ids.get(("prompt", name), known[name]) != known[name]:
            planned.problems.append(
                Problem(subject=f'prompt "{name}"', cause=f"id: it is stored as {known[name]}")
            )
    stored = routines.named(tx, bundle.routines) | _renamed(tx, bundle)
    for name, definition in bundle.routines.items():
        subject, before = f'routine "{name}"', stored.get(name)
        try:
            row = planned.rows[name] = planned.row(tx, definition, before)
        except Invalid as error:
            planned.problems.append(Problem(subject=subject, cause=str(error)))
            continue
        if before and routines.is_same_definition(before, row):
            planned.changes.append(Change(kind="routine", name=name, action="unchanged", differences=[]))
        else:
            planned.note("routine", name, routine_record(before) if before else None, routine_record(row))
        planned.warnings += [
            Problem(subject=subject, cause=cause)
            for cause in (*_kept(definition, row), *cautions(row, tx.now))
        ]
    planned.problems += _lookalikes(tx, bundle, planned.names("routine", "create"))
    return planned


def _renamed(tx: Tx, bundle: Bundle) -> dict[str, RoutineRow]:
    """Exported routines whose names have gained or lost their owner's since they were stored."""
    rows = routines.load(tx, [own_id for _, own_id in bundle.exported if own_id])
    names = {own_id: name for (kind, name), own_id in bundle.ids.items() if kind == "routine"}
    return {
        names[own_id]: rows[own_id]
        for given, own_id in bundle.exported
        if own_id in rows
        and own_id in names
        and rows[own_id].name in (given.name, f"{given.name} ({given.owner})")
    }


def _lookalikes(tx: Tx, bundle: Bundle, created: list[str]) -> Iterator[Problem]:
    """A name that was retyped or pasted would otherwise make a second routine, and every wake twice."""

    def looks(name: str) -> str:
        return " ".join(unicodedata.normalize("NFKC", name).casefold().split())

    others = (
        {looks(name): name for name in routines.names(tx) if name not in bundle.routines} if created else {}
    )
    for name in created:
        if (other := others.setdefault(looks(name), name)) != name:
            cause = f"the routine {other!a} differs from {name!a} only in case, spaces or Unicode form"
            yield Problem(subject=f'routine "{name}"', cause=f"{cause}; use that name, or a distinct one")


def _users(tx: Tx, planned: Plan) -> None:
    users = {user.name: user for user in owners.every(tx)}
    for name, given in planned.bundle.users.items():
        old = users.get(name)
        values: dict[str, Any] = {
            key: None if value == "" else value for key, value in given.model_dump(exclude_unset=True).items()
        }
        base = old or User(planned.bundle.ids.get(("user", name)) or str(uuid.uuid4()), name)
        users[name] = user = base._replace(**values)
        planned.note("user", name, user_record(old) if old else None, user_record(user))
        try:
            zone_named(user.timezone or "UTC")
        except Invalid as error:
            planned.problems.append(Problem(subject=f'user "{name}"', cause=str(error)))
    planned.users = {user.id: user for user in users.values()} | users


def _kept(definition: Definition, row: RoutineRow) -> Iterator[str]:
    """Where the file says one thing, and the store keeps another."""
    if definition.status and definition.status != row.status:
        yield f"it stays {row.status}; `wakegate resume` makes it Active"
    if isinstance(config := definition.wake_configuration, dict):
        for key, value in state_of(row).items():
            if key in config and canonical(config[key]) != canonical(value):
                yield f"it keeps its saved {key}; --replace-state overwrites it"


class Applied(Result):
    applied: bool
    dry_run: bool
    changes: list[Change]
    problems: list[Problem] = Field(description="With any, nothing was applied.")
    warnings: list[Problem]


def apply(
    app: App,
    bundle: Bundle,
    *,
    actor: str,
    dry_run: bool = False,
    replace_state: bool = False,
    set_name: str | None = None,
    prune: bool = False,
    progress: Progress = unwatched,
) -> Applied:
    """A source that is down does not stop it: the daemon tries those watches before it uses them.

    `prune` deletes the routines that an apply of the same set created, and that the bundle no longer has.
    """
    if (prune or set_name is not None) and not (set_name and set_name.isprintable() and len(set_name) <= 255):
        raise Invalid("--prune and --set need the name of a set, as in --set support")
    planned, unchecked = _checked(app, bundle, replace_state, progress, only_changed=True)
    planned.set_name = set_name
    if prune and set_name:
        kept = {row.id for row in planned.rows.values()}
        with app.store.read() as tx:
            planned.pruned = {
                each: name for each, name in routines.of_set(tx, set_name).items() if each not in kept
            }
        planned.changes += (
            Change(kind="routine", name=name, action="delete", differences=[])
            for name in planned.pruned.values()
        )
    if applied := not (dry_run or planned.problems):
        with refusing_duplicates("one of the routines"):
            app.store.patiently(lambda tx: _write(tx, planned, actor))
        unchecked += _begin(app, planned, {each.subject for each in unchecked})
    return Applied(
        applied=applied,
        dry_run=dry_run,
        changes=[] if planned.problems else planned.changes,
        problems=planned.problems,
        warnings=planned.warnings + unchecked,
    )


def _begin(app: App, planned: Plan, warned: Collection[str]) -> Iterator[Problem]:
    subjects = {
        planned.rows[name].id: f'routine "{name}"' for name in planned.names("routine", "create", "update")
    }
    ids = list(subjects)
    for start in range(0, len(ids), BATCH):
        for each, cause in begin_watches(app, ids[start : start + BATCH]).items():
            if subjects[each] not in warned:
                yield Problem(subject=subjects[each], cause=cause)


def validate_bundle(app: App, bundle: Bundle, progress: Progress = unwatched) -> Validation:
    planned, unchecked = _checked(app, bundle, False, progress)
    problems, counts = (
        [*source_problems(app), *planned.problems, *unchecked],
        {"routines": len(bundle.routines), "prompts": len(bundle.prompts)},
    )
    return Validation(ok=not problems, problems=problems, warnings=planned.warnings, **counts)


def _checked(
    app: App, bundle: Bundle, replace_state: bool, progress: Progress, *, only_changed: bool = False
) -> tuple[Plan, list[Problem]]:
    """The plan with all its problems, and the routines whose sources could not be asked."""
    with app.store.read(seconds=0) as tx:
        planned = plan(tx, bundle, replace_state=replace_state)
    with assuming_prompts(bundle):
        planned.problems += [*prompt_problems(app, bundle.prompts), *_unstorable(bundle)]
        known = _in_service(planned) if only_changed else ()
        rows = [row for name, row in planned.rows.items() if name not in known]
        unchecked = _check_routines(app, planned, rows, tx.now, progress)
    planned.problems += _shared_workstreams(planned)
    return planned, unchecked


def _in_service(planned: Plan) -> set[str]:
    """The routines that a daemon runs without fault, just as the files have them and all that they use."""
    if planned.names("user", "update") or planned.names("prompt", "update"):
        return set()
    same = {name: planned.rows[name] for name in planned.names("routine", "unchanged")}
    return {
        n
        for n, row in same.items()
        if row.revision == row.accepted_revision and not (row.hold or row.check_error)
    }


def _check_routines(
    app: App, planned: Plan, given: list[RoutineRow], now: datetime, progress: Progress
) -> list[Problem]:
    # An inactive owner holds a routine, but is no fault in its definition.
    rows, unchecked = [row._replace(owner_is_active=True) for row in given], list[Problem]()
    for start in range(0, len(rows), BATCH):
        progress(start, len(rows))
        for row, fault in faults_of(app, rows[start : start + BATCH], now):
            (planned.problems if isinstance(fault, Invalid) else unchecked).append(about(row, fault))
    return unchecked


def _unstorable(bundle: Bundle) -> Iterator[Problem]:
    for name, prompt in bundle.prompts.items():
        try:
            storable_json(prompt.model_dump())
        except Invalid as error:
            yield Problem(subject=f'prompt "{name}"', cause=str(error))


def _shared_workstreams(planned: Plan) -> Iterator[Problem]:
    first: dict[tuple[str | None, ...], str] = {}
    for name, row in planned.rows.items():
        config = planned.bundle.routines[name].wake_configuration
        if row.target_type == "Agent" and isinstance(config, dict) and (key := config.get("workstreamKey")):
            other = first.setdefault((row.target_id.lower(), row.user_id, str(key).lower()), name)
            if other != name:
                cause = f'"{other}" has the same workstreamKey, agent and owner'
                yield Problem(subject=f'routine "{name}"', cause=cause)


def _write(tx: Tx, planned: Plan, actor: str) -> bool | None:
    """Every lock is taken before the first write, so that giving up for now leaves nothing half done."""
    bundle, edited = planned.bundle, planned.names("routine", "update")
    ids = [*(planned.rows[name].id for name in edited), *planned.pruned]
    if len(locked := routines.lock(tx, ids)) < len(ids):
        if len(routines.load(tx, ids)) < len(ids):
            raise Conflict("a routine was deleted meanwhile, and nothing was applied: try again")
        return None
    owners.create(tx, [planned.users[name] for name in planned.names("user", "create")])
    owners.redefine(tx, [planned.users[name] for name in planned.names("user", "update")])
    own_ids = {name: own for (kind, name), own in bundle.ids.items() if kind == "prompt"}
    prompts.upsert(
        tx, [bundle.prompts[name] for name in planned.names("prompt", "create", "update")], own_ids
    )
    created = [planned.rows[name] for name in planned.names("routine", "create")]
    with acting_as(tx, actor):
        for each in planned.pruned:
            routines.delete(tx, each)
        for start in range(0, len(edited), BATCH):
            # From the locked rows, since an agent may have saved its state since the plan was made.
            batch = (
                (bundle.routines[name], locked[planned.rows[name].id])
                for name in edited[start : start + BATCH]
            )
            routines.redefine(tx, [planned.row(tx, definition, stored) for definition, stored in batch])
        for start in range(0, len(created), BATCH):
            routines.create(tx, created[start : start + BATCH])
    if planned.set_name:
        routines.join_set(
            tx, planned.set_name, [row.id for row in created], [row.id for row in planned.rows.values()]
        )
    return True


@contextmanager
def draft_of(app: App, path: Path, reference: str) -> Iterator[tuple[Definition, str | None]]:
    """The definition, and the id of the stored routine if there is one. Inside, the file's prompts count."""
    bundle = read_files([path])
    for problem in bundle.problems:
        raise Invalid(f"{problem.subject}: {problem.cause}")
    with app.store.read() as tx:
        stored = routines.find(tx, reference)
    if (name := stored.name if stored else reference) not in bundle.routines:
        raise NotFound(f'{path} has no routine named "{name}"{did_you_mean(name, bundle.routines)}')
    with assuming_prompts(bundle):
        yield bundle.routines[name], stored.id if stored else None


def amended_gate(
    definition: Definition, changes: str | None, expression: str | None, threshold: float | None
) -> dict[str, Any]:
    """The definition's gate. `changes` is a JSON object of its keys, in which null removes one."""
    config = definition.wake_configuration
    own = config.get("wakeGate") if isinstance(config, dict) else None
    try:
        given = formats.from_json(changes) if changes else {}
        if not isinstance(given, dict):
            raise Invalid("write the keys of wakeGate as a JSON object")
        gate = WakeGate.respell(own if isinstance(own, dict) else {}) | WakeGate.respell(given)
    except ValueError as error:
        raise Invalid(f"--gate: {error}") from None
    if expression is not None:
        gate["tier1Expression"] = expression
    if threshold is not None:
        if not isinstance(decision := gate.get("tier2Decision"), dict):
            raise Invalid("--threshold: the gate has no tier2Decision")
        gate["tier2Decision"] = decision | {"wakeIfAtLeast": threshold}
    return gate
