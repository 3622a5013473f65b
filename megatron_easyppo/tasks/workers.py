"""Tools and rewards, run in worker processes so that one that hangs or crashes can be killed and counted."""

import asyncio
import inspect
import math
import multiprocessing
import numbers
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from pebble import ProcessExpired, ProcessPool

from megatron_easyppo.config.secrets import keep_secrets_out_of_logs, without_secrets
from megatron_easyppo.config.sections import TaskConfig
from megatron_easyppo.data.conversation import Observation, Problem, Turn
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.batching import Batcher
from megatron_easyppo.tasks.catalog import Tasks
from megatron_easyppo.tasks.interface import BuiltInTask
from megatron_easyppo.tasks.reward_function import RewardFunction
from megatron_easyppo.user_code import imported_sources

_USUAL_WORKERS = 16
_FIRST_PAUSE_SECONDS = 1
_MAX_QUERIES_PER_REQUEST = 256


@dataclass(frozen=True)
class Score:
    reward: float
    extras: dict[str, float] = field(default_factory=dict)  # the other numbers that a reward function returned
    error: str | None = None


@dataclass(frozen=True)
class Failure:
    reason: str
    may_pass: bool = False  # an outage or a killed worker. The same input would raise or time out again.

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """The reason is saved with the episode, and a client's error often quotes its URL."""
        return cls(without_secrets(f"{type(error).__name__}: {error}"), may_pass=isinstance(error, ConnectionError))


def describe_reward_out_of_range(reward: float, prompt_id: str, config: TaskConfig) -> str:
    return (
        f"a reward of {reward:g}, for {prompt_id}, lies outside task.reward_range {config.reward_range}, so the "
        "critic's floor and bins and what counts as a success would be wrong: set task.reward_range to the lowest and "
        "highest total reward of an episode"
    )


class Workers:
    def __init__(self, config: TaskConfig) -> None:
        self._config, self._tasks = config, Tasks(config)
        # Queries to a server wait here and not in the workers, where waiting would count against the time limit.
        self._batchers = {
            task: Batcher(task.observe_queries, _MAX_QUERIES_PER_REQUEST)
            for task in self._tasks.by_name.values()
            if isinstance(task, BuiltInTask) and config.retriever_url
        }
        workers = config.workers or min(len(os.sched_getaffinity(0)), _USUAL_WORKERS)
        spawn: Any = multiprocessing.get_context("spawn")  # the parent has threads, and perhaps CUDA
        self._pool = ProcessPool(workers, initializer=_enter_worker, initargs=[config], context=spawn)
        try:
            self._sources = self._pool.schedule(_start, [config]).result()
        except Exception as error:
            self.close()
            raise UserError(
                str(error) if isinstance(error, UserError) else f"a task's worker failed: {error}"
            ) from None

    async def observe(self, problem: Problem, turns: list[Turn]) -> Observation | Failure | None:
        task = self._tasks.of(problem.data_source)
        if isinstance(task, BuiltInTask) and (query := task.server_query(turns[-1])):
            return await self._with_retries(partial(self._call_in_batch, task, query))
        return await self._with_retries(partial(self._call_in_worker, _observe, problem, turns))

    async def score(self, problem: Problem, turns: list[Turn]) -> Score:
        result = await self._with_retries(partial(self._call_in_worker, _score, problem, turns))
        return self.score_of(result) if isinstance(result, Failure) else result

    def score_of(self, failure: Failure) -> Score:
        return Score(self._config.reward_range[0], error=failure.reason)

    def close(self) -> None:
        for batcher in self._batchers.values():
            batcher.close()
        self._pool.stop()
        self._pool.join()

    async def _with_retries(self, call: Callable[[], Awaitable[Any]]) -> Any:
        for attempt in range(self._config.retries + 1):
            if attempt:
                await asyncio.sleep(_FIRST_PAUSE_SECONDS * 4 ** (attempt - 1))
            result = await call()
            if not (isinstance(result, Failure) and result.may_pass):
                break
        return result

    async def _call_in_batch(self, task: BuiltInTask, query: str) -> Observation | Failure:
        try:
            return await asyncio.wrap_future(self._batchers[task].submit(query))
        except Exception as error:
            return Failure.of(error)

    async def _call_in_worker(self, method: Callable[..., Any], problem: Problem, turns: list[Turn]) -> Any:
        task, seconds = self._tasks.of(problem.data_source), self._config.timeout_seconds
        timeout = seconds + (task.program_seconds(problem) if isinstance(task, BuiltInTask) else 0)
        try:
            pending = self._pool.schedule(
                _guarded, [method, self._config, self._sources, problem, turns], timeout=timeout
            )
            return await asyncio.wrap_future(pending)
        except UserError:
            raise
        except TimeoutError:
            return Failure(f"no result within task.timeout_seconds ({seconds:g})")
        except Exception as error:
            return Failure(f"the worker failed: {error}", may_pass=isinstance(error, ProcessExpired))


# The rest runs in the workers.

_tasks: Tasks | None = None
_sources: dict[str, int] = {}
_reward_function = cache(RewardFunction)


def _enter_worker(config: TaskConfig) -> None:
    multiprocessing.current_process().daemon = False  # or a reward could start no process of its own
    keep_secrets_out_of_logs()
    # Imports happen here, outside any time limit. The first call reports a failure, as it starts again.
    with suppress(Exception, SystemExit):
        _start(config)


def _start(config: TaskConfig) -> dict[str, int]:
    """Returns the checksums of the user's code, as this worker has imported it."""
    global _tasks
    if not _tasks:
        if config.reward:
            _reward_function(config.reward)
        tasks = Tasks(config)
        _sources.update(imported_sources())
        tasks.start()
        _tasks = tasks
    return _sources


def _guarded(
    method: Callable[..., Any], config: TaskConfig, first_sources: dict[str, int], problem: Problem, turns: list[Turn]
) -> Any:
    """A worker that replaces a killed one imports the user's code again, and must find what the first worker did."""
    try:
        sources = _start(config)
        edited = [file for file, checksum in sources.items() if first_sources.get(file, checksum) != checksum]
        if not edited:
            return method(config, problem, turns)
    except (Exception, SystemExit) as error:
        return Failure.of(error)
    raise UserError(f"{edited[0]} was edited while the job ran, so a restarted worker would give other rewards")


def _awaited(result: Any) -> Any:
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def _observe(config: TaskConfig, problem: Problem, turns: list[Turn]) -> Observation | None:
    assert _tasks
    result = _awaited(_tasks.of(problem.data_source).observe(problem, turns))
    if result is not None and not (isinstance(result, Observation) and isinstance(result.text, str)):
        raise ValueError(f"observe must return an Observation of text, or None, not {result!r:.200}")
    return result and replace(result, reward=_as_score(result.reward).reward)


def _score(config: TaskConfig, problem: Problem, turns: list[Turn]) -> Score:
    assert _tasks
    task = _tasks.of(problem.data_source)
    result = _reward_function(config.reward)(task, problem, turns) if config.reward else task.score(problem, turns)
    return _as_score(_awaited(result))


def _as_score(result: Any) -> Score:
    fields = result if isinstance(result, dict) else {"score": result}
    # `item` unwraps numpy's and torch's scalars.
    values = {key: v.item() if getattr(v, "shape", None) == () else v for key, v in fields.items()}
    finite = {str(key): float(v) for key, v in values.items() if isinstance(v, numbers.Real) and math.isfinite(v)}
    if "score" not in finite:
        raise ValueError(f"the reward must be a finite number, or a dict with one under 'score', not {result!r:.200}")
    return Score(finite.pop("score"), finite)
