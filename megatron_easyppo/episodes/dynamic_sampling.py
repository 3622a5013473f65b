"""DAPO's dynamic sampling: a group whose rewards are all equal gives way to a later prompt's."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import batched

from megatron_easyppo.config.sections import RolloutConfig
from megatron_easyppo.episodes.episode import Episode
from megatron_easyppo.episodes.metrics import training_metrics

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draw:
    episodes: list[Episode]  # to train on
    prompts_used: int  # how far the data position moves
    metrics: dict[str, float]  # of all that was sampled: the groups that are kept would hide progress


def draw_batch(sample: Callable[[int], list[Episode]], config: RolloutConfig) -> Draw:
    """`sample(n)` gives the episodes of the nth whole batch of prompts from the data position on."""
    wanted, sampled = config.prompts_per_step, sample(0)
    if not config.dynamic_sampling:
        return Draw(sampled, wanted, training_metrics(sampled))

    for refills in range(config.max_refills + 1):
        sampled += sample(refills) if refills else []
        groups = list(batched(sampled, config.samples_per_prompt))
        mixed = [index for index, group in enumerate(groups) if len({episode.reward for episode in group}) > 1]
        if len(mixed) >= wanted:
            # The prompts after the last one kept come again in the next step.
            kept, used = mixed[:wanted], mixed[wanted - 1] + 1
            break
    else:
        equal = sorted(set(range(len(groups))) - set(mixed))
        kept, used = sorted(mixed + equal[: wanted - len(mixed)]), len(groups)
        log.warning(
            "after rollout.max_refills (%d), the rewards differ for only %d of %d prompts: the task is too easy or too "
            "hard for the model, and groups with equal rewards fill the batch",
            *(refills, len(mixed), len(groups)),
        )
    episodes = [replace(episode, group=place) for place, index in enumerate(kept) for episode in groups[index]]
    metrics = {"rollout/refills": refills, "rollout/equal_groups_fraction": 1 - len(mixed) / len(groups)}
    return Draw(episodes, used, training_metrics(sampled) | metrics)
