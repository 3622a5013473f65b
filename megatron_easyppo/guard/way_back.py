"""The command that goes back to before a collapse, which both the log and the report give."""

import shlex
from itertools import count
from pathlib import Path

from megatron_easyppo.runs.folder import RunFolder


def fork_command(run: RunFolder, checkpoint: Path) -> str:
    """Return the command that forks `checkpoint` into a new folder. An existing folder would be resumed instead."""
    folders = (f"{run.path}_fork{number if number > 1 else ''}" for number in count(1))
    folder = next(folder for folder in folders if not Path(folder).exists())
    return shlex.join(["megatron-easyppo", "train", str(run.config), f"run.fork={checkpoint}", f"run.dir={folder}"])
