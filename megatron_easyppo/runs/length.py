"""Where a run ends: after `run.steps`, or after `run.epochs` passes over its data."""

import math
from dataclasses import dataclass
from typing import Self

from megatron_easyppo.config import Config
from megatron_easyppo.runs.checkpoints import Progress


@dataclass(frozen=True)
class RunLength:
    steps: int  # with epochs and dynamic sampling, which takes more prompts than it keeps, the run may end sooner
    epoch_prompts: int
    prompts: float = math.inf  # that the run may draw in all

    @classmethod
    def of(cls, config: Config, epoch_prompts: int, start: Progress) -> Self:
        if not config.run.epochs:
            return cls(config.run.steps, epoch_prompts)
        prompts = math.ceil(round(config.run.epochs * epoch_prompts, 6))
        steps = math.ceil(max(0, prompts - start.data_position) / config.rollout.prompts_per_step)
        return cls(start.step + steps, epoch_prompts, prompts)

    def is_over(self, progress: Progress) -> bool:
        return progress.step >= self.steps or progress.data_position >= self.prompts

    def steps_left(self, progress: Progress, config: Config) -> float:
        """With dynamic sampling, at the pace of the steps so far."""
        left: float = self.steps - progress.step
        if config.rollout.dynamic_sampling and progress.step:
            left = min(left, (self.prompts - progress.data_position) * progress.step / progress.data_position)
        return max(1, left)
