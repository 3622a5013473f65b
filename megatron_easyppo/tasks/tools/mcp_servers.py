"""The tools of MCP servers, through the official client. It takes a second to import, so it is imported lazily."""

import asyncio
import json
import os
import re
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.types import INVALID_PARAMS

from megatron_easyppo.data.conversation import Observation
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.failures import Failure
from megatron_easyppo.tasks.tools.functions import error_for_the_model

_START_SECONDS = 300  # a command such as npx may first download its server


@dataclass
class McpServer:
    name: str
    settings: dict[str, Any] = field(repr=False)  # as in an `mcpServers` file: a command or a URL
    _connection: tuple[asyncio.Future[Client], asyncio.Task[None]] | None = None

    async def schemas(self) -> list[dict[str, Any]]:
        """The JSON schemas of the server's tools, fetched over a temporary connection."""
        tools, cursor = [], None
        try:
            async with asyncio.timeout(_START_SECONDS), self._connected() as client:
                while True:
                    page = await client.list_tools(cursor=cursor)
                    tools += page.tools
                    if not (cursor := page.next_cursor):
                        break
        except Exception as error:
            raise UserError(f"the MCP server {self.name} does not list its tools: {Failure.of(error).reason}") from None
        described = ({"name": t.name, "description": t.description or "", "parameters": t.input_schema} for t in tools)
        return [{"type": "function", "function": function} for function in described]

    async def call(self, name: str, arguments: dict[str, Any]) -> Observation:
        """Call a tool. The calls of one process share a connection, which is opened again if it is lost."""
        if not self._connection or self._connection[1].done():
            ready: asyncio.Future[Client] = asyncio.Future()
            self._connection = ready, asyncio.create_task(self._stay_connected(ready))
        ready, connection = self._connection
        try:
            result = await (await asyncio.shield(ready)).call_tool(name, arguments)
        except ConnectionClosedError as error:
            connection.cancel()
            raise ConnectionError(f"the MCP server {self.name} has closed its connection: {error}") from None
        except MCPError as error:
            if error.code != INVALID_PARAMS:
                raise
            return error_for_the_model(error)
        texts = [_text_of(part) for part in result.content]
        if not texts and result.structured_content is not None:
            texts = [json.dumps(result.structured_content, ensure_ascii=False)]
        return error_for_the_model("\n".join(texts)) if result.is_error else Observation("\n".join(texts))

    async def _stay_connected(self, ready: asyncio.Future[Client]) -> None:
        """Hold the connection open in one asyncio task, since the client must be exited by the task that entered it."""
        try:
            async with self._connected() as client:
                ready.set_result(client)
                await asyncio.Future()
        except Exception as error:
            if not ready.done():
                reason = Failure.of(error).reason
                ready.set_exception(ConnectionError(f"the MCP server {self.name} does not answer: {reason}"))

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Client]:
        own = self.settings
        if "command" in own:
            variables = dict(os.environ) | own.get("env", {})
            program = StdioServerParameters(
                command=own["command"], args=own.get("args", []), env=variables, cwd=own.get("cwd")
            )
            async with Client(program) as client:
                yield client
        else:
            async with (
                httpx2.AsyncClient(headers=own.get("headers"), timeout=None) as http,  # a call has task.timeout_seconds
                Client(streamable_http_client(own["url"], http_client=http)) as client,
            ):
                yield client


def servers_of(entry: str) -> list[McpServer]:
    """The servers that an entry of task.tools names: a URL, `mcp:COMMAND`, or the name of a JSON file."""
    if entry.startswith(("http://", "https://")):
        return [McpServer(entry, {"url": entry})]
    try:
        if entry.startswith("mcp:"):
            command, *arguments = shlex.split(entry.removeprefix("mcp:"))
            return [McpServer(entry, {"command": command, "args": arguments})]
        described = json.loads(Path(entry).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"it cannot be read: {error}") from None
    servers = described.get("mcpServers") if isinstance(described, dict) else None
    if not (servers and isinstance(servers, dict)):
        raise UserError('it must be {"mcpServers": {NAME: {...}}}')
    for name, own in servers.items():
        if not (isinstance(own, dict) and own.get("command", own.get("url"))):
            raise UserError(f'the server {name} needs a "command" or a "url"')
        if own.get("type") == "sse":
            raise UserError(f"the server {name} has the type sse, but only stdio and streamable HTTP are supported")
    return [McpServer(name, _with_variables(own)) for name, own in servers.items() if not own.get("disabled")]


def _with_variables(value: Any) -> Any:
    """Replace each ${NAME} in a server's settings with that environment variable, which usually holds an API key."""

    def variable(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise UserError(f"it names the environment variable {found[1]}, which is not set")
        return os.environ[found[1]]

    if isinstance(value, dict):
        return {name: _with_variables(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_with_variables, value))
    return re.sub(r"\$\{(\w+)\}", variable, value) if isinstance(value, str) else value


def _text_of(part: Any) -> str:
    text = getattr(getattr(part, "resource", part), "text", None) or getattr(part, "uri", None)
    return str(text or "") if text or part.type == "text" else f"[{part.type} content, which you cannot see]"
