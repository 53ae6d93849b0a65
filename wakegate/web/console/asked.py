"""Models cost money, so a form that is sent again, by a reload or a double click, does not ask them again."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from fastapi import Response

from wakegate.operations.definition import digest
from wakegate.operations.explain import Explanation
from wakegate.web.console.context import RequestContext

_MOST = 20

_answers: dict[str, Future[Explanation]] = {}
_lock = threading.Lock()


def once(ctx: RequestContext, ask: Callable[[], Explanation]) -> Explanation | None:
    """The answer that this very form had before, else a new one. None if only the browser remembers it."""
    form, mine = digest(dict(ctx.form)), Future[Explanation]()
    with _lock:
        if form not in _answers and form in _sent(ctx):
            return None
        answer = _answers.setdefault(form, mine)
        for old in list(_answers)[:-_MOST]:
            del _answers[old]
    if answer is mine:
        try:
            mine.set_result(ask())
        except Exception as error:
            mine.set_exception(error)
    return answer.result()


def remember(ctx: RequestContext, response: Response) -> None:
    """In the browser too, since a reload may reach another replica, or one that has restarted."""
    forms = dict.fromkeys([digest(dict(ctx.form)), *_sent(ctx)])
    response.set_cookie(_cookie(ctx), ".".join([*forms][:_MOST]), path=None, httponly=True, samesite="lax")


def _cookie(ctx: RequestContext) -> str:
    """A page's cookie goes to all pages below its folder, and would hide another of the same name."""
    return f"wakegate_asked_{ctx.path.count('/')}"


def _sent(ctx: RequestContext) -> list[str]:
    return [each for each in ctx.request.cookies.get(_cookie(ctx), "").split(".") if each.isalnum()]
