"""The `tools` task: which tools a row is shown, and which of them answers a call."""

import asyncio
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.config.values import names_mcp_servers
from megatron_easyppo.data.conversation import Chat, Observation, Problem, ToolCall, Turn
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.math import Math
from megatron_easyppo.tasks.tools.built_in import BuiltInTools
from megatron_easyppo.tasks.tools.functions import FunctionTool, error_for_the_model, tools_kwargs
from megatron_easyppo.user_code import load_function

if TYPE_CHECKING:
    from megatron_easyppo.tasks.tools.mcp_servers import McpServer

# Each has processes of its own, since a function that blocks would hold up the calls on an event loop.
type ToolMethod = Literal["call_tool", "call_tool_async"]


@dataclass(frozen=True)
class RoutedCall:
    """A tool call with the index of its provider, so that a task process need not ask every server for its tools."""

    call: ToolCall
    provider: int
    method: ToolMethod


class Tools(Math):
    """A task with native tool calls. A turn that calls no tool is the answer, which is judged as in the math task."""

    answers_tool_calls = True

    def __init__(self, config: TaskConfig) -> None:
        super().__init__(config)
        self._built_in = BuiltInTools(config)
        self._providers: list[FunctionTool | McpServer] = []
        for entry in config.tools:
            try:
                self._providers += self._providers_of(entry)
            except UserError as error:
                raise UserError(f"task.tools ({entry}): {error}") from None

    @property
    def methods(self) -> list[ToolMethod]:
        return list(dict.fromkeys(map(_method_for, self._providers)))

    @cached_property
    def _routes(self) -> dict[str, tuple[int, dict[str, Any] | None]]:
        """For each tool's name, the index of its provider, and its schema if that is the same for every row."""
        routes: list[tuple[str, tuple[int, dict[str, Any] | None]]] = []
        for place, provider in enumerate(self._providers):
            if isinstance(provider, FunctionTool):
                routes.append((provider.name, (place, None)))
            else:
                with ThreadPoolExecutor(1) as thread:  # as this thread may be running an event loop
                    schemas = thread.submit(asyncio.run, provider.schemas()).result()
                routes += [(schema["function"]["name"], (place, schema)) for schema in schemas]
        if repeated := [name for name, count in Counter(name for name, _ in routes).items() if count > 1]:
            raise UserError(f"task.tools has two tools named {repeated[0]}, which the model could not tell apart")
        if not routes:
            raise UserError("task.tools: its MCP servers have no tools")
        return dict(routes)

    def list_tools(self) -> list[str]:
        """The names of all tools. The first call asks the MCP servers for theirs."""
        return list(self._routes)

    def start(self) -> str | None:
        super().start()
        findings = [self._built_in.sandbox.describe()] if "python" in self._config.tools else []
        findings += [self._built_in.retriever.describe()] if "search" in self._config.tools else []
        return "; ".join(findings) or None

    def prompt(self, problem: Problem) -> Chat:
        if missing := [name for name in map(_name_of, problem.tools) if name not in self._routes]:
            raise ValueError(f"the row offers the tool {missing[0]}, but task.tools has only {', '.join(self._routes)}")
        return super().prompt(problem)

    def tool_schemas(self, problem: Problem) -> list[dict[str, Any]]:
        """The row's own tool schemas if it has any, and otherwise those of all tools in task.tools."""
        providers: list[Any] = self._providers
        return problem.tools or [schema or providers[place].schema(problem) for place, schema in self._routes.values()]

    def warnings(self, problem: Problem) -> list[str]:
        missing = [name for name in tools_kwargs(problem) if name not in self._routes]
        unusable = [f"have tools_kwargs for {name}, but task.tools has no tool of that name" for name in missing]
        return super().warnings(problem) + unusable

    def route(self, problem: Problem, call: ToolCall) -> RoutedCall | Observation:
        """Find the provider of a call. A malformed call or an unknown tool gives an error message for the model."""
        offered = list(map(_name_of, problem.tools)) or self.list_tools()
        if call.error:
            return error_for_the_model(f"your tool call could not be read, as {call.error}.")
        if call.name not in offered:
            return error_for_the_model(
                f"there is no tool named {call.name!r:.100}. The tools are {', '.join(offered)}."
            )
        place, _ = self._routes[call.name]
        return RoutedCall(call, place, _method_for(self._providers[place]))

    def call_tool(self, problem: Problem, routed: RoutedCall) -> Observation:
        provider = self._providers[routed.provider]
        assert isinstance(provider, FunctionTool)
        return provider.call(problem, routed.call.arguments)

    async def call_tool_async(self, problem: Problem, routed: RoutedCall) -> Observation:
        provider = self._providers[routed.provider]
        if isinstance(provider, FunctionTool):
            return await provider.call_async(problem, routed.call.arguments)
        return await provider.call(routed.call.name, routed.call.arguments)

    def program_seconds(self, problem: Problem) -> float:
        return self._built_in.sandbox.limits.wall_seconds if "python" in self._config.tools else 0

    def server_query(self, turn: Turn) -> str | None:
        match turn.tool_calls:
            case [ToolCall(name="search", arguments={"query": str(query), **others})] if not others:
                return query.strip() if self._config.retriever_url and "search" in self._config.tools else None
        return None

    def observe_queries(self, queries: list[str]) -> list[Observation]:
        return [Observation(text) for text in self._built_in.search_all(queries)]

    def score(self, problem: Problem, turns: list[Turn]) -> float:
        """Judge the last turn. If it still calls a tool, it has given no answer and earns the lowest reward."""
        return self._reward(0) if turns[-1].tool_calls else super().score(problem, turns[-1:])

    def _providers_of(self, entry: str) -> "list[FunctionTool] | list[McpServer]":
        if names_mcp_servers(entry):
            from megatron_easyppo.tasks.tools.mcp_servers import servers_of

            return servers_of(entry)
        if entry in ("python", "search"):
            return [FunctionTool(getattr(self._built_in, entry), entry)]
        return [FunctionTool(load_function(entry), re.split("[:.]", entry)[-1])]


def _method_for(provider: "FunctionTool | McpServer") -> ToolMethod:
    return "call_tool" if isinstance(provider, FunctionTool) and not provider.is_async else "call_tool_async"


def _name_of(schema: dict[str, Any]) -> str:
    return schema.get("function", schema).get("name")
