"""The one function that a task process calls, and the check of what it returns."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.data.conversation import Observation, Problem, Turn
from megatron_easyppo.tasks.catalog import Tasks
from megatron_easyppo.tasks.failures import Failure
from megatron_easyppo.tasks.reward_function import RewardFunction, conversation_of
from megatron_easyppo.tasks.scores import Score
from megatron_easyppo.user_code import imported_sources


@dataclass(frozen=True)
class MethodName:
    method: Literal["run", "observe", "call_tool", "call_tool_async", "score", "score_group"]
    task: str | None  # None for the reward that replaces those of all tasks


class Method:
    """The function that a task process calls. Building it imports the user's code and starts the task."""

    def __init__(self, name: MethodName, config: TaskConfig) -> None:
        self._name = name
        self.function: Callable[[Problem, Any], Any]  # takes the problem, and turns, episodes, a call or a session
        tasks = Tasks(config)
        findings: dict[str, str] = {}
        if name.task:
            self.function = getattr(tasks.by_name[name.task], name.method)
            self.is_async = inspect.iscoroutinefunction(self.function) and name.method != "run"  # one episode at a time
        elif config.reward:
            reward = RewardFunction(config.reward)
            self.function = lambda problem, turns: reward(tasks.of(problem.data_source), problem, turns)
            self.is_async = reward.is_async
        else:
            self.function, findings = _reward_server(str(config.reward_model_url), tasks)
            self.is_async = True
        self.sources = imported_sources()
        self.findings = tasks.start([name.task] if name.task else ()) | findings

    def checked(self, result: Any, argument: Any) -> Observation | Score | list[Score | Failure] | None:
        """Validate a result and convert it to plain values, since the user's classes exist only in this process."""
        if self._name.method in ("observe", "call_tool", "call_tool_async"):
            return _observation(result)
        if self._name.method == "score":
            return Score.of(result)
        return _group_scores(result, len(argument))


def _reward_server(url: str, tasks: Tasks) -> tuple[Callable[[Problem, list[Turn]], Any], dict[str, str]]:
    """The reward function that asks a reward model's server, and a description of that server from a test request."""
    from megatron_easyppo.tasks.reward_server import RewardServer  # no other process needs aiohttp

    server = RewardServer(url)

    async def score(problem: Problem, turns: list[Turn]) -> float:
        return await server.score(conversation_of(tasks.of(problem.data_source), problem, turns))

    return score, {"reward": asyncio.run(server.describe())}


def _observation(result: Any) -> Observation | None:
    if result is None:
        return None
    if not (isinstance(result, Observation) and isinstance(result.text, str)):
        raise ValueError(f"observe must return an Observation of text, or None, not {result!r:.200}")
    return Observation(str(result.text), result.role, Score.of(result.reward).reward)


def _group_scores(result: Any, count: int) -> list[Score | Failure]:
    """Validate the result of `score_group`. A reward that is not a number fails only its own episode."""
    if isinstance(result, str | Mapping) or not hasattr(result, "__len__") or len(result) != count:
        raise ValueError(
            f"score_group must return a list of {count} rewards, one for each episode, not {result!r:.200}"
        )
    scores: list[Score | Failure] = []
    for reward in result:
        try:
            scores.append(Score.of(reward))
        except ValueError as error:
            scores.append(Failure.of(error))
    return scores
