"""From the name or id that someone typed to the row, and what stands between a routine and its wake."""

import shlex

from wakegate.engine.app import App
from wakegate.model.errors import Conflict, NotFound, did_you_mean
from wakegate.model.key import Key, KeySpace
from wakegate.model.routine import RoutineRow, parse
from wakegate.operations.results import Note
from wakegate.store import history, keys, owners, replicas, routines
from wakegate.store.database import Tx
from wakegate.store.dialect import storable
from wakegate.store.history import Record
from wakegate.store.owners import User
from wakegate.store.routines import Scope

ENDED = Note(kind="ended", detail="its schedule has ended", mend="move or clear its end_at")


def find(app: App, reference: str, *, scope: Scope | None = None) -> RoutineRow:
    with app.store.read() as tx:
        return routine_in(tx, reference, scope)


def routine_in(tx: Tx, reference: str, scope: Scope | None = None) -> RoutineRow:
    if row := routines.find(tx, reference, scope):
        return row
    shown = storable(reference, 255)
    hint = did_you_mean(shown, routines.names_near(tx, shown, scope))
    raise NotFound(f'no routine has the name or id "{shown}"{hint}')


def key_space(row: RoutineRow) -> KeySpace:
    return KeySpace(row.id, parse(row).config)


def key_in(row: RoutineRow, text: str) -> Key:
    return key_space(row).typed(text)


def key_row_in(tx: Tx, row: RoutineRow, text: str) -> RoutineRow:
    key = key_in(row, text)
    if found := keys.load(tx, [key.id]).get(key.id):
        return found
    raise NotFound(f'"{row.name}" has no key {key.text[:200]}: it has had no change, or was forgotten')


def run_in(tx: Tx, reference: str, scope: Scope | None = None) -> Record:
    """By its id, or by the first 8 or more characters of that."""
    found = history.runs_named(tx, reference, scope)
    if not found:
        raise NotFound(f'there is no run "{storable(reference, 80)}"')
    if found[1:]:
        raise Conflict(f'the ids of several runs begin with "{reference}": give more of it')
    return found[0]


def owner_in(tx: Tx, reference: str) -> User:
    if user := owners.find(tx, reference):
        return user
    shown = storable(reference, 255)
    hint = did_you_mean(shown, (each.name for each in owners.every(tx)))
    raise NotFound(f'no user has the name or id "{shown}"{hint}')


def out_of_service(row: RoutineRow) -> Note | None:
    name = shlex.quote(row.name)
    if row.status == "Paused":
        return Note(kind="paused", detail="the routine is paused", mend=f"run `wakegate resume {name}`")
    if row.status == "Disabled":
        return Note(kind="disabled", detail="the routine is disabled", mend=f"run `wakegate resume {name}`")
    return held(row.check_error or "") if row.hold else None


def held(cause: str) -> Note:
    return Note(
        kind="held", detail=f"the routine is held: {cause}", mend="mend that, and it resumes by itself"
    )


def require_in_service(row: RoutineRow) -> None:
    if note := out_of_service(row):
        raise Conflict(note.detail, subject=f'"{row.name}"', mend=note.mend)


def running(row: RoutineRow) -> Note | None:
    if not row.live_run_id:
        return None
    detail = f"its run {row.live_run_id} has not ended, and the next check comes after that"
    return Note(kind="running", detail=detail, mend=f"wait, or run `wakegate cancel {row.live_run_id[:8]}`")


def no_daemon(tx: Tx) -> Note | None:
    if replicas.count_alive(tx):
        return None
    return Note(
        kind="noDaemon", detail="no daemon is running", mend="start `wakegate run`, or use `run --once`"
    )


def present(*notes: Note | None) -> list[Note]:
    return [note for note in notes if note]
