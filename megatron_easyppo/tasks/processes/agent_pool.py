"""The processes that run an agent's episodes. Each runs one episode at a time, and is reused for the next."""

import asyncio
import os
from contextlib import suppress

from megatron_easyppo.cluster.channel import ChannelClosed
from megatron_easyppo.cluster.descendants import kill_marked
from megatron_easyppo.data.conversation import Problem
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.agent_session import Address
from megatron_easyppo.tasks.failures import CRASH, Failure
from megatron_easyppo.tasks.processes.agent_child import CANCEL_SIGNAL, AgentOutcome
from megatron_easyppo.tasks.processes.handle import ProcessSource, SourceEdited, TaskProcess
from megatron_easyppo.tasks.scores import Score

_SECONDS_TO_TIDY_UP = 5  # how long a cancelled agent gets to clean up


class AgentPool:
    """Gives each of an agent's episodes a process of its own. It must be built and used on one event loop."""

    def __init__(self, source: ProcessSource, cores: int, open_episodes: asyncio.Semaphore) -> None:
        self._source = source
        self._open_episodes = open_episodes
        self._starts = asyncio.Semaphore(cores)  # so few start at once that the episodes under way still get the cores
        self._idle: list[TaskProcess] = []
        self._tasks: set[asyncio.Task[Score | Failure | None]] = set()

    async def wait_until_started(self) -> dict[str, str | None]:
        """Start the first process. Returns its task's description, or raises what is wrong with its code."""
        self._idle.append(process := await self._source.start())
        return process.startup.findings

    async def play(self, problem: Problem, address: Address) -> Score | Failure | None:
        """Run one episode. Cancelling the call ends the agent, and every process that the agent has started."""
        has_ended = asyncio.Event()
        self._tasks.add(task := asyncio.create_task(self._play(problem, address, has_ended)))
        task.add_done_callback(self._tasks.discard)
        try:
            return await asyncio.shield(task)
        finally:
            has_ended.set()

    async def close(self) -> None:
        """Let agents finish their clean-up, then close the connections. The `ProcessStarter` ends the processes."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_SECONDS_TO_TIDY_UP + 1)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for process in self._idle:
            process.channel.close()

    async def _play(self, problem: Problem, address: Address, has_ended: asyncio.Event) -> Score | Failure | None:
        async with self._open_episodes:
            try:
                process = await self._free_process(has_ended)
            except SourceEdited as error:
                raise UserError(str(error)) from None
            except Exception as error:
                return Failure(Failure.of(error).reason, is_transient=True)
            if not process:
                return None
            outcome = await self._play_in(process, problem, address, has_ended)
            if outcome.has_left_work or has_ended.is_set():
                await process.kill()
            else:
                self._idle.append(process)
            return outcome.result

    async def _free_process(self, has_ended: asyncio.Event) -> TaskProcess | None:
        if not self._has_an_idle_process():
            async with self._starts:
                if not (self._has_an_idle_process() or has_ended.is_set()):
                    self._idle.append(await self._source.start())
        return None if has_ended.is_set() else self._idle.pop()

    def _has_an_idle_process(self) -> bool:
        while self._idle and self._idle[-1].channel.receiving.done():
            self._idle.pop()
        return bool(self._idle)

    async def _play_in(
        self, process: TaskProcess, problem: Problem, address: Address, ended: asyncio.Event
    ) -> AgentOutcome:
        reply = asyncio.create_task(process.channel.call("play", problem, address))
        ending = asyncio.create_task(ended.wait())
        try:
            await asyncio.wait([reply, ending], return_when=asyncio.FIRST_COMPLETED)
            if not reply.done():
                with suppress(ProcessLookupError):
                    os.kill(process.pid, CANCEL_SIGNAL)
            return await asyncio.wait_for(reply, _SECONDS_TO_TIDY_UP)
        except (ChannelClosed, TimeoutError):
            await asyncio.to_thread(kill_marked, process.pid)
            return AgentOutcome(CRASH, has_left_work=True)
        finally:
            reply.cancel()
            ending.cancel()
