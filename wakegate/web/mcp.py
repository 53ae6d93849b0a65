"""The MCP server: an agent's agenda as four tools."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from mcp import MCPError
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types import (
    INVALID_PARAMS,
    CallToolRequestParams,
    CallToolResult,
    ListToolsResult,
    TextContent,
    Tool,
    ToolAnnotations,
)
from pydantic import Field, ValidationError
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from wakegate.routine.config import Name
from wakegate.routine.errors import Invalid, causes, did_you_mean
from wakegate.routine.strict import Camel
from wakegate.routine.wake_request import WakeRequest
from wakegate.targets.protocol import Agenda
from wakegate.web.api.problems import explained

INSTRUCTIONS = (
    "wakegate lets you sleep until something matters. Instead of waiting or polling, call schedule_wake with "
    "what you need to carry on, and end your turn: you will be woken with that state and with what changed."
)


class ListWakes(Camel):
    """List your wakes that have not finished, with their times, watches and saved state."""


class CancelWake(Camel):
    """Be woken no more for one piece of work. Its saved state stays, should you schedule it again."""

    workstream_key: Name = Field(description="As you gave it to schedule_wake.")


class DescribeEntities(Camel):
    """List the entities that you may watch, with the columns that a filter can use and the SQL dialect."""


@dataclass(frozen=True, slots=True)
class _Tool:
    arguments: type[Camel]
    call: Callable[[Agenda, tuple[str, str | None], Any], dict[str, Any]]
    only_reads: bool = False


_TOOLS = {
    "schedule_wake": _Tool(WakeRequest, lambda agenda, who, given: agenda.schedule_wake(*who, given)),
    "list_wakes": _Tool(ListWakes, lambda agenda, who, _: {"wakes": agenda.list_wakes(*who)}, True),
    "cancel_wake": _Tool(
        CancelWake, lambda agenda, who, given: agenda.cancel_wake(*who, given.workstream_key)
    ),
    "describe_entities": _Tool(
        DescribeEntities, lambda agenda, who, _: {"entities": agenda.describe_entities(*who)}, True
    ),
}


def create_mcp() -> ASGIApp:
    listed = [_described(name, tool) for name, tool in _TOOLS.items()]

    async def list_tools(*_: Any) -> ListToolsResult:
        return ListToolsResult(tools=listed)

    server = Server(
        "wakegate",
        version=version("wakegate"),
        instructions=INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=_call_tool,
    )

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        # Nothing outlives a request, so any replica can answer the next.
        sessions = StreamableHTTPSessionManager(server, json_response=True, stateless=True)
        async with sessions.run():
            await sessions.handle_request(scope, receive, send)

    return serve


def _described(name: str, tool: _Tool) -> Tool:
    schema = tool.arguments.model_json_schema()
    hints = ToolAnnotations(read_only_hint=tool.only_reads, open_world_hint=False)
    return Tool(name=name, description=schema.pop("description"), input_schema=schema, annotations=hints)


async def _call_tool(context: ServerRequestContext[Any], params: CallToolRequestParams) -> CallToolResult:
    if not (tool := _TOOLS.get(params.name)):
        name = params.name[:80]
        raise MCPError(INVALID_PARAMS, f"there is no tool named {name!r}{did_you_mean(name, _TOOLS)}")
    assert context.request, "it is served over HTTP only"
    try:
        answer = await run_in_threadpool(_answer, context.request, tool, params.arguments or {})
    except Exception as error:
        # As a result, not as an error of the protocol, so that the model reads it and can mend its call.
        return CallToolResult(content=[TextContent(text=explained(error)[1])], is_error=True)
    return CallToolResult(content=[TextContent(text=to_json(answer).decode())], structured_content=answer)


def _answer(request: Request, tool: _Tool, arguments: dict[str, Any]) -> dict[str, Any]:
    caller, query = request.auth, request.query_params
    scope = caller.acting_for(query.get("agent"), query.get("owner"))
    try:
        given = tool.arguments.model_validate(arguments)
    except ValidationError as error:
        raise Invalid(causes(error)) from None
    return tool.call(caller.parts.agenda, (scope.agent, scope.owner_id), given)
