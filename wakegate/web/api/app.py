"""The routes under /v1, put together."""

from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from wakegate.model.envelope import Envelope
from wakegate.model.errors import Invalid, causes
from wakegate.model.reply import Reply
from wakegate.web.api import callbacks, problems, routines, runs, wakes
from wakegate.web.api.auth import PROBLEMS


def create_api() -> FastAPI:
    """It relies on `Authentication` before it."""
    bearer = HTTPBearer(
        scheme_name="token", description="api_token, or the token of an operator, an agent or a run."
    )
    api = FastAPI(
        title="wakegate",
        version=version("wakegate"),
        openapi_url="/v1/openapi.json",
        # FastAPI's own documentation pages load their scripts from other hosts.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        dependencies=[Depends(bearer)],
        responses=PROBLEMS,
        generate_unique_id_function=lambda route: route.name,
    )
    for module in (wakes, callbacks, routines, runs):
        api.include_router(module.router)
    api.webhooks.add_api_route("wake", wake, methods=["POST"])
    for kind in (HTTPException, RequestValidationError):
        api.add_exception_handler(kind, _refuse)
    api.add_middleware(problems.Catching)
    return api


def wake(envelope: Envelope) -> Reply:
    """What the daemon sends to a target of the kind `http`, and what that may answer."""
    return Reply()


async def _refuse(_: Request, error: Exception) -> Response:
    return problems.response(_plainly(error.errors()) if isinstance(error, RequestValidationError) else error)


def _plainly(findings: Any) -> Invalid:
    first = findings[0]
    if first["loc"] == ("body",) and first["type"] != "value_error":
        return Invalid("the body must be a JSON object")
    # A place begins with "body", "query" or "path".
    details: Any = [
        {
            "type": "value_error",
            "loc": each["loc"][1:],
            "ctx": {"error": each["msg"].removeprefix("Value error, ")},
        }
        for each in findings
    ]
    return Invalid(causes(ValidationError.from_exception_data("request", details)))
