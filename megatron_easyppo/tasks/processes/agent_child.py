"""An agent's process. It runs one episode at a time, so its code may block, and may keep the API key in a global."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from dataclasses import dataclass
from typing import Any

from megatron_easyppo.cluster.descendants import adopt_orphans, mark_descendants, own_children
from megatron_easyppo.cluster.nodes import LOOPBACK
from megatron_easyppo.data.conversation import Problem
from megatron_easyppo.tasks.agent_session import Address, AgentSession
from megatron_easyppo.tasks.failures import Failure
from megatron_easyppo.tasks.scores import Score

CANCEL_SIGNAL = signal.SIGINT  # it cancels the episode's `run`, whose `finally` blocks can then release what it holds

_SECONDS_FOR_IDLE_THREADS = 0.2  # how long threads get to end, once their pool has been shut down

type Run = Callable[[Problem, AgentSession], Coroutine[Any, Any, Any]]


@dataclass(frozen=True)
class AgentOutcome:
    result: Score | Failure | None
    has_left_work: bool  # whether a process, thread or task still runs, which could sample into the next episode


class AgentRunner:
    """Runs an agent's episodes. The processes and threads that the task's `start` has already launched may stay."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._loop = asyncio.Runner()  # one loop for all episodes, so a client that the task keeps works in each
        self._task: asyncio.Task[Any] | None = None
        self._lasting_children = own_children()
        self._lasting_threads = set(threading.enumerate())
        adopt_orphans()
        mark_descendants()
        signal.signal(CANCEL_SIGNAL, self._cancel)
        # Clusters often set a proxy, to which clients would send the episode's requests and its key.
        bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        if bypassed != "*":
            os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, [bypassed, LOOPBACK]))

    def play(self, problem: Problem, address: Address) -> AgentOutcome:
        """Run one episode, and then restore the working directory and the environment variables."""
        variables = dict(os.environ)
        self._loop.get_loop().set_default_executor(executor := ThreadPoolExecutor())
        result: Score | Failure | None
        try:
            with chdir("."):
                returned = self._loop.run(self._play(problem, AgentSession(address)))
            result = None if returned is None else Score.of(returned)
        except BaseException as error:  # even sys.exit fails only this episode
            result = Failure.of(error)
        os.environ.clear()
        os.environ.update(variables)
        executor.shutdown(wait=False, cancel_futures=True)
        return AgentOutcome(result, self._has_left_work())

    def _has_left_work(self) -> bool:
        deadline = time.monotonic() + _SECONDS_FOR_IDLE_THREADS
        while set(threading.enumerate()) - self._lasting_threads:
            if time.monotonic() > deadline:
                return True
            time.sleep(0.001)
        return bool(asyncio.all_tasks(self._loop.get_loop()) or own_children() - self._lasting_children)

    async def _play(self, problem: Problem, session: AgentSession) -> Any:
        self._task = asyncio.current_task()
        try:
            session._begin()
            return await self._run(problem, session)
        finally:
            self._task = None
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in others:
                    task.cancel()
                await asyncio.wait(others, timeout=1)

    def _cancel(self, *_: Any) -> None:
        if task := self._task:
            loop = task.get_loop()
            if (running := asyncio.current_task(loop)) is not task:
                loop.call_soon_threadsafe(task.cancel)
            if running:  # it may be blocking the loop, which then would not see a cancellation
                raise asyncio.CancelledError
