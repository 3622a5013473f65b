"""What a task is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_easyppo.config.sections import TaskConfig

type Chat = str | list[dict[str, Any]]  # text, or messages with a role and content


@dataclass(frozen=True)
class Problem:
    """A row of a data file."""

    prompt: Chat
    answer: Any = None
    data_source: str = ""
    extra_info: Any = field(default_factory=dict)
    columns: dict[str, Any] = field(default_factory=dict)  # the whole row
    rendered_prompt: str = ""  # the text that the model is shown, chat template included; empty within `Task.prompt`
    tools: list[dict[str, Any]] = field(default_factory=list)  # the row's JSON schemas, for the chat template


@dataclass(frozen=True)
class Observation:
    """What the model reads before its next turn. It is never trained on."""

    text: str
    role: str | None = None  # "user" or "tool" for a message of its own; None goes on inside the model's message
    reward: float = 0.0  # for the turn that it answers, on top of the episode's score


@dataclass(frozen=True)
class Turn:
    text: str  # the model's own words, with tags such as <answer> but without the BOS, EOS and padding tokens
    observation: Observation | None = None  # the task's reply; None for the last turn


class Task:
    """`observe` and `score` run in whichever worker process is free, so they rely on their arguments alone."""

    stop: Sequence[str] = ()  # strings that end a turn, as the model's stop tokens do

    def __init__(self, config: "TaskConfig") -> None:
        self._config = config

    def start(self) -> str | None:
        """Load and test what the task needs, outside any time limit. Returns a line for `check` to show."""
        return None

    def prompt(self, problem: Problem) -> Chat:
        """What the model is shown. Raising an error refuses the row."""
        return problem.prompt

    def observe(self, problem: Problem, turns: list[Turn]) -> Observation | None:
        """The reply to the last turn, or None to end the episode."""
        return None

    def score(self, problem: Problem, turns: list[Turn]) -> float | dict[str, float]:
        """The episode's reward, or a dict that has it under "score"."""
        raise NotImplementedError(f"{type(self).__name__} has no score method, and task.reward is not set")

    def reference(self, problem: Problem) -> str | None:
        """A response that should earn the highest reward, for `check`."""
        return None


class BuiltInTask(Task):
    """What our own tasks add. None of it is public."""

    instruction = ""
    idle_response = ""  # well formed, and no solution

    @property
    def needs_answer(self) -> bool:
        return self._config.reward is None

    def program_seconds(self, problem: Problem) -> float:
        """How long a call may rightly wait for programs. Their own limits end them, as wrong answers."""
        return 0

    def warnings(self, problem: Problem) -> list[str]:
        """What the user should know about a row that `prompt` accepts. Each follows the words "3 of 10 rows"."""
        return []

    def server_query(self, turn: Turn) -> str | None:
        """What the turn asks of a server that takes batches. Such a turn goes to `observe_queries`, not `observe`."""
        return None

    def observe_queries(self, queries: list[str]) -> list[Observation]:
        """The replies to the queries of several episodes. It runs outside the workers, and limits its own time."""
        raise NotImplementedError

    def _reward(self, share: float) -> float:
        lowest, highest = self._config.reward_range
        return highest if share >= 1 else lowest + max(share, 0) * (highest - lowest)


def mentions(prompt: Chat, text: str) -> bool:
    return text in prompt if isinstance(prompt, str) else any(text in message["content"] for message in prompt)


def as_messages(prompt: Chat) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def question_of(prompt: Chat) -> str:
    """The text of the last user message, which the results of tool calls may follow."""
    return prompt if isinstance(prompt, str) else prompt[_question_index(prompt)]["content"]


def with_question(prompt: Chat, question: str) -> Chat:
    """The prompt with other text in its last user message."""
    if isinstance(prompt, str):
        return question
    index = _question_index(prompt)
    return [*prompt[:index], prompt[index] | {"content": question}, *prompt[index + 1 :]]


def with_instruction(prompt: Chat, instruction: str, unless: str) -> Chat:
    """Put the instruction before the question. A prompt that mentions `unless` has its own."""
    return prompt if mentions(prompt, unless) else with_question(prompt, instruction + question_of(prompt))


def _question_index(messages: list[dict[str, Any]]) -> int:
    from_user = (index for index, message in enumerate(messages) if message["role"] == "user")
    return max(from_user, default=len(messages) - 1)
