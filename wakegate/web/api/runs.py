"""Runs. An agent's token reads those of its own routines."""

from typing import Annotated

from fastapi import APIRouter, Query

from wakegate.operations import control, history
from wakegate.operations.results import Page
from wakegate.web.api.auth import Administrator, Anyone, Cursor, Key, Limit, Segment

router = APIRouter(prefix="/v1/runs", tags=["runs"])

Pending = Annotated[bool, Query(description="Also those that the gate skipped since the wake before.")]


@router.get("")
def list_runs(
    caller: Anyone,
    routine: Annotated[str | None, Query(description="A routine's name or id.")] = None,
    status: history.RunStatus | None = None,
    key: Key = None,
    cursor: Cursor = None,
    limit: Limit = 50,
) -> Page[history.RunLine]:
    """Newest first."""
    return history.list_runs(
        caller.app, routine, status=status, key=key, cursor=cursor, limit=limit, scope=caller.scope
    )


@router.get("/{run}")
def show_run(caller: Anyone, run: Segment) -> history.RunDetail:
    """By its wakeId, with its envelope."""
    return history.show_run(caller.app, run, scope=caller.scope)


@router.get("/{run}/keys")
def list_changed_keys(
    caller: Anyone,
    run: Segment,
    alias: Annotated[str | None, Query(description="Only those of this watch.")] = None,
    pending: Pending = False,
    cursor: Cursor = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
) -> Page[history.ChangedKey]:
    """Every row that the run was woken for. The run's own token may ask too."""
    return history.changed_keys(
        caller.app, run, alias=alias, pending=pending, cursor=cursor, limit=limit, scope=caller.scope
    )


@router.get("/{run}/rows")
def list_changed_rows(
    caller: Anyone,
    run: Segment,
    alias: Annotated[str | None, Query(description="Only those of this watch.")] = None,
    pending: Pending = False,
    cursor: Cursor = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
) -> Page[history.ChangedRow]:
    """Like `keys`, with each row's values."""
    return history.changed_rows(
        caller.app, run, alias=alias, pending=pending, cursor=cursor, limit=limit, scope=caller.scope
    )


@router.post("/{run}/retry", status_code=202)
def retry_run(caller: Administrator, run: Segment) -> control.RunAsked:
    """Send a Failed or Cancelled run again, with the same id and envelope."""
    return control.retry(caller.app, run)


@router.post("/{run}/cancel")
def cancel_run(caller: Administrator, run: Segment) -> control.RunAsked:
    """End a run. Its changes and signals go back to the next check."""
    return control.cancel(caller.app, run, actor=caller.actor)
