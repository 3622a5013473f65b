"""The advantage estimators. Each sees the whole batch, and gives a number for each action or for each episode.

`rewards` and `values` are [actions], of episodes laid end to end. `scores`, `groups` and `lengths` are [episodes].
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def gae(
    rewards: Tensor, values: Tensor, lengths: Sequence[int] | Tensor, gamma: float, lambda_: float | Tensor
) -> Tensor:
    """`lambda_` may differ between episodes. The value after an episode is 0, even after a truncated one."""
    sizes = torch.as_tensor(lengths).tolist()
    decays = torch.as_tensor(lambda_, dtype=torch.float64).expand(len(sizes)).tolist()
    advantages = []
    for reward, value, decay in zip(rewards.split(sizes), values.split(sizes), decays, strict=True):
        errors = reward.double() - value
        errors[:-1] += gamma * value[1:].double()
        advantages.append(_discounted_sums(errors, gamma * decay).to(values.dtype))
    return torch.cat(advantages)


def vapo(rewards: Tensor, values: Tensor, lengths: Tensor, gamma: float, vapo_alpha: float) -> Tensor:
    """GAE whose horizon is a fixed share of each episode."""
    return gae(rewards, values, lengths, gamma, (1 - 1 / (vapo_alpha * lengths.double())).clamp(min=0))


def dr_grpo(scores: Tensor, groups: Tensor) -> Tensor:
    return scores - _group_statistic(torch.mean, scores, groups)


def grpo(scores: Tensor, groups: Tensor) -> Tensor:
    return dr_grpo(scores, groups) / (_group_statistic(torch.std, scores, groups) + 1e-6)


def batch_centered(scores: Tensor) -> Tensor:
    return scores - scores.mean()


ESTIMATORS: dict[str, Callable[..., Tensor]] = {
    "gae": gae,
    "vapo": vapo,
    "grpo": grpo,
    "dr_grpo": dr_grpo,
    "batch_centered": batch_centered,
}


def _group_statistic(statistic: Callable[[Tensor], Tensor], scores: Tensor, groups: Tensor) -> Tensor:
    """[episodes] Of each episode's own group."""
    names, membership = groups.unique(return_inverse=True)
    return scores.new_tensor([statistic(scores[groups == name]) for name in names])[membership]


def _discounted_sums(terms: Tensor, discount: float) -> Tensor:
    """sums[t] = terms[t] + discount * sums[t + 1], in log2(length) passes that each double the horizon."""
    if discount == 1:
        return terms.flip(0).cumsum(0).flip(0)
    sums, horizon = terms.clone(), 1
    while horizon < len(sums):
        sums[:-horizon] += discount**horizon * sums[horizon:]
        horizon *= 2
    return sums
