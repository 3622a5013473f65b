"""A task process as its pool sees it."""

import asyncio
import math
import resource
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import psutil

from megatron_easyppo.cluster.channel import Channel, ChannelClosed
from megatron_easyppo.cluster.descendants import kill_tree
from megatron_easyppo.cluster.host_memory import free_host_bytes
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.processes.child import StartupInfo
from megatron_easyppo.tasks.processes.methods import MethodName
from megatron_easyppo.tasks.processes.starter import ProcessStarter

_SHARE_OF_FREE_MEMORY = 0.25  # that one method's processes may take


@dataclass(eq=False)
class Call:
    arguments: tuple[Any, ...]
    seconds: float  # its time limit
    result: asyncio.Future[Any] = field(default_factory=asyncio.Future)
    max_calls_in_process: float = math.inf

    def finish(self, result: Any) -> None:
        if not self.result.done():  # or its caller has been cancelled
            (self.result.set_exception if isinstance(result, UserError) else self.result.set_result)(result)


@dataclass(eq=False)
class TaskProcess:
    channel: Channel
    pid: int
    startup: StartupInfo
    calls: set[Call] = field(default_factory=set)  # under way, or lost with the process
    has_frozen: bool = False

    @classmethod
    async def start(cls, name: MethodName, starter: ProcessStarter, libraries: list[str]) -> Self:
        """Start a process, and wait with no time limit until it has imported the user's code and started the task."""
        channel = await Channel.open(await starter.start_process(libraries), None)
        try:
            return cls(channel, await channel.call("pid"), await channel.call("start", name))
        except BaseException as error:
            channel.close()
            if isinstance(error, ChannelClosed):
                raise UserError("a task's process crashed or was killed as it started") from None
            raise

    def has_room_for(self, call: Call) -> bool:
        return all(len(self.calls) < each.max_calls_in_process for each in (call, *self.calls))

    async def answers_within(self, seconds: float) -> bool:
        """Whether the process has an event loop that answers a ping in time, so that no call is blocking it."""
        if not self.startup.is_async:
            return False
        try:
            await asyncio.wait_for(self.channel.call("ping"), seconds)
        except (ChannelClosed, TimeoutError):
            return False
        return True

    def max_copies(self, present: int) -> int:
        """How many processes like this one the node has room for, the `present` ones included."""
        try:
            if any(str(link.readlink()).startswith("/dev/nvidia") for link in Path(f"/proc/{self.pid}/fd").iterdir()):
                return present
            own_bytes = max(psutil.Process(self.pid).memory_full_info().uss, 1)
        except (OSError, psutil.Error):
            return present
        sockets = resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4
        return min(sockets, int(_SHARE_OF_FREE_MEMORY * (present + free_host_bytes() / own_bytes)))

    async def kill(self) -> None:
        await asyncio.to_thread(kill_tree, self.pid)
        self.channel.close()


class SourceEdited(Exception):
    pass


class ProcessSource:
    """Starts the processes of one method, and checks that all of them run the same version of the user's code."""

    def __init__(self, name: MethodName, starter: ProcessStarter) -> None:
        self._name = name
        self._starter = starter
        self._first: StartupInfo | None = None

    async def start(self) -> TaskProcess:
        process = await TaskProcess.start(
            self._name, self._starter, self._first.client_libraries if self._first else []
        )
        self._first = self._first or process.startup
        for file, checksum in process.startup.sources.items():
            if self._first.sources.get(file, checksum) != checksum:
                await process.kill()
                raise SourceEdited(
                    f"{file} was edited while the job ran, so a new task process could give different rewards"
                )
        return process
