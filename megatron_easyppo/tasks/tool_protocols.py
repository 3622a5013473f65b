"""Checks for rows that expect other tools, or another way to call them, than their task has."""

from megatron_easyppo.data.conversation import Chat, Problem, as_messages, mentions
from megatron_easyppo.data.lookup import value_of
from megatron_easyppo.data.values import is_empty
from megatron_easyppo.tasks.catalog import is_agent, takes_turns
from megatron_easyppo.tasks.interface import BuiltInTask, Task

_CALL_TAGS = ("<tool_call>", "<function_call>", "<function=", "<python>", "<search>")
_OWN_TASK = "set task.name or task.by_source to the tools task, or to a task of your own that answers those calls"


def review_tool_protocol(task: Task, problem: Problem, shown: Chat) -> list[str]:
    """Refuse a row that would teach two tool protocols. Returns warnings, worded to follow "3 of 10 rows"."""
    if is_agent(task):
        return []
    if not takes_turns(task):
        if _is_for_verls_tool_agent(problem):
            return [f"were written for verl's tool agent, but their task runs no tools; to run them, {_OWN_TASK}"]
    elif _has_built_in_protocol(task) and (other := _other_protocol(problem, shown)):
        raise ValueError(
            f"the row {other}, but its task only answers calls that end in {task.stop[0]}, so the model would be "
            f"taught two tool protocols; remove the row's own, or {_OWN_TASK}"
        )
    return []


def _has_built_in_protocol(task: Task) -> bool:
    """Whether a built-in `observe` answers the task's calls. A user's own `observe` may know the row's tools."""
    return (
        isinstance(task, BuiltInTask)
        and bool(task.stop)
        and type(task).observe.__module__.startswith(f"{__package__}.")
    )


def _other_protocol(problem: Problem, shown: Chat) -> str | None:
    if problem.tools:
        return "has tools of its own"
    if any(message.get("tool_calls") for message in as_messages(problem.prompt)):
        return "has messages with tool_calls"
    if shown == problem.prompt:  # the task added no instruction, as the prompt already teaches the task's protocol
        return None
    if _is_for_verls_tool_agent(problem):
        return "was written for verl's tool agent"
    return next((f"asks for calls in {tag}" for tag in _CALL_TAGS if mentions(problem.prompt, tag)), None)


def _is_for_verls_tool_agent(problem: Problem) -> bool:
    row = problem.columns
    return value_of(row, "agent_name") == "tool_agent" or not is_empty(value_of(row, "extra_info.tools_kwargs"))
