"""The batches that take the most memory that a job can ever need."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from megatron_easyppo.batch import Batch
from megatron_easyppo.job import Job


def full_batches(job: Job, sampled: Batch) -> Iterator[Batch]:
    """Yield a batch of sequences at the length limit.

    If those leave room in a packed micro-batch, also yield a batch of shorter sequences that fill it.
    """
    longest, pack = job.longest_sequence, job.config.model.micro_batch_tokens
    text = job.world.from_leader(lambda: sampled.tokens)  # the first team is never without an episode
    yield _batch_of(job, text, longest)
    if pack > longest and pack % longest:
        yield _batch_of(job, text, max(2, pack // math.ceil(pack / longest)))


def _batch_of(job: Job, text: Tensor, length: int) -> Batch:
    """Build a batch of sequences of this length, with the actor's own log-probs as the sampler's.

    The sequences repeat the sampled text, so that tokens are routed to experts as they are in training.
    """
    config, count = job.config, _sequences_needed(job, length)
    # Each starts elsewhere, since a common beginning would be computed only once.
    starts = np.random.default_rng(0).integers(len(text), size=count)
    places = (starts[:, None] + np.arange(length)) % len(text)
    actions = min(config.rollout.max_response_tokens, length - 1)
    rewards = torch.zeros(count, actions)
    rewards[0::2, -1], rewards[1::2, -1] = config.task.reward_range
    batch = Batch(
        tokens=text[torch.from_numpy(places.ravel())],
        action_mask=(torch.arange(length) >= length - actions).repeat(count),
        segment_lengths=torch.full((count,), length),
        segment_episodes=torch.arange(count),
        rewards=rewards.flatten(),
        sampler_logprobs=torch.zeros(count * actions),
        groups=torch.arange(count) // config.rollout.samples_per_prompt,
        truncated=torch.zeros(count, dtype=torch.bool),
    )
    return replace(batch, sampler_logprobs=job.actor.network.forward(batch, batch.episode_mask())[:, 0].contiguous())


def _sequences_needed(job: Job, length: int) -> int:
    """Return enough sequences, in whole groups, to give every mini-batch two full micro-batches per pipeline stage."""
    config, needed = job.config, 0
    in_a_pack = max(1, config.model.micro_batch_tokens // length)
    for optimizer in job.optimizers:
        groups = optimizer.network.groups
        packs = groups.dp.size() * 2 * groups.pp.size()
        needed = max(needed, config.updates[optimizer.name].mini_batches * packs * in_a_pack)
    group = config.rollout.samples_per_prompt
    return min(math.ceil(needed / group) * group, config.responses_per_step)
