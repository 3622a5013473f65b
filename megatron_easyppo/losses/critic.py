"""The critic losses. Each takes one response's tensors and gives a loss for each action.

A categorical head has `logits` of [actions, bins], for the evenly spaced values in `centers`. Its losses are
cross-entropies that differ in how they distribute a return over the bins.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, value_clip: float | None) -> Tensor:
    """Half the squared error, with no gain from moving further than `value_clip` from the old value."""
    errors = (values - returns).square()
    if value_clip is not None:
        clipped = values.clamp(old_values - value_clip, old_values + value_clip)
        errors = torch.maximum(errors, (clipped - returns).square())
    return errors / 2


def hl_gauss_loss(logits: Tensor, centers: Tensor, returns: Tensor, sigma_bins: float) -> Tensor:
    """Cross-entropy against each bin's share of a Gaussian around the return."""
    edges = torch.arange(len(centers) + 1, device=logits.device, dtype=logits.dtype) - 0.5
    places = _bin_positions(returns, centers).clamp(-0.5, len(centers) - 0.5)
    masses = torch.erf((edges - places[:, None]) / (sigma_bins * math.sqrt(2))).diff()
    return F.cross_entropy(logits, masses / masses.sum(-1, keepdim=True), reduction="none")


def one_hot_loss(logits: Tensor, centers: Tensor, returns: Tensor) -> Tensor:
    nearest = _bin_positions(returns, centers).round().clamp(0, len(centers) - 1)
    return F.cross_entropy(logits, nearest.long(), reduction="none")


def two_hot_loss(logits: Tensor, centers: Tensor, returns: Tensor) -> Tensor:
    """Cross-entropy against the two bins around the return, in the shares whose expectation is the return."""
    places = _bin_positions(returns, centers).clamp(0, len(centers) - 1)
    distances = (torch.arange(len(centers), device=logits.device) - places[:, None]).abs()
    return F.cross_entropy(logits, (1 - distances).clamp(min=0), reduction="none")


CRITIC_LOSSES: dict[str, Callable[..., Tensor]] = {
    "mse": clipped_value_loss,
    "hl_gauss": hl_gauss_loss,
    "one_hot": one_hot_loss,
    "two_hot": two_hot_loss,
    "bernoulli": two_hot_loss,  # on two bins: the lowest reward and the highest
}


def _bin_positions(returns: Tensor, centers: Tensor) -> Tensor:
    """Each return's position in units of bins, counted from the first bin's centre."""
    return (returns - centers[0]) / (centers[-1] - centers[0]) * (len(centers) - 1)


def expected_values(logits: Tensor, centers: Tensor) -> Tensor:
    return (logits.softmax(-1) * centers).sum(-1)


def standard_deviations(logits: Tensor, centers: Tensor) -> Tensor:
    return expected_values(logits, (centers - expected_values(logits, centers)[:, None]).square()).sqrt()
