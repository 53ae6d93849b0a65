"""An A2A agent on the official SDK, which does what a wake's message says."""

import asyncio
import json
import sys
from collections import Counter

import uvicorn
from a2a.helpers import new_data_part, new_task_from_user_message, new_text_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

starts, released = Counter(), asyncio.Event()


class Desk(AgentExecutor):
    async def execute(self, context, event_queue):
        envelope = json.loads(context.get_user_input())
        order, wake_id = envelope["message"], envelope["wakeId"]
        starts[wake_id] += 1
        if order == "chat":
            await event_queue.enqueue_event(new_text_message("hello", context_id=context.context_id))
            return
        await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await task.start_work()
        if order == "wait":
            await released.wait()
        if order == "ask":
            await task.requires_input(task.new_agent_message([new_text_part("which one?")]))
        elif order == "fail once" and starts[wake_id] == 1:
            await task.failed(task.new_agent_message([new_text_part("out of ink")]))
        else:
            state = {"resumeState": {"context": context.context_id, "starts": starts[wake_id]}}
            await task.add_artifact([new_text_part("filed"), new_data_part(state)])
            await task.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


async def release(request):
    released.set()
    return Response()


if __name__ == "__main__":
    # As behind a proxy, the card has an address that its clients do not use.
    interface = AgentInterface(
        url="http://127.0.0.1:0/rpc", protocol_binding="JSONRPC", protocol_version="1.0"
    )
    card = AgentCard(name="desk", supported_interfaces=[interface], capabilities=AgentCapabilities())
    handler = DefaultRequestHandler(Desk(), InMemoryTaskStore(), card)
    routes = [*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/rpc")]
    app = Starlette(routes=[*routes, Route("/release", release)])
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), timeout_graceful_shutdown=1)
