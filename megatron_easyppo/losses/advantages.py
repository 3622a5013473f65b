"""What a step trains towards. Every statistic is that of the whole batch, so no layout can change it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from megatron_easyppo.batch import Batch
from megatron_easyppo.config import Config
from megatron_easyppo.errors import UserError
from megatron_easyppo.losses.credit import as_trajectories
from megatron_easyppo.losses.estimators import ESTIMATORS, gae, group_statistic, remaining_ratios, vapo, vtrace
from megatron_easyppo.losses.formula import Formula


def _empty() -> Tensor:
    return torch.empty(0)


@dataclass(frozen=True)
class Targets:
    """The advantages, and the critic's targets. The critic's fields are empty in a method without a critic."""

    advantages: Tensor  # [actions]
    raw_advantages: Tensor = field(default_factory=_empty)  # [actions] before whitening
    values: Tensor = field(default_factory=_empty)  # [actions] the critic's, before any update on this batch
    returns: Tensor = field(default_factory=_empty)  # [actions]
    critic_weights: Tensor = field(default_factory=_empty)  # [actions]
    predicted_stds: Tensor = field(default_factory=_empty)  # [episodes] of the return, from a categorical critic
    scores: Tensor = field(default_factory=_empty)  # [episodes] whose standard deviation the noise weights follow


def estimator(config: Config) -> Formula:
    inputs = ["scores", "groups", "lengths", "truncated", "rewards", "trajectory_rewards", "trajectory_lengths"]
    inputs += ["values"] if config.critic.loss else []
    return Formula("advantage.estimator", config.advantage.estimator, ESTIMATORS, inputs, vars(config.advantage))


def compute_targets(
    batch: Batch,
    values: Tensor | None,
    config: Config,
    kl_penalties: Tensor | None = None,
    ratios: Tensor | None = None,
    predicted_stds: Tensor | None = None,
    for_actor: bool = True,
) -> Targets:
    """The advantages and the critic's targets for a batch. Only `critic.spread=predicted` needs `predicted_stds`.

    `ratios` are the policy's probabilities over the sampler's. V-trace needs them. Under another estimator they correct
    the critic's targets for an older policy. Unless the result is `for_actor`, a user's estimator is not called, and
    the advantages are of no use.
    """
    options = config.advantage
    # In float64, where a group of equal scores has exactly their mean: GRPO would scale rounding up a millionfold.
    rewards = batch.rewards.to(torch.float64, copy=True)
    rewards[batch.final_actions] -= overlong_penalties(batch, config)[batch.held_episodes]
    scores = batch.sum_by_episode(rewards)  # the noise weights leave the KL penalty out
    if kl_penalties is not None:
        rewards -= kl_penalties
    credited, lengths = as_trajectories(batch, rewards, options.gamma)

    raw = returns = nothing = torch.empty(0)
    predicted_stds = nothing if predicted_stds is None else predicted_stds
    weights = nothing if values is None else _critic_weights(batch, scores, predicted_stds, config)
    if values is None:
        values = nothing
    elif options.estimator == "vtrace":
        assert ratios is not None
        raw, returns = vtrace(credited, values, lengths, ratios, options.gamma, options.lambda_, options.vtrace_caps)
    else:  # whatever the actor's estimator is, the critic's targets are GAE's
        raw = gae(credited, values, lengths, options.gamma, options.lambda_)
        returns = values + (raw if ratios is None else raw * remaining_ratios(ratios, lengths))
    if options.estimator == "vapo":
        raw = vapo(credited, values.double(), lengths, options.gamma, options.vapo_alpha).to(batch.rewards.dtype)
    elif for_actor and options.estimator not in ("gae", "vtrace"):
        per_action = {"rewards": rewards, "values": values.double(), "trajectory_rewards": credited}
        raw = _estimate(estimator(config), batch, per_action, lengths).to(batch.rewards.dtype)
    # Truncated responses count unless both models drop them.
    trained = batch.episode_mask(without_truncated=config.actor.filter_truncated and config.critic.filter_truncated)
    advantages = whiten(raw, batch.for_each_action(trained), batch.total) if options.whiten else raw
    return Targets(advantages, raw, values, returns, weights, predicted_stds, scores)


def _estimate(formula: Formula, batch: Batch, per_action: dict[str, Tensor], trajectory_lengths: Tensor) -> Tensor:
    """Call an estimator on the whole batch, and return the advantages of this rank's actions.

    Per-action inputs are gathered from all ranks only if the formula takes them, which no built-in one here does.
    """
    counts = batch.episode_action_counts
    actions = int(counts.sum())
    # Where each held action is among those of the whole batch.
    shifts = (counts.cumsum(0) - counts)[batch.held_episodes] - batch.first_actions
    places = shifts.repeat_interleave(batch.held_action_counts) + torch.arange(len(batch.rewards))

    def whole(own: Tensor) -> Tensor:
        return batch.total(own.new_zeros(actions).index_copy(0, places, own))

    inputs = {name: whole(own) for name, own in per_action.items() if formula.takes(name)}
    if formula.takes("trajectory_lengths"):
        at_the_ends = torch.zeros_like(places).index_copy(0, trajectory_lengths.cumsum(0) - 1, trajectory_lengths)
        inputs["trajectory_lengths"] = (lengths := whole(at_the_ends))[lengths > 0]
    advantages = formula(
        {"responses": len(batch.groups), "actions": actions},
        scores=batch.sum_by_episode(per_action["rewards"]),
        groups=batch.groups,
        lengths=counts,
        truncated=batch.truncated,
        **inputs,
    )
    if not advantages.isfinite().all():  # or whitening would carry it to all, and a filter might hide it
        lone = ": in this batch some groups have a single episode" if (batch.group_sizes == 1).any() else ""
        raise UserError(f"{formula.label} returned advantages that are not finite{lone}")
    return advantages[places] if len(advantages) == actions else batch.for_each_action(advantages)


def _critic_weights(batch: Batch, scores: Tensor, predicted_stds: Tensor, config: Config) -> Tensor:
    weights = torch.ones_like(scores)
    if config.critic.noise_normalize:
        _, weights = return_noise(batch, scores, predicted_stds, config)
    return batch.for_each_action(weights.to(batch.rewards.dtype))


def has_return_std(batch: Batch, config: Config) -> Tensor:
    """[episodes] False where a standard deviation would have to be measured on a group of one."""
    return batch.episode_mask() if config.predicts_spread else batch.group_sizes > 1


def return_noise(batch: Batch, scores: Tensor, predicted_stds: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """[episodes] The standard deviation of the returns for each episode's prompt, and the prompt weight.

    Both are 1 for an episode that the critic drops, or that has no standard deviation. That is the mean weight, whereas
    the standard deviation 0 of a single score would earn the largest.
    """
    weighted = batch.episode_mask(without_truncated=config.critic.filter_truncated) & has_return_std(batch, config)
    groups = batch.groups[weighted]
    stds = torch.ones_like(scores)
    weights = torch.ones_like(scores)
    stds[weighted] = (
        predicted_stds[weighted].double() if config.predicts_spread else group_stds(scores[weighted], groups)
    )
    weights[weighted] = noise_weights(stds[weighted], groups, _std_floors(batch, config)[weighted])
    return stds, weights


def _std_floors(batch: Batch, config: Config) -> Tensor:
    """[episodes] The floor on the standard deviation.

    The default is what a full group can resolve, and grows as 1 / sqrt(size) for a smaller group.
    """
    sizes = batch.group_sizes.double()
    if config.critic.std_floor or config.predicts_spread:
        return torch.full_like(sizes, config.std_floor)
    return config.std_floor * (config.rollout.samples_per_prompt / sizes).sqrt()


def overlong_penalties(batch: Batch, config: Config) -> Tensor:
    """[episodes] DAPO's overlong penalty, which rises from 0 where the buffer begins to its maximum at the limit."""
    lengths = batch.episode_action_counts + batch.observation_tokens  # as the limit counts them
    share = config.advantage.overlong_buffer_fraction
    used = lengths.double() / config.rollout.max_response_tokens
    return config.advantage.overlong_penalty * ((used - 1) / share + 1).clamp(0, 1) if share else torch.zeros_like(used)


