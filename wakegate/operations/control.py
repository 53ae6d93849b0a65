"""Waking, signalling, retrying, cancelling, pausing and resuming."""

from pydantic import Field, JsonValue

from wakegate.engine.app import App
from wakegate.engine.finish import end_now
from wakegate.engine.keys import wake_by_hand
from wakegate.model.config import storable_json
from wakegate.model.errors import Conflict, Invalid, NotFound, Unavailable
from wakegate.model.routine import RoutineRow, target_key
from wakegate.model.run import Cancel
from wakegate.operations.lookup import (
    key_in,
    key_row_in,
    no_daemon,
    out_of_service,
    owner_in,
    present,
    require_in_service,
    routine_in,
    run_in,
    running,
)
from wakegate.operations.results import Named, Note, Result
from wakegate.store import check_requests, keys, routines, runs, subscriptions
from wakegate.store.database import Tx, acting_as, announce
from wakegate.store.dialect import storable
from wakegate.store.history import Record
from wakegate.store.routines import Scope, Selection

MAX_SIGNAL_BYTES = 64 * 1024
MAX_DEDUPE_KEY = 500


class Asked(Result):
    routine: Named
    notes: list[Note] = Field(description="Why it may not happen at once.")


class Signalled(Asked):
    id: int | None = Field(description="Null for a duplicate.")
    duplicate: bool = Field(description="The routine has had this dedupeKey, so nothing was added.")


class RunAsked(Asked):
    run_id: str
    status: str


def wake(app: App, reference: str, *, key: str | None = None, scope: Scope | None = None) -> Asked:
    """Ask for a wake past the gate and the limits. The schedule stays as it is."""
    with app.store.begin() as tx:
        row = routine_in(tx, reference, scope)
        require_in_service(row)
        if key is None:
            check_requests.ask(tx, [row.id], "manual")
        else:
            wake_by_hand(tx, row.id, key_in(row, key))
            row = key_row_in(tx, row, key)
        announce(tx)
        return Asked(routine=Named(id=row.id, name=row.name), notes=present(running(row), no_daemon(tx)))


def is_wake_waiting(app: App, reference: str, *, key: str | None = None) -> bool:
    """Whether a wake by hand has yet to become a run."""
    with app.store.read() as tx:
        row = routine_in(tx, reference)
        own = row.id if key is None else key_in(row, key).id
        return any(each.cause == "manual" for each in check_requests.of(tx, [own]).get(own, ()))


def signal(
    app: App,
    reference: str,
    payload: JsonValue = None,
    *,
    dedupe_key: str | None = None,
    urgent: bool = False,
    key: str | None = None,
    scope: Scope | None = None,
) -> Signalled:
    text = None if payload is None else storable_json(payload)
    if text and len(text.encode()) > MAX_SIGNAL_BYTES:
        raise Invalid("the payload of a signal is at most 64 KiB")
    if dedupe_key and storable(dedupe_key, MAX_DEDUPE_KEY) != dedupe_key:
        raise Invalid(f"a dedupe key is at most {MAX_DEDUPE_KEY} characters, and none of them NUL")
    with app.store.begin() as tx:
        row = routine_in(tx, reference, scope)
        added = routines.add_signal(
            tx, row.id, text, dedupe_key or None, urgent, None if key is None else key_in(row, key).text
        )
        notes = present(out_of_service(row), running(row), no_daemon(tx))
    return Signalled(routine=Named(id=row.id, name=row.name), notes=notes, id=added, duplicate=added is None)


def retry(app: App, run_id: str, *, scope: Scope | None = None) -> RunAsked:
    """Send a failed or cancelled run again, under its own id and with the same envelope."""

    def attempt(tx: Tx) -> RunAsked | None:
        found = run_in(tx, run_id, scope)
        wanted = _row_to_retry(tx, found)
        if not (row := keys.rows_of(tx, [wanted], lock=True).get(wanted.state_id)):
            return None
        if not (run := runs.find(tx, [found["id"]], lock=True).get(found["id"])):
            return None
        _require_retriable(run_in(tx, run.id, scope), row)
        # Or its end would take what the daemon has scheduled since for an operator's edit.
        snapshot = run.snapshot.model_copy(update={"next_run_at": row.next_run_at})
        target = target_key(row.target_type, row.target_id)
        runs.revive(tx, run.id, row.target_type, target, snapshot.text)
        routines.take_up_run(tx, row, run.id)
        announce(tx)
        routine = Named(id=row.id, name=row.name)
        return RunAsked(routine=routine, notes=present(no_daemon(tx)), run_id=run.id, status="Pending")

    return app.store.patiently(attempt)


def why_no_retry(app: App, run_id: str) -> str | None:
    """Why `retry` would refuse now."""
    with app.store.read() as tx:
        found = run_in(tx, run_id)
        try:
            _require_retriable(found, _row_to_retry(tx, found))
        except Conflict as error:
            return error.cause
    return None


