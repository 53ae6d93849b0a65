"""The list of routines, and the pages and buttons of one."""

from typing import Any, get_args

from fastapi import APIRouter, Response

from wakegate.operations import control, editing, explaining, history, pausing
from wakegate.operations.detail import show
from wakegate.operations.listing import State, list_routines
from wakegate.routine.errors import Invalid
from wakegate.web.console.visit import ACTOR, SignedIn, Visit

PAGE = 50
HISTORY_PAGE = 25

router = APIRouter(prefix="/routines")


@router.get("")
def list_page(visit: SignedIn, q: str = "", state: str = "", page: str = "1") -> Response:
    if not (page.isdecimal() and len(page) < 8 and int(page)):
        raise Invalid("page: it is a number, from 1")
    found = list_routines(
        visit.parts, search=q.strip(), state=state, offset=(int(page) - 1) * PAGE, limit=PAGE
    )
    return visit.page("routines", found=found, q=q, state=state, page=int(page), states=get_args(State))


@router.get("/{routine}")
def timeline_page(visit: SignedIn, routine: str, cursor: str = "") -> Response:
    checks = history.list_checks(visit.parts, routine, cursor=cursor, limit=HISTORY_PAGE)
    runs = history.runs_of(visit.parts, checks.items)
    return _tab(visit, routine, "timeline", checks=checks, runs=runs, cursor=cursor, live=not cursor)


@router.get("/{routine}/runs")
def runs_page(visit: SignedIn, routine: str, cursor: str = "") -> Response:
    runs = history.list_runs(visit.parts, routine, cursor=cursor, limit=HISTORY_PAGE)
    return _tab(visit, routine, "runs", runs=runs, cursor=cursor)


@router.get("/{routine}/state")
def state_page(visit: SignedIn, routine: str) -> Response:
    return _tab(visit, routine, "state")


@router.get("/{routine}/revisions")
def revisions_page(visit: SignedIn, routine: str, cursor: str = "") -> Response:
    revisions = history.list_revisions(visit.parts, routine, cursor=cursor, limit=HISTORY_PAGE)
    return _tab(visit, routine, "revisions", revisions=revisions, cursor=cursor)


@router.get("/{routine}/why")
@router.post("/{routine}/why")
def why_page(visit: SignedIn, routine: str) -> Response:
    # Models cost money, so a link never asks them.
    found = explaining.explain(visit.parts, routine, models=visit.request.method == "POST")
    return _tab(visit, routine, "why", explanation=found)


@router.post("/{routine}/wake")
def wake(visit: SignedIn, routine: str) -> Response:
    return visit.go(f"routines/{control.wake(visit.parts, routine).routine.id}", done="wake")


@router.post("/{routine}/pause")
def pause(visit: SignedIn, routine: str) -> Response:
    pausing.pause(visit.parts, routine, actor=ACTOR)
    return visit.go(visit.path.removesuffix("/pause"), done="pause")


@router.post("/{routine}/resume")
def resume(visit: SignedIn, routine: str) -> Response:
    pausing.resume(visit.parts, routine, actor=ACTOR)
    return visit.go(visit.path.removesuffix("/resume"), done="resume")


@router.post("/{routine}/delete")
def delete(visit: SignedIn, routine: str) -> Response:
    editing.delete(visit.parts, routine, actor=ACTOR)
    return visit.go("routines", done="deleted")


def _tab(visit: Visit, reference: str, tab: str, **values: Any) -> Response:
    routine = show(visit.parts, reference, recent=1)
    return visit.page(f"routine/{tab}", routine=routine, home=f"routines/{routine.id}", tab=tab, **values)
