"""What a step trains towards. Everything is computed from the whole batch, so no layout can change it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_easyppo.batch import Batch
from megatron_easyppo.config import Config


@dataclass(frozen=True)
class Targets:
    """Each is [actions]."""

    values: Tensor  # the critic's, before any update on this batch
    returns: Tensor
    advantages: Tensor
    critic_weights: Tensor


def compute_targets(batch: Batch, values: Tensor, config: Config) -> Targets:
    counts = batch.episode_action_counts.tolist()
    advantages = gae(batch.rewards, values, counts, config.advantage.gamma, config.advantage.lambda_)
    returns = advantages + values
    if config.advantage.whiten:
        # Truncated responses count unless both models drop them.
        trained = batch.episodes(without_truncated=config.actor.filter_truncated and config.critic.filter_truncated)
        advantages = whiten(advantages, batch.actions_of(trained))
    weights = torch.ones(len(batch.groups))
    if config.critic.noise_normalize:
        kept = batch.episodes(without_truncated=config.critic.filter_truncated)
        weights[kept] = noise_weights(batch.episode_rewards[kept], batch.groups[kept], config.std_floor)
    return Targets(values, returns, advantages, weights[batch.action_episodes])


def gae(rewards: Tensor, values: Tensor, episode_lengths: list[int], gamma: float, lambda_: float) -> Tensor:
    """Advantages of episodes laid end to end. The value after an episode is 0, even after a truncated one."""
    advantages = []
    for reward, value in zip(rewards.split(episode_lengths), values.split(episode_lengths), strict=True):
        errors = reward.double() - value
        errors[:-1] += gamma * value[1:].double()
        advantages.append(_discounted_sums(errors, gamma * lambda_).to(values.dtype))
    return torch.cat(advantages)


def _discounted_sums(terms: Tensor, discount: float) -> Tensor:
    """sums[t] = terms[t] + discount * sums[t + 1], in log2(length) passes that each double the horizon."""
    sums, horizon = terms.clone(), 1
    while horizon < len(sums):
        sums[:-horizon] += discount**horizon * sums[horizon:]
        horizon *= 2
    return sums


def whiten(advantages: Tensor, counted: Tensor) -> Tensor:
    """Standardise by the mean and the unbiased variance of the counted entries."""
    sample = advantages[counted]
    if len(sample) < 2:
        return torch.zeros_like(advantages)
    variance, mean = torch.var_mean(sample)
    return (advantages - mean) * torch.rsqrt(variance + 1e-8)


def noise_weights(rewards: Tensor, groups: Tensor, std_floor: float) -> Tensor:
    """[episodes] One over the floored population std of each group's rewards, scaled to average 1 over groups."""
    names, membership = groups.unique(return_inverse=True)
    stds = rewards.new_tensor([rewards[groups == name].std(correction=0) for name in names])
    weights = 1 / stds.clamp(min=std_floor)
    return (weights / weights.mean())[membership]