def _row_to_retry(tx: Tx, run: Record) -> RoutineRow:
    """That of its routine, or of its key."""
    if not run["key_id"]:
        return routine_in(tx, run["routine_id"])
    if not (row := keys.load(tx, [run["key_id"]]).get(run["key_id"])):
        raise Conflict(
            f"the key of run {run['id']} has been forgotten", mend="use `wakegate wake --key` instead"
        )
    return row


def _require_retriable(run: Record, row: RoutineRow) -> None:
    if run["status"] not in ("Failed", "Cancelled"):
        raise Conflict(f"run {run['id']} is {run['status']}: only a Failed or Cancelled run can be retried")
    if row.live_run_id:
        raise Conflict(f"a later run, {row.live_run_id}, has taken its changes and has not ended")
    if successor := run["superseded_by"]:
        cause = f"run {run['id']} is superseded by {successor}: a later run has taken its changes"
        raise Conflict(cause, mend="use `wakegate wake` instead")
    require_in_service(row)


def cancel(app: App, run_id: str, *, actor: str, scope: Scope | None = None) -> RunAsked:
    """End a run that has not ended. Its changes and signals go back to the next check."""
    with app.store.read() as tx:
        found = run_in(tx, run_id, scope)
        run = runs.find(tx, [found["id"]])[found["id"]]
    row = end_now(app, run, Cancel(actor)).row
    return RunAsked(routine=Named(id=row.id, name=row.name), notes=[], run_id=run.id, status="Cancelled")


BATCH = 5000


class Switched(Result):
    status: str
    changed: int
    unchanged: int = Field(description="Matched, but not in a state from which they switch.")


def pause(
    app: App,
    reference: str | None = None,
    *,
    actor: str,
    everything: bool = False,
    target: str | None = None,
    owner: str | None = None,
    scope: Scope | None = None,
) -> Switched:
    """Checks and pending attempts stop; changes and signals add up. An attempt under way runs to its end."""
    ids, matched = _chosen(app, ("Active",), reference, everything, target, owner, scope)
    _switch(app, ids, "Paused", actor, skip_backlog=False)
    return Switched(status="Paused", changed=len(ids), unchanged=matched - len(ids))


def resume(
    app: App,
    reference: str | None = None,
    *,
    actor: str,
    everything: bool = False,
    target: str | None = None,
    owner: str | None = None,
    skip_backlog: bool = False,
    scope: Scope | None = None,
) -> Switched:
    """A disabled routine resumes only when it is named. `skip_backlog` drops what added up meanwhile."""
    statuses = ("Paused", "Disabled") if reference else ("Paused",)
    ids, matched = _chosen(app, statuses, reference, everything, target, owner, scope)
    # The backlog ends at the latest scan, and a paused routine has had none.
    if skip_backlog and ids and (failed := app.tracker.scan(ids).failed):
        raise Unavailable(
            f"nothing was resumed, as the backlog cannot be read: {next(iter(failed.values()))}"
        )
    _switch(app, ids, "Active", actor, skip_backlog=skip_backlog)
    return Switched(status="Active", changed=len(ids), unchanged=matched - len(ids))


def _chosen(
    app: App,
    statuses: tuple[str, ...],
    reference: str | None,
    everything: bool,
    target: str | None,
    owner: str | None,
    scope: Scope | None,
) -> tuple[list[str], int]:
    """Those in one of the statuses, and how many match in any."""
    if bool(reference) + everything + bool(target or owner) != 1:
        raise Invalid("say which routines: one by its name, or --all, or by --target and --owner")
    with app.store.read() as tx:
        selection = Selection(
            id=routine_in(tx, reference, scope).id if reference else None,
            target=target or None,
            owner_id=owner_in(tx, owner).id if owner else None,
            scope=scope,
        )
        matched = sum(routines.count_by_state(tx, selection).values())
        if target and not matched:
            raise NotFound(f'no routine{" of that owner" if owner else ""} has the target "{target}"')
        return routines.with_status(tx, selection, statuses), matched


def _switch(app: App, ids: list[str], status: str, actor: str, *, skip_backlog: bool) -> None:
    """In batches, so that the daemon can write in between. A locked routine keeps no other waiting."""
    left = set(ids)

    def attempt(tx: Tx, batch: list[str]) -> bool | None:
        with acting_as(tx, actor):
            reached = routines.set_status(tx, batch, status)
        if skip_backlog and reached:
            subscriptions.drop_backlog(tx, reached)
            routines.drop_requests(tx, reached)
            keys.drop_backlog(tx, reached)
        left.difference_update(reached)
        return not left or None

    for start in range(0, len(ids), BATCH):
        with app.store.begin() as tx:
            attempt(tx, ids[start : start + BATCH])
    try:
        if left:
            app.store.patiently(lambda tx: attempt(tx, list(left)))
    except Unavailable:
        raise Unavailable(
            f"{len(ids) - len(left):,} of {len(ids):,} routines are now {status}; "
            "an open transaction has the rest locked, so try again"
        ) from None
