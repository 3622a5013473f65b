"""The `Task` base class, and the extra methods of the built-in tasks."""

from collections.abc import Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from megatron_easyppo.data.conversation import Chat, Observation, Problem, Turn
from megatron_easyppo.tasks.agent_session import AgentSession

if TYPE_CHECKING:
    from megatron_easyppo.config.task_section import TaskConfig


class Task:
    """A task builds the prompt, replies to the model's turns, and scores an episode.

    `observe`, `score` and `score_group` run in whichever process is free, so they must rely on their arguments alone.

    Each may be `async`. A task with a `run` of its own is an agent, which has a process to itself for each episode.
    """

    stop: Sequence[str] = ()  # strings that end a turn, as the model's stop tokens do

    def __init__(self, config: "TaskConfig") -> None:
        self._config = config
        self.args: dict[str, Any] = deepcopy(config.args)  # the value of task.args

    def start(self) -> str | None:
        """Load and test what the task needs, outside any time limit. Returns a line for `check` to show."""
        return None

    def prompt(self, problem: Problem) -> Chat:
        """What the model is shown. Raising an error refuses the row."""
        return problem.prompt

    async def run(self, problem: Problem, session: AgentSession) -> float | dict[str, float] | None:
        """Play one episode. Returns its reward, or None to have it scored.

        By default the model answers the prompt, and `observe` replies to each of its turns.
        """
        await session._run_default_loop()
        return None

    def observe(self, problem: Problem, turns: list[Turn]) -> Observation | None:
        """The reply to the last turn, or None to end the episode."""
        return None

    def score(self, problem: Problem, turns: list[Turn]) -> float | dict[str, float]:
        """The episode's reward, or a dict that has it under "score"."""
        raise NotImplementedError(f"{type(self).__name__} has no score method, and task.reward is not set")

    def score_group(self, problem: Problem, episodes: list[list[Turn]]) -> Sequence[float | dict[str, float]]:
        """A reward for each of a prompt's episodes, where it depends on the others. It is used in place of `score`."""
        raise NotImplementedError

    def reference(self, problem: Problem) -> str | None:
        """A response that should earn the highest reward, for `check`."""
        return None


class BuiltInTask(Task):
    """The base class of the built-in tasks. Nothing that it adds to `Task` is public."""

    instruction = ""
    answers_tool_calls = False  # whether it replies to native tool calls, in place of `observe`
    idle_response = ""  # a well-formed response that solves nothing

    @property
    def needs_answer(self) -> bool:
        return not self._config.replaces_the_tasks_rewards

    def program_seconds(self, problem: Problem) -> float:
        """The seconds added to a call's time limit for running programs, which have time limits of their own."""
        return 0

    def tool_schemas(self, problem: Problem) -> list[dict[str, Any]]:
        """The tools that the chat template shows with the prompt."""
        return problem.tools

    def warnings(self, problem: Problem) -> list[str]:
        """Warnings about a row that `prompt` accepts, each worded to follow "3 of 10 rows"."""
        return []

    def server_query(self, turn: Turn) -> str | None:
        """The turn's query to a retrieval server, if any. Such a turn goes to `observe_queries`, not to `observe`."""
        return None

    def observe_queries(self, queries: list[str]) -> list[Observation]:
        """The replies to the queries of several episodes. It runs in a thread of rank 0, and limits its own time."""
        raise NotImplementedError

    def _reward(self, share: float) -> float:
        """Map a score between 0 and 1 onto task.reward_range."""
        lowest, highest = self._config.reward_range
        return highest if share >= 1 else lowest + max(share, 0) * (highest - lowest)
