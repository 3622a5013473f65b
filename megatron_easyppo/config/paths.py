"""The paths that a config names."""

import glob
import os
from pathlib import Path

from megatron_easyppo.config.schema import Config
from megatron_easyppo.config.values import names_mcp_servers
from megatron_easyppo.errors import UserError


def user_path(name: str) -> Path:
    try:
        return Path(name).expanduser()
    except RuntimeError:
        raise UserError(f"{name}: cannot expand the ~, because there is no such user") from None


def with_absolute_paths(config: Config) -> Config:
    """Make the config's paths absolute, so that the saved config works from any folder."""
    run, data, task, critic = config.run, config.data, config.task, config.critic
    return config.with_changes(
        {
            "run.dir": _absolute(run.dir),
            "run.fork": run.fork and _absolute(run.fork),
            "run.replay": run.replay and _absolute(run.replay),
            "model.path": _absolute_if_present(config.model.path),
            "data.train": [_data_entry(entry) for entry in data.train],
            "data.eval": [_data_entry(entry) for entry in data.eval],
            "task.name": _function_path(task.name),
            "task.by_source": {source: _function_path(name) for source, name in task.by_source.items()},
            "task.tools": [_tool_entry(entry) for entry in task.tools],
            "task.reward": task.reward and _reward_path(task.reward),
            "task.reward_model": task.reward_model and _absolute_if_present(task.reward_model),
            "task.corpus": [_data_entry(entry) for entry in task.corpus],
            "task.problems_dir": task.problems_dir and _absolute(task.problems_dir),
            "task.testlib": task.testlib and _absolute(task.testlib),
            "task.python": _absolute(task.python) if "/" in task.python else task.python,
            "advantage.estimator": _function_path(config.advantage.estimator),
            "actor.loss": _function_path(config.actor.loss),
            "critic.loss": critic.loss and _function_path(critic.loss),
            "critic.path": critic.path and _absolute_if_present(critic.path),
            "eval.critic": config.eval.critic and _absolute_if_present(config.eval.critic),
        }
    )


def _absolute(name: str) -> str:
    return os.path.abspath(user_path(name))  # noqa: PTH100 (resolve() would rename a linked file)


def _absolute_if_present(name: str) -> str:
    return _absolute(name) if user_path(name).exists() else name


def _data_entry(entry: str) -> str:
    if glob.has_magic(entry) and not entry.startswith("hf://") and not user_path(entry).exists():
        return str(Path(glob.escape(str(Path.cwd()))) / user_path(entry))
    return _absolute_if_present(entry)


def _function_path(name: str) -> str:
    """Name a function by its file's absolute path if it has one, as ranks do not import from the working directory."""
    module, _, function = name.rpartition(":" if ":" in name else ".")
    file = module if module.endswith(".py") else f"{module}.py"
    return f"{_absolute(file)}:{function}" if module and user_path(file).is_file() else name


def _tool_entry(entry: str) -> str:
    if not names_mcp_servers(entry):
        return _function_path(entry)
    return entry if entry.startswith(("http://", "https://", "mcp:")) else _absolute(entry)


def _reward_path(name: str) -> str:
    """Make the file in FILE.py:FUNCTION absolute. A reward may also be named by its file alone."""
    file, _, function = name.rpartition(":")
    return f"{_absolute_if_present(file)}:{function}" if file else _absolute_if_present(function)
