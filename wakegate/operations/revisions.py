"""Who changed a routine, what deleting it would end, and putting it back as it was."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from pydantic import Field

from wakegate.engine.app import App
from wakegate.model.errors import Conflict, Invalid, NotFound
from wakegate.model.routine import RoutineRow
from wakegate.operations.definition import STATE, Definition, parsed, state_of, version_of
from wakegate.operations.history import Difference, differences
from wakegate.operations.lookup import routine_in
from wakegate.operations.results import Named, Page, Result, check_limit, serial
from wakegate.store import keys, owners, revisions, routines
from wakegate.store.database import Tx
from wakegate.store.revisions import Revision
lazy from wakegate.operations import editing


class RevisionLine(Result):
    id: int
    changed_at: datetime
    changed_by: str
    action: Literal["created", "edited", "deleted", "restored"]
    changes: list[Difference]
    can_restore: bool = Field(description="Restoring it would change something.")
    can_undo: bool = Field(description="Restoring what came before it would.")


class Deletion(Named):
    deleted_at: datetime
    deleted_by: str


class Losses(Named):
    """What deleting a routine would end."""

    live_run_id: str | None
    live_runs: int
    keys: int
    resume_state: Any


class Restoration(Named):
    """What restoring a revision would do."""

    revision: RevisionLine
    version: str | None = Field(description="Of the routine as it is. Null if it is deleted.")
    changes: list[Difference]


class _Subject(NamedTuple):
    id: str
    name: str
    stored: RoutineRow | None


def list_revisions(
    app: App, reference: str, *, cursor: str | None = None, limit: int = 50
) -> Page[RevisionLine]:
    """Of a deleted routine too."""
    check_limit(limit)
    with app.store.read() as tx:
        subject = _subject(tx, reference)
        found = revisions.of(tx, subject.id, serial(cursor), limit + 1)
        names = _owner_names(tx, found)
    earlier: list[Revision | None] = [*found[1:], None]
    lines = [_line(each, before, subject, names) for each, before in zip(found, earlier, strict=False)]
    return Page[RevisionLine].cut(lines, limit, lambda each: str(each.id))


def list_deleted(app: App, *, cursor: str | None = None, limit: int = 50) -> Page[Deletion]:
    """Newest first, until retention prunes their revisions."""
    check_limit(limit)
    with app.store.read() as tx:
        found = revisions.deletions(tx, serial(cursor), limit + 1)
    return Page[Deletion](
        items=list(map(_deletion, found[:limit])), next=str(found[limit - 1].id) if found[limit:] else None
    )


def whereabouts(app: App, reference: str) -> Deletion | Named | None:
    """A routine under its present id, which a restore changes, or else its deletion."""
    with app.store.read() as tx:
        found = _whereabouts(tx, reference)
    if isinstance(found, RoutineRow):
        return Named(id=found.id, name=found.name)
    return found and _deletion(found)


def losses(app: App, reference: str) -> Losses:
    with app.store.read() as tx:
        row = routine_in(tx, reference)
        counts = keys.counts(tx, row.id)
    return Losses(
        id=row.id,
        name=row.name,
        live_run_id=row.live_run_id,
        live_runs=counts.running + bool(row.live_run_id),
        keys=counts.keys,
        resume_state=state_of(row).get("resumeState"),
    )


def restoration(app: App, reference: str, revision: int | None, *, undo: bool = False) -> Restoration:
    with app.store.read() as tx:
        subject, found, wanted = _wanted(tx, reference, revision, undo)
        names = _owner_names(tx, [found])
    return Restoration(
        id=subject.id,
        name=subject.name,
        revision=_line(found, None, subject, names),
        version=subject.stored and version_of(subject.stored),
        changes=_changes(subject, wanted, names),
    )


def restore(
    app: App,
    reference: str,
    revision: int | None = None,
    *,
    actor: str,
    undo: bool = False,
    version: str | None = None,
) -> editing.Saved:
    """As a revision left it, or with `undo` as that found it. Without one: as before its latest.

    A routine keeps its status and its saved state. A deleted one gets back those that it had, but has a new
    id, so that nothing which was left of its watches and keys is taken for its own.
    """
    with app.store.read() as tx:
        subject, _, wanted = _wanted(tx, reference, revision, undo)
    if stored := subject.stored:
        definition = Definition.read(_lasting(wanted))
        return editing.save(
            app, definition, actor=actor, reference=stored.id, version=version or version_of(stored)
        )
    saved = editing.save(app, Definition.read(wanted), actor=actor)
    with app.store.begin() as tx:
        revisions.hand_over(tx, subject.id, saved.id)
    return saved


def _whereabouts(tx: Tx, reference: str) -> RoutineRow | Revision | None:
    if row := routines.find(tx, reference):
        return row
    latest = revisions.successor_of(tx, reference) or reference
    return routines.find(tx, latest) or revisions.deletion_of(tx, latest)


def _subject(tx: Tx, reference: str) -> _Subject:
    found = _whereabouts(tx, reference) or routine_in(tx, reference)
    if isinstance(found, RoutineRow):
        return _Subject(found.id, found.name, found)
    return _Subject(found.routine_id, _deletion(found).name, None)


def _wanted(
    tx: Tx, reference: str, number: int | None, undo: bool
) -> tuple[_Subject, Revision, dict[str, Any]]:
    subject = _subject(tx, reference)
    if number is not None and not 0 < number < 2**62:
        raise Invalid("revision: it is a number that `wakegate revisions` shows")
    found = revisions.of(tx, subject.id, number and number + 1, 1)
    if not found or number not in (None, found[0].id):
        raise NotFound(f'"{subject.name}" has no such revision, or it was pruned')
    before, after = _values(found[0].old_definition), _values(found[0].new_definition)
    if not (wanted := before if undo or number is None else after or before):
        raise Conflict(f'"{subject.name}" began with that revision, so there is nothing earlier to restore')
    if not subject.stored and (last := _values(revisions.of(tx, subject.id, None, 1)[0].old_definition)):
        wanted = _with_state_of(last, wanted)
    return subject, found[0], wanted


def _with_state_of(last: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    values, saved = _lasting(wanted) | {"status": last["status"]}, last["wake_configuration"]
    state = {key: saved[key] for key in STATE if key in saved} if isinstance(saved, dict) else {}
    if state and isinstance(config := values["wake_configuration"], dict | None):
        values["wake_configuration"] = (config or {}) | state
    return values


def _deletion(last: Revision) -> Deletion:
    name = parsed(last.old_definition)["name"]
    return Deletion(id=last.routine_id, name=name, deleted_at=last.changed_at, deleted_by=last.changed_by)


def _values(text: str | None) -> dict[str, Any] | None:
    if not (values := parsed(text)):
        return None
    return {name: _in_utc(each) if name.endswith("_at") else each for name, each in values.items()}


def _in_utc(given: str | datetime | None) -> str | None:
    """SQLite writes no offset, and a definition without one would be read in the routine's zone."""
    try:
        moment = datetime.fromisoformat(given) if isinstance(given, str) else given
    except ValueError:
        return str(given)
    return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).isoformat() if moment else None


