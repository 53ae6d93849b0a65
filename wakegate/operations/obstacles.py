"""What stands between a routine and its wake, before any tier is asked."""

import shlex

from wakegate.operations.results import Note
from wakegate.routine.errors import Conflict
from wakegate.store import replicas
from wakegate.store.database import Tx
from wakegate.store.routines import Row


def out_of_service(row: Row) -> Note | None:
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


def require_in_service(row: Row) -> None:
    if note := out_of_service(row):
        raise Conflict(f'"{row.name}": {note.detail}; {note.mend}')


def running(row: Row) -> Note | None:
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
