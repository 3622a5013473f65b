"""A task process as its pool sees it."""

import asyncio
from asyncio.subprocess import Process
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from megatron_easyppo.cluster.channel import Channel, ChannelClosed, start_child
from megatron_easyppo.config.sections import TaskConfig
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.processes.methods import MethodName
from megatron_easyppo.tasks.processes.protocol import Greeting

_PULSE_SECONDS = 0.25


class TaskProcess:
    def __init__(self, guardian: Process, channel: Channel, greeting: Greeting) -> None:
        self._guardian = guardian
        self._channel = channel
        self.greeting = greeting
        self.has_frozen = False
        self._time_limits: list[float] = []  # of the calls under way

    @property
    def is_alive(self) -> bool:
        return not self._channel.receiving.done()

    async def call(self, arguments: tuple[Any, ...], seconds: float) -> Any:
        """Raises ChannelClosed if the process crashes or freezes meanwhile."""
        self._time_limits.append(seconds)
        try:
            return await self._channel.call("call", *arguments, seconds)
        finally:
            self._time_limits.remove(seconds)

    async def is_only_waiting(self) -> bool:
        """Whether its calls all sleep or wait for the network, so that more of them would cost the others nothing.

        A plain function's child process counts as work: most graders that start one assume that they run alone.
        """
        if _has_a_running_thread(self.greeting.pid):
            return False
        try:
            has_children = await self._channel.call("has_children")  # a blocked event loop does not answer
        except ChannelClosed:
            return False
        if has_children and not self.greeting.is_async:
            return False
        await asyncio.sleep(0.002)  # for the thread that has answered to fall asleep again
        return not _has_a_running_thread(self.greeting.pid)

    async def watch(self) -> None:
        """The process times its own calls, but cannot while one of them holds the interpreter or the event loop."""
        with suppress(ChannelClosed):
            while self._guardian.returncode is None:
                await asyncio.sleep(_PULSE_SECONDS)
                if self._time_limits:
                    try:
                        await asyncio.wait_for(self._channel.call("has_children"), max(self._time_limits))
                    except TimeoutError:
                        self.has_frozen = True
                        break
        self._channel.close()  # after a crash, a child that it has forked may still hold the other end


@asynccontextmanager
async def task_process(name: MethodName, config: TaskConfig) -> AsyncIterator[TaskProcess]:
    """Waits, with no time limit, until the user's code is imported and the task has started."""
    guardian, channel = await start_child("megatron_easyppo.tasks.processes.child", (name, config))
    try:
        try:
            process = TaskProcess(guardian, channel, await channel.call("greet"))
        except ChannelClosed:
            raise UserError(f"a task's process ended as it started, with status {await guardian.wait()}") from None
        watching = asyncio.create_task(process.watch())
        try:
            yield process
        finally:
            watching.cancel()
    finally:
        channel.close()
        assert guardian.stdin
        guardian.stdin.close()
        await guardian.wait()


def _has_a_running_thread(pid: int) -> bool:
    """One that computes, waits for a core or reads from a disk. CPU time would miss those that wait."""
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                if (thread / "stat").read_bytes().rpartition(b") ")[2][:1] != b"S":
                    return True
        return False
    return True
