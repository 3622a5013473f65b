"""A user's reward function, which is called with the arguments that it names."""

import inspect
from collections.abc import Callable
from typing import Any

from megatron_easyppo.data.conversation import Problem, Turn, as_messages
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.interface import Task
from megatron_easyppo.user_code import load_function

type _Argument = Callable[[Task, Problem, list[Turn]], Any]


def _response(_task: Task, _problem: Problem, turns: list[Turn]) -> str:
    return "\n".join(turn.text for turn in turns)


def _extra_info(_task: Task, problem: Problem, turns: list[Turn]) -> Any:
    """The row's `extra_info` with verl's `num_turns`, which counts the prompt, the turns and the observations."""
    count = 1 + len(turns) + sum(turn.observation is not None for turn in turns)
    return {"num_turns": count} | problem.extra_info if isinstance(problem.extra_info, dict) else problem.extra_info


def conversation_of(task: Task, problem: Problem, turns: list[Turn]) -> list[dict[str, Any]]:
    """The prompt's messages, then the model's turns and the observations."""
    messages = list(as_messages(task.prompt(problem)))
    for turn in turns:
        messages.append({"role": "assistant", "content": turn.text})
        if turn.observation:  # never as the assistant's words, even where it went on inside the model's message
            messages.append({"role": turn.observation.role or "tool", "content": turn.observation.text})
    return messages


_VERL_ARGUMENTS: dict[str, _Argument] = {
    "data_source": lambda _task, problem, _turns: problem.data_source,
    "solution_str": _response,
    "ground_truth": lambda _task, problem, _turns: problem.answer,
    "extra_info": _extra_info,
}
_ARGUMENTS: dict[str, _Argument] = {
    **_VERL_ARGUMENTS,
    "prompt": lambda _task, problem, _turns: problem.rendered_prompt,
    "messages": conversation_of,
    # Some of verl's own scorers have these names for the response.
    "model_output": _response,
    "predict_str": _response,
}


class RewardFunction:
    def __init__(self, path: str) -> None:
        """`path` is the value of task.reward."""
        names_a_function = ":" in path and not path.endswith(".py")
        try:
            self._function = load_function(path if names_a_function else f"{path}:compute_score")
            self._arguments = _arguments_for(inspect.signature(self._function))
        except UserError as error:
            raise UserError(f"task.reward ({path}): {error}") from None
        self.is_async = inspect.iscoroutinefunction(self._function)

    def __call__(self, task: Task, problem: Problem, turns: list[Turn]) -> Any:
        return self._function(**{name: value(task, problem, turns) for name, value in self._arguments.items()})


def _arguments_for(signature: inspect.Signature) -> dict[str, _Argument]:
    arguments = {name: value for name, value in _ARGUMENTS.items() if name in signature.parameters}
    # A decorator's `**kwargs` passes everything on to a function that was written for verl, so it gets no more.
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        arguments |= _VERL_ARGUMENTS
    on_offer = f"the function is called by keyword, and its parameters may be any of {', '.join(_ARGUMENTS)}"
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UserError(f"{error}; {on_offer}") from None
    if not {_response, conversation_of} & set(arguments.values()):
        raise UserError(f"it takes neither solution_str nor messages, so it would not see the response; {on_offer}")
    return arguments
