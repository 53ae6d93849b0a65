"""Saving and deleting one routine."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

import sqlalchemy.exc

from wakegate.engine.app import App
from wakegate.engine.validate import begin_watches
from wakegate.model.errors import Conflict, Invalid
from wakegate.model.routine import RoutineRow
from wakegate.operations.definition import (
    Definition,
    digest,
    parsed,
    row_of,
    state_of,
    version_of,
    with_state,
)
from wakegate.operations.lookup import owner_in, routine_in
from wakegate.operations.results import Named, Result
from wakegate.operations.validation import about, cautions, faults_of
from wakegate.store import prompts, routines, workstreams
from wakegate.store.database import Tx, acting_as, cause_of
from wakegate.store.routines import Scope

Unique = Literal["name", "workstreamKey"]
TAKEN: Mapping[Unique, str] = {
    "name": "another routine has that name",
    "workstreamKey": "another routine has the same workstreamKey, agent and owner",
}


class Saved(Result):
    id: str
    name: str
    version: str
    created: bool
    warnings: list[str]


def draft_in(tx: Tx, definition: Definition, stored: RoutineRow | None) -> RoutineRow:
    """The row that saving would make. Saved state that the definition does not mention stays."""
    owner = owner_in(tx, definition.owner) if definition.owner else None
    row = row_of(definition, owner, stored, tx.now)
    return with_state(row, state_of(stored) | state_of(row)) if stored else row


def duplicates_in(tx: Tx, row: RoutineRow) -> Iterator[Unique]:
    """What this draft shares with another routine, and may not."""
    other = routines.find(tx, row.name)
    if other and other.name == row.name and other.id != row.id:
        yield "name"
    config = parsed(row.wake_configuration)
    key = config.get("workstreamKey") if isinstance(config, dict) else None
    if isinstance(key, str) and row.target_type == "Agent":
        found = workstreams.find(tx, Scope(row.target_id, row.user_id), key.strip())
        if found and found.row.id != row.id:
            yield "workstreamKey"


def stored_as(app: App, definition: Definition, reference: str | None) -> str | None:
    """The id of the routine, if saving this would change nothing: as when one form is sent twice."""
    with app.store.read() as tx:
        stored = routines.find(tx, reference or definition.name)
        is_same = stored and version_of(draft_in(tx, definition, stored)) == version_of(stored)
    return stored.id if stored and is_same else None


def check_draft(app: App, definition: Definition, *, reference: str | None = None) -> list[str]:
    """Raises what `save` would raise for the definition itself, and returns its warnings."""
    with app.store.read() as tx:
        row = draft_in(tx, definition, routine_in(tx, reference) if reference else None)
        taken = next(duplicates_in(tx, row), None)
    faults = [fault for _, fault in faults_of(app, [row], tx.now)]
    if faults and isinstance(faults[0], Invalid):
        raise faults[0]
    if taken:
        raise Conflict(f'"{row.name}" cannot be saved: {TAKEN[taken]}')
    return [*(about(row, fault).cause for fault in faults), *cautions(row, tx.now)]


def save(
    app: App,
    definition: Definition,
    *,
    actor: str,
    reference: str | None = None,
    version: str | None = None,
) -> Saved:
    """Create a routine, or with `reference` replace one. `version` is the one that the editor began from."""
    warnings = check_draft(app, definition, reference=reference)

    def attempt(tx: Tx) -> RoutineRow | None:
        stored = None
        if reference and not (stored := locked(tx, routine_in(tx, reference))):
            return None
        row = draft_in(tx, definition, stored)
        if stored and version:
            row = _unless_overtaken(row_of(definition, None, stored, tx.now), row, stored, version)
        with acting_as(tx, actor):
            (routines.redefine if stored else routines.create)(tx, [row])
        return routines.load(tx, [row.id])[row.id]

    with refusing_duplicates(f'"{definition.name}"'):
        row = app.store.patiently(attempt)
    not_begun = begin_watches(app, [row.id])
    warnings = warnings or list(not_begun.values())
    return Saved(id=row.id, name=row.name, version=version_of(row), created=not reference, warnings=warnings)


def _unless_overtaken(submitted: RoutineRow, row: RoutineRow, stored: RoutineRow, version: str) -> RoutineRow:
    began_from, _, began_state = version.partition(".")
    if began_from != version_of(stored).partition(".")[0]:
        raise Conflict(f'"{stored.name}" was edited after you opened it: load it again, and redo your edit')
    if began_state == digest(state_of(submitted)):
        return with_state(row, state_of(stored))
    if state_of(submitted) and began_state != digest(state_of(stored)):
        raise Conflict(f'the agent of "{stored.name}" has saved a newer state than the one that you edited')
    return row


def delete(app: App, reference: str, *, actor: str, scope: Scope | None = None) -> Named:
    """Its runs, checks and signals go with it; its revisions stay."""

    def attempt(tx: Tx) -> RoutineRow | None:
        if row := locked(tx, routine_in(tx, reference, scope)):
            with acting_as(tx, actor):
                routines.delete(tx, row.id)
        return row

    row = app.store.patiently(attempt)
    return Named(id=row.id, name=row.name)


def locked(tx: Tx, row: RoutineRow) -> RoutineRow | None:
    """The row as it is now, unless someone else has it locked."""
    return routines.lock(tx, [row.id]).get(row.id)


@contextmanager
def refusing_duplicates(subject: str) -> Iterator[None]:
    try:
        yield
    except sqlalchemy.exc.IntegrityError as error:
        cause = cause_of(error)
        if "workstream" in cause:
            cause = TAKEN["workstreamKey"]
        elif "name" in cause:
            cause = TAKEN["name"]
        raise Conflict(f"{subject} cannot be saved: {cause}") from None


def choices(app: App) -> dict[str, list[str]]:
    settings = app.settings
    with app.store.read() as tx:
        prompt_names = prompts.names(tx)
    return {
        "agents": sorted(settings.agents),
        "actions": sorted(settings.actions),
        "prompts": sorted(prompt_names),
        "entities": sorted(settings.entities),
        "channels": sorted(settings.channels),
    }
