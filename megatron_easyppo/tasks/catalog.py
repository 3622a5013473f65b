"""The tasks that a config names, and which of them a row belongs to."""

import inspect
import logging
import pkgutil
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.data.conversation import Problem
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.interface import BuiltInTask, Task
from megatron_easyppo.user_code import load_function

log = logging.getLogger(__name__)

# These are import paths, so that a process imports only what its own tasks need.
_BUILT_IN = {
    "math": "math:Math",
    "math_python": "math:MathWithPython",
    "frontiercs": "code.frontiercs:FrontierCS",
    "humaneval": "code.humaneval:HumanEval",
    "search": "search:Search",
    "tools": "tools.task:Tools",
}


class Tasks:
    def __init__(self, config: TaskConfig) -> None:
        self._config = config
        self.by_name = {name: _create(name, config) for name in config.names}
        if config.max_context_tokens and not config.max_turn_tokens and not all(map(is_agent, self.by_name.values())):
            raise UserError("task.max_context_tokens needs task.max_turn_tokens, to tell when a turn may not fit")

    def name_for(self, data_source: str) -> str:
        pattern = self._pattern_for(str(data_source))
        return self._config.name if pattern is None else self._config.by_source[pattern]

    def of(self, data_source: str) -> Task:
        return self.by_name[self.name_for(data_source)]

    def needs_answer(self, data_source: str) -> bool:
        task = self.of(data_source)
        return isinstance(task, BuiltInTask) and task.needs_answer

    def warnings(self, problem: Problem) -> list[str]:
        task = self.of(problem.data_source)
        found = task.warnings(problem) if isinstance(task, BuiltInTask) else []
        has_own_reward = self._config.reward is not None or not isinstance(task, BuiltInTask)
        if has_own_reward and problem.answer is None and not (self._config.reward_model or is_agent(task)):
            return [*found, "have no answer, so the reward is given None; if a column holds it, set data.answer_key"]
        return found

    def has_a_scorer(self, name: str) -> bool:
        """Whether the task has a scoring method, or the config a reward. Only an agent can do without both."""
        return _has_a_scorer(type(self.by_name[name]), self._config)

    def scores_groups(self, name: str) -> bool:
        has_the_method = type(self.by_name[name]).score_group is not Task.score_group
        return has_the_method and not self._config.replaces_the_tasks_rewards

    def start(self, names: Sequence[str] = ()) -> dict[str, str | None]:
        """Start the named tasks, or all of them. Returns the line that each one's `start` gives for `check` to show."""
        findings = {}
        for name in names or self.by_name:
            try:
                finding = self.by_name[name].start()
            except Exception as error:
                reason = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
                raise UserError(f"the task {name} cannot start: {reason}") from None
            findings[name] = None if finding is None else str(finding)
        return findings

    def review_sources(self, sources: set[str]) -> None:
        for pattern in self._config.by_source:
            if not any(source == pattern or fnmatchcase(source, pattern) for source in sources):
                log.warning(
                    "task.by_source: %s matches none of the data sources (%s)", pattern, ", ".join(sorted(sources))
                )
        for source in sorted(sources):
            if self._pattern_for(source) is None and (similar := self._pattern_but_for_case(source)):
                log.warning(
                    "task.by_source: the data source %s goes to the task %s, as it differs from %s in letter case",
                    source,
                    self._config.name,
                    similar,
                )

    def _pattern_for(self, source: str) -> str | None:
        patterns = self._config.by_source
        return source if source in patterns else next((each for each in patterns if fnmatchcase(source, each)), None)

    def _pattern_but_for_case(self, source: str) -> str | None:
        return next((each for each in self._config.by_source if fnmatchcase(source.lower(), each.lower())), None)


def takes_turns(task: Task) -> bool:
    """Whether the task replies to the model's turns, so that an episode may have several."""
    return type(task).observe is not Task.observe or (isinstance(task, BuiltInTask) and task.answers_tool_calls)


def is_agent(task: Task) -> bool:
    return type(task).run is not Task.run


def _has_a_scorer(kind: type[Task], config: TaskConfig) -> bool:
    has_a_method = kind.score is not Task.score or kind.score_group is not Task.score_group
    return has_a_method or config.replaces_the_tasks_rewards


def _require_a_usable_run(run: Any) -> None:
    try:
        inspect.signature(run).bind("self", "problem", "session")
        is_usable = inspect.iscoroutinefunction(inspect.unwrap(run)) or inspect.iscoroutinefunction(run)
    except TypeError:
        is_usable = False
    if not is_usable:
        raise UserError("its `run` must be `async def run(self, problem, session)`; rename it if it is a helper")


def _create(name: str, config: TaskConfig) -> Task:
    if name in _BUILT_IN:
        return pkgutil.resolve_name(f"{__package__}.{_BUILT_IN[name]}")(config)
    try:
        kind = load_function(name)
        if not (inspect.isclass(kind) and issubclass(kind, Task)):
            raise UserError("it must be a subclass of megatron_easyppo.Task; a reward function goes in task.reward")
        if kind.__init__ is not Task.__init__:
            raise UserError("it must not define __init__; set things up in `start`")
        _require_a_usable_run(kind.run)
        if kind.run is Task.run and not _has_a_scorer(kind, config):
            raise UserError("it needs a score method, or task.reward, task.reward_model, score_group or run")
        if not (isinstance(kind.stop, list | tuple) and all(isinstance(stop, str) and stop for stop in kind.stop)):
            raise UserError("its `stop` must be a list of strings")
    except UserError as error:
        raise UserError(f"the task {name}: {error}") from None
    return kind(config)