def whiten(advantages: Tensor, counted: Tensor, total: Callable[[Tensor], Tensor] = lambda own: own) -> Tensor:
    """Standardise by the mean and the unbiased variance of the counted entries. `total` adds up over the ranks."""
    sample = advantages.numpy()[counted.numpy()]
    count, summed = total(torch.tensor([len(sample), sample.sum(dtype=float)], dtype=torch.float64)).tolist()
    if count < 2:
        return torch.zeros_like(advantages)
    mean = summed / count
    squares = float(total(torch.tensor(np.square(sample - mean).sum(dtype=float))))
    return (advantages - mean).div_(math.sqrt(squares / (count - 1) + 1e-8))


def group_stds(rewards: Tensor, groups: Tensor) -> Tensor:
    """[episodes] The population standard deviation of the rewards in each one's group."""
    return group_statistic(partial(torch.std, correction=0), rewards, groups)


def noise_weights(stds: Tensor, groups: Tensor, std_floor: float | Tensor) -> Tensor:
    """[episodes] One over the floored standard deviation, scaled to average 1 over groups, whatever their sizes."""
    weights = 1 / torch.maximum(stds, torch.as_tensor(std_floor, dtype=stds.dtype))
    sizes = groups.bincount()[groups]
    return weights / ((weights / sizes).sum() / len(groups.unique()))
