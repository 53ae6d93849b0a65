"""POST /hooks/ENTITY: where deliveries arrive. Each webhook's own secret stands in for a token."""

import asyncio
from collections.abc import Sequence
from functools import partial

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from wakegate.engine import telemetry
from wakegate.engine.service import Daemon
from wakegate.settings.sources import WebhookSettings
from wakegate.sources import webhook
from wakegate.sources.webhook import Delivery
from wakegate.web.api import problems
from wakegate.web.api.auth import read_body

_INLINE_BYTES = 64 * 1024
"""Verifying and parsing more than this would hold up the event loop."""
_MOST_AT_ONCE = 500


class Hooks:
    """Deliveries that arrive while a commit is under way share the next one."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._waiting: dict[str, list[tuple[Delivery, asyncio.Future[bool]]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._answer(Request(scope, receive))
        except ClientDisconnect:
            return
        except Exception as error:
            telemetry.DELIVERIES.labels("refused").inc()
            response = problems.response(error)
        await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        hooks = self._daemon.app.settings.entities_of(WebhookSettings)
        wanted = request.scope["path"].removeprefix("/hooks/").removesuffix("/").casefold()
        # With no hint at the names that there are, since anyone may ask.
        if not (name := next((each for each in hooks if each.casefold() == wanted), None)):
            raise HTTPException(404, "there is no such webhook")
        if request.method != "POST":
            raise HTTPException(405, "send deliveries by POST", {"Allow": "POST"})
        raw = await read_body(request, webhook.MAX_BYTES)
        verify = partial(webhook.verified, hooks[name], dict(request.headers), raw)
        try:
            delivery = verify() if len(raw) <= _INLINE_BYTES else await asyncio.to_thread(verify)
        except webhook.Unverified as error:
            raise HTTPException(401, str(error)) from None
        if hooks[name].verify == "slack" and delivery.event == "url_verification":
            return JSONResponse({"challenge": delivery.body.get("challenge")})
        is_new = await self._kept(name, hooks[name], delivery)
        telemetry.DELIVERIES.labels("kept" if is_new else "duplicate").inc()
        # Slack shows a slash command's answer to its user.
        return (
            Response()
            if hooks[name].verify == "slack"
            else JSONResponse({"id": delivery.id, "duplicate": not is_new})
        )

    def _kept(self, name: str, settings: WebhookSettings, delivery: Delivery) -> asyncio.Future[bool]:
        if name not in self._waiting:
            self._waiting[name] = []
            self._tasks.add(task := asyncio.create_task(self._commit(name, settings)))
            task.add_done_callback(self._tasks.discard)
        self._waiting[name].append((delivery, result := asyncio.get_running_loop().create_future()))
        return result

    async def _commit(self, name: str, settings: WebhookSettings) -> None:
        waiting = self._waiting[name]
        while waiting:
            group, waiting[:] = waiting[:_MOST_AT_ONCE], waiting[_MOST_AT_ONCE:]
            try:
                results: Sequence[bool | Exception] = await self._daemon.app.store.write(
                    webhook.keep, name, settings, [delivery for delivery, _ in group]
                )
                self._daemon.poller.wake(name, 0.02)
            except Exception as error:
                results = [error] * len(group)
            for (_, future), result in zip(group, results, strict=True):
                if future.done():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)
        del self._waiting[name]
