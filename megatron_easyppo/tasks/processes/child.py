"""The code of a task process. The user's function runs in the main thread, as it would in a script of its own.

The process keeps one event loop, so a client that the user's code keeps works in every call.
"""

import asyncio
import inspect
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatron_easyppo.cluster.channel import Channel, answer_next_call
from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.data.conversation import Problem
from megatron_easyppo.tasks.agent_session import Address
from megatron_easyppo.tasks.failures import Failure
from megatron_easyppo.tasks.processes.agent_child import AgentOutcome, AgentRunner
from megatron_easyppo.tasks.processes.methods import Method, MethodName

# Libraries that take long to import, and open nothing as they do, so that later processes can inherit them.
_CLIENT_LIBRARIES = (
    *("openai", "openai.resources", "anthropic", "httpx", "httpx2", "requests", "aiohttp", "urllib.request"),
    *("agents", "litellm", "mcp"),
)


@dataclass(frozen=True)
class StartupInfo:
    is_async: bool
    sources: dict[str, int]  # the checksums of the user's files, as this process has imported them
    findings: dict[str, str | None]  # by task, the line that its `start` returned
    client_libraries: list[str]


class _SerialHandler:
    """Starts the task, and then runs an agent's episodes, or the calls of a function that is not `async`, in turn."""

    def __init__(self, config: TaskConfig) -> None:
        self._config = config
        self._loop = asyncio.Runner()  # for a decorator that hides an `async` function
        self.method: Method | None = None
        self.play: Callable[[Problem, Address], AgentOutcome]

    def pid(self) -> int:
        return os.getpid()

    def start(self, name: MethodName) -> StartupInfo:
        self.method = method = Method(name, self._config)
        libraries = [library for library in _CLIENT_LIBRARIES if _is_in_use(library.removesuffix(".resources"))]
        if name.method == "run":
            self.play = AgentRunner(method.function).play
            libraries.append("aiohttp")  # for `session.chat`
        return StartupInfo(method.is_async, method.sources, method.findings, libraries)

    def call(self, problem: Problem, argument: Any) -> Any:
        assert self.method
        try:
            result = self.method.function(problem, argument)
            if inspect.iscoroutine(result):
                result = self._loop.run(result)
            return self.method.checked(result, argument)
        except BaseException as error:  # even sys.exit fails only this call
            return Failure.of(error)


class _AsyncHandler:
    """Runs the calls of an `async` function concurrently."""

    def __init__(self, method: Method) -> None:
        self._method = method

    async def serve(self, connection: socket.socket) -> None:
        channel = await Channel.open(connection, self)
        await channel.receiving
        os._exit(0)  # a normal exit would wait for the user's tasks and threads

    async def ping(self) -> None:
        """Do nothing. A reply shows the pool that no call is blocking the event loop."""

    async def call(self, problem: Problem, argument: Any) -> Any:
        try:
            return self._method.checked(await self._method.function(problem, argument), argument)
        except BaseException as error:  # a cancellation too: ours comes only when nobody waits for the result
            return Failure.of(error)


def _is_in_use(library: str) -> bool:
    """Whether the installed library is imported, and not a user's module of the same name, such as `agents`."""
    file = getattr(sys.modules.get(library), "__file__", None) or ""
    return "-packages/" in file or (bool(file) and library.partition(".")[0] in sys.stdlib_module_names)


def serve(connection: socket.socket, config: TaskConfig) -> None:
    """Answer the pool's calls until it closes the connection."""
    # If a child that the user's code forks kept the connection open, this process's crash would go unnoticed.
    os.register_at_fork(after_in_child=connection.close)
    handler = _SerialHandler(config)
    while not (handler.method and handler.method.is_async):
        if not answer_next_call(connection, handler):
            return
    asyncio.run(_AsyncHandler(handler.method).serve(connection))
