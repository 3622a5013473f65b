"""The paths that a config names."""

import glob
import os
from pathlib import Path

from megatron_easyppo.config.schema import Config
from megatron_easyppo.errors import UserError


def user_path(name: str) -> Path:
    try:
        return Path(name).expanduser()
    except RuntimeError:
        raise UserError(f"{name}: there is no such user") from None


def anchor_paths(config: Config) -> None:
    """Make the user's paths absolute, so that the saved config works from any folder."""

    def absolute(name: str) -> str:
        return os.path.abspath(user_path(name))  # noqa: PTH100 (resolve() would rename a linked file)

    def absolute_if_present(name: str) -> str:
        return absolute(name) if user_path(name).exists() else name

    def data_entry(entry: str) -> str:
        if glob.has_magic(entry) and not entry.startswith("hf://") and not user_path(entry).exists():
            return str(Path(glob.escape(str(Path.cwd()))) / user_path(entry))
        return absolute_if_present(entry)

    def function_path(name: str) -> str:
        """A module in the working directory is named by its file, as the ranks do not import from there."""
        module, _, function = name.rpartition(":" if ":" in name else ".")
        file = module if module.endswith(".py") else f"{module}.py"
        return f"{absolute(file)}:{function}" if module and user_path(file).is_file() else name

    config.advantage.estimator, config.actor.loss = map(function_path, (config.advantage.estimator, config.actor.loss))
    config.critic.loss = config.critic.loss and function_path(config.critic.loss)
    config.run.dir = absolute(config.run.dir)
    config.run.fork, config.run.replay = (name and absolute(name) for name in (config.run.fork, config.run.replay))
    config.model.path = absolute_if_present(config.model.path)
    config.critic.path = config.critic.path and absolute_if_present(config.critic.path)
    data, task = config.data, config.task
    data.train, data.eval, task.corpus = (
        list(map(data_entry, files)) for files in (data.train, data.eval, task.corpus)
    )
    task.reward_model = task.reward_model and absolute_if_present(task.reward_model)
    task.name = function_path(task.name)
    task.by_source = {source: function_path(name) for source, name in task.by_source.items()}
    task.problems_dir, task.testlib = (name and absolute(name) for name in (task.problems_dir, task.testlib))
    task.python = absolute(task.python) if "/" in task.python else task.python
    if config.task.reward:
        file, colon, function = config.task.reward.rpartition(":")
        config.task.reward = absolute_if_present(file) + colon + function if file else absolute_if_present(function)
