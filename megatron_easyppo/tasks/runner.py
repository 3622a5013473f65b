"""Calls to a run's rewards, tools and agents: how many are under way, how long they take, and which are retried."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from megatron_easyppo import event_loop
from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.data.conversation import Observation, Problem, ToolResults, Turn
from megatron_easyppo.tasks.agent_session import Address
from megatron_easyppo.tasks.batching import Batcher
from megatron_easyppo.tasks.catalog import Tasks, is_agent, takes_turns
from megatron_easyppo.tasks.failures import Failure, with_retries
from megatron_easyppo.tasks.interface import BuiltInTask
from megatron_easyppo.tasks.processes.agent_pool import AgentPool
from megatron_easyppo.tasks.processes.handle import ProcessSource
from megatron_easyppo.tasks.processes.methods import MethodName
from megatron_easyppo.tasks.processes.pool import ProcessPool
from megatron_easyppo.tasks.processes.starter import ProcessStarter
from megatron_easyppo.tasks.scores import Score
from megatron_easyppo.tasks.tools.task import Tools

_MAX_DEFAULT_WORKERS = 16
_MAX_QUERIES_PER_REQUEST = 256


def worker_count(config: TaskConfig) -> int:
    return config.workers or min(len(os.sched_getaffinity(0)), _MAX_DEFAULT_WORKERS)


class TaskRunner:
    """Calls a run's rewards, tools and agents in task processes. Building it raises if their code cannot be called.

    Its coroutines must run on this process's long-lived event loop.
    """

    def __init__(self, config: TaskConfig) -> None:
        self._config = config
        self.tasks = Tasks(config)
        # The tools are listed now, while a slow MCP server cannot block an event loop.
        self.tool_names = [
            name for task in self.tasks.by_name.values() if isinstance(task, Tools) for name in task.list_tools()
        ]
        self._under_way = asyncio.Semaphore(config.calls_at_once)
        # Queries to a server wait here and not in a process, where waiting would count against the time limit.
        self._batchers = {
            task: Batcher(task.observe_queries, _MAX_QUERIES_PER_REQUEST)
            for task in self.tasks.by_name.values()
            if isinstance(task, BuiltInTask) and config.retriever_url
        }
        self._starter = ProcessStarter(config)
        self._pools: dict[MethodName, ProcessPool] = {}
        self._agents: dict[str, AgentPool] = {}  # by task
        try:
            self.findings = event_loop.run(self._start())  # by task, the line that its `start` returned
        except BaseException:
            self.close()
            raise

    async def observe(self, problem: Problem, turns: list[Turn]) -> Observation | Failure | None:
        name = self.tasks.name_for(problem.data_source)
        task = self.tasks.by_name[name]
        if isinstance(task, Tools):
            return await self._answer_tool_calls(name, task, problem, turns[-1])
        if isinstance(task, BuiltInTask) and (query := task.server_query(turns[-1])):
            return await self._with_retries(partial(self._call_in_batch, task, query))
        return await self._with_retries(partial(self._call_in_process, MethodName("observe", name), problem, turns))

    async def run_agent(self, problem: Problem, address: Address) -> Score | Failure | None:
        """Call an agent's `run`, and return its result. There is no time limit here: cancel the call to end it."""
        return await self._agents[self.tasks.name_for(problem.data_source)].play(problem, address)

    async def score(self, problem: Problem, episodes: list[list[Turn]]) -> list[Score | Failure]:
        """One result for each episode. A task's `score_group` is shown them together."""
        method = self._reward_of(self.tasks.name_for(problem.data_source))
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
        await asyncio.gather(*(pool.close() for pool in self._all_pools()))
        await self._starter.close()

    async def _start(self) -> dict[str, str | None]:
        size = min(worker_count(self._config), self._config.calls_at_once)
        # Agents have their own limit. If they shared the one on calls, they could starve the tools that they wait for.
        open_episodes = asyncio.Semaphore(self._config.calls_at_once)
        for name, task in self.tasks.by_name.items():
            if is_agent(task):
                source = ProcessSource(MethodName("run", name), self._starter)
                self._agents[name] = AgentPool(source, size, open_episodes)
            for method in self._methods_of(name):
                if method not in self._pools:
                    self._pools[method] = ProcessPool(ProcessSource(method, self._starter), self._config, size)
        by_pool = await event_loop.gather(*(pool.wait_until_started() for pool in self._all_pools()))
        return dict.fromkeys(self.tasks.by_name) | {name: said for own in by_pool for name, said in own.items()}

    def _all_pools(self) -> list[ProcessPool | AgentPool]:
        return [*self._pools.values(), *self._agents.values()]

    def _methods_of(self, name: str) -> Iterator[MethodName]:
        task = self.tasks.by_name[name]
        if isinstance(task, Tools):
            yield from (MethodName(method, name) for method in task.methods)
        elif takes_turns(task):
            yield MethodName("observe", name)
        if self.tasks.has_a_scorer(name) and not self._config.local_reward_model:  # the ranks run a local one
            yield self._reward_of(name)

    def _reward_of(self, task: str) -> MethodName:
        if self._config.replaces_the_tasks_rewards:
            return MethodName("score", None)
        return MethodName("score_group" if self.tasks.scores_groups(task) else "score", task)

    async def _with_retries(self, call: Callable[[], Awaitable[Any]]) -> Any:
        return await with_retries(call, self._config.retries)

    async def _answer_tool_calls(
        self, name: str, task: Tools, problem: Problem, turn: Turn
    ) -> ToolResults | Failure | None:
        """Make a turn's tool calls one after another, each with its own time limit and retries."""
        messages, reward = [], 0.0
        result: Observation | Failure
        for call in turn.tool_calls:
            if isinstance(routed := task.route(problem, call), Observation):
                result = routed
            elif query := task.server_query(Turn("", None, (call,))):
                result = await self._with_retries(partial(self._call_in_batch, task, query))
            else:
                method = MethodName(routed.method, name)
                result = await self._with_retries(partial(self._call_in_process, method, problem, routed))
            if isinstance(result, Failure):
                return replace(result, reason=f"the tool {call.name} failed: {result.reason}")
            messages.append({"role": "tool", "name": call.name, "content": result.text})
            reward += result.reward
        text = "\n".join(message["content"] for message in messages)
        return ToolResults(text, "tool", reward, tuple(messages)) if messages else None

    async def _call_in_batch(self, task: BuiltInTask, query: str) -> Observation | Failure:
        try:
            return await asyncio.wrap_future(self._batchers[task].submit(query))
        except Exception as error:
            return Failure.of(error)

    async def _call_in_process(self, method: MethodName, problem: Problem, argument: Any) -> Any:
        task = self.tasks.of(problem.data_source)
        seconds = self._config.timeout_seconds + (task.program_seconds(problem) if isinstance(task, BuiltInTask) else 0)
        async with self._under_way:
            return await self._pools[method].call((problem, argument), seconds)
