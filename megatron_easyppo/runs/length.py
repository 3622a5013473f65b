"""Where a run ends: after `run.steps`, or after `run.epochs` passes over its data."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from megatron_easyppo.config import Config, load_config
from megatron_easyppo.runs.checkpoints import Progress
from megatron_easyppo.runs.folder import RunFolder


def is_due(every: int, step: int) -> bool:
    """Whether `step` is one of every `every` steps, where 0 means never."""
    return every > 0 and step % every == 0


@dataclass(frozen=True)
class RunLength:
    steps: int  # with epochs and dynamic sampling, which takes more prompts than it keeps, the run may end sooner
    epoch_prompts: int
    prompts: float = math.inf  # the number of prompts that the run may draw in all
    replayed_steps: int = 0  # the length of the run that a replay repeats, whose learning rates it must have

    @classmethod
    def of(cls, config: Config, epoch_prompts: int, start: Progress) -> Self:
        replayed = _steps_of_the_run_in(Path(config.run.replay)) if config.run.replay else 0
        if not config.run.epochs:
            return cls(config.run.steps, epoch_prompts, replayed_steps=replayed)
        prompts = math.ceil(round(config.run.epochs * epoch_prompts, 6))
        steps = math.ceil(max(0, prompts - start.data_position) / config.rollout.prompts_per_step)
        return cls(start.step + steps, epoch_prompts, prompts, replayed)

    def is_over(self, progress: Progress) -> bool:
        return progress.step >= self.steps or progress.data_position >= self.prompts

    def steps_left(self, progress: Progress, config: Config) -> float:
        """Return the steps left, for the learning rate schedule. With dynamic sampling, this is an estimate."""
        left: float = (self.replayed_steps or self.steps) - progress.step
        if config.rollout.dynamic_sampling and progress.step and not self.replayed_steps:
            left = min(left, (self.prompts - progress.data_position) * progress.step / progress.data_position)
        return max(1, left)


def _steps_of_the_run_in(batches: Path) -> int:
    """Return `run.steps` of the run that saved `batches`, which is a run folder or one of its alarms.

    Return 0 if the batches have been copied away from their run.
    """
    run = RunFolder(batches.parents[1] if batches.parent.name == "alarms" else batches)
    return load_config([str(run.config)], "stored").run.steps if run.config.exists() else 0
