"""The processes that run one of a task's methods, and which of them takes a call.

Up to `size` calls begin at once, each in a process of its own. While those under way only wait, as for a judge's reply,
as many again may begin: beside others on an event loop if the function is `async`, and otherwise in further processes.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Coroutine
from typing import Any

from megatron_easyppo.cluster.channel import ChannelClosed
from megatron_easyppo.cluster.descendants import more_are_at_work
from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.failures import CRASH, Failure
from megatron_easyppo.tasks.processes.child import StartupInfo
from megatron_easyppo.tasks.processes.handle import Call, ProcessSource, SourceEdited, TaskProcess

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_IDLE_POLL_SECONDS = 0.1
_PING_SECONDS = 0.1
_FROZEN_SECONDS = 2  # after a call times out, its process counts as frozen if it answers no ping within this time
# When a process is lost with several calls, they are made again in sets this many times smaller, until one is alone.
_NARROWING = 8


class ProcessPool:
    """Runs the calls of one method in task processes. It must be built and used on one event loop."""

    def __init__(self, source: ProcessSource, config: TaskConfig, size: int) -> None:
        self._source = source
        self._config = config
        self._size = size
        self._queue: deque[Call] = deque()
        self._has_calls = asyncio.Event()
        self._processes: list[TaskProcess] = []  # those that take calls
        self._starting = 0
        self._may_grow = True
        self._start_errors: deque[Failure | UserError] = deque()  # each takes a process's place, until a call gets it
        self._first: asyncio.Future[StartupInfo] = asyncio.Future()
        # Oldest first. A call that began beyond the pool's size has the time at which its time limit last restarted.
        self._under_way: dict[Call, float | None] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._dispatch()
        self._spawn(self._admit_more_while_all_wait())

    async def wait_until_started(self) -> dict[str, str | None]:
        """Wait for the first process. Returns its tasks' descriptions, or raises what is wrong with their code."""
        return (await self._first).findings

    async def call(self, arguments: tuple[Any, ...], seconds: float) -> Any:
        """The method's checked result, or a Failure."""
        self._queue.append(call := Call(arguments, seconds))
        self._dispatch()
        return await call.result

    async def close(self) -> None:
        """Stop dispatching and close the connections. The `ProcessStarter` ends the processes themselves."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for process in self._processes:
            process.channel.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _dispatch(self) -> None:
        """Begin the queued calls that fit within the pool's size, and replace lost processes. Run after any change."""
        while self._queue and self._start_errors:
            self._queue.popleft().finish(self._start_errors.popleft())
        if self._queue and (room := self._size - sum(bool(process.calls) for process in self._processes)) > 0:
            self._begin_in_idle_processes(room)
        for _ in range(self._size - len(self._processes) - self._starting - len(self._start_errors)):
            self._starting += 1
            self._spawn(self._replace_process())
        (self._has_calls.set if self._queue else self._has_calls.clear)()

    def _begin_in_idle_processes(self, most: int) -> int:
        """Begin at most `most` queued calls, each in an idle process. Returns how many began."""
        idle = [process for process in self._processes if not process.calls][: min(most, len(self._queue))]
        for process in idle:
            self._begin(process)
        return len(idle)

    def _begin(self, process: TaskProcess) -> None:
        call = self._queue.popleft()
        process.calls.add(call)
        self._under_way[call] = time.monotonic() if len(self._under_way) >= self._size else None
        self._spawn(self._run_call(call, process))

    async def _admit_more_while_all_wait(self) -> None:
        while True:
            await self._has_calls.wait()
            before = len(self._under_way)
            # Check twice, as a program that computes may also pause for a moment.
            if await self._all_are_waiting() and await self._all_are_waiting():
                room = min(len(self._under_way), len(self._queue))
                room -= self._begin_in_idle_processes(room)
                await self._begin_beside_others_or_grow(room)
                self._dispatch()
            if len(self._under_way) <= before:
                await asyncio.sleep(_IDLE_POLL_SECONDS)  # to look at a full node's processes takes a while

    async def _all_are_waiting(self) -> bool:
        """Whether the busy processes only wait. In a large pool a few may compute, so one hang blocks no others."""
        await asyncio.sleep(_POLL_SECONDS)
        busy = [process.pid for process in self._processes if process.calls]
        return bool(busy and self._queue) and not await asyncio.to_thread(more_are_at_work, busy, self._size // 8)

    async def _begin_beside_others_or_grow(self, room: int) -> None:
        if not room:
            return
        processes = [process for process in self._processes if process.startup.is_async]
        answers = await asyncio.gather(*(process.answers_within(_PING_SECONDS) for process in processes))
        responsive = [process for process, answer in zip(processes, answers, strict=True) if answer]
        if not responsive:
            await self._grow(room)
            return
        for _ in range(min(room, len(self._queue))):
            willing = [each for each in responsive if each in self._processes and each.has_room_for(self._queue[0])]
            if willing:
                self._begin(min(willing, key=lambda process: len(process.calls)))

    async def _grow(self, count: int) -> None:
        async def add_processes(count: int) -> None:
            for _ in range(count):
                if not (self._may_grow and self._queue):
                    return
                try:
                    self._add(await self._start_process())
                    self._begin_in_idle_processes(1)
                except Exception as error:  # the calls can wait for the processes that exist
                    self._may_grow = False
                    log.warning("the task goes on with %d processes, as another failed to start: %s", present, error)

        if present := len(self._processes):
            count = min(count, self._processes[0].max_copies(present) - present)
            lanes = self._size + 2  # so few start at once that the calls under way still get the cores
            await asyncio.gather(*(add_processes(len(range(lane, count, lanes))) for lane in range(lanes)))

    async def _replace_process(self) -> None:
        try:
            self._add(await self._start_process())
        except Exception as error:
            if not self._first.done():
                self._first.set_exception(error)
            is_fatal = isinstance(error, SourceEdited)
            self._start_errors.append(UserError(str(error)) if is_fatal else Failure(Failure.of(error).reason, True))
        self._starting -= 1
        self._dispatch()

    async def _start_process(self) -> TaskProcess:
        process = await self._source.start()
        if not self._first.done():
            self._first.set_result(process.startup)
        return process

    def _add(self, process: TaskProcess) -> None:
        self._processes.append(process)
        self._spawn(self._tidy_up_after(process))

    async def _tidy_up_after(self, process: TaskProcess) -> None:
        await asyncio.wait([process.channel.receiving])
        self._retire(process)
        self._dispatch()
        await process.kill()

    def _retire(self, process: TaskProcess) -> None:
        if process in self._processes:
            self._processes.remove(process)

    async def _run_call(self, call: Call, process: TaskProcess) -> None:
        try:
            call.finish(None if call.result.done() else await self._result(call, process))
            process.calls.remove(call)
            if process not in self._processes and not process.calls:
                process.channel.close()
        except ChannelClosed:
            self._retire(process)
            self._requeue_or_fail(call, process)
        del self._under_way[call]
        self._dispatch()

    async def _result(self, call: Call, process: TaskProcess) -> Any:
        began = time.monotonic()
        reply = asyncio.create_task(process.channel.call("call", *call.arguments))
        try:
            while not reply.done() and (left := (self._under_way[call] or began) + call.seconds - time.monotonic()) > 0:
                await asyncio.wait([reply], timeout=left)
            if not reply.done():
                self._retire(process)  # the call may go on running there
                if len(process.calls) > 1 and not await process.answers_within(_FROZEN_SECONDS):
                    process.has_frozen = True
                    process.channel.close()
                    raise ChannelClosed
                return self._timeout
            if not isinstance(result := reply.result(), Failure):
                self._restart_the_clocks_behind(call)
            return result
        except RuntimeError as error:  # a result that cannot be pickled, say
            return Failure.of(error)
        finally:
            reply.cancel()

    def _restart_the_clocks_behind(self, finished: Call) -> None:
        """Restart the time limits of the later calls that began beyond the pool's size.

        They may have been queued behind the finished call, at a server or at a lock in the user's code.
        """
        now = time.monotonic()
        for call in reversed(self._under_way):
            if call is finished:
                return
            self._under_way[call] = self._under_way[call] and now

    def _requeue_or_fail(self, call: Call, process: TaskProcess) -> None:
        """Requeue a call whose process crashed or froze. If it was alone in the process, it is to blame, and fails."""
        if len(process.calls) > 1:
            call.max_calls_in_process = max(1, len(process.calls) // _NARROWING)
            self._queue.appendleft(call)
        else:
            call.finish(self._timeout if process.has_frozen else CRASH)

    @property
    def _timeout(self) -> Failure:
        return Failure(f"no result within task.timeout_seconds ({self._config.timeout_seconds:g})")
