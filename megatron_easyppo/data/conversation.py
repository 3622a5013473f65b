"""A problem, the turns of a conversation about it, and changes to its prompt."""

from dataclasses import dataclass, field
from typing import Any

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
class ToolResults(Observation):
    """The reply to a turn's tool calls. Its text joins the results, but the model is shown a message for each."""

    messages: tuple[dict[str, str], ...] = ()


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    error: str | None = None  # why the call could not be read, in words for the model


@dataclass(frozen=True)
class Turn:
    text: str  # the model's own words, with tags such as <answer> but without the BOS, EOS and padding tokens
    observation: Observation | None = None  # the task's reply; None for the last turn
    tool_calls: tuple[ToolCall, ...] = ()  # as read from the text, if the model was offered tools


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
