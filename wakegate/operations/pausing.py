"""Pausing and resuming: one routine, a target's, an owner's or all."""

from pydantic import Field

from wakegate.daemon.parts import Parts
from wakegate.operations.lookup import owner_in, routine_in
from wakegate.operations.results import Result
from wakegate.routine.errors import Invalid, NotFound, Unavailable
from wakegate.store import edits, listing, subscriptions
from wakegate.store.database import Tx, acting_as
from wakegate.store.listing import Scope, Selection

BATCH = 5000


class Switched(Result):
    status: str
    changed: int
    unchanged: int = Field(description="Matched, but not in a state from which they switch.")


def pause(
    parts: Parts,
    reference: str | None = None,
    *,
    actor: str,
    everything: bool = False,
    target: str | None = None,
    owner: str | None = None,
    scope: Scope | None = None,
) -> Switched:
    """Checks and pending attempts stop; changes and signals add up. An attempt under way runs to its end."""
    ids, matched = _chosen(parts, ("Active",), reference, everything, target, owner, scope)
    _switch(parts, ids, "Paused", actor, skip_backlog=False)
    return Switched(status="Paused", changed=len(ids), unchanged=matched - len(ids))


def resume(
    parts: Parts,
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
    ids, matched = _chosen(parts, statuses, reference, everything, target, owner, scope)
    # The backlog ends at the latest scan, and a paused routine has had none.
    if skip_backlog and ids and (failed := parts.tracker.scan(ids).failed):
        raise Unavailable(
            f"nothing was resumed, as the backlog cannot be read: {next(iter(failed.values()))}"
        )
    _switch(parts, ids, "Active", actor, skip_backlog=skip_backlog)
    return Switched(status="Active", changed=len(ids), unchanged=matched - len(ids))


def _chosen(
    parts: Parts,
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
    with parts.store.read() as tx:
        selection = Selection(
            id=routine_in(tx, reference, scope).id if reference else None,
            target=target or None,
            owner_id=owner_in(tx, owner).id if owner else None,
            scope=scope,
        )
        matched = sum(listing.count_by_state(tx, selection).values())
        if target and not matched:
            raise NotFound(f'no routine{" of that owner" if owner else ""} has the target "{target}"')
        return edits.with_status(tx, selection, statuses), matched


def _switch(parts: Parts, ids: list[str], status: str, actor: str, *, skip_backlog: bool) -> None:
    """In batches, so that the daemon can write in between. A locked routine keeps no other waiting."""
    left = set(ids)

    def attempt(tx: Tx, batch: list[str]) -> bool | None:
        with acting_as(tx, actor):
            reached = edits.set_status(tx, batch, status)
        if skip_backlog and reached:
            subscriptions.drop_backlog(tx, reached)
            edits.drop_requests(tx, reached)
        left.difference_update(reached)
        return not left or None

    for start in range(0, len(ids), BATCH):
        with parts.store.begin() as tx:
            attempt(tx, ids[start : start + BATCH])
    try:
        if left:
            parts.store.patiently(lambda tx: attempt(tx, list(left)))
    except Unavailable:
        raise Unavailable(
            f"{len(ids) - len(left):,} of {len(ids):,} routines are now {status}; "
            "an open transaction has the rest locked, so try again"
        ) from None
