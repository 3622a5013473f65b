"""The advantage estimators. Each gives a number for each action or for each episode.

`rewards` and `values` are [actions], of the trajectories that a rank holds, laid end to end. `scores` and `groups` are
[episodes], of the whole batch. Groups may differ in size, down to a single episode.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def gae(
    rewards: Tensor, values: Tensor, lengths: Sequence[int] | Tensor, gamma: float, lambda_: float | Tensor
) -> Tensor:
    """GAE, whose `lambda_` may differ between episodes. The value after an episode is 0, even after a truncated one."""
    sizes = torch.as_tensor(lengths).tolist()
    decays = torch.as_tensor(lambda_, dtype=torch.float64).expand(len(sizes)).tolist()
    advantages = [values[:0]]
    for reward, value, decay in zip(rewards.split(sizes), values.split(sizes), decays, strict=True):
        errors = reward.double() - value
        errors[:-1] += gamma * value[1:].double()
        advantages.append(_discounted_sums(errors, gamma * decay).to(values.dtype))
    return torch.cat(advantages)


def vapo(
    trajectory_rewards: Tensor, values: Tensor, trajectory_lengths: Tensor, gamma: float, vapo_alpha: float
) -> Tensor:
    """GAE whose horizon is a fixed share of each trajectory."""
    lambdas = (1 - 1 / (vapo_alpha * trajectory_lengths.double())).clamp(min=0)
    return gae(trajectory_rewards, values, trajectory_lengths, gamma, lambdas)


def vtrace(
    rewards: Tensor, values: Tensor, lengths: Tensor, ratios: Tensor, gamma: float, lambda_: float, caps: list[float]
) -> tuple[Tensor, Tensor]:
    """The advantages, and the critic's targets. `ratios` are the trainer's probabilities over the sampler's."""
    advantages = [values[:0]]
    targets = [values[:0]]
    for reward, value, ratio in zip(
        *(x.double().split(lengths.tolist()) for x in (rewards, values, ratios)), strict=True
    ):
        weights, traces = (ratio.clamp(max=cap) for cap in caps)
        errors = weights * (reward + gamma * F.pad(value[1:], (0, 1)) - value)
        targets.append(value + _discounted_sums(errors, gamma * lambda_ * traces))
        advantages.append(weights * (reward + gamma * F.pad(targets[-1][1:], (0, 1)) - value))
    return torch.cat(advantages).to(values.dtype), torch.cat(targets).to(values.dtype)


def remaining_ratios(ratios: Tensor, lengths: Tensor) -> Tensor:
    """[actions] The product of the ratios from each action to its trajectory's end, capped at 1.

    V-trace caps each factor, so rounding alone fades its traces to 0 within a thousand tokens. In a product that is
    capped once, the errors in either direction mostly cancel.
    """
    sums = [_discounted_sums(own, 1) for own in ratios.double().log().split(lengths.tolist())]
    return torch.cat([ratios[:0], *sums]).clamp(max=0).exp().to(ratios.dtype)


def dr_grpo(scores: Tensor, groups: Tensor) -> Tensor:
    return scores - group_statistic(torch.mean, scores, groups)


def grpo(scores: Tensor, groups: Tensor) -> Tensor:
    """An episode alone in its group is its own baseline: its advantage is 0, as in a group of equal scores."""
    stds = group_statistic(lambda own: own.std(correction=1 if len(own) > 1 else 0), scores, groups)
    return dr_grpo(scores, groups) / (stds + 1e-6)


def batch_centered(scores: Tensor) -> Tensor:
    return scores - scores.mean()


ESTIMATORS: dict[str, Callable[..., Tensor]] = {
    "gae": gae,
    "vapo": vapo,
    "grpo": grpo,
    "dr_grpo": dr_grpo,
    "batch_centered": batch_centered,
}


def group_statistic(statistic: Callable[[Tensor], Tensor], scores: Tensor, groups: Tensor) -> Tensor:
    """[episodes] The statistic of the scores in each episode's own group."""
    _, membership, sizes = groups.unique(return_inverse=True, return_counts=True)
    by_group = scores[groups.argsort(stable=True)].split(sizes.tolist())
    return scores.new_tensor([statistic(own) for own in by_group])[membership]


def _discounted_sums(terms: Tensor, discount: float | Tensor) -> Tensor:
    """sums[t] = terms[t] + discount[t] * sums[t + 1], in log2(length) passes that each double the horizon."""
    if not isinstance(discount, Tensor) and discount == 1:
        return terms.flip(0).cumsum(0).flip(0)
    sums = terms.clone()
    horizon = 1
    discounts = torch.as_tensor(discount, dtype=terms.dtype).expand_as(terms)[:-1]  # over the horizon
    while horizon < len(sums):
        sums[:-horizon] += discounts * sums[horizon:]
        discounts = discounts[:-horizon] * discounts[horizon:]
        horizon *= 2
    return sums
