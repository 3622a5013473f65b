"""DAPO's dynamic sampling: a group whose rewards are all equal is replaced by the group of a later prompt."""

import logging
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from itertools import batched

from megatron_easyppo.config.sections import RolloutConfig
from megatron_easyppo.episodes.metrics import training_metrics
from megatron_easyppo.episodes.rows import EpisodeRow
from megatron_easyppo.episodes.source import Draw

log = logging.getLogger(__name__)


async def draw_batch(sample: Callable[[int], Awaitable[list[EpisodeRow]]], config: RolloutConfig) -> Draw:
    """Sample a step's groups, with refills if dynamic sampling is on.

    `sample(n)` gives the episodes of the nth whole batch of prompts from the data position on.
    """
    wanted, sampled = config.prompts_per_step, await sample(0)
    if not config.dynamic_sampling:
        return Draw(sampled, wanted, training_metrics(sampled))

    for refills in range(config.max_refills + 1):
        sampled += await sample(refills) if refills else []
        groups = list(batched(sampled, config.samples_per_prompt))
        mixed = [index for index, group in enumerate(groups) if _rewards_differ(group)]
        if len(mixed) >= wanted:
            # The prompts after the last one kept come again in the next step.
            kept, used = mixed[:wanted], mixed[wanted - 1] + 1
            break
    else:
        equal = sorted(set(range(len(groups))) - set(mixed))
        kept, used = sorted(mixed + equal[: wanted - len(mixed)]), len(groups)
        log.warning(
            "dynamic sampling has reached rollout.max_refills (%d), but the rewards differ for only %d of %d prompts, "
            "so groups with equal rewards fill the batch; the task may be too easy or too hard for the model",
            *(refills, len(mixed), len(groups)),
        )
    episodes = [replace(episode, group=place) for place, index in enumerate(kept) for episode in groups[index]]
    metrics = {"rollout/refills": refills, "rollout/equal_groups_fraction": 1 - len(mixed) / len(groups)}
    discarded = [episode for index in set(range(len(groups))) - set(kept) for episode in groups[index]]
    return Draw(episodes, used, training_metrics(sampled) | metrics, discarded)


def _rewards_differ(group: Iterable[EpisodeRow]) -> bool:
    return len({episode.reward for episode in group if not episode.is_left_out}) > 1
