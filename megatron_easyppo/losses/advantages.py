"""What a step trains towards. Everything is computed from the whole batch, so no layout can change it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_easyppo.batch import Batch
from megatron_easyppo.config import Config
from megatron_easyppo.errors import UserError
from megatron_easyppo.losses.estimators import ESTIMATORS, gae
from megatron_easyppo.losses.formula import Formula


@dataclass(frozen=True)
class Targets:
    """Each is [actions]. Without a critic, the last three are empty."""

    advantages: Tensor
    raw_advantages: Tensor  # before whitening
    values: Tensor  # the critic's, before any update on this batch
    returns: Tensor
    critic_weights: Tensor


def estimator(config: Config) -> Formula:
    inputs = ["scores", "groups", "lengths", "truncated", "rewards", *(["values"] if config.critic.loss else [])]
    return Formula("advantage.estimator", config.advantage.estimator, ESTIMATORS, inputs, vars(config.advantage))


def compute_targets(batch: Batch, values: Tensor | None, config: Config, kl_penalties: Tensor | None = None) -> Targets:
    options, lengths = config.advantage, batch.episode_action_counts
    # In float64, where a group of equal scores has exactly their mean: GRPO would scale rounding up a millionfold.
    rewards = batch.rewards.to(torch.float64, copy=True)
    rewards[lengths.cumsum(0) - 1] -= overlong_penalties(lengths, config)
    scores = batch.sum_by_episode(rewards)  # the noise weights leave the KL penalty out
    if kl_penalties is not None:
        rewards -= kl_penalties

    raw = returns = weights = torch.empty(0)
    if values is not None:  # whatever the actor's estimator is, the critic's targets are GAE's
        raw = gae(rewards, values, lengths, options.gamma, options.lambda_)
        returns, weights = raw + values, _critic_weights(batch, scores, config)
    values = torch.empty(0) if values is None else values
    if options.estimator != "gae":
        raw = _estimate(estimator(config), batch, rewards, values).to(batch.rewards.dtype)
    # Truncated responses count unless both models drop them.
    trained = batch.episodes(without_truncated=config.actor.filter_truncated and config.critic.filter_truncated)
    return Targets(
        whiten(raw, batch.for_each_action(trained)) if options.whiten else raw, raw, values, returns, weights
    )


def _estimate(formula: Formula, batch: Batch, rewards: Tensor, values: Tensor) -> Tensor:
    advantages = formula(
        {"responses": len(batch.groups), "actions": len(rewards)},
        scores=batch.sum_by_episode(rewards),
        groups=batch.groups,
        lengths=batch.episode_action_counts,
        truncated=batch.truncated,
        rewards=rewards,
        values=values.double(),
    )
    if not advantages.isfinite().all():  # or whitening would spread it, and a filter might hide it
        raise UserError(f"{formula.label} returned advantages that are not finite")
    return advantages if len(advantages) == len(rewards) else batch.for_each_action(advantages)


def _critic_weights(batch: Batch, scores: Tensor, config: Config) -> Tensor:
    weights = torch.ones_like(scores)
    if config.critic.noise_normalize:
        kept = batch.episodes(without_truncated=config.critic.filter_truncated)
        weights[kept] = noise_weights(scores[kept], batch.groups[kept], config.std_floor)
    return batch.for_each_action(weights.to(batch.rewards.dtype))


def overlong_penalties(lengths: Tensor, config: Config) -> Tensor:
    """[episodes] DAPO's: from 0 where the buffer begins, to the whole penalty at the length limit."""
    share, used = config.advantage.overlong_buffer_fraction, lengths.double() / config.rollout.max_response_tokens
    return config.advantage.overlong_penalty * ((used - 1) / share + 1).clamp(0, 1) if share else torch.zeros_like(used)


def whiten(advantages: Tensor, counted: Tensor) -> Tensor:
    """Standardise by the mean and the unbiased variance of the counted entries."""
    sample = advantages.numpy()[counted.numpy()]
    if len(sample) < 2:
        return torch.zeros_like(advantages)
    return (advantages - float(sample.mean())).div_(math.sqrt(float(sample.var(ddof=1)) + 1e-8))


def noise_weights(rewards: Tensor, groups: Tensor, std_floor: float) -> Tensor:
    """[episodes] One over the floored population std of each group's rewards, scaled to average 1 over groups."""
    names, membership = groups.unique(return_inverse=True)
    stds = rewards.new_tensor([rewards[groups == name].std(correction=0) for name in names])
    weights = 1 / stds.clamp(min=std_floor)
    return (weights / weights.mean())[membership]
