"""The list of runs, and the page and buttons of one."""

from typing import get_args

from fastapi import APIRouter, Response

from wakegate.operations import control, history
from wakegate.web.console.context import SignedIn
from wakegate.web.console.routines import PAGE

router = APIRouter(prefix="/runs")


@router.get("")
def list_page(ctx: SignedIn, status: str = "", cursor: str = "") -> Response:
    runs = history.list_runs(ctx.app, status=status, cursor=cursor, limit=PAGE)
    return ctx.page("runs", runs=runs, status=status, cursor=cursor, statuses=get_args(history.RunStatus))


@router.get("/{run}")
def run_page(ctx: SignedIn, run: str) -> Response:
    found = history.show_run(ctx.app, run)
    no_retry = control.why_no_retry(ctx.app, found.id) if found.status in ("Failed", "Cancelled") else None
    return ctx.page("run", run=found, no_retry=no_retry, live=found.status in ("Pending", "Running"))


@router.post("/{run}/retry")
def retry(ctx: SignedIn, run: str) -> Response:
    return ctx.go(f"runs/{control.retry(ctx.app, run).run_id}", done="retry")


@router.post("/{run}/cancel")
def cancel(ctx: SignedIn, run: str) -> Response:
    return ctx.go(f"runs/{control.cancel(ctx.app, run, actor=ctx.actor).run_id}", done="cancel")