def _lasting(values: Mapping[str, Any]) -> dict[str, Any]:
    """Without the status and the agent's state, which an older revision must not set back."""
    config = values.get("wake_configuration")
    if isinstance(config, dict):
        config = {key: each for key, each in config.items() if key not in STATE} or None
    return {name: each for name, each in values.items() if name != "status"} | {"wake_configuration": config}


def _changes(subject: _Subject, wanted: dict[str, Any], names: Mapping[str, str]) -> list[Difference]:
    if not (row := subject.stored):
        return _differences(None, wanted, names)
    present = {name: getattr(row, name) for name in routines.DEFINITION}
    present |= {name: parsed(present[name]) for name in ("starting_payload", "wake_configuration")}
    present |= {name: _in_utc(present[name]) for name in ("start_at", "end_at")}
    own = {row.user_id: row.owner_name} if row.user_id and row.owner_name else {}
    return _differences(_lasting(present), _lasting(wanted), {**names, **own})


def _differences(
    old: dict[str, Any] | None, new: dict[str, Any] | None, names: Mapping[str, str]
) -> list[Difference]:
    return [
        Difference(path="owner", old=names.get(each.old, each.old), new=names.get(each.new, each.new))
        if each.path == "user_id"
        else each
        for each in differences(old, new)
    ]


def _owner_names(tx: Tx, found: list[Revision]) -> dict[str, str]:
    texts = (text for each in found for text in (each.old_definition, each.new_definition) if text)
    users = (owners.find(tx, each) for each in {parsed(text).get("user_id") for text in texts} if each)
    return {each.id: each.name for each in users if each}


def _line(
    revision: Revision, before: Revision | None, subject: _Subject, names: Mapping[str, str]
) -> RevisionLine:
    old, new = _values(revision.old_definition), _values(revision.new_definition)
    began: Literal["created", "restored"] = "restored" if before else "created"
    return RevisionLine(
        id=revision.id,
        changed_at=revision.changed_at,
        changed_by=revision.changed_by,
        action=began if old is None else "deleted" if new is None else "edited",
        changes=_differences(old, new, names),
        can_restore=bool(_changes(subject, new or old or {}, names)),
        can_undo=bool(old and new and _lasting(old) != _lasting(new) and _changes(subject, old, names)),
    )
