"""Calls to a run's rewards and tools: how many are under way, how long each may take, and which are tried again."""

import asyncio
import os
import random
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from megatron_easyppo import event_loop
from megatron_easyppo.config.sections import TaskConfig
from megatron_easyppo.data.conversation import Observation, Problem, Turn
from megatron_easyppo.tasks.batching import Batcher
from megatron_easyppo.tasks.catalog import Tasks, takes_turns
from megatron_easyppo.tasks.failures import Failure
from megatron_easyppo.tasks.interface import BuiltInTask
from megatron_easyppo.tasks.processes.methods import MethodName
from megatron_easyppo.tasks.processes.pool import ProcessPool
from megatron_easyppo.tasks.processes.starter import ProcessStarter
from megatron_easyppo.tasks.scores import Score

_USUAL_WORKERS = 16
_FIRST_DELAY_SECONDS = 1
_MAX_QUERIES_PER_REQUEST = 256


def worker_count(config: TaskConfig) -> int:
    return config.workers or min(len(os.sched_getaffinity(0)), _USUAL_WORKERS)


class TaskRunner:
    """Its coroutines run on this process's lasting event loop. Building it refuses code that cannot be called."""

    def __init__(self, config: TaskConfig) -> None:
        self._config = config
        self._tasks = Tasks(config)
        self._under_way = asyncio.Semaphore(config.concurrency)
        # Queries to a server wait here and not in a process, where waiting would count against the time limit.
        self._batchers = {
            task: Batcher(task.observe_queries, _MAX_QUERIES_PER_REQUEST)
            for task in self._tasks.by_name.values()
            if isinstance(task, BuiltInTask) and config.retriever_url
        }
        self._starter = ProcessStarter(config)
        self._pools: dict[MethodName, ProcessPool] = {}
        try:
            self.findings = event_loop.run(self._start())  # what each task says of itself
        except BaseException:
            self.close()
            raise

    async def observe(self, problem: Problem, turns: list[Turn]) -> Observation | Failure | None:
        name = self._tasks.name_for(problem.data_source)
        task = self._tasks.by_name[name]
        if isinstance(task, BuiltInTask) and (query := task.server_query(turns[-1])):
            return await self._with_retries(partial(self._call_in_batch, task, query))
        return await self._with_retries(partial(self._call_in_process, MethodName("observe", name), problem, turns))

    async def score(self, problem: Problem, episodes: list[list[Turn]]) -> list[Score | Failure]:
        """One result for each episode. A task's `score_group` is shown them together."""
        method = self._reward_of(self._tasks.name_for(problem.data_source))
        call = partial(self._call_in_process, method, problem)
        if method.method == "score":
            return await event_loop.gather(*(self._with_retries(partial(call, turns)) for turns in episodes))
        scores = await self._with_retries(partial(call, episodes))
        return [scores] * len(episodes) if isinstance(scores, Failure) else scores

    def close(self) -> None:
        for batcher in self._batchers.values():
            batcher.close()
        event_loop.run(self._close())

    async def _close(self) -> None:
        for pool in self._pools.values():
            await pool.close()
        await self._starter.close()

    async def _start(self) -> dict[str, str | None]:
        methods = [MethodName("observe", name) for name, task in self._tasks.by_name.items() if takes_turns(task)]
        if not self._config.local_reward_model:  # which the ranks run
            methods += map(self._reward_of, self._tasks.by_name)
        size = min(worker_count(self._config), self._config.concurrency)
        for method in dict.fromkeys(methods):
            self._pools[method] = ProcessPool(method, self._config, size, self._starter)
        by_pool = await event_loop.gather(*(pool.wait_until_started() for pool in self._pools.values()))
        return dict.fromkeys(self._tasks.by_name) | {name: said for own in by_pool for name, said in own.items()}

    def _reward_of(self, task: str) -> MethodName:
        if self._config.replaces_the_tasks_rewards:
            return MethodName("score", None)
        return MethodName("score_group" if self._tasks.scores_groups(task) else "score", task)

    async def _with_retries(self, call: Callable[[], Awaitable[Any]]) -> Any:
        result = await call()
        for retry in range(self._config.retries):
            if not (isinstance(result, Failure) and result.is_transient):
                break
            delay = max(_FIRST_DELAY_SECONDS * 4**retry, result.requested_delay)
            await asyncio.sleep(delay * random.uniform(1, 1.25))  # so that calls that failed together come back apart
            result = await call()
        return result

    async def _call_in_batch(self, task: BuiltInTask, query: str) -> Observation | Failure:
        try:
            return await asyncio.wrap_future(self._batchers[task].submit(query))
        except Exception as error:
            return Failure.of(error)

    async def _call_in_process(self, method: MethodName, problem: Problem, turns_or_episodes: list[Any]) -> Any:
        task = self._tasks.of(problem.data_source)
        seconds = self._config.timeout_seconds + (task.program_seconds(problem) if isinstance(task, BuiltInTask) else 0)
        async with self._under_way:
            return await self._pools[method].call((problem, turns_or_episodes), seconds)
