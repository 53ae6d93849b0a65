"""What applying a bundle would change."""

import unicodedata
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal

from wakegate.operations.definition import Definition
from wakegate.operations.drafts import canonical, row_of, state_of, with_state
from wakegate.operations.files.bundle import Bundle
from wakegate.operations.files.exporting import prompt_record, routine_record, user_record
from wakegate.operations.history import Difference, differences
from wakegate.operations.results import Result
from wakegate.operations.validating import Problem
from wakegate.routine.cron import zone_named
from wakegate.routine.errors import Invalid, did_you_mean
from wakegate.store import edits, owners, prompts
from wakegate.store.database import Tx
from wakegate.store.owners import User
from wakegate.store.routines import Row

Kind = Literal["user", "prompt", "routine"]

_SCHEDULE = ("schedule_mode", "cron_expression", "start_at")


class Change(Result):
    kind: Kind
    name: str
    action: Literal["create", "update", "unchanged"]
    differences: list[Difference]


@dataclass(slots=True)
class Plan:
    bundle: Bundle
    replace_state: bool
    users: dict[str, User] = field(default_factory=dict)
    """All that there will be, by name and by id."""
    rows: dict[str, Row] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)

    def names(self, kind: Kind, *actions: str) -> list[str]:
        return [each.name for each in self.changes if each.kind == kind and each.action in actions]

    def row(self, tx: Tx, definition: Definition, stored: Row | None) -> Row:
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
    stored = edits.named(tx, bundle.routines)
    for name, definition in bundle.routines.items():
        subject, before = f'routine "{name}"', stored.get(name)
        try:
            row = planned.rows[name] = planned.row(tx, definition, before)
        except Invalid as error:
            planned.problems.append(Problem(subject=subject, cause=str(error)))
            continue
        planned.note("routine", name, routine_record(before) if before else None, routine_record(row))
        planned.warnings += [Problem(subject=subject, cause=cause) for cause in _kept(definition, row)]
    planned.problems += _lookalikes(tx, bundle, planned.names("routine", "create"))
    return planned


def _lookalikes(tx: Tx, bundle: Bundle, created: list[str]) -> Iterator[Problem]:
    """A name that was retyped or pasted would otherwise make a second routine, and every wake twice."""

    def looks(name: str) -> str:
        return " ".join(unicodedata.normalize("NFKC", name).casefold().split())

    others = {looks(name): name for name in edits.names(tx) if name not in bundle.routines} if created else {}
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


def _kept(definition: Definition, row: Row) -> Iterator[str]:
    """Where the file says one thing, and the store keeps another."""
    if definition.status and definition.status != row.status:
        yield f"it stays {row.status}; `wakegate resume` makes it Active"
    if isinstance(config := definition.wake_configuration, dict):
        for key, value in state_of(row).items():
            if key in config and canonical(config[key]) != canonical(value):
                yield f"it keeps its saved {key}; --replace-state overwrites it"
