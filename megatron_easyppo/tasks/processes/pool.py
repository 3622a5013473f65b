"""The processes that run one of a task's methods, and which of them takes a call.

An idle process takes one call. While all of its calls only wait, as for a judge's reply, it takes as many again. So a
function that computes runs alone and in the main thread, and one that waits is limited only by task.concurrency.
"""

import asyncio
import logging
import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from megatron_easyppo.cluster.channel import ChannelClosed
from megatron_easyppo.config.sections import TaskConfig
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.failures import Failure
from megatron_easyppo.tasks.processes.handle import TaskProcess, task_process
from megatron_easyppo.tasks.processes.methods import MethodName
from megatron_easyppo.tasks.processes.protocol import Unfinished

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
# When a process is lost with several calls, they are made again in sets this many times smaller, until one is alone.
_NARROWING = 8


@dataclass(eq=False)
class _Call:
    arguments: tuple[Any, ...]
    seconds: float
    result: asyncio.Future[Any] = field(default_factory=asyncio.Future)
    most_in_its_process: float = math.inf

    def finish(self, result: Any) -> None:
        if not self.result.done():  # or its caller has been cancelled
            (self.result.set_exception if isinstance(result, UserError) else self.result.set_result)(result)


class ProcessPool:
    """It is built and used on one event loop."""

    def __init__(self, name: MethodName, config: TaskConfig, size: int) -> None:
        self._name = name
        self._config = config
        self._shares_processes = config.concurrency > size
        self._queue: deque[_Call] = deque()
        self._has_calls = asyncio.Event()
        self._sources: dict[str, int] = {}  # as the first process imported them
        self._started: asyncio.Future[dict[str, str | None]] = asyncio.Future()
        self._lives: set[asyncio.Task[None]] = set()
        for _ in range(size):
            self._add_process()

    async def wait_until_started(self) -> dict[str, str | None]:
        """For the first process. Returns what its tasks say of themselves, or raises what is wrong with their code."""
        return await self._started

    async def call(self, arguments: tuple[Any, ...], seconds: float) -> Any:
        """The method's checked result, or a Failure."""
        self._queue.append(call := _Call(arguments, seconds))
        self._has_calls.set()
        return await call.result

    async def close(self) -> None:
        for life in self._lives:
            life.cancel()
        await asyncio.gather(*self._lives, return_exceptions=True)

    def _add_process(self) -> None:
        life = asyncio.create_task(self._live())
        self._lives.add(life)
        life.add_done_callback(self._lives.discard)

    async def _live(self) -> None:
        """One process, from its start to its end. It adds its successor."""
        try:
            async with task_process(self._name, self._config) as process:
                if not self._started.done():
                    self._started.set_result(process.greeting.findings)
                if edited := self._edited_file(process):
                    message = f"{edited} was edited while the job ran, so a restarted worker would give other rewards"
                    await self._fail_next_call(UserError(message))
                else:
                    await self._serve(process)
        except Exception as error:
            if self._started.done():
                await self._fail_next_call(Failure(Failure.of(error).reason, may_pass=True))
            else:
                self._started.set_exception(error)

    def _edited_file(self, process: TaskProcess) -> str | None:
        sources = process.greeting.sources.items()
        return next((file for file, checksum in sources if self._sources.setdefault(file, checksum) != checksum), None)

    async def _fail_next_call(self, outcome: Failure | UserError) -> None:
        while not self._queue:
            await self._has_calls.wait()
        self._take().finish(outcome)
        self._add_process()

    async def _serve(self, process: TaskProcess) -> None:
        running: dict[_Call, asyncio.Task[None]] = {}
        is_spoilt = asyncio.Event()  # a call that has timed out may still be running there
        async with asyncio.TaskGroup() as calls:
            while process.is_alive and not is_spoilt.is_set():
                if not self._queue:
                    await _first_of(self._has_calls, is_spoilt)
                    continue
                room = await self._room_in(process, running)
                while room and process.is_alive and not is_spoilt.is_set() and self._next_may_join(running):
                    call = self._take()
                    running[call] = calls.create_task(self._make(call, process, running, is_spoilt))
                    room -= 1
            self._add_process()

    async def _room_in(self, process: TaskProcess, running: dict[_Call, asyncio.Task[None]]) -> int:
        if running:
            await asyncio.wait(running.values(), timeout=_POLL_SECONDS)
        if running and not (self._shares_processes and await process.is_only_waiting()):
            return 0
        return max(1, len(running))

    def _next_may_join(self, running: dict[_Call, asyncio.Task[None]]) -> bool:
        return bool(self._queue) and all(len(running) < c.most_in_its_process for c in (self._queue[0], *running))

    def _take(self) -> _Call:
        call = self._queue.popleft()
        if not self._queue:
            self._has_calls.clear()
        return call

    async def _make(
        self, call: _Call, process: TaskProcess, running: dict[_Call, asyncio.Task[None]], is_spoilt: asyncio.Event
    ) -> None:
        try:
            result = None if call.result.done() else await process.call(call.arguments, call.seconds)
        except ChannelClosed:
            is_spoilt.set()
            self._after_a_loss(call, process, len(running))  # it stays in `running`, which every lost call counts
            return
        except Exception as error:  # a result that cannot be pickled, say
            result = Failure.of(error)
        del running[call]
        if result is Unfinished.TIMED_OUT:
            is_spoilt.set()
            call.finish(self._timeout)
        elif result is Unfinished.NEEDS_THE_MAIN_THREAD:
            self._stop_sharing()
            self._repeat(call, most_in_its_process=1)
        else:
            call.finish(result)

    def _after_a_loss(self, call: _Call, process: TaskProcess, lost_calls: int) -> None:
        """Only a call that was alone in the process can be blamed for its crash or its freeze."""
        if lost_calls > 1:
            self._repeat(call, most_in_its_process=max(1, lost_calls // _NARROWING))
        elif process.has_frozen:
            call.finish(self._timeout)
        else:
            call.finish(Failure("its process crashed or was killed", may_pass=True))

    def _repeat(self, call: _Call, most_in_its_process: int) -> None:
        call.most_in_its_process = most_in_its_process
        self._queue.appendleft(call)
        self._has_calls.set()

    def _stop_sharing(self) -> None:
        if self._shares_processes:
            self._shares_processes = False
            log.warning(
                "the task's %s works only in a main thread, so task.workers, and not task.concurrency, limits how many "
                "of its calls are under way",
                "tool" if self._name.method == "observe" else "reward",
            )

    @property
    def _timeout(self) -> Failure:
        return Failure(f"no result within task.timeout_seconds ({self._config.timeout_seconds:g})")


async def _first_of(*events: asyncio.Event) -> None:
    waits = [asyncio.create_task(event.wait()) for event in events]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
