"""The list of runs, and the page and buttons of one."""

from typing import get_args

from fastapi import APIRouter, Response

from wakegate.operations import control, history
from wakegate.web.console.routines import PAGE
from wakegate.web.console.visit import ACTOR, SignedIn

router = APIRouter(prefix="/runs")


@router.get("")
def list_page(visit: SignedIn, status: str = "", cursor: str = "") -> Response:
    runs = history.list_runs(visit.parts, status=status, cursor=cursor, limit=PAGE)
    return visit.page("runs", runs=runs, status=status, cursor=cursor, statuses=get_args(history.RunStatus))


@router.get("/{run}")
def run_page(visit: SignedIn, run: str) -> Response:
    found = history.show_run(visit.parts, run)
    return visit.page("run", run=found, live=found.status in ("Pending", "Running"))


@router.post("/{run}/retry")
def retry(visit: SignedIn, run: str) -> Response:
    return visit.go(f"runs/{control.retry(visit.parts, run).run_id}", done="retry")


@router.post("/{run}/cancel")
def cancel(visit: SignedIn, run: str) -> Response:
    return visit.go(f"runs/{control.cancel(visit.parts, run, actor=ACTOR).run_id}", done="cancel")
