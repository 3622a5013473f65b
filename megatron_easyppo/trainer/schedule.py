"""The learning rate: a linear warm-up, and then a decay that ends with the run."""

import math

from megatron_easyppo.config.method_sections import UpdateConfig


def learning_rate(config: UpdateConfig, steps_trained: int, steps_left: float) -> float:
    """The learning rate after `steps_trained` steps of training, with `steps_left` to go, this one included.

    Both follow from a checkpoint and the run's length, so a resume or a fork needs no state of the schedule's own.
    """
    if steps_trained < config.lr_warmup_steps:
        return config.lr * (steps_trained / config.lr_warmup_steps)
    if config.lr_schedule == "constant":
        return config.lr
    done = steps_trained - config.lr_warmup_steps
    elapsed = done / (done + steps_left) if steps_left > 0 else 1
    remaining = 1 - elapsed if config.lr_schedule == "linear" else (1 + math.cos(math.pi * elapsed)) / 2
    return config.lr * (config.lr_floor + (1 - config.lr_floor) * remaining)
